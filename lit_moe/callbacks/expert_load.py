"""How evenly the experts are used."""

from typing import Any

from lightning import Trainer
from torch import Tensor

from lit_moe.callbacks.routing import RoutingCallback
from lit_moe.metrics import RouterStatistics


class ExpertLoad(RoutingCallback):
    """Logs `router/layer_i/load/expert_j` and, in training, each layer's `dropped`, `max_violation` and `entropy`.

    Under the `pad` policy it also logs `padding`, the share of the buffers' slots that is wasted, and under loss-free
    balancing `bias_range`, the highest selection bias less the lowest.
    """

    def make_metric(self, n_layers: int, n_experts: int) -> RouterStatistics:
        return RouterStatistics(n_layers, n_experts)

    def report_step(self, trainer: Trainer, model: Any, value: dict[str, Tensor]) -> None:
        names = ["dropped", "max_violation", "entropy"] + ["padding"] * (model.arch.overflow == "pad")
        model.record(
            {
                f"router/layer_{layer}/{name}": number
                for name in names
                for layer, number in zip(model.arch.expert_layers, value[name].reshape(-1).tolist(), strict=True)
            }
        )
        if model.arch.bias_rate:
            biases = {layer: switch.bias for layer, switch in model.net.switches.items()}
            model.record({f"router/layer_{i}/bias_range": float(b.max() - b.min()) for i, b in biases.items()})

    def report_usage(self, trainer: Trainer, model: Any, value: dict[str, Tensor]) -> None:
        load = value["load"].reshape(-1, model.arch.n_experts)  # torchmetrics squeezes a lone value.
        model.record(
            {
                f"router/layer_{layer}/load/expert_{expert}": share
                for layer, shares in zip(model.arch.expert_layers, load.tolist(), strict=True)
                for expert, share in enumerate(shares)
            }
        )
