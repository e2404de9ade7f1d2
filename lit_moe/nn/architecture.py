"""Every setting of the transformer, as plain values."""

from dataclasses import dataclass

from lit_moe.errors import UserError, check_choice, check_range

FAST_WEIGHT_OPTIONS = ("feature_map", "nu", "rule", "head_norm")
SWITCH_OPTIONS = (
    "top_k",
    "capacity_factor",
    "eval_capacity_factor",
    "overflow",
    "priority",
    "pass_through",
    "scale_by_gate",
    "renormalize",
    "shared_experts",
    "router_jitter",
    "expert_dropout",
    "bias_rate",
)


@dataclass(frozen=True)
class Architecture:
    """The shape of a transformer.

    Args:
        d_model: Width of the residual stream.
        n_layers: Number of blocks.
        n_heads: Heads in each mixer; must divide d_model.
        d_ff: Hidden width of a feed-forward layer, and of each expert.
        mixer: How a token sees earlier ones: softmax or fast_weights.
        activation: The feed-forward's and the experts' activation: relu, gelu or swiglu.
        conv_width: Width of the causal convolution before each mixer and feed-forward; 0 for none.
        alibi: Give softmax attention a linear distance bias. There is no other position encoding.
        induction_heads: Softmax heads in each layer whose keys lag by one token, so that they copy from the context.
        zero_init: Start each block's output projections at zero.
        dropout: Share of each block's outputs that is zeroed in training.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        feature_map: Fast weights' map of keys and queries: dpfp, elu, favor or silu.
        nu: DPFP's ν: a head of width d has 2·d·ν features.
        rule: How fast weights are written: delta, gated_delta or sum.
        head_norm: Normalise each fast-weight head's output.
        n_experts: Experts in each Switch layer; 0 for dense feed-forwards.
        expert_every: Put experts in every n-th layer, and dense feed-forwards in the rest.
        top_k: Experts that each token goes to.
        capacity_factor: Slots per expert in training, as a multiple of an even share of one device's batch.
        eval_capacity_factor: The same for validation and generation, which then drop (or reroute). Unset, they keep
            every token.
        overflow: For a training token whose expert is full: none (keep it), drop, reroute, or pad (keep it, and pad
            every buffer to the fullest).
        priority: Which training tokens get slots first: position (the only causal one), probability or random.
        pass_through: A dropped token's input stands in for its expert's output, as in labml.
        scale_by_gate: Multiply an expert's output by its probability.
        renormalize: Make a token's gates sum to 1, as in Mixtral; needs top_k of 2 or more.
        shared_experts: Experts that take every token, beside the routed ones.
        router_jitter: In training, multiply the router's input by noise from 1 - jitter to 1 + jitter.
        expert_dropout: Share of the routed experts' hidden units that is zeroed in training.
        bias_rate: Step of the selection bias in loss-free balancing; 0 for none.
    """

    d_model: int = 128
    n_layers: int = 3
    n_heads: int = 4
    d_ff: int = 256
    mixer: str = "softmax"
    activation: str = "swiglu"
    conv_width: int = 4
    alibi: bool = True
    induction_heads: int = 1
    zero_init: bool = True
    dropout: float = 0.0
    activation_checkpointing: bool = False
    feature_map: str = "dpfp"
    nu: int = 1
    rule: str = "delta"
    head_norm: bool = True
    n_experts: int = 4
    expert_every: int = 1
    top_k: int = 1
    capacity_factor: float = 1.25
    eval_capacity_factor: float | None = None
    overflow: str = "none"
    priority: str = "position"
    pass_through: bool = False
    scale_by_gate: bool = True
    renormalize: bool = False
    shared_experts: int = 0
    router_jitter: float = 0.0
    expert_dropout: float = 0.0
    bias_rate: float = 0.0

    def __post_init__(self) -> None:
        for name in ("d_model", "n_heads", "d_ff"):
            check_range(name, getattr(self, name), 1, 2**20)
        check_range("n_layers", self.n_layers, 1, 1024)
        check_range("n_experts", self.n_experts, 0, 2**16)
        check_range("expert_every", self.expert_every, 1, self.n_layers)
        check_range("conv_width", self.conv_width, 0, 64)
        check_range("dropout", self.dropout, 0, 0.99)
        check_choice("mixer", self.mixer, ("softmax", "fast_weights"))
        if self.mixer != "fast_weights":
            self._refuse_unused(FAST_WEIGHT_OPTIONS, "fast weights: use the fast_weights or hybrid preset")
        if not self.n_experts:
            self._refuse_unused(SWITCH_OPTIONS, "experts: set n_experts")

    def _refuse_unused(self, names: tuple[str, ...], needs: str) -> None:
        # An ablation that changes nothing would look like a result.
        for name in names:
            if getattr(self, name) != getattr(Architecture, name):
                raise UserError(f"{name} has no effect on a model without {needs}.")

    @property
    def expert_layers(self) -> range:
        """The indices of the blocks that have experts."""
        return range(self.expert_every - 1, self.n_layers if self.n_experts else 0, self.expert_every)
