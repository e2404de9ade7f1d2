# Stack on a model preset: every device holds the whole model and takes its own batch.
trainer:
  strategy: {class_path: lit_moe.parallel.DataParallel}
  devices: 2
