# Stack on a model preset: every device holds the whole model and takes its own batch.
trainer:
  strategy: ddp
  devices: 2
