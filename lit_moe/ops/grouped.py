"""Matrix products over consecutive groups of rows, each group with a matrix of its own."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
    """Return `rows[start:end] @ weight[i].T` for each group i, in the rows' type.

    Args:
        rows: `[rows, d_in]`.
        weight: `[groups, d_out, d_in]`.
        ends: The row after each group's last, `[groups]`. The last must be the number of rows. None means
            groups of equal size, which take one batched product.
    """
    fits = weight.shape[1] % 8 == weight.shape[2] % 8 == 0 and len(weight) < 1024  # What `grouped_mm` accepts.
    if ends is None:
        return batched_linear(rows.unflatten(0, (len(weight), -1)), weight.to(rows.dtype)).flatten(0, 1)
    if rows.is_cuda and rows.dtype == torch.bfloat16 and fits and len(rows):
        return F.grouped_mm(rows, weight.to(rows.dtype).mT, offs=ends.int())
    return _GroupedLinear.apply(rows, weight, ends)


def batched_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight.mT` for `[groups, rows, d_in]` and `[groups, d_out, d_in]`."""
    return _BatchedLinear.apply(rows, weight)


class _BatchedLinear(torch.autograd.Function):
    """Autograd's own gradient for `weight` comes out transposed, and would have to be copied."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows.bmm(weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        return grad.bmm(weight), grad.mT.bmm(rows)


class _GroupedLinear(torch.autograd.Function):
    """One product a group. Each matrix is cast as it is used, while it is in cache, and an idle one is never read."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, ends)
        return torch.ops.lit_moe.grouped_product(rows, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, ends = ctx.saved_tensors
        return (
            torch.ops.lit_moe.grouped_product(grad, weight, ends),
            torch.ops.lit_moe.grouped_outer(grad, rows, ends, weight.dtype),
            None,
        )


def _product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out = _empty_product(rows, matrices, ends)
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end > start:
            torch.mm(rows[start:end], matrices[group].to(rows.dtype), out=out[start:end])
    return out


def _outer(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    out = _empty_outer(left, right, ends, dtype)
    for matrix, (start, end) in zip(out, pairwise([0, *ends.tolist()]), strict=True):
        if dtype == left.dtype:
            torch.mm(left[start:end].T, right[start:end], out=matrix)
        else:
            matrix.copy_(left[start:end].T @ right[start:end])
    return out


def _empty_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[-1])


def _empty_outer(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(len(ends), left.shape[1], right.shape[1], dtype=dtype)


def _define(name: str, schema: str, kernel: Callable[..., Tensor], shape: Callable[..., Tensor]) -> None:
    torch.library.define(name, schema)
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, shape)


# As operators, the loops stay out of `torch.compile`'s graph, which cannot hold sizes that depend on the data.
_define("lit_moe::grouped_product", "(Tensor a, Tensor b, Tensor ends) -> Tensor", _product, _empty_product)
_define("lit_moe::grouped_outer", "(Tensor a, Tensor b, Tensor ends, ScalarType t) -> Tensor", _outer, _empty_outer)
