"""A fast path for sampling on a CPU: a transformer's own weights, run one token at a time by compiled loops."""

from collections.abc import Callable
from dataclasses import fields
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_moe.nn.architecture import Architecture
from lit_moe.nn.attention import SoftmaxAttention
from lit_moe.nn.block import Block, BranchInput
from lit_moe.nn.fast_weights import FastWeightAttention
from lit_moe.nn.feed_forward import FeedForward
from lit_moe.nn.switch import SwitchFeedForward
from lit_moe.nn.transformer import State, Transformer

Step = Callable[[np.ndarray], np.ndarray]

# The settings that the loops handle, or that evaluation ignores. Any other, a new one too, must be at its default.
FREE = {
    *("d_model", "n_layers", "n_heads", "d_ff", "mixer", "activation", "conv_width", "alibi", "nu", "head_norm"),
    *("n_experts", "expert_every", "zero_init", "dropout", "activation_checkpointing", "capacity_factor"),
    *("overflow", "priority", "pass_through", "router_jitter", "expert_dropout", "induction_heads"),
}
# Past this many rows × d_model, torch's threaded matrix products win.
LARGEST = 4096


def applies(net: Transformer, rows: int) -> bool:
    """Say whether `Decoder` computes what `net` does, and faster."""
    settings = [field.name for field in fields(Architecture) if field.name not in FREE]
    return (
        rows * net.arch.d_model <= LARGEST
        and all(getattr(net.arch, name) == getattr(Architecture, name) for name in settings)
        and all(type(p.data) is Tensor and p.is_cpu and p.dtype == torch.float32 for p in net.parameters())
        and all(_untouched(module) for module in net.modules())
    )


def _untouched(module: torch.nn.Module) -> bool:
    # A researcher's hook or subclass must take effect.
    ours = type(module).__module__.startswith(("lit_moe.nn", "lit_moe.ops", "torch.nn.modules"))
    return ours and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class Decoder:
    """Continues from `state` as `net` would in evaluation mode."""

    def __init__(self, net: Transformer, state: State) -> None:
        from lit_moe.ops import decode

        self.kernels, self.activation = decode, decode.ACTIVATIONS.index(net.arch.activation)
        self.embedding, self.head = _array(net.embedding.weight), _array(net.head.weight)
        self.norm = self._norm(net.norm.weight)
        self.branches: list[tuple[Step, Step]] = []
        for block, past in zip(net.blocks, state, strict=True):
            assert isinstance(block, Block)
            assert past.mixer is not None
            if isinstance(block.mixer, SoftmaxAttention):
                mix = self._attention(block.mixer, past.mixer)
            else:
                mix = self._fast_weights(block.mixer, past.mixer)
            transform = self._feed_forward(block.feed_forward)
            self.branches.append((self._input(block.mixer_input, past.mixer_input), mix))
            self.branches.append((self._input(block.feed_forward_input, past.feed_forward_input), transform))

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits, `[batch, vocab]`, after one more token a row, `[batch, 1]`."""
        x = self.embedding[tokens.numpy()[:, 0]]
        for read, branch in self.branches:
            x += branch(read(x))
        return torch.from_numpy(self.kernels.linear(self.norm(x), self.head))

    def _input(self, layer: BranchInput, past: Tensor | None) -> Step:
        return self._norm(layer.norm.weight, getattr(layer.convolution, "weight", None), past)

    def _norm(self, gain: Tensor, taps: Tensor | None = None, past: Tensor | None = None) -> Step:
        if taps is None or past is None:
            taps, past = torch.ones(1, len(gain)), torch.empty(0, 0, 0)
        arrays = _array(gain), _array(taps), _array(past).copy()
        return lambda x: self.kernels.branch_input(x, *arrays)

    def _attention(self, layer: SoftmaxAttention, cache: Tensor) -> Step:
        qkv, out, slopes = _array(layer.qkv.weight), _array(layer.out.weight), _array(layer.slopes[:, 0])
        keys, values = cache.unbind(dim=1)
        ring = F.pad(torch.stack([layer.offered(keys), values], dim=1), (0, 0, 0, layer.window - keys.shape[2]))
        arrays, clock = (_array(ring), _array(keys[:, layer.plain_heads :, -1]).copy()), count(keys.shape[2])
        linear, attend = self.kernels.linear, self.kernels.attend
        return lambda x: linear(attend(linear(x, qkv), slopes, *arrays, next(clock)), out)

    def _fast_weights(self, layer: FastWeightAttention, state: Tensor) -> Step:
        qkv, beta, out = _array(layer.qkv.weight), _array(layer.beta.weight), _array(layer.out.weight)
        memory, linear, recall = _array(state).copy(), self.kernels.linear, self.kernels.recall
        return lambda x: linear(recall(linear(x, qkv), linear(x, beta), memory, layer.head_norm), out)

    def _feed_forward(self, layer: FeedForward | SwitchFeedForward) -> Step:
        weights: tuple[Tensor, ...]
        if isinstance(layer, SwitchFeedForward):
            weights = layer.router.weight, layer.experts.up, layer.experts.down
        else:
            weights = torch.zeros(1, layer.up.in_features), layer.up.weight[None], layer.down.weight[None]
        arrays = [_array(weight) for weight in weights]
        return lambda x: self.kernels.feed_forward(x, *arrays, self.activation)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
