"""Looking inside runs and models. Each analysis returns an `Analysis`: a pandas `table`, and a `plot()` over it."""

from importlib import import_module
from typing import Any

_MODULES = {
    "plots": ["Analysis"],
    "probe": ["Probe"],
    "view": ["RouterView"],
    "runs": ["Run", "compare", "curves", "load_history", "saturation"],
    "routing": ["dead_experts", "repetition", "route_probabilities", "specialisation", "traffic"],
    "losses": ["ablation", "capacity_loss", "cost", "drops_by_position", "loss_by_position"],
    "memory": ["implicit_attention", "state_norm", "write_strength"],
    "reports": ["report"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that training and the router view never import pandas or matplotlib.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
