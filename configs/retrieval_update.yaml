# Whether a memory can overwrite a key's value: only the delta rule can.
# Schlag, Irie and Schmidhuber, 2021 (arXiv 2102.11174). Try --model.rule sum.
model:
  class_path: RetrievalModel
  init_args:
    feature_map: dpfp
    nu: 1
    rule: delta
data:
  class_path: RetrievalDataModule
  init_args:
    task: update
    n_keys: 20
trainer:
  precision: 32-true
  gradient_clip_val: null
  max_steps: 100000
  val_check_interval: 100
  callbacks:
    # Stop at a loss of 0.001, or after 11 validations with no gain in the fourth decimal.
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/loss
        stopping_threshold: 0.001
        patience: 11
        min_delta: 0.0001
