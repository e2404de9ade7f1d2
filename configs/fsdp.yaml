# Stack on a model preset: every weight, gradient and optimizer state is split between the devices (FSDP2).
trainer:
  strategy: {class_path: lit_moe.parallel.FullySharded}
  devices: 2
