"""Training one model on many devices."""

from lit_moe.parallel.rendezvous import private_rendezvous
from lit_moe.parallel.scheduling import prepare_threads
from lit_moe.parallel.strategies import DataParallel, ExpertParallel, FullySharded, Sharded, check_strategy

__all__ = [
    "DataParallel",
    "ExpertParallel",
    "FullySharded",
    "Sharded",
    "check_strategy",
    "prepare_threads",
    "private_rendezvous",
]
