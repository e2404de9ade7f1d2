"""The LightningModules, how they are optimised and sampled, and their checkpoints."""

from lit_moe.models.base import Module
from lit_moe.models.checkpoint import load, read_checkpoint
from lit_moe.models.language import FastWeightsLM, LanguageModel, SwitchLM
from lit_moe.models.retrieval import RetrievalModel
from lit_moe.models.sampling import Sampler

__all__ = [
    "FastWeightsLM",
    "LanguageModel",
    "Module",
    "RetrievalModel",
    "Sampler",
    "SwitchLM",
    "load",
    "read_checkpoint",
]
