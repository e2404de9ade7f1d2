# A small Switch transformer that trains in well under a minute.
model:
  class_path: SwitchLM
  init_args: {n_layers: 2}
trainer:
  max_steps: 600
  val_check_interval: 150
