# Which feature map and rule make the best memory? silu is left out because the sum rule refuses it.
#   wandb sweep sweeps/fast_weights.yaml
#   WANDB_MODE=online wandb agent ENTITY/PROJECT/SWEEP_ID     (without WANDB_MODE, the runs stay on this machine)
name: fast-weights
program: lit_moe
command: ["${env}", "${interpreter}", -m, "${program}", fit, --config, fast_weights, "${args}"]
method: grid
metric: {name: val/loss, goal: minimize}
parameters:
  model.feature_map: {values: [dpfp, elu, favor]}
  model.rule: {values: [sum, delta, gated_delta]}
