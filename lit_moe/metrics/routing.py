"""What the routers did, for all of a model's Switch layers at once."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torchmetrics import Metric

from lit_moe.ops import Routing


class RouterStatistics(Metric):
    """Per layer: each expert's share of first choices, the worst imbalance, drops, padding and entropy."""

    full_state_update = False
    load: Tensor
    dropped: Tensor
    padding: Tensor
    assignments: Tensor
    entropy: Tensor

    def __init__(self, n_layers: int, n_experts: int) -> None:
        super().__init__()
        self.add_state("load", torch.zeros(n_layers, n_experts, dtype=torch.int64), dist_reduce_fx="sum")
        for name in ("dropped", "padding", "assignments"):
            self.add_state(name, torch.zeros(n_layers, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("entropy", torch.zeros(n_layers), dist_reduce_fx="sum")

    def update(self, routings: Iterable[Routing], mask: Tensor) -> None:
        """Count one routing a layer, over the tokens where `mask`, `[tokens]`, is true."""
        weight = mask.long()
        for layer, routing in enumerate(routings):
            self.load[layer].scatter_add_(0, routing.choice[:, 0], weight)
            self.dropped[layer] += ((routing.expert < 0) & mask[:, None]).sum()
            self.padding[layer] += routing.padding
            self.assignments[layer] += weight.sum() * routing.expert.shape[1]
            probs = routing.probs.detach()
            self.entropy[layer] -= ((probs * probs.clamp(min=1e-30).log()).sum(dim=-1) * mask).sum()

    def compute(self) -> dict[str, Tensor]:
        tokens = self.load.sum(dim=1)
        share = self.load / tokens[:, None]
        return {
            "load": share,
            "max_violation": share.amax(dim=1) * share.shape[1] - 1,
            "dropped": self.dropped / self.assignments,
            "padding": self.padding / (self.padding + self.assignments),
            "entropy": self.entropy / tokens,
        }


class RouteProbabilities(Metric):
    """Per layer, a histogram of the first choice's probability, `[layers, bins]`, in equal bins over [0, 1]."""

    full_state_update = False
    counts: Tensor

    def __init__(self, n_layers: int, bins: int = 32) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(n_layers, bins, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, routings: Iterable[Routing], mask: Tensor) -> None:
        """Count one routing a layer, over the tokens where `mask`, `[tokens]`, is true and the value is a number."""
        bins = self.counts.shape[1]
        for counts, routing in zip(self.counts, routings, strict=True):
            chosen = routing.probs.detach().gather(1, routing.choice[:, :1]).squeeze(1).float()
            index = (chosen.nan_to_num() * bins).clamp(0, bins - 1).long()
            counts.scatter_add_(0, index, (mask & chosen.isfinite()).long())

    def compute(self) -> Tensor:
        return self.counts
