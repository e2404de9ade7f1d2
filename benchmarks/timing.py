"""Fair timing on a noisy machine."""

from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch


def clock(work: Callable[[], object]) -> float:
    """Return the seconds that one call takes, its queued GPU work included."""
    start = perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return perf_counter() - start


def race(*sides: Callable[[], object], seconds: float = 1.5, rounds: int = 3, warm_up: int = 2) -> list[float]:
    """Return each side's median time. The sides take turns after `warm_up` calls, so they meet the same noise."""
    for side in sides * warm_up:
        clock(side)
    laps: list[list[float]] = []
    deadline = perf_counter() + seconds
    while len(laps) < rounds or perf_counter() < deadline:
        laps.append([clock(side) for side in sides])
    return [median(times) for times in zip(*laps, strict=True)]
