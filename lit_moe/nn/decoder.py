"""A fast path for sampling on a CPU: a transformer's own weights, run one token at a time by compiled loops."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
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
from lit_moe.ops import threads
lazy from lit_moe.ops import decode

Arrays = tuple[np.ndarray, ...]
Step = Callable[[np.ndarray], None]
launch = partial(threads.launch, brief=True)

# The settings that the loops handle, or that evaluation ignores. Any other, a new one too, must be at its default.
FREE = {
    *("d_model", "n_layers", "n_heads", "d_ff", "mixer", "activation", "conv_width", "alibi", "nu", "head_norm"),
    *("n_experts", "expert_every", "zero_init", "dropout", "activation_checkpointing", "capacity_factor"),
    *("overflow", "priority", "pass_through", "router_jitter", "expert_dropout", "induction_heads"),
}
# Past this many rows × d_model, torch's matrix products catch up: they read each weight once for all rows.
LARGEST = 8192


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
        self.activation = decode.ACTIVATIONS.index(net.arch.activation)
        self.embedding, self.head = _arrays(net.embedding.weight, net.head.weight)
        self.norm = _norm(net.norm.weight)
        self.branches: list[Step] = []
        for block, past in zip(net.blocks, state, strict=True):
            assert isinstance(block, Block)
            assert past.mixer is not None
            norm = _input(block.mixer_input, past.mixer_input)
            if isinstance(block.mixer, SoftmaxAttention):
                self.branches.append(self._attention(norm, block.mixer, past.mixer))
            else:
                self.branches.append(self._fast_weights(norm, block.mixer, past.mixer))
            norm = _input(block.feed_forward_input, past.feed_forward_input)
            self.branches.append(self._feed_forward(norm, block.feed_forward))

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits, `[batch, vocab]`, after one more token a row, `[batch, 1]`."""
        x, logits = self.embedding[tokens.numpy()[:, 0]], np.empty((len(tokens), len(self.head)), np.float32)
        for branch in self.branches:
            branch(x)
        launch(decode.predict, len(x), x, self.norm, self.head, logits)
        return torch.from_numpy(logits)

    def _attention(self, norm: Arrays, layer: SoftmaxAttention, cache: Tensor) -> Step:
        keys, values = cache.unbind(dim=1)
        ring = F.pad(torch.stack([layer.offered(keys), values], dim=1), (0, 0, 0, layer.window - keys.shape[2]))
        late, clock = keys[:, layer.plain_heads :, -1].clone(), count(keys.shape[2])
        arrays = _arrays(layer.qkv.weight, layer.out.weight, layer.slopes[:, 0], ring, late)
        return lambda x: launch(decode.attend, len(x), x, norm, arrays, next(clock))

    def _fast_weights(self, norm: Arrays, layer: FastWeightAttention, state: Tensor) -> Step:
        arrays = _arrays(layer.qkv.weight, layer.out.weight, layer.beta.weight, state.clone())
        return lambda x: launch(decode.recall, len(x), x, norm, arrays, layer.head_norm)

    def _feed_forward(self, norm: Arrays, layer: FeedForward | SwitchFeedForward) -> Step:
        if isinstance(layer, SwitchFeedForward):
            arrays = _arrays(layer.router.weight, layer.experts.up, layer.experts.down)
        else:
            arrays = _arrays(torch.zeros(1, layer.up.in_features), layer.up.weight[None], layer.down.weight[None])
        return lambda x: launch(decode.feed_forward, len(x), x, norm, arrays, self.activation)


def _input(layer: BranchInput, past: Tensor | None) -> Arrays:
    return _norm(layer.norm.weight, getattr(layer.convolution, "weight", None), past)


def _norm(gain: Tensor, taps: Tensor | None = None, past: Tensor | None = None) -> Arrays:
    if taps is None or past is None:
        taps, past = torch.ones(1, len(gain)), torch.empty(0, 0, 0)
    return _arrays(gain, taps, past.clone())


def _arrays(*tensors: Tensor) -> Arrays:
    return tuple(tensor.detach().float().contiguous().numpy() for tensor in tensors)
