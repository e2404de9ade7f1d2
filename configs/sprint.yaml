# The least training that reaches a validation loss of 1.88 on tiny Shakespeare: a Switch transformer of one layer.
model:
  class_path: SwitchLM
  init_args:
    n_layers: 1
    d_model: 128
    n_heads: 4
    d_ff: 192
    n_experts: 2
    activation: swiglu
    lr: 0.04
    adam_lr_ratio: 0.5
    momentum: 0.8
    muon_steps: 4
    beta1: 0.6
    warmup_steps: 4
    decay_share: 0.6
    weight_decay: 0
data: {batch_size: 32, seq_len: 64}
trainer: {max_steps: 100}
samples: {max_new_tokens: 0}
