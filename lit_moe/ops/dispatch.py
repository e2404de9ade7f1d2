"""Gathering tokens into one buffer, expert by expert, so that each expert's work is one matrix product."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_moe.ops.routing import count

# The multiply-adds that a CPU could do in the time that it takes to start one more product.
CALL_COST = {torch.float32: 1e6, torch.bfloat16: 6e6}


class Layout(NamedTuple):
    """Where each assignment, one of a token's `top_k`, lies in a buffer. An index past the end stands for zeros.

    Attributes:
        source: The assignment in each row, `[rows]`; none in a row of padding.
        position: The row of each assignment, `[tokens, top_k]`; none where it was dropped.
        ends: The row after each expert's last, `[experts]`, or None where all have as many rows.
    """

    source: Tensor
    position: Tensor
    ends: Tensor | None

    def gather(self, x: Tensor) -> Tensor:
        """Turn `[tokens, width]` into the buffer, `[rows, width]`."""
        top_k = self.position.shape[1]
        return _Move.apply(x, self.source // top_k if top_k > 1 else self.source, self.position)

    def scatter(self, rows: Tensor) -> Tensor:
        """Turn the buffer into `[tokens · top_k, width]`."""
        return _Move.apply(rows, self.position.flatten(), self.source[:, None])


class _Move(torch.autograd.Function):
    """`x[index]`. Knowing where each row went makes the backward pass a gather too, which is faster than adding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, went_to: Tensor) -> Tensor:
        ctx.save_for_backward(went_to)
        return _take(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (went_to,) = ctx.saved_tensors
        grad = _take(grad, went_to.flatten())
        return grad.unflatten(0, went_to.shape).sum(dim=1) if went_to.shape[1] > 1 else grad, None, None


def _take(x: Tensor, index: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(1, x.shape[1])]).index_select(0, index)


def plan(expert: Tensor, slot: Tensor, weight: Tensor, dtype: torch.dtype, pad: bool = False) -> Layout:
    """Choose the fastest layout for a routing.

    Args:
        expert: Each token's experts, `[tokens, top_k]`; -1 where dropped.
        slot: Its places in their buffers, `[tokens, top_k]`.
        weight: The experts' matrices, `[experts, d_out, d_in]`.
        dtype: The type of the products.
        pad: Give every expert as many rows as the fullest one, whatever that costs.
    """
    sizes = expert_sizes(expert, len(weight))
    if not pad and (not expert.is_cpu or torch.compiler.is_compiling()):
        # A buffer of fixed size needs no counts on the host. The last expert takes the rows left over.
        ends = sizes.cumsum(0)
        ends[-1:].fill_(expert.numel())
        return arrange(expert, slot, sizes, expert.numel())._replace(ends=ends)
    listed = sizes.tolist()
    if dtype != torch.float32:
        # In half precision every new shape compiles a kernel, which takes longer than the product.
        listed = [_round_up(size) for size in listed]
    padded, packed, calls = max(listed) * len(listed), sum(listed), len(listed) - listed.count(0)
    if pad or (padded - packed) * weight.shape[1:].numel() < (calls - 1) * CALL_COST.get(dtype, 0):
        return arrange(expert, slot, torch.full_like(sizes, max(listed)), padded)._replace(ends=None)
    return arrange(expert, slot, torch.tensor(listed), packed)


def _round_up(size: int) -> int:
    """Round up to a multiple of 16, or of about a sixteenth of the size if that is more."""
    step = max(16, 1 << size.bit_length() >> 5)
    return -(-size // step) * step


def expert_sizes(expert: Tensor, n_experts: int) -> Tensor:
    """Count the assignments that each expert kept."""
    return count(expert.flatten() + 1, n_experts + 1)[1:]


def arrange(expert: Tensor, slot: Tensor, sizes: Tensor, n_rows: int) -> Layout:
    """Lay out a buffer of `n_rows` that gives expert i `sizes[i]` of them."""
    ends = sizes.cumsum(0)
    position = ((ends - sizes)[expert] + slot).masked_fill_(expert < 0, n_rows)
    assignment = torch.arange(expert.numel(), device=expert.device)
    source = position.new_full((n_rows + 1,), expert.numel()).scatter_(0, position.flatten(), assignment)
    return Layout(source[:-1], position, ends)
