"""Checking the data modules' arguments and turning them into plain values."""

import math
import os
from typing import Any

import numpy as np

from lit_moe.data.corpus import BUILT_IN
from lit_moe.errors import UserError, check_range


def absolute(path: str | os.PathLike[str]) -> str:
    """Return a path that means the same from any working folder."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def plain_sources(name: str, sources: Any) -> str | list[str]:
    """Return a corpus argument as names and absolute paths."""
    several = isinstance(sources, list | tuple)
    items = sources if several else [sources]
    if not items or not all(item and isinstance(item, str | os.PathLike) for item in items):
        raise UserError(f"{name} must be {', '.join(BUILT_IN)}, a path or a list of paths; got {sources!r}.")
    plain = [item if item in BUILT_IN else absolute(item) for item in items]
    return plain if several else plain[0]


def check_integer(name: str, value: int, low: int, high: float = math.inf) -> int:
    """Return a whole number in `[low, high]`, and refuse anything else."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise UserError(f"{name} must be a whole number; got {value!r}.")
    check_range(name, value, low, high)
    return int(value)


def check_seed(seed: int | None) -> int | None:
    """Return None or a seed that fits in 64 bits."""
    return None if seed is None else check_integer("seed", seed, 0, 2**64 - 1)


def global_seed() -> int:
    """Return the seed that `seed_everything` set, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
