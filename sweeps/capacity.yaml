# What does a tight capacity cost in training, and does rerouting win it back? Validation keeps every token.
#   wandb sweep sweeps/capacity.yaml
#   WANDB_MODE=online wandb agent ENTITY/PROJECT/SWEEP_ID     (without WANDB_MODE, the runs stay on this machine)
name: capacity
program: lit_moe
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, switch, "${args}"]
method: grid
metric: {name: val/loss, goal: minimize}
parameters:
  model.capacity_factor: {values: [0.5, 0.75, 1.0, 1.25, 2.0]}
  model.overflow: {values: [drop, reroute]}
