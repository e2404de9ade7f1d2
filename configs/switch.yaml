# The Switch transformer: softmax attention and four experts a layer. `lit-moe fit` alone runs this.
model:
  class_path: SwitchLM
  init_args: {mixer: softmax, n_experts: 4}
