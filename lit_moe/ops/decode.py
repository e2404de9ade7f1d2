"""Compiled loops for one token of each row, where a torch call costs more than its arithmetic.

The layers in `lit_moe.nn` are their reference. Arrays are float32 and batch first; states change in place. A branch
adds its output to one row of the residual stream `x`, and `threads.launch` shares the rows among torch's threads.
"""

import math

import numpy as np
from numba import njit
from numpy import float32, ndarray

from lit_moe.ops.fast_weights.feature_maps import EPS
from lit_moe.ops.team import on_team

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
kernel = njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
ACTIVATIONS = ("relu", "gelu", "swiglu")


@kernel
def _dot(a: ndarray, b: ndarray) -> float32:
    total = float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def _add(into: ndarray, scale: float | float32, row: ndarray) -> None:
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
def _linear(x: ndarray, weight: ndarray) -> ndarray:
    y = np.empty(len(weight), float32)
    _match(y, weight, x)
    return y


@kernel
def _branch_input(row: int, x: ndarray, gain: ndarray, taps: ndarray, past: ndarray) -> ndarray:
    """Return the layer norm of `x[row]`, convolved with the inputs before it, `[batch, taps - 1, d_model]`."""
    y, newer = np.zeros_like(gain), _standardize(x[row]) * gain
    for tap in range(len(taps) - 1, -1, -1):
        for i in range(len(gain)):
            y[i] += taps[tap, i] * newer[i]
        for i in range(len(gain) if tap else 0):
            newer[i], past[row, tap - 1, i] = past[row, tap - 1, i], newer[i]
    return y


@kernel
def _attend(row: int, x: ndarray, norm: tuple, layer: tuple, now: int) -> None:
    """Softmax attention. The cache is a ring, `[batch, 2, heads, window, d_head]`, and this is its token `now`.

    `late` holds the induction heads' keys of the token before, `[batch, induction_heads, d_head]`.
    """
    project, out, slopes, cache, late = layer
    _, _, heads, window, d_head = cache.shape
    z, y = _branch_input(row, x, *norm), np.zeros((heads, d_head), float32)
    qkv = _linear(z, project).reshape(3, heads, d_head)
    distance = ((now - np.arange(min(now + 1, window))) % window).astype(float32)
    scores = np.empty_like(distance)
    for head in range(heads):
        keys, values = cache[row, 0, head], cache[row, 1, head]
        key, lagging = qkv[1, head], head - heads + late.shape[1]
        for i in range(d_head):
            if lagging >= 0:
                key[i], late[row, lagging, i] = late[row, lagging, i], key[i]
            keys[now % window, i], values[now % window, i] = key[i], qkv[2, head, i]
        _match(scores, keys, qkv[0, head] * float32(d_head**-0.5))
        _add(scores, -slopes[head], distance)
        weights = np.exp(scores - scores.max())
        _blend(y[head], weights / weights.sum(), values)
    _add(x[row], float32(1), _linear(y.ravel(), out))


@kernel
def _dpfp(x: ndarray, features: int) -> ndarray:
    halves, phi = np.maximum(np.concatenate((x, -x)), float32(0)), np.empty(features, float32)
    for shift in range(features // len(halves)):
        for i in range(len(halves)):
            phi[shift * len(halves) + i] = halves[i] * halves[i - shift - 1]
    return phi / float32(phi.sum() + EPS)


@kernel
def _recall(row: int, x: ndarray, norm: tuple, layer: tuple, head_norm: bool) -> None:
    """DPFP and the delta rule, on the state `[batch, heads, features, d_head]`."""
    project, out, strength, state = layer
    _, heads, features, d_head = state.shape
    z, y = _branch_input(row, x, *norm), np.zeros((heads, d_head), float32)
    qkv = _linear(z, project).reshape(3, heads, d_head)
    for head in range(heads):
        memory, error, read = state[row, head], qkv[2, head], y[head]
        query, key = _dpfp(qkv[0, head], features), _dpfp(qkv[1, head], features)
        beta, touched = 1 / (1 + math.exp(-_dot(z, strength[head]))), np.flatnonzero(key)
        for feature in touched:
            _add(error, -key[feature], memory[feature])
        for feature in touched:
            _add(memory[feature], beta * key[feature], error)
        for feature in np.flatnonzero(query):
            _add(read, query[feature], memory[feature])
        if head_norm:
            for i, value in enumerate(_standardize(read)):
                read[i] = value
    _add(x[row], float32(1), _linear(y.ravel(), out))


@kernel
def _feed_forward(row: int, x: ndarray, norm: tuple, layer: tuple, activation: int) -> None:
    """Top-1 Switch. A dense layer is the case of one expert, whose probability is 1."""
    router, up, down = layer
    z, d_ff = _branch_input(row, x, *norm), down.shape[2]
    logits = _linear(z, router)
    expert = logits.argmax()
    hidden = _linear(z, up[expert])
    for i in range(d_ff):
        if activation == 0:
            hidden[i] = max(hidden[i], float32(0))
        elif activation == 1:
            hidden[i] *= (1 + math.erf(hidden[i] / math.sqrt(2))) / 2
        else:
            hidden[i] *= hidden[d_ff + i] / (1 + math.exp(-hidden[i]))
    _add(x[row], 1 / np.exp(logits - logits[expert]).sum(), _linear(hidden[:d_ff], down[expert]))


@kernel
def _predict(row: int, x: ndarray, norm: tuple, head: ndarray, logits: ndarray) -> None:
    _match(logits[row], head, _branch_input(row, x, *norm))


# Each has an entry of its own, because numba cannot cache a function that is given another.
@kernel
def attend(openmp: int, threads: int, job: tuple) -> None:
    on_team(openmp, threads, _attend, job)  # type: ignore[call-arg]


@kernel
def recall(openmp: int, threads: int, job: tuple) -> None:
    on_team(openmp, threads, _recall, job)  # type: ignore[call-arg]


@kernel
def feed_forward(openmp: int, threads: int, job: tuple) -> None:
    on_team(openmp, threads, _feed_forward, job)  # type: ignore[call-arg]


@kernel
def predict(openmp: int, threads: int, job: tuple) -> None:
    on_team(openmp, threads, _predict, job)  # type: ignore[call-arg]
