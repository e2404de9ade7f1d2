# mypy: allow-untyped-defs
"""The recurrence of every rule, forward and backward, compiled by numba once per width of value.

One head of one sequence is done at a time, so that its W, `[features, width]`, stays in cache. A token's features φ
are `(rows, values, count, norm)`: φ[rows[n]] = norm · values[n] for n below count, and no other row of W is touched.
With `nu` above 0 they are the quarter of DPFP that is not zero, made on the fly; with `nu` = 0, the input as it is.

Arrays are laid out as in `reference.scan`, and an empty one stands for None. `blocks` is a tuple with an item
for each `LANES` of the width: its length is part of its type, so the width is a constant to the compiler.
numba's cache sees changes to this file alone: after one to what it imports, delete the `__pycache__` beside it.
"""

import numpy as np
from numba import njit
from numpy import uint64  # Unsigned indices skip the check for negative ones.

from lit_moe.ops.fast_weights.feature_maps import EPS, LIMIT
from lit_moe.ops.fast_weights.vectors import (
    LANES,
    append,
    iota,
    load,
    prefetch,
    put,
    store,
    total,
    where,
    window,
    zeros,
)
from lit_moe.ops.team import on_team

# Compiled code allocates nothing, so it need not count references (NRT).
OPTIONS: dict = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
helper = njit(**OPTIONS, no_cpython_wrapper=True, forceinline=True)  # type: ignore[call-overload]
entry = njit(**OPTIONS, nogil=True, cache=True)
# A head's tokens lie too far apart for the processor to foresee, so they are fetched this many steps early.
AHEAD = 4


@entry
def forward(openmp, threads, job):
    on_team(openmp, threads, forward_part, job)


@entry
def backward(openmp, threads, job):
    on_team(openmp, threads, backward_part, job)


@helper
def sequences(part, parts, v):
    """Return one part of the (row, head) pairs, by their numbers."""
    n = v.shape[0] * v.shape[2]
    return range(n * part // parts, n * (part + 1) // parts)


@helper
def fetch(x):
    for j in range(0, len(x), LANES):
        prefetch(x, j)


@helper
def clamp(x):
    return where(x > LIMIT, LIMIT, where(x < -LIMIT, -LIMIT, x))


@helper
def expand(x, nu, rows, values):
    """Return the features of `x`, listed in `rows` and `values`."""
    d, count, one = len(x), 0, x.dtype.type(1)
    if nu == 0:
        for j in range(0, d, LANES):
            append(rows, j, iota(x) + j, iota(x) < 0)
            put(values, j, window(x, j))
        return rows, values, uint64(d), one
    sums = iota(x) * 0
    for shift in range(1, nu + 1):
        # In [x, −x], a roll by d changes the sign.
        sign, roll = (one, shift) if shift < d else (-one, shift - d)
        for j in range(0, d, LANES):
            own = clamp(window(x, j))
            product = own * clamp(window(x, j - roll) - window(x, j - roll + d)) * sign
            # A pair of one sign gives a feature: in the first half if positive, in the second if negative.
            row = iota(x) + (2 * d * (shift - 1) + j) + where(own < 0, d, iota(x) * 0)
            skip = where(iota(x) > d - 1 - j, 0, product) <= 0
            append(rows, count, row, skip)
            count = append(values, count, product, skip)
            sums = sums + where(skip, 0, product)
    return rows, values, uint64(count), one / (total(sums) + x.dtype.type(EPS))


@helper
def contract(x, nu, features, grads, shares, dx):
    """Turn `grads`, the gradient of the listed features, into `dx`, and return φ · dφ. `shares` is left all zero."""
    rows, values, count, norm = features
    d, sums = len(x), iota(x) * 0
    for n in range(0, count, LANES):
        sums = sums + window(values[:count], n) * window(grads[:count], n)
    mean = norm * total(sums)
    if nu == 0:
        for j in range(0, d, LANES):
            put(dx, j, window(grads, j))
        return mean
    # A product's derivative by either factor is the product over that factor.
    for n in range(count):
        shares[rows[n]] = (grads[n] - mean) * values[n]
    for j in range(0, d, LANES):
        sums = iota(x) * 0
        for shift in range(1, nu + 1):
            part, other = shares[2 * d * (shift - 1) : 2 * d * shift], j + (shift if shift < d else shift - d)
            # Entry j is a factor of the features at j and at j + shift, modulo d.
            sums = sums + window(part, j) + window(part, j + d)
            sums = sums + window(part, other - d) + window(part, other) + window(part, other + d)
        own = window(x, j)
        put(dx, j, where(own == 0, 0, where(own * own > LIMIT**2, 0, sums * norm / own)))
    for j in range(0, 2 * d * nu, LANES):
        put(shares, j, iota(x) * 0)
    return mean


@helper
def read(matrix, scale, features, zero):
    """Return `scale` · W φ."""
    rows, values, count, norm = features
    sums = zero
    for n in range(count):
        sums = sums + values[n] * load(matrix[rows[n]], zero)
    return scale * norm * sums


@helper
def write(matrix, features, x):
    """W ← W + x ⊗ φ."""
    rows, values, count, norm = features
    x = norm * x
    for n in range(count):
        store(matrix[rows[n]], load(matrix[rows[n]], x) + values[n] * x)


@helper
def match_and_write(matrix, features, probe, grads, x):
    """Add each listed row's product with `probe` to `grads`, then `write`, in one pass over the rows."""
    rows, values, count, norm = features
    x = norm * x
    for n in range(count):
        row = load(matrix[rows[n]], x)
        grads[n] += total(row * probe)
        store(matrix[rows[n]], row + values[n] * x)


@helper
def assign(matrix, scale, source, zero):
    """Set `matrix` to `scale · source`, or to zero if `source` is empty."""
    for row in range(len(matrix)):
        store(matrix[row], scale * load(source[row], zero) if len(source) else zero)


@helper
def fade(matrix, scale, log_decay, zero):
    """Decay W = `scale · matrix` and return the new scale. The rows are touched only when that grows small."""
    scale *= np.exp(log_decay)
    if scale >= 1e-6:
        return scale
    assign(matrix, scale, matrix, zero)
    return matrix.dtype.type(1)


@helper
def forward_part(part, blocks, nu, inputs, outputs, scratch):
    """Fill `outputs`. `errors` keeps each v − W φ(k) for the backward pass."""
    q, k, v, beta, log_decay, state = inputs
    y, final, errors = outputs
    rows, values = scratch[0][part], scratch[1][part]
    zero, one = zeros(v, blocks), v.dtype.type(1)
    for sequence in sequences(part, len(scratch[0]), v):
        b, h = uint64(sequence // v.shape[2]), uint64(sequence % v.shape[2])
        matrix, scale = final[b, h], one
        assign(matrix, one, state[b, h], zero)
        for t in range(v.shape[1]):
            for x in q, k, v, y:
                fetch(x[b, t + AHEAD, h])
            key = expand(k[b, t, h], nu, rows[0], values[0])
            query = expand(q[b, t, h], nu, rows[1], values[1])
            if len(log_decay):
                scale = fade(matrix, scale, log_decay[b, t, h], zero)
            error, strength = load(v[b, t, h], zero), one
            if len(beta):
                error, strength = error - read(matrix, scale, key, zero), beta[b, t, h]
            store(errors[b, h, t], error)
            write(matrix, key, strength / scale * error)
            store(y[b, t, h], read(matrix, scale, query, zero))
        if len(log_decay):
            assign(matrix, scale, matrix, zero)


@helper
def backward_part(part, blocks, nu, inputs, upstream, gradients, scratch):
    """Fill `gradients` in two sweeps, which neither keep past states nor undo writes (unstable with a decay)."""
    q, k, v, beta, log_decay, state = inputs
    errors, dy, dfinal = upstream
    dq, dk, dv, dbeta, dlog_decay, dstate = gradients
    rows, values, matrix, shares = scratch[0][part], scratch[1][part], scratch[2][part], scratch[3][part]
    key_grads, query_grads = scratch[4][part], scratch[4][part, -1]
    zero, one = zeros(v, blocks), v.dtype.type(1)
    erases = v.dtype.type(len(beta) > 0)
    for sequence in sequences(part, len(scratch[0]), v):
        b, h = uint64(sequence // v.shape[2]), uint64(sequence % v.shape[2])

        # Backward in time, `scale · matrix` is the gradient of W. It gives those of the writes.
        scale = one
        assign(matrix, one, dfinal[b, h], zero)
        for t in range(v.shape[1] - 1, -1, -1):
            for x in q, k, dy, dv:
                fetch(x[b, t - AHEAD, h])
            key = expand(k[b, t, h], nu, rows[0], values[0])
            query = expand(q[b, t, h], nu, rows[1], values[1])
            write(matrix, query, one / scale * load(dy[b, t, h], zero))
            dwrite, error, strength = read(matrix, scale, key, zero), load(errors[b, h, t], zero), one
            if len(beta):
                dbeta[b, t, h], strength = total(dwrite * error), beta[b, t, h]
            dvalue = strength * dwrite
            store(dv[b, t, h], dvalue)
            for n in range(0, key[2], LANES):
                put(key_grads[t], n, iota(v) * 0)
            match_and_write(matrix, key, scale * strength * error, key_grads[t], -erases / scale * dvalue)
            if len(log_decay):
                scale = fade(matrix, scale, log_decay[b, t, h], zero)
        assign(dstate[b, h], scale, matrix, zero)

        # The gradient of log α is W · dW. From step to step it gains v · dv and loses φ(q) · dφ(q).
        flow = 0.0
        for row in range(state.shape[2]):
            flow += total(load(state[b, h, row], zero) * load(dstate[b, h, row], zero))

        # Forward in time, `scale · matrix` is W again. It gives the gradients of the reads.
        scale = one
        assign(matrix, one, state[b, h], zero)
        for t in range(v.shape[1]):
            for x in q, k, dy, dq, dk, dv:
                fetch(x[b, t + AHEAD, h])
            key = expand(k[b, t, h], nu, rows[0], values[0])
            query = expand(q[b, t, h], nu, rows[1], values[1])
            if len(log_decay):
                scale = fade(matrix, scale, log_decay[b, t, h], zero)
            dvalue, strength = load(dv[b, t, h], zero), beta[b, t, h] if len(beta) else one
            written = strength / scale * load(errors[b, h, t], zero)
            match_and_write(matrix, key, -erases * scale * dvalue, key_grads[t], written)
            probe = scale * load(dy[b, t, h], zero)
            for n in range(query[2]):
                query_grads[n] = total(load(matrix[rows[1, n]], zero) * probe)
            contract(k[b, t, h], nu, key, key_grads[t], shares, dk[b, t, h])
            lost = contract(q[b, t, h], nu, query, query_grads, shares, dq[b, t, h])
            if len(log_decay):
                dlog_decay[b, t, h] = flow
                flow += total(dvalue * load(v[b, t, h], zero)) - lost
