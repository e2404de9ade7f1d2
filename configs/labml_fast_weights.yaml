# labml-nn's fast-weights transformer experiment.
model:
  class_path: FastWeightsLM
  init_args:
    n_layers: 6
    d_model: 512
    n_heads: 8
    d_ff: 2048
    activation: relu
    conv_width: 0
    zero_init: false
    dropout: 0
    feature_map: dpfp
    nu: 1
    rule: delta
    head_norm: false
    optimizer: adamw
    lr: 1
    beta1: 0.9
    beta2: 0.999
    weight_decay: 0
    schedule: noam
    warmup_steps: 2000
data: {batch_size: 16, seq_len: 128}
trainer: {max_steps: 5000, gradient_clip_val: 1}
samples: {prompt: It is}
