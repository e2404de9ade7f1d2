"""What a model costs, and what it loses when something is taken from it: capacity, an expert, or context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lit_moe.analysis.plots import Analysis, bars, heat, lines, tidy
from lit_moe.analysis.probe import Probe, require_experts, spread
from lit_moe.errors import UserError, check_positive, check_range
from lit_moe.models import LanguageModel


@contextmanager
def _capped(model: LanguageModel, factor: float | None, overflow: str) -> Iterator[None]:
    """Evaluate for a while at this capacity, or with None keep every token."""
    require_experts(model)
    if factor is not None:
        check_positive("capacity_factor", factor)
    saved = {switch: (switch.eval_capacity_factor, switch.overflow) for switch in model.net.switches.values()}
    try:
        for switch in saved:
            switch.eval_capacity_factor, switch.overflow = factor, overflow
        yield
    finally:
        for switch, settings in saved.items():
            switch.eval_capacity_factor, switch.overflow = settings


def capacity_loss(probe: Probe, factors: Sequence[float] = (0.5, 0.75, 1.0, 1.25, 2.0)) -> Analysis:
    """The `loss` at each `capacity_factor` and `overflow` policy. The whole model runs again for each."""

    def loss(overflow: str, factor: float | None) -> float:
        with _capped(probe.model, factor, overflow):
            return probe.losses().mean().item()

    index: Any = {"overflow": ("drop", "reroute"), "capacity_factor": factors}
    table, kept = tidy(index, loss=[loss(*setting) for setting in product(*index.values())]), loss("none", None)
    table["loss_increase"] = table["loss"] - kept
    caption = f"The same weights, in batches of {probe.inputs[: probe.batch_size].numel():,} tokens."
    caption += " Later layers see what earlier ones drop or move."
    draw = lines("capacity_factor", "loss", "overflow", level=("all kept", kept))
    return Analysis("Loss against capacity", caption, table, draw)


def drops_by_position(probe: Probe, capacity_factor: float = 1.0) -> Analysis:
    """The share `dropped` at each place in the window, as in OpenMoE (arXiv 2402.01739)."""
    with _capped(probe.model, capacity_factor, "drop"):
        expert = Probe(probe.model, probe.tokens, probe.inputs.numel(), probe.batch_size).gather("expert")
    index = {"layer": probe.model.arch.expert_layers, "position": range(expert.shape[2])}
    table = tidy(index, dropped=(expert < 0).float().mean(dim=(1, 3)))
    caption = f"At capacity factor {capacity_factor:g}. Slots go to the earliest positions, so the last ones pay."
    draw = lines("position", "dropped", "layer", xlabel="position in the window")
    return Analysis("Drops by position", caption, table, draw)


def ablation(probe: Probe) -> Analysis:
    """The `loss_increase` when one expert returns zero, so that its tokens go on through the residual alone."""
    require_experts(probe.model)

    def silence(removed: int, experts: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output.masked_fill(inputs[1].reshape(-1, 1) == removed, 0)

    arch, whole, increases = probe.model.arch, probe.losses(), []
    for switch, expert in product(probe.model.net.switches.values(), range(arch.n_experts)):
        with switch.experts.register_forward_hook(partial(silence, expert)):
            increases.append(torch.stack(torch.std_mean(probe.losses() - whole)))
    deviation, mean = torch.stack(increases).T
    index = {"layer": arch.expert_layers, "expert": range(arch.n_experts)}
    table = tidy(index, loss_increase=mean, standard_error=deviation / whole.numel() ** 0.5)
    caption = f"One expert at a time returns zero, on {whole.numel():,} tokens."
    caption += f" A cell's standard error is about {table['standard_error'].mean():.4f}."
    return Analysis("Loss without each expert", caption, table, heat("expert", "layer", "loss_increase"))


def loss_by_position(probe: Probe, n_windows: int = 4) -> Analysis:
    """The `loss` along `n_windows` training windows: with all the `context`, and with it forgotten at each window."""
    check_range("n_windows", n_windows, 1, 1024)
    window, length = probe.model.window, n_windows * probe.model.window
    if len(probe.tokens) <= length:
        raise UserError(f"Loss by position needs {length + 1:,} tokens, and the text has {len(probe.tokens):,}.")
    rows = spread(probe.tokens, length + 1, 2 * probe.inputs.numel() // length)
    cut = probe.losses(rows.unfold(1, window + 1, window).flatten(0, 1)).view(len(rows), -1)
    losses = torch.stack([probe.losses(rows), cut]).mean(dim=1)
    table = tidy({"context": ("kept", "forgotten"), "position": range(length)}, loss=losses)
    width = max(1, window // 4)

    def draw(figure: Any, table: pd.DataFrame) -> None:
        binned = table.groupby(["context", table["position"].to_numpy() // width], sort=False).mean().reset_index(0)
        lines("position", "loss", "context", xlabel="position in the text")(figure, binned)
        figure.axes[0].axvspan(0, window, color="0.93", zorder=0)

    caption = f"The same {len(rows)} texts, with context kept, or forgotten every {window} tokens as in the shaded"
    return Analysis("Loss past the training window", f"{caption} training window. Means of {width}.", table, draw)


def cost(model: LanguageModel) -> Analysis:
    """Each part's parameters, `total` and `active`, and its forward FLOPs per token, with all experts and as routed."""
    parts = {"experts.": "experts", "router": "routers", ".mixer.": "mixers", ".feed_forward.": "feed-forward"}
    rows = []
    for name, weight in model.net.named_parameters():
        part = next((part for key, part in parts.items() if key in name), "the rest")
        total = weight.numel()
        active = total * model.arch.top_k // model.arch.n_experts if part == "experts" else total
        flops = 2 * (weight.ndim > 1 and name != "embedding.weight")
        rows.append(
            {"part": part, "total": total, "active": active, "flops_all": flops * total, "flops": flops * active}
        )
    table = pd.DataFrame(rows).groupby("part", as_index=False).sum()
    caption = "A token uses {active:,} of {total:,} parameters, and {flops:,} FLOPs of the {flops_all:,} that all would"
    caption = caption.format(**table.sum()) + " take: two for each weight, without the products between tokens."
    return Analysis("Parameters and FLOPs", caption, table, bars("part", ["total", "active"], "parameters"))
