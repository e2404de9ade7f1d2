"""How sure the routers are."""

from typing import Any

import numpy as np
from lightning import Trainer
from torch import Tensor

from lit_moe.callbacks.media import record_media
from lit_moe.callbacks.routing import RoutingCallback
from lit_moe.errors import check_range
from lit_moe.metrics import RouteProbabilities


class RouteProbabilityHistogram(RoutingCallback):
    """Logs `router/layer_i/route_prob` to W&B: a histogram of the chosen expert's probability.

    Args:
        bins: Equal bins over [0, 1], so that steps and runs compare.
    """

    def __init__(self, bins: int = 32) -> None:
        check_range("bins", bins, 2, 512)
        self.bins = bins

    def make_metric(self, n_layers: int, n_experts: int) -> RouteProbabilities:
        return RouteProbabilities(n_layers, self.bins)

    def wants_steps(self, trainer: Trainer) -> bool:
        return not trainer.enable_validation

    def report_usage(self, trainer: Trainer, model: Any, value: Tensor) -> None:
        edges = np.linspace(0, 1, self.bins + 1)
        record_media(
            trainer,
            lambda wandb: {
                f"router/layer_{layer}/route_prob": wandb.Histogram(np_histogram=(counts, edges))
                for layer, counts in zip(model.arch.expert_layers, value.cpu().numpy(), strict=True)
            },
        )
