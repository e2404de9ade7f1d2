# The baseline: the switch preset with one dense feed-forward in place of the experts.
model:
  class_path: SwitchLM
  init_args: {mixer: softmax, n_experts: 0}
