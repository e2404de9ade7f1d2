"""torchmetrics for language models and routers. Each sums over batches and ranks before it divides."""

from lit_moe.metrics.language import LanguageScore
from lit_moe.metrics.routing import RouteProbabilities, RouterStatistics

__all__ = ["LanguageScore", "RouteProbabilities", "RouterStatistics"]
