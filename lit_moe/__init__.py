"""Switch and fast-weights transformers for PyTorch Lightning."""

# Lazy, so that `lit_moe.ops` and `lit_moe.nn` never import Lightning.
lazy from lit_moe.data import TextDataModule
lazy from lit_moe.models import FastWeightsLM, SwitchLM, load

__version__ = "0.1.0"
__all__ = ["FastWeightsLM", "SwitchLM", "TextDataModule", "load"]
