"""Training one model on many devices."""

from lit_moe.parallel.strategies import ExpertParallel, FullySharded, Sharded, check_strategy

__all__ = ["ExpertParallel", "FullySharded", "Sharded", "check_strategy"]
