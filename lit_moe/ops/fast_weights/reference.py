"""The rules as the papers write them, one token at a time. Every fast path is tested against this loop."""

import torch
from torch import Tensor


def scan(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, log_decay: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what each query reads, `[batch, time, heads, d_value]`, and the last state.

    Args:
        q: Features of the queries, `[batch, time, heads, features]`.
        k: Features of the keys, shaped like `q`.
        v: Values, `[batch, time, heads, d_value]`.
        beta: Write strengths, `[batch, time, heads]`. Without them values are simply added.
        log_decay: Logarithm of the share of the state that each step keeps, shaped like `beta`.
        state: The fast weights W, `[batch, heads, features, d_value]`.
    """
    reads = []
    for t in range(v.shape[1]):
        query, key, write = q[:, t, :, None], k[:, t, :, None], v[:, t, :, None]
        if log_decay is not None:
            state = state * log_decay[:, t, :, None, None].exp()  # W ← α W
        if beta is not None:
            write = beta[:, t, :, None, None] * (write - key @ state)  # u = β (v − W φ(k))
        state = torch.addcmul(state, key.mT, write)  # W ← W + u ⊗ φ(k)
        reads.append(query @ state)  # y = W φ(q)
    return torch.cat(reads, dim=2).transpose(1, 2), state
