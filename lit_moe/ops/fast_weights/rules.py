"""The delta, gated delta and sum rules, and the choice of a back end for them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_moe.errors import UserError, check_choice
from lit_moe.ops.fast_weights import chunked, fused, reference
from lit_moe.ops.fast_weights.feature_maps import DPFP, EPS, FeatureMap

BACKENDS = ("auto", "reference", "chunked", "numba")
# Up to this many tokens × heads, inference in torch takes about a millisecond. Importing numba takes hundreds.
SHORT = 1024
DPFP_1 = DPFP(nu=1)


class Recalled(NamedTuple):
    """What each query read, `y`, and the `state` that continues the sequence."""

    y: Tensor
    state: Tensor


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    feature_map: FeatureMap | None = DPFP_1,
    state: Tensor | None = None,
    backend: str = "auto",
    log_decay: Tensor | None = None,
) -> Recalled:
    """At each step, W ← α W, then W ← W + β (v − W φ(k)) ⊗ φ(k), then y = W φ(q).

    Args:
        q: Queries, `[batch, time, heads, d_key]`.
        k: Keys, shaped like `q`.
        v: Values, `[batch, time, heads, d_value]`. `y` has their shape and type.
        beta: Write strengths from 0 to 1, `[batch, time, heads]`.
        feature_map: φ. With None, `q` and `k` are the features, and keys should be of length 1 at most.
        state: W, `[batch, heads, features, d_value]`; zero by default. It is float32, or float64 if `v` is.
        backend: `reference` (the plain loop), `chunked` (any device), `numba` (CPU) or `auto`, the fastest.
        log_decay: log α, 0 or less, shaped like `beta`. It makes this the gated delta rule.
    """
    y, state = _scan(q, k, v, beta, log_decay, feature_map, state, backend)
    return Recalled(y.to(v.dtype), state)


def sum_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    feature_map: FeatureMap | None = DPFP_1,
    state: Tensor | None = None,
    backend: str = "auto",
) -> Recalled:
    """Linear attention: at each step, W ← W + v ⊗ φ(k) and z ← z + φ(k), then y = W φ(q) / (z · φ(q) + ε).

    The arguments are those of `delta_rule`. The state has z as a last column: `[batch, heads, features, d_value + 1]`.
    """
    if feature_map is not None:
        feature_map.check_summable()
    # z is what W would hold if every value were 1.
    reads, state = _scan(q, k, F.pad(v, (0, 1), value=1.0), None, None, feature_map, state, backend)
    y, total = reads.split([v.shape[-1], 1], dim=-1)
    return Recalled((y / (total + EPS)).to(v.dtype), state)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    log_decay: Tensor | None,
    feature_map: FeatureMap | None,
    state: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Check the arguments, apply the feature map and run one back end."""
    check_choice("backend", backend, BACKENDS)
    if q.ndim != 4 or v.ndim != 4:
        raise UserError(f"q and v must be [batch, time, heads, size]; got {list(q.shape)} and {list(v.shape)}.")
    batch, time, heads, d_key = q.shape
    state_shape = (batch, heads, d_key if feature_map is None else feature_map.size(d_key), v.shape[3])
    _check_shape("k", k, q.shape)
    _check_shape("v", v, (batch, time, heads, v.shape[3]))
    _check_shape("beta", beta, (batch, time, heads))
    _check_shape("log_decay", log_decay, (batch, time, heads))
    _check_shape("state", state, state_shape)

    backend = _choose(v, q, k, beta, log_decay, state) if backend == "auto" else backend
    dtype = torch.float64 if v.dtype == torch.float64 else torch.float32
    state = None if state is None else state.to(dtype)
    if not v.numel():
        return v, v.new_zeros(state_shape, dtype=dtype) if state is None else state

    nu = feature_map.nu if backend == "numba" and type(feature_map) is DPFP else 0
    if feature_map is not None and not nu:
        phi = feature_map if beta is None else feature_map.bounded
        # Stacking halves the operations but copies the data, which is the greater cost for a CPU with many tokens.
        q, k = (phi(q), phi(k)) if v.is_cpu and time > 1 else phi(torch.stack([q, k])).unbind()

    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    beta, log_decay = (None if gate is None else gate.to(dtype) for gate in (beta, log_decay))
    if backend == "numba":
        return fused.scan(q, k, v, beta, log_decay, state, nu)
    state = v.new_zeros(state_shape) if state is None else state
    with torch.autocast(v.device.type, enabled=False):
        return (reference if backend == "reference" else chunked).scan(q, k, v, beta, log_decay, state)


def _choose(v: Tensor, *others: Tensor | None) -> str:
    """Return the fastest back end for these inputs."""
    batch, time, heads, _ = v.shape
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (v, *others))
    if v.is_cpu and v.dtype != torch.float64 and (training or batch * time * heads > SHORT):
        return "numba"
    return "reference" if time == 1 else "chunked"


def _check_shape(name: str, x: Tensor | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise UserError(f"{name} must have shape {list(shape)}; got {list(x.shape)}.")
