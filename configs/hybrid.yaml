# Fast-weight attention with four experts a layer.
model:
  class_path: FastWeightsLM
  init_args: {mixer: fast_weights, n_experts: 4}
