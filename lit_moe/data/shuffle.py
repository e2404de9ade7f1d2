"""Random orders that are computed, not stored: any place in them costs the same."""

import math

import numpy as np


def mix(x: np.ndarray) -> np.ndarray:
    """Hash uint64 values, with the output function of SplitMix64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def shuffle(index: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """Return where each `index` lands in the permutation of `range(size)` that its `key` picks. All are uint64."""
    # A Feistel network permutes a square of side × side. What lands past `size` goes through again.
    side = math.isqrt(size - 1) + 1
    left, right = np.divmod(index, side)
    for turn in range(4):
        left, right = right, (left + mix(key + right * 4 + turn) % side) % side
    index = left * side + right
    if (outside := index >= size).any():
        index[outside] = shuffle(index[outside], size, key[outside])
    return index
