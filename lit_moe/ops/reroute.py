"""The `reroute` overflow policy. Each token's place depends on all the tokens before it, so this is a compiled loop."""

import numba
import numpy as np
import torch
from torch import Tensor


def reroute(scores: Tensor, choice: Tensor, capacity: int, order: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the expert and slot of each choice, `[tokens, top_k]`, moving those that meet a full expert."""
    turns = np.arange(len(choice)) if order is None else order.cpu().numpy()
    expert, slot = _take_turns(scores.float().contiguous().cpu().numpy(), choice.cpu().numpy(), capacity, turns)
    return torch.from_numpy(expert).to(choice.device), torch.from_numpy(slot).to(choice.device)


@numba.njit(cache=True)
def _take_turns(scores: np.ndarray, choice: np.ndarray, capacity: int, turns: np.ndarray) -> tuple[np.ndarray, ...]:
    expert, slot = choice.copy(), np.full_like(choice, -1)
    used = np.zeros(scores.shape[1], np.int64)
    for token in turns:
        for rank in range(choice.shape[1]):
            best = choice[token, rank]
            if used[best] == capacity:
                best = -1
                for other in range(len(used)):
                    better = used[other] < capacity and (best < 0 or scores[token, other] > scores[token, best])
                    if better and other not in expert[token]:
                        best = other
            expert[token, rank] = best
            if best >= 0:
                slot[token, rank] = used[best]
                used[best] += 1
    return expert, slot
