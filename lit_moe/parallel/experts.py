"""Experts that are spread over a group of ranks, with tokens travelling to them and back by all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_moe.nn import Experts
from lit_moe.ops.dispatch import arrange, expert_sizes
from lit_moe.ops.routing import queue_position
from lit_moe.parallel.shards import local


class ShardedExperts(Experts):
    """Stands in for `experts`, whose weights are DTensors that give each rank of `group` an equal run of them."""

    def __init__(self, experts: Experts, group: dist.ProcessGroup) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(experts))
        self.group = group

    @torch.compiler.disable
    def forward(self, x: Tensor, expert: Tensor, slot: Tensor, pad: bool = False) -> Tensor:
        n_ranks, held = self.group.size(), len(local(self.up))
        sent = expert_sizes(expert, n_ranks * held)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        send, receive = torch.stack([sent, received]).view(2, n_ranks, held).sum(dim=-1).tolist()

        layout = arrange(expert, slot, sent, sum(send))
        rows = _AllToAll.apply(layout.gather(x), send, receive, self.group)
        # The rows arrive by sender, and within that by expert.
        mine = torch.arange(held, device=x.device).repeat(n_ranks).repeat_interleave(received, output_size=len(rows))
        mine = mine[:, None]
        rows = self.compute(rows, mine, queue_position(mine, held), local(self.up), local(self.down), pad)
        return layout.scatter(_AllToAll.apply(rows, receive, send, self.group))


class _AllToAll(torch.autograd.Function):
    """Send `send[r]` consecutive rows to each rank r. Gradients travel back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = receive, send, group
        arrived = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
