"""Looking inside runs and models. Each analysis returns an `Analysis`: a pandas `table`, and a `plot()` over it."""

# Lazy, so that training and the router view never import pandas or matplotlib.
lazy from lit_moe.analysis.losses import ablation, capacity_loss, cost, drops_by_position, loss_by_position
lazy from lit_moe.analysis.memory import implicit_attention, state_norm, write_strength
lazy from lit_moe.analysis.plots import Analysis
lazy from lit_moe.analysis.probe import Probe
lazy from lit_moe.analysis.reports import report
lazy from lit_moe.analysis.routing import dead_experts, repetition, route_probabilities, specialisation, traffic
lazy from lit_moe.analysis.runs import Run, compare, curves, load_history, saturation
lazy from lit_moe.analysis.view import RouterView

__all__ = [
    "Analysis",
    "Probe",
    "RouterView",
    "Run",
    "ablation",
    "capacity_loss",
    "compare",
    "cost",
    "curves",
    "dead_experts",
    "drops_by_position",
    "implicit_attention",
    "load_history",
    "loss_by_position",
    "repetition",
    "report",
    "route_probabilities",
    "saturation",
    "specialisation",
    "state_norm",
    "traffic",
    "write_strength",
]
