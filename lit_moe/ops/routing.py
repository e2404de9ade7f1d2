"""Which expert takes each token, and the losses that keep the experts evenly loaded."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_moe.errors import check_choice, check_positive, check_range
lazy from lit_moe.ops.reroute import reroute

OVERFLOW_POLICIES = ("none", "drop", "reroute", "pad")


class Routing(NamedTuple):
    """Where every token went, and why.

    Attributes:
        probs: The router's scores, `[tokens, experts]`.
        choice: The experts that each token asked for, best first, `[tokens, top_k]`.
        expert: The experts that it got, `[tokens, top_k]`; -1 where dropped.
        slot: Its place in that expert's buffer, `[tokens, top_k]`; -1 where dropped.
        overflow: Whether its choice was full when its turn came, whatever became of it, `[tokens, top_k]`.
        load: First choices per expert, before overflow, `[experts]`.
        capacity: Slots per expert.
    """

    probs: Tensor
    choice: Tensor
    expert: Tensor
    slot: Tensor
    overflow: Tensor
    load: Tensor
    capacity: int

    @property
    def padding(self) -> Tensor:
        """The slots that are wasted when every buffer is padded to the fullest one."""
        return len(self.load) * (self.slot.max() + 1) - (self.slot >= 0).sum()


def route(
    probs: Tensor,
    capacity_factor: float = 1.25,
    overflow: str = "none",
    top_k: int = 1,
    bias: Tensor | None = None,
    order: Tensor | None = None,
) -> Routing:
    """Send each token to its `top_k` most probable experts, and apply the overflow policy.

    Args:
        probs: Router probabilities, `[tokens, experts]`.
        capacity_factor: Slots per expert, as a multiple of an even share.
        overflow: For a token whose expert is full: `drop` it, `reroute` it, or keep it (`none`, `pad`).
        top_k: Experts per token. A token takes all of its slots before the next token takes any.
        bias: Added to the probabilities for selection alone, `[experts]`.
        order: The rows in the order in which they get slots, `[tokens]`. Default: top to bottom.
    """
    n_tokens, n_experts = probs.shape
    check_routing(n_experts, top_k, capacity_factor, overflow)
    capacity = expert_capacity(n_tokens, n_experts, capacity_factor, top_k)
    room = min(capacity, n_tokens)
    scores = probs.detach() if bias is None else probs.detach() + bias
    choice = _best(scores, top_k)

    if overflow == "reroute":
        # The lambda hides the lazy import too, or `torch.compile` would trace numba as it loads.
        expert, slot = torch.compiler.disable(lambda: reroute(scores, choice, room, order))()
        over = expert != choice
    else:
        expert, slot = choice, queue_position(choice, n_experts, order)
        over = slot >= room
        if overflow == "drop":
            expert, slot = expert.masked_fill(over, -1), slot.masked_fill(over, -1)
    return Routing(probs, choice, expert, slot, over, count(choice[:, 0], n_experts), capacity)


def check_routing(n_experts: int, top_k: int, capacity_factor: float, overflow: str) -> None:
    """Refuse impossible routing settings by name."""
    check_range("n_experts", n_experts, 1)
    check_range("top_k", top_k, 1, n_experts)
    check_positive("capacity_factor", capacity_factor)
    check_choice("overflow", overflow, OVERFLOW_POLICIES)


def expert_capacity(n_tokens: int, n_experts: int, capacity_factor: float, top_k: int = 1) -> int:
    """Return ceil(c · k · T / E), exactly for a `c` of up to nine decimals."""
    # In floating point 1.1 · 100 / 10 is just above 11, and would round up to 12.
    billionths = max(1, round(min(capacity_factor, 1e9) * 10**9))
    return -(-billionths * top_k * n_tokens // (n_experts * 10**9))


def count(expert: Tensor, n_experts: int) -> Tensor:
    """Count each value of a 1-D tensor. Unlike `bincount`, this never waits for the device."""
    return expert.new_zeros(n_experts).scatter_add_(0, expert, torch.ones_like(expert))


def queue_position(expert: Tensor, n_experts: int, order: Tensor | None = None) -> Tensor:
    """Return, for each entry of `[tokens, top_k]`, how many entries before it name the same expert."""
    if len(expert) == 1:
        return torch.zeros_like(expert)
    queue = (expert if order is None else expert.index_select(0, order)).flatten()
    ranked, source = queue.sort(stable=True)
    sizes = count(queue, n_experts)
    places = torch.arange(len(queue), device=queue.device) - (sizes.cumsum(0) - sizes).index_select(0, ranked)
    slot = torch.empty_like(queue).scatter_(0, source, places).view_as(expert)
    return slot if order is None else torch.empty_like(slot).index_copy_(0, order, slot)


def _best(scores: Tensor, top_k: int) -> Tensor:
    # `max` gives a tie to the lowest index, which `topk` does not promise.
    picks = [scores.max(dim=-1, keepdim=True).indices]
    for _ in range(top_k - 1):
        scores = scores.scatter(1, picks[-1], -torch.inf)
        picks.append(scores.max(dim=-1, keepdim=True).indices)
    return torch.cat(picks, dim=1)


def balance_loss(probs: Tensor, load: Tensor) -> Tensor:
    """Return E · Σ fᵢ Pᵢ: 1 when routing is even, E when it has collapsed.

    Args:
        probs: Router probabilities, `[tokens, experts]`.
        load: First choices per expert over all devices, `[experts]`.
    """
    # Counts have no gradient, so the router learns through the mean probability alone.
    return len(load) * (load / load.sum() * probs.mean(dim=0)).sum()


def z_loss(logits: Tensor) -> Tensor:
    """Return the mean of logsumexp(logits)² over `[tokens, experts]`, which keeps the router's logits small."""
    return logits.logsumexp(dim=-1).square().mean()
