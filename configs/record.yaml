# The best loss on tiny Shakespeare that two cores reach in under twenty minutes. The text, not the model, is the
# limit, so this is mostly regularisation: corrupted inputs, weight decay, and an average taken at a high learning rate.
model:
  class_path: SwitchLM
  init_args:
    n_layers: 5
    d_model: 128
    n_heads: 4
    d_ff: 256
    n_experts: 2
    activation: swiglu
    dropout: 0.05
    input_noise: 0.04
    lr: 0.02
    muon_steps: 4
    weight_decay: 0.2
    final_lr_ratio: 0.2
    average_decay: 0.998
data: {batch_size: 12, seq_len: 256}
trainer: {max_steps: 5000, val_check_interval: 1000}
