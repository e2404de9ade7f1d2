"""The numba kernel as a differentiable torch operation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_moe.errors import UserError
from lit_moe.ops.threads import launch
lazy from lit_moe.ops.fast_weights import kernel

# Values are padded to a multiple of this: one cache line, and few widths to compile for.
LANES = 16
# Scratch arrays have room for a last whole block, and then a gap, so that two threads never share a cache line.
SPARE = 2 * LANES


def scan(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, log_decay: Tensor | None, state: Tensor | None, nu: int
) -> tuple[Tensor, Tensor]:
    """Return what `reference.scan` does. With `nu` above 0, the kernel applies DPFP(nu) to `q` and `k` itself."""
    if not v.is_cpu:
        raise UserError(f"backend numba runs on the CPU only; the inputs are on {v.device}. Use auto or chunked.")
    batch, _, heads, d_value = v.shape
    if padding := -d_value % LANES:
        v, state = F.pad(v, (0, padding)), None if state is None else F.pad(state, (0, padding))
    # Empty tensors stand for None, so that one compiled kernel serves every case.
    beta, log_decay = (v.new_empty(0, 0, 0) if gate is None else gate for gate in (beta, log_decay))
    state = v.new_empty(batch, heads, 0, d_value + padding) if state is None else state
    inputs = [x.contiguous() for x in (q, k, v, beta, log_decay, state)]
    # torch.compile needs a registered operator; elsewhere its dispatch would only add time.
    y, state, _ = _forward_op(inputs, nu) if torch.compiler.is_compiling() else _Scan.apply(nu, *inputs)
    return (y[..., :d_value], state[..., :d_value]) if padding else (y, state)


def _outputs(inputs: Sequence[Tensor], nu: int) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the reads, the last state and the errors."""
    q, _, v, *_ = inputs
    batch, time, heads, width = v.shape
    features = q.shape[3] * (2 * nu or 1)
    return torch.empty_like(v), v.new_empty(batch, heads, features, width), v.new_empty(batch, heads, time, width)


def _forward(inputs: Sequence[Tensor], nu: int) -> tuple[Tensor, Tensor, Tensor]:
    arrays, outputs = _arrays(*inputs), _outputs(inputs, nu)
    parts, blocks, lists = _plan(arrays[0], arrays[2], nu)
    launch(kernel.forward, parts, blocks, nu, arrays, _arrays(*outputs), lists)
    return outputs


def _backward(inputs: Sequence[Tensor], nu: int, errors: Tensor, dy: Tensor, dfinal: Tensor) -> list[Tensor]:
    q, _, v, *_ = arrays = _arrays(*inputs)
    upstream, gradients = _arrays(errors, dy.contiguous(), dfinal.contiguous()), [torch.empty_like(x) for x in inputs]
    parts, blocks, lists = _plan(q, v, nu)
    features = q.shape[3] * (2 * nu or 1)
    matrix = dy.new_empty(parts, features, v.shape[3]).numpy()  # Unlike numpy, torch aligns to cache lines.
    shares = np.zeros((parts, features + SPARE), v.dtype)
    grads = np.empty((parts, q.shape[1] + 1, lists[0].shape[2]), v.dtype)  # For every key, and one query.
    launch(kernel.backward, parts, blocks, nu, arrays, upstream, _arrays(*gradients), (*lists, matrix, shares, grads))
    return gradients


def _plan(q: np.ndarray, v: np.ndarray, nu: int) -> tuple[int, tuple[int, ...], tuple[np.ndarray, np.ndarray]]:
    """Return the number of parts, the kernel's `blocks`, and each part's `rows` and `values` for a key and a query."""
    batch, _, heads, d_key = q.shape
    parts = min(torch.get_num_threads(), batch * heads)
    shape = parts, 2, d_key * (nu or 1) + SPARE
    return parts, (0,) * (v.shape[3] // LANES), (np.empty(shape, np.uint32), np.empty(shape, v.dtype))


def _arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple([x.numpy() for x in tensors])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nu: int, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = _forward(inputs, nu)
        _save(ctx, (inputs, nu), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError("backend numba has no second derivative. Use chunked.")
        return None, *_differentiate(_backward, ctx, *upstream)


def _save(ctx: Any, inputs: tuple[Sequence[Tensor], int], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.nu = inputs[1]
    ctx.save_for_backward(*inputs[0], output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(backward: Callable[..., list[Tensor]], ctx: Any, *upstream: Tensor | None) -> list[Tensor]:
    (*inputs, errors), (dy, dfinal, _) = ctx.saved_tensors, upstream
    dy = torch.zeros_like(inputs[2]) if dy is None else dy
    return backward(inputs, ctx.nu, errors, dy, errors[:, :, :0] if dfinal is None else dfinal)


_forward_op = torch.library.custom_op("lit_moe::fast_weights", _forward, mutates_args=())
_backward_op = torch.library.custom_op("lit_moe::fast_weights_backward", _backward, mutates_args=())
_forward_op.register_fake(_outputs)
_backward_op.register_fake(lambda inputs, *_: [torch.empty_like(x) for x in inputs])
_forward_op.register_autograd(lambda *args: (_differentiate(_backward_op, *args), None), setup_context=_save)
