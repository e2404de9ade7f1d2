# Stack on any preset to try it in seconds.
trainer:
  max_steps: 4
  val_check_interval: 2
  limit_val_batches: 2
  log_every_n_steps: 1
samples:
  max_new_tokens: 20
