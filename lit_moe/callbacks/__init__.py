"""One small callback for each thing that is recorded. All work in a plain Trainer, with any logger or none."""

from lit_moe.callbacks.checkpoints import Checkpoints
from lit_moe.callbacks.expert_load import ExpertLoad
from lit_moe.callbacks.load_map import LoadMap
from lit_moe.callbacks.parameters import ParameterCount
from lit_moe.callbacks.perplexity import Perplexity
from lit_moe.callbacks.progress import Progress
from lit_moe.callbacks.route_history import RouteHistory
from lit_moe.callbacks.route_probability import RouteProbabilityHistogram
from lit_moe.callbacks.router_view import RouterViewLogger
from lit_moe.callbacks.samples import TextSamples
from lit_moe.callbacks.throughput import Throughput
from lit_moe.callbacks.traffic import Traffic

__all__ = [
    "Checkpoints",
    "ExpertLoad",
    "LoadMap",
    "ParameterCount",
    "Perplexity",
    "Progress",
    "RouteHistory",
    "RouteProbabilityHistogram",
    "RouterViewLogger",
    "TextSamples",
    "Throughput",
    "Traffic",
]
