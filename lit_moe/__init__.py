"""Switch and fast-weights transformers for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_moe.data import TextDataModule
    from lit_moe.models import FastWeightsLM, SwitchLM, load

__version__ = "0.1.0"
__all__ = ["FastWeightsLM", "SwitchLM", "TextDataModule", "load"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `lit_moe.ops` and `lit_moe.nn` never import Lightning.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lit_moe.data" if name == "TextDataModule" else "lit_moe.models"), name)
