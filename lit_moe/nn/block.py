"""One block, which takes either mixer and either feed-forward."""

from typing import NamedTuple

from torch import Tensor, nn

from lit_moe.nn.architecture import FAST_WEIGHT_OPTIONS, SWITCH_OPTIONS, Architecture
from lit_moe.nn.attention import SoftmaxAttention
from lit_moe.nn.convolution import ShortConvolution
from lit_moe.nn.fast_weights import FastWeightAttention
from lit_moe.nn.feed_forward import FeedForward
from lit_moe.nn.switch import SwitchFeedForward
from lit_moe.ops.dropout import dropout
from lit_moe.ops.routing import Routing


class BlockState(NamedTuple):
    """What a block keeps of the tokens so far, each batch first."""

    mixer_input: Tensor | None = None
    mixer: Tensor | None = None
    feed_forward_input: Tensor | None = None


class BlockOutput(NamedTuple):
    """The residual stream, the state, and, from a block with experts, its routing and router logits."""

    output: Tensor
    state: BlockState
    routing: Routing | None = None
    router_logits: Tensor | None = None


class BranchInput(nn.Module):
    """What a branch reads from the residual stream: a norm and then, if wanted, a short convolution."""

    def __init__(self, d_model: int, conv_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_model, bias=False)
        self.convolution = ShortConvolution(d_model, conv_width) if conv_width else None

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.norm(x)
        return (x, None) if self.convolution is None else self.convolution(x, state)


class Block(nn.Module):
    """x + mixer(x), and then x + feed_forward(x)."""

    def __init__(self, arch: Architecture, layer: int, expert_device: str | None = None) -> None:
        super().__init__()
        self.dropout = arch.dropout
        self.mixer_input = BranchInput(arch.d_model, arch.conv_width)
        self.mixer = _mixer(arch)
        self.feed_forward_input = BranchInput(arch.d_model, arch.conv_width)
        self.feed_forward = _feed_forward(arch, layer, expert_device)
        if arch.zero_init:
            nn.init.zeros_(self.mixer.out.weight)

    def forward(self, x: Tensor, state: BlockState) -> BlockOutput:
        """Transform the residual stream, `[batch, time, d_model]`."""
        z, mixer_input = self.mixer_input(x, state.mixer_input)
        y, mixer = self.mixer(z, state.mixer)
        x = x + dropout(y, self.dropout, self.training)

        z, feed_forward_input = self.feed_forward_input(x, state.feed_forward_input)
        layer = self.feed_forward
        y, routing, logits = layer(z) if isinstance(layer, SwitchFeedForward) else (layer(z), None, None)
        x = x + dropout(y, self.dropout, self.training)
        return BlockOutput(x, BlockState(mixer_input, mixer, feed_forward_input), routing, logits)


def _mixer(arch: Architecture) -> SoftmaxAttention | FastWeightAttention:
    if arch.mixer == "softmax":
        return SoftmaxAttention(arch.d_model, arch.n_heads, alibi=arch.alibi, induction_heads=arch.induction_heads)
    options = {name: getattr(arch, name) for name in FAST_WEIGHT_OPTIONS}
    return FastWeightAttention(arch.d_model, arch.n_heads, **options)


def _feed_forward(arch: Architecture, layer: int, expert_device: str | None) -> FeedForward | SwitchFeedForward:
    if layer not in arch.expert_layers:
        return FeedForward(arch.d_model, arch.d_ff, arch.activation, arch.zero_init)
    options = {name: getattr(arch, name) for name in (*SWITCH_OPTIONS, "activation", "zero_init")}
    return SwitchFeedForward(arch.d_model, arch.d_ff, arch.n_experts, expert_device=expert_device, **options)
