# labml-nn's Switch transformer experiment.
model:
  class_path: SwitchLM
  init_args:
    n_layers: 6
    d_model: 128
    n_heads: 4
    d_ff: 256
    activation: relu
    conv_width: 0
    alibi: false
    induction_heads: 0
    zero_init: false
    dropout: 0
    n_experts: 4
    capacity_factor: 1.2
    overflow: drop
    priority: random
    pass_through: true
    balance_loss_weight: 0.01
    optimizer: adamw
    lr: 1
    beta1: 0.9
    beta2: 0.999
    weight_decay: 0
    schedule: noam
    warmup_steps: 2000
data: {batch_size: 32, seq_len: 64}
trainer: {max_steps: 5000, gradient_clip_val: 1}
samples: {prompt: It is}
