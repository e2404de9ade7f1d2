"""The rules as matrix products over chunks of time (arXiv 2406.06484 and 2412.06464), on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def scan(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, log_decay: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what `reference.scan` does, with one sequential step per chunk instead of per token."""
    batch, time, heads, _ = v.shape
    size = min(CHUNK, time)

    def split(x: Tensor) -> Tensor:
        """`[batch, time, heads, n]` to `[chunks, batch · heads, size, n]`. Padding neither writes nor decays."""
        x = F.pad(x, (0, 0, 0, 0, 0, -time % size)) if time % size else x
        return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)

    q, k, v = split(q), split(k), split(v)
    scores = (q @ k.mT).tril()
    k_read = k_write = k
    if log_decay is not None:
        steps = split(log_decay[..., None])
        # between[i, j] is the decay from j to i. Summing each span afresh avoids differences of large numbers.
        between = steps.expand_as(scores).tril(-1).cumsum(dim=-2).exp()
        since_start = steps.cumsum(dim=-2).exp()
        kept = since_start[..., -1:, :].unbind()
        scores, q, k_read, k_write = scores * between, q * since_start, k * since_start, k * between[..., -1, :, None]

    if beta is not None:
        # A chunk's writes U depend on each other through (I + β tril(K Kᵀ, −1)) U = β (V − K W).
        beta = split(beta[..., None])
        overlap = beta * (k @ k.mT)
        overlap = overlap if log_decay is None else overlap * between
        identity = torch.eye(size, dtype=v.dtype, device=v.device)
        solve = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True) * beta.mT
        v, erased = solve @ v, (solve @ k_read).unbind()

    # Chunks are unbound, not indexed: the gradient of each index would be as large as the whole sequence.
    weights, starts, writes = state.flatten(0, 1), [], []
    for i, (key, write) in enumerate(zip(k_write.mT.unbind(), v.unbind(), strict=True)):
        write = write if beta is None else torch.baddbmm(write, erased[i], weights, alpha=-1)
        starts.append(weights)
        writes.append(write)
        weights = torch.baddbmm(weights if log_decay is None else weights * kept[i], key, write)

    y = q @ torch.stack(starts) + scores @ torch.stack(writes)
    return y.unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :time], weights.view_as(state)
