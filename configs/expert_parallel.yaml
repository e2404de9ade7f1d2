# Stack on a preset with experts: each device holds only its own, and tokens travel to them.
# --trainer.strategy.group_size 2 makes every two devices share one copy of the experts.
trainer:
  strategy: {class_path: lit_moe.parallel.ExpertParallel}
  devices: 2
