"""Gathering tokens into one buffer, expert by expert, so that each expert's work is one matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_moe.ops.grouped import grouped_linear
from lit_moe.ops.routing import count

# The multiply-adds that a CPU could do in the time that it takes to start one more product.
CALL_COST = {torch.float32: 1e6, torch.bfloat16: 8e6}


class Layout(NamedTuple):
    """A buffer's rows. Padding rows repeat token 0, and nothing reads their results.

    Attributes:
        source: The token in each row, `[rows]`.
        position: The row of each assignment, `[tokens · top_k]`; any row where it was dropped.
        ends: The row after each expert's last, `[experts]`, or None where all have as many rows.
    """

    source: Tensor
    position: Tensor
    ends: Tensor | None

    def linear(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Multiply each row of `[rows, d_in]` by its expert's matrix in `[experts, d_out, d_in]`."""
        if self.ends is None:
            return (rows.unflatten(0, (len(weight), -1)) @ weight.to(rows.dtype).mT).flatten(0, 1)
        return grouped_linear(rows, weight, self.ends)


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
        layout = arrange(expert, slot, sizes, expert.numel())
        ends = sizes.cumsum(0)
        ends[-1:].fill_(expert.numel())
        return layout._replace(ends=ends)
    if dtype != torch.float32:
        # In half precision every new shape compiles a kernel, which takes longer than the product.
        sizes = (sizes + 15) // 16 * 16
    listed = sizes.tolist()
    padded, packed, calls = max(listed) * len(listed), sum(listed), len(listed) - listed.count(0)
    if pad or (padded - packed) * weight[0].numel() < (calls - 1) * CALL_COST.get(dtype, 0):
        return arrange(expert, slot, torch.full_like(sizes, max(listed)), padded)._replace(ends=None)
    return arrange(expert, slot, sizes, packed)


def expert_sizes(expert: Tensor, n_experts: int) -> Tensor:
    """Count the assignments that each expert kept."""
    return count(expert.flatten() + 1, n_experts + 1)[1:]


def arrange(expert: Tensor, slot: Tensor, sizes: Tensor, n_rows: int) -> Layout:
    """Lay out a buffer of `n_rows` that gives expert i `sizes[i]` of them."""
    ends = sizes.cumsum(0)
    position = torch.where(expert < 0, n_rows, (ends - sizes)[expert] + slot).flatten()
    token = torch.arange(expert.numel(), device=expert.device) // expert.shape[1]
    source = position.new_zeros(n_rows + 1).scatter_(0, position, token)[:-1]
    return Layout(source, position.clamp(max=n_rows - 1), ends)
