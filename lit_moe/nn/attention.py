"""Causal softmax attention over a sliding window, with a key-value cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_moe.errors import UserError, check_range
from lit_moe.nn.mixer import Mixed
from lit_moe.ops.grouped import batched_linear


class SoftmaxAttention(nn.Module):
    """Multi-head attention in which a token sees itself and the `window - 1` before it.

    The window is the length that the model was trained on, so longer text brings no distance that it has not met.

    Args:
        d_model: Width of the input and output.
        n_heads: Number of heads.
        window: Tokens in view. It can be changed at any time.
        alibi: Subtract a multiple of the distance from each score (Press et al., 2022).
        induction_heads: In the last so many heads, a token offers the key of the token before it. With keys that start
            equal to the queries, such a head looks up what came next when the text last looked as it does now.
    """

    slopes: Tensor

    def __init__(
        self, d_model: int, n_heads: int, window: int = 256, alibi: bool = True, induction_heads: int = 0
    ) -> None:
        super().__init__()
        if d_model % n_heads:
            raise UserError(f"d_model ({d_model}) must be divisible by n_heads ({n_heads}).")
        check_range("induction_heads", induction_heads, 0, n_heads)
        self.n_heads, self.window, self.plain_heads = n_heads, window, n_heads - induction_heads
        self.qkv = nn.Linear(d_model, 3 * d_model, bias=False)
        self.out = nn.Linear(d_model, d_model, bias=False)
        queries, keys, _ = self.qkv.weight.data.view(3, n_heads, -1)[:, self.plain_heads :]
        keys.copy_(queries.mul_(1.5))  # Large enough for a match to stand out from the first step.
        slopes = [[alibi * 2 ** (-8 * (head + 1) / n_heads)] for head in range(n_heads)]
        self.register_buffer("slopes", torch.tensor(slopes), persistent=False)

    def forward(self, x: Tensor, state: Tensor | None = None) -> Mixed:
        """Mix `[batch, time, d_model]`. The state is the latest keys and values, `[batch, 2, heads, time, d_head]`."""
        qkv = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        if _by_products(qkv):
            qkv = qkv.contiguous()
        q, k, v = qkv.unbind()
        cache = qkv[1:].transpose(0, 1)
        if state is not None:
            cache = torch.cat([state.to(cache.dtype), cache], dim=3)
            k, v = cache.unbind(1)
        k = self.offered(k)

        # Blocks of queries keep time and memory linear in the length, and skip most of the masked future.
        block = 128 if x.is_cpu else 1024
        if x.shape[1] <= block:
            y = self._attend(q, k, v)
        else:
            parts, end = [], k.shape[2] - q.shape[2]
            for queries in q.split(block, dim=2):
                start, end = max(0, end - self.window + 1), end + queries.shape[2]
                parts.append(self._attend(queries, k[:, :, start:end], v[:, :, start:end]))
            y = torch.cat(parts, dim=2)
        # One more token than the next will see, because an induction head needs its key.
        return Mixed(self.out(y.transpose(1, 2).flatten(2)), cache[:, :, :, -self.window :])

    def offered(self, keys: Tensor) -> Tensor:
        """Return the key that each token offers, given its own, `[batch, heads, time, d_head]`."""
        if self.plain_heads == self.n_heads:
            return keys
        plain, late = keys.split([self.plain_heads, self.n_heads - self.plain_heads], dim=1)
        return torch.cat([plain, F.pad(late, (0, 0, 1, -1))], dim=1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        bias = self._bias(q.shape[2], k.shape[2]).to(q.dtype)
        if not _by_products(q):
            return F.scaled_dot_product_attention(q, k, v, bias[None])
        scores = batched_linear(q.flatten(0, 1) * q.shape[-1] ** -0.5, k.flatten(0, 1))
        return (scores.unflatten(0, q.shape[:2]) + bias).softmax(dim=-1) @ v

    def _bias(self, n_queries: int, n_keys: int) -> Tensor:
        """Return what is added to the scores, `[heads, queries, keys]`; the last query is at the last key."""
        ahead = torch.arange(1 - n_keys, n_queries, device=self.slopes.device)
        by_distance = self.slopes * ahead
        by_distance[:, n_keys:].fill_(-torch.inf)
        if n_keys > self.window:
            by_distance[:, : n_keys - self.window].fill_(-torch.inf)
        return by_distance.unfold(1, n_keys, 1).flip(1).contiguous()


def _by_products(x: Tensor) -> bool:
    """Say whether plain products beat the fused kernel, whose half-precision backward pass is slow on a CPU."""
    return x.is_cpu and x.dtype.itemsize == 2
