"""Muon, AdamW and SGD as one optimizer, for stacked experts and for sharded weights."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lit_moe.models.recipe import Recipe
from lit_moe.nn import Transformer
from lit_moe.parallel.shards import is_sharded, local, split_like, whole

HIDDEN_MATRICES = ("qkv.weight", "out.weight", "up.weight", "down.weight", "experts.up", "experts.down")
TABLES = ("embedding.weight", "convolution.weight")  # Entries of order 1, which need larger steps.


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each of `[matrices, rows, columns]` close to 1, by Newton-Schulz iteration.

    The coefficients are those of Muon (Jordan et al., 2024).
    """
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    tall = x.shape[1] > x.shape[2]  # Work with the smaller Gram matrix, without copying a transpose.
    for _ in range(steps):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, x, factor, beta=3.4445) if tall else torch.baddbmm(x, factor, x, beta=3.4445)
    return x


class Optimizer(torch.optim.Optimizer):
    """Updates a transformer as `recipe` says. A checkpoint restores its state, never its settings.

    Args:
        net: The transformer.
        recipe: The settings.
        dtype: The type in which Muon orthogonalises.
    """

    def __init__(self, net: Transformer, recipe: Recipe, dtype: torch.dtype = torch.float32) -> None:
        self.recipe, self.dtype = recipe, dtype
        groups: dict[str, list[Tensor]] = {"hidden": [], "embedding": [], "rest": []}
        for name, parameter in net.named_parameters():
            group = "hidden" if name.endswith(HIDDEN_MATRICES) else "embedding" if name.endswith(TABLES) else "rest"
            groups[group].append(parameter)
        muon = recipe.optimizer == "muon"
        ratios = {"embedding": recipe.embedding_lr_ratio, "rest": recipe.adam_lr_ratio} if muon else {}
        settings = [
            {
                "name": name,
                "params": parameters,
                "rule": "adamw" if name in ratios else recipe.optimizer,
                "lr_ratio": ratios.get(name, 1.0),
                "weight_decay": recipe.weight_decay if name == "hidden" else 0.0,
            }
            for name, parameters in groups.items()
        ]
        super().__init__(settings, {})
        self.set_rate(recipe.peak_lr)

    def set_rate(self, lr: float) -> None:
        """Set the learning rate of the next step."""
        for group in self.param_groups:
            group["lr"] = lr * group["lr_ratio"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        rules = {"muon": self._muon, "adamw": self._adamw, "sgd": self._sgd}
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                rules[group["rule"]](parameters, group["lr"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def average(self, step: int, adopt: bool) -> None:
        """Move the average towards the weights after `step`; with `adopt`, put it in their place."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        share = max(1 - self.recipe.average_decay, 1 / step) if "average" in self.state[parameters[0]] else 1.0
        weights, averages = [local(parameter) for parameter in parameters], self._buffers(parameters, "average")
        torch._foreach_lerp_(averages, weights, share)
        if adopt:
            torch._foreach_copy_(weights, averages)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.state.clear()
        for index, state in state_dict["state"].items():
            parameter = parameters[index]
            self.state[parameter] = {
                name: (split_like(value, parameter) if value.ndim else value).to(parameter.device, copy=True)
                for name, value in state.items()
            }

    def _buffers(self, parameters: list[Tensor], name: str, scalar: bool = False) -> list[Tensor]:
        """Return this rank's part of each parameter's state called `name`, which starts at zero."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                zeros = torch.zeros((), device=parameter.device) if scalar else torch.zeros_like(parameter)
                self.state[parameter][name] = zeros
        return [local(self.state[parameter][name]) for parameter in parameters]

    def _adamw(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        adamw(
            [local(parameter) for parameter in parameters],
            [local(parameter.grad) for parameter in parameters],
            self._buffers(parameters, "exp_avg"),
            self._buffers(parameters, "exp_avg_sq"),
            [],
            self._buffers(parameters, "step", scalar=True),
            fused=True,
            amsgrad=False,
            beta1=self.recipe.beta1,
            beta2=self.recipe.beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _sgd(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        weights, velocities = [local(parameter) for parameter in parameters], self._buffers(parameters, "momentum")
        torch._foreach_mul_(velocities, self.recipe.momentum)
        torch._foreach_add_(velocities, [local(parameter.grad) for parameter in parameters])
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, velocities, alpha=-lr)

    def _muon(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        grads, means = [local(parameter.grad) for parameter in parameters], self._buffers(parameters, "momentum")
        torch._foreach_lerp_(means, grads, 1 - self.recipe.momentum)
        torch._foreach_lerp_(grads, means, self.recipe.momentum)  # Nesterov's look-ahead.
        if weight_decay:
            torch._foreach_mul_([local(parameter) for parameter in parameters], 1 - lr * weight_decay)

        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            # Stacked experts are split between matrices, but FSDP cuts through a lone one, which must be joined.
            cut = len(shape) == 2 and is_sharded(alike[0])
            grads = [whole(parameter.grad) if cut else local(parameter.grad) for parameter in alike]
            batch = torch.stack([grad.to(self.dtype) for grad in grads])
            updates = orthogonalize(batch.flatten(0, -3), self.recipe.muon_steps).to(grads[0].dtype).view_as(batch)
            parts = [local(split_like(update, alike[0])) if cut else update for update in updates]
            scale = max(1, shape[-2] / shape[-1]) ** 0.5
            torch._foreach_add_([local(parameter) for parameter in alike], parts, alpha=-lr * scale)
