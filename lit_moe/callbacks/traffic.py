"""What expert parallelism sends between ranks. Even loads do not make that cheap."""

from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from lit_moe.ops.dispatch import expert_sizes
from lit_moe.parallel import ExpertParallel


class Traffic(Callback):
    """Under expert parallelism, logs one optimizer step's all-to-all traffic, summed over ranks and layers.

    `comm/all_to_all_bytes` counts the rows that cross between ranks; `comm/remote_share` is the share of routed tokens
    that do; `comm/busiest_from`, `comm/busiest_to` and `comm/busiest_bytes` describe the pair that sends the most.
    """

    def __init__(self) -> None:
        self._sent: list[Tensor] = []

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, *_: Any) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, ExpertParallel) or not model.logs_step:
            return
        self._sent += [expert_sizes(routing.expert, model.arch.n_experts) for routing in outputs["routings"].values()]
        if not model.stepped:
            return
        size, rank = strategy.group_size, trainer.global_rank
        tokens = torch.zeros(trainer.world_size, trainer.world_size, dtype=torch.int64, device=model.device)
        tokens[rank].view(-1, size)[rank // size] = torch.stack(self._sent).sum(dim=0).view(size, -1).sum(dim=1)
        self._sent.clear()
        tokens = strategy.reduce(tokens, reduce_op="sum").cpu()
        routed, remote = int(tokens.sum()), tokens.fill_diagonal_(0)

        # A token goes and comes back, its gradient does too, and recomputing a block repeats the first two.
        trips = 6 if model.arch.activation_checkpointing else 4
        row_bytes = trips * model.arch.d_model * {"bf16-mixed": 2, "64-true": 8}.get(trainer.precision, 4)
        source, target = divmod(int(remote.argmax()), trainer.world_size)
        model.record(
            {
                "comm/all_to_all_bytes": int(remote.sum()) * row_bytes,
                "comm/remote_share": int(remote.sum()) / routed,
                "comm/busiest_from": source,
                "comm/busiest_to": target,
                "comm/busiest_bytes": int(remote.max()) * row_bytes,
            }
        )
