"""What a model's routers do with a probe's text."""

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from lit_moe.analysis.plots import Analysis, bars, heat, lines, tidy
from lit_moe.analysis.probe import Probe, labels
from lit_moe.errors import UserError, check_range
from lit_moe.metrics import RouteProbabilities


def _first_choices(probe: Probe) -> Tensor:
    return probe.gather("choice")[..., 0]


def _shares(probe: Probe) -> Tensor:
    """Return each expert's share of first choices, `[layers, experts]`."""
    loads = [torch.stack([routing.load for routing in batch.values()]) for batch in probe.routings]
    return torch.stack(loads).sum(dim=0).cpu() / probe.inputs.numel()


def dead_experts(probe: Probe, threshold: float = 0.1) -> Analysis:
    """Each expert's `share` of first choices; it is `dead` below `threshold` times an even share."""
    share, arch = _shares(probe), probe.model.arch
    dead = share < threshold / arch.n_experts

    def draw(figure: Figure, table: pd.DataFrame) -> None:
        heat("expert", "layer", "share", vmax=max(share.max(), 2 / arch.n_experts))(figure, table)
        layer, expert = dead.nonzero().T
        figure.axes[0].plot(expert - 0.41 * (arch.n_experts <= 8), layer, "kx", markersize=4)

    table = tidy({"layer": arch.expert_layers, "expert": range(arch.n_experts)}, share=share, dead=dead)
    caption = f"{dead.sum()} of {dead.numel()} experts are dead (×): first choice for under {threshold:.0%} of an even"
    return Analysis("Load and dead experts", f"{caption} share of {probe.inputs.numel():,} tokens.", table, draw)


def route_probabilities(probe: Probe, bins: int = 32) -> Analysis:
    """A histogram of the first choice's `probability` in each layer, in equal bins named by their centres."""
    routings, arch = probe.routings, probe.model.arch
    histogram = RouteProbabilities(len(arch.expert_layers), bins).to(probe.model.device)
    for batch in routings:
        histogram.update(batch.values(), torch.ones_like(batch[arch.expert_layers[0]].overflow[:, 0]))
    index = {"layer": arch.expert_layers, "probability": [(place + 0.5) / bins for place in range(bins)]}
    table = tidy(index, share=histogram.counts.cpu() / probe.inputs.numel())
    caption = f"A router with no preference gives its first choice {1 / arch.n_experts:.3g}, and a certain one gives 1."
    draw = lines("probability", "share", "layer", xlim=(0, 1), drawstyle="steps-mid")
    return Analysis("How sure the routers are", caption, table, draw)


def specialisation(probe: Probe, n_tokens: int = 40) -> Analysis:
    """For the commonest tokens x, N(x → expert) / N(x), as in OLMoE (arXiv 2409.02060)."""
    choices, arch, inputs = _first_choices(probe).flatten(1), probe.model.arch, probe.inputs.flatten()
    seen, counts = inputs.unique(return_counts=True)
    common = seen[counts.argsort(descending=True, stable=True)[:n_tokens]].sort().values
    is_token = (inputs[:, None] == common).float()
    taken = torch.stack([torch.zeros(arch.n_experts, len(common)).index_add(0, row, is_token) for row in choices])
    names = labels(probe.model, common)
    index = {"layer": arch.expert_layers, "expert": range(arch.n_experts), "token": common.tolist()}
    table = tidy(index, share=taken / is_token.sum(dim=0), count=taken.long())
    table["text"] = table["token"].map(dict(zip(common.tolist(), names, strict=True)))
    caption = "Where each common token goes first; a column sums to 1. One dark cell: its context hardly matters."
    draw = heat("token", "expert", "share", "layer", names, vmax=1)
    return Analysis("Which tokens each expert takes", caption, table, draw)


def repetition(probe: Probe) -> Analysis:
    """The share of neighbouring tokens with the same first expert, beside `chance`, Σ share² (arXiv 2401.04088)."""
    choices = _first_choices(probe)
    observed = (choices[..., 1:] == choices[..., :-1]).float().mean(dim=(1, 2))
    table = tidy({"layer": probe.model.arch.expert_layers}, observed=observed, chance=_shares(probe).square().sum(1))
    caption = "How often a token has the expert of the one before. Chance is for shuffled tokens with the same loads."
    return Analysis("Repetition", caption, table, bars("layer", ["observed", "chance"], "share of neighbouring pairs"))


def traffic(probe: Probe, n_devices: int | None = None) -> Analysis:
    """The tokens that each device would send each other under expert parallelism, summed over layers.

    Windows are dealt to the devices in turn, and each device holds a block of experts. By default there are as many
    devices as divide the experts, up to 8.
    """
    expert, arch = probe.gather("expert"), probe.model.arch
    if n_devices is None:
        n_devices = max(n for n in range(1, 9) if arch.n_experts % n == 0)
    check_range("n_devices", n_devices, 1, arch.n_experts)
    if arch.n_experts % n_devices:
        raise UserError(f"n_devices must divide the {arch.n_experts} experts; got {n_devices}.")
    source = torch.arange(expert.shape[1])[:, None, None] % n_devices
    pair = source * n_devices + expert // (arch.n_experts // n_devices)
    sent = pair[expert >= 0].bincount(minlength=n_devices**2).view(n_devices, n_devices)
    table = tidy({"source": range(n_devices), "target": range(n_devices)}, tokens=sent, share=sent / sent.sum())
    caption = f"{1 - sent.trace() / sent.sum():.0%} of routed tokens would leave their device, each as"
    caption += f" {arch.d_model} numbers out and as many back."
    draw = heat("target", "source", "share", vmax=max(table["share"].max(), 2 / n_devices**2))
    return Analysis(f"All-to-all traffic on {n_devices} devices", caption, table, draw)
