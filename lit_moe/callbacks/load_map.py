"""The load of every expert in every layer, in one panel."""

from typing import Any

from lightning import Trainer
from torch import Tensor

from lit_moe.analysis.view import load_map
from lit_moe.callbacks.media import record_media
from lit_moe.callbacks.routing import RoutingCallback
from lit_moe.metrics import RouterStatistics


class LoadMap(RoutingCallback):
    """Logs `router/load_map` to W&B at each validation: a layer × expert heat map of first choices."""

    def make_metric(self, n_layers: int, n_experts: int) -> RouterStatistics:
        return RouterStatistics(n_layers, n_experts)

    def wants_steps(self, trainer: Trainer) -> bool:
        return not trainer.enable_validation

    def report_usage(self, trainer: Trainer, model: Any, value: dict[str, Tensor]) -> None:
        shares = value["load"].view(-1, model.arch.n_experts)  # torchmetrics squeezes a lone value.
        page = load_map(model.arch.expert_layers, shares.tolist())
        record_media(trainer, lambda wandb: {"router/load_map": wandb.Html(page, inject=False)})
