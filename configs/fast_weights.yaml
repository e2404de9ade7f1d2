# The fast-weights transformer: DPFP features, the delta rule and dense feed-forwards.
model:
  class_path: FastWeightsLM
  init_args: {mixer: fast_weights, n_experts: 0}
