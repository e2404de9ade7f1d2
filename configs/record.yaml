# The best loss on tiny Shakespeare. The text, not the model, is the limit, so the model is small and regularised.
model:
  class_path: SwitchLM
  init_args:
    n_layers: 4
    d_model: 128
    n_heads: 4
    d_ff: 192
    n_experts: 2
    activation: swiglu
    induction_heads: 1
    dropout: 0.1
    input_noise: 0.01
    lr: 0.02
    muon_steps: 4
    weight_decay: 0.15
data: {batch_size: 12, seq_len: 256}
trainer: {max_steps: 3200, val_check_interval: 800}
