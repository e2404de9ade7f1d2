"""The load of every expert in every layer, in one panel."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torchmetrics import Metric

from lit_moe.analysis.view import load_map
from lit_moe.callbacks.media import record_media
from lit_moe.callbacks.routing import RoutingCallback
from lit_moe.ops import Routing


class FirstChoices(Metric):
    """Each expert's share of first choices, `[layers, experts]`."""

    full_state_update = False
    load: Tensor

    def __init__(self, n_layers: int, n_experts: int) -> None:
        super().__init__()
        self.add_state("load", torch.zeros(n_layers, n_experts, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, routings: Iterable[Routing], mask: Tensor) -> None:
        choices = torch.stack([routing.choice[:, 0] for routing in routings])
        self.load.scatter_add_(1, choices, mask.long().expand_as(choices))

    def compute(self) -> Tensor:
        return self.load / self.load.sum(dim=1, keepdim=True)


class LoadMap(RoutingCallback):
    """Logs `router/load_map` to W&B at each validation: a layer × expert heat map of first choices."""

    def make_metric(self, n_layers: int, n_experts: int) -> FirstChoices:
        return FirstChoices(n_layers, n_experts)

    def wants_steps(self, trainer: Trainer) -> bool:
        return not trainer.enable_validation

    def report_usage(self, trainer: Trainer, model: Any, value: Tensor) -> None:
        shares = value.view(-1, model.arch.n_experts)  # torchmetrics turns one layer of one expert into a scalar.
        page = load_map(model.arch.expert_layers, shares.tolist())
        record_media(trainer, lambda wandb: {"router/load_map": wandb.Html(page, inject=False)})
