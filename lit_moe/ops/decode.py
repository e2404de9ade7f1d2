"""Compiled loops for one token of each row, where a torch call costs more than its arithmetic.

The layers in `lit_moe.nn` are their reference. Arrays are float32 and batch first; states change in place.
"""

import math

import numpy as np
from numba import njit
from numpy import float32, ndarray

from lit_moe.ops.fast_weights.feature_maps import EPS

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
kernel = njit(cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
ACTIVATIONS = ("relu", "gelu", "swiglu")


@kernel
def _dot(a: ndarray, b: ndarray) -> float32:
    total = float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def _add(into: ndarray, scale: float, row: ndarray) -> None:
    for i in range(len(into)):
        into[i] += float32(scale) * row[i]


@kernel
def _match(into: ndarray, matrix: ndarray, x: ndarray) -> None:
    """Set `into` to `matrix[: len(into)] @ x`. Rows are short, so four of them share each loop."""
    fours = len(into) // 4 * 4
    for row in range(0, fours, 4):
        a = b = c = d = float32(0)
        for i in range(len(x)):
            a += matrix[row, i] * x[i]
            b += matrix[row + 1, i] * x[i]
            c += matrix[row + 2, i] * x[i]
            d += matrix[row + 3, i] * x[i]
        into[row], into[row + 1], into[row + 2], into[row + 3] = a, b, c, d
    for row in range(fours, len(into)):
        into[row] = _dot(matrix[row], x)


@kernel
def _blend(into: ndarray, weights: ndarray, matrix: ndarray) -> None:
    """Add `weights @ matrix[: len(weights)]` to `into`, likewise four rows at a time."""
    fours = len(weights) // 4 * 4
    for row in range(0, fours, 4):
        a, b, c, d = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for i in range(len(into)):
            into[i] += a * matrix[row, i] + b * matrix[row + 1, i] + c * matrix[row + 2, i] + d * matrix[row + 3, i]
    for row in range(fours, len(weights)):
        _add(into, weights[row], matrix[row])


@kernel
def _standardize(x: ndarray) -> ndarray:
    centred = x - x.sum() / float32(len(x))
    return centred / float32(math.sqrt(_dot(centred, centred) / len(x) + 1e-5))


@kernel
def linear(x: ndarray, weight: ndarray) -> ndarray:
    """Return `x @ weight.T`."""
    y = np.empty((len(x), len(weight)), float32)
    for out in range(len(weight)):
        for row in range(len(x)):
            y[row, out] = _dot(x[row], weight[out])
    return y


@kernel
def branch_input(x: ndarray, gain: ndarray, taps: ndarray, past: ndarray) -> ndarray:
    """Return the layer norm of `x`, convolved with the inputs before it, `[batch, taps - 1, d_model]`."""
    y = np.zeros_like(x)
    for row in range(len(x)):
        newer = _standardize(x[row]) * gain
        for tap in range(len(taps) - 1, -1, -1):
            for i in range(len(gain)):
                y[row, i] += taps[tap, i] * newer[i]
            for i in range(len(gain) if tap else 0):
                newer[i], past[row, tap - 1, i] = past[row, tap - 1, i], newer[i]
    return y


@kernel
def attend(qkv: ndarray, slopes: ndarray, cache: ndarray, late: ndarray, now: int) -> ndarray:
    """Softmax attention. The cache is a ring, `[batch, 2, heads, window, d_head]`, and this is its token `now`.

    `late` holds the induction heads' keys of the token before, `[batch, induction_heads, d_head]`.
    """
    batch, _, heads, window, d_head = cache.shape
    qkv, y = qkv.reshape(batch, 3, heads, d_head), np.zeros((batch, heads, d_head), float32)
    distance = ((now - np.arange(min(now + 1, window))) % window).astype(float32)
    scores = np.empty_like(distance)
    for row in range(batch):
        for head in range(heads):
            keys, values = cache[row, 0, head], cache[row, 1, head]
            key, lagging = qkv[row, 1, head], head - heads + late.shape[1]
            for i in range(d_head):
                if lagging >= 0:
                    key[i], late[row, lagging, i] = late[row, lagging, i], key[i]
                keys[now % window, i], values[now % window, i] = key[i], qkv[row, 2, head, i]
            _match(scores, keys, qkv[row, 0, head] * float32(d_head**-0.5))
            _add(scores, -slopes[head], distance)
            weights = np.exp(scores - scores.max())
            _blend(y[row, head], weights / weights.sum(), values)
    return y.reshape(batch, heads * d_head)


@kernel
def _dpfp(x: ndarray, features: int) -> ndarray:
    halves, phi = np.maximum(np.concatenate((x, -x)), float32(0)), np.empty(features, float32)
    for shift in range(features // len(halves)):
        for i in range(len(halves)):
            phi[shift * len(halves) + i] = halves[i] * halves[i - shift - 1]
    return phi / float32(phi.sum() + EPS)


@kernel
def recall(qkv: ndarray, beta_logits: ndarray, state: ndarray, head_norm: bool) -> ndarray:
    """DPFP and the delta rule, on the state `[batch, heads, features, d_head]`."""
    batch, heads, features, d_head = state.shape
    qkv, y = qkv.reshape(batch, 3, heads, d_head), np.zeros((batch, heads, d_head), float32)
    for row in range(batch):
        for head in range(heads):
            memory, error, read = state[row, head], qkv[row, 2, head], y[row, head]
            query, key = _dpfp(qkv[row, 0, head], features), _dpfp(qkv[row, 1, head], features)
            beta, touched = 1 / (1 + math.exp(-beta_logits[row, head])), np.flatnonzero(key)
            for feature in touched:
                _add(error, -key[feature], memory[feature])
            for feature in touched:
                _add(memory[feature], beta * key[feature], error)
            for feature in np.flatnonzero(query):
                _add(read, query[feature], memory[feature])
            if head_norm:
                for i, value in enumerate(_standardize(read)):
                    read[i] = value
    return y.reshape(batch, heads * d_head)


@kernel
def feed_forward(x: ndarray, router: ndarray, up: ndarray, down: ndarray, activation: int) -> ndarray:
    """Top-1 Switch. A dense layer is the case of one expert, whose probability is 1."""
    y, logits, d_ff = np.zeros_like(x), linear(x, router), down.shape[2]
    for row in range(len(x)):
        expert = logits[row].argmax()
        hidden = linear(x[row : row + 1], up[expert])[0]
        for i in range(d_ff):
            if activation == 0:
                hidden[i] = max(hidden[i], float32(0))
            elif activation == 1:
                hidden[i] *= (1 + math.erf(hidden[i] / math.sqrt(2))) / 2
            else:
                hidden[i] *= hidden[d_ff + i] / (1 + math.exp(-hidden[i]))
        gate = 1 / np.exp(logits[row] - logits[row, expert]).sum()
        _add(y[row], gate, linear(hidden[:d_ff].reshape(1, d_ff), down[expert])[0])
    return y
