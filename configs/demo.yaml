# A small Switch transformer that trains in under a minute, even in float32 on two cores.
model:
  class_path: SwitchLM
  init_args: {n_layers: 2}
trainer:
  max_steps: 400
  val_check_interval: 100
