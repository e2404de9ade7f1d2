"""What every LightningModule of the project shares: its checkpoint's header, resuming, and logging by step."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from lightning import LightningModule

from lit_moe.parallel import check_strategy, prepare_threads

FORMAT = 1

# Lightning's own use of a class that torch has deprecated; nothing that a user could act on.
warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")


class Module(LightningModule):
    """A LightningModule that logs against the number of optimizer steps taken.

    Attributes:
        kind: The name by which a checkpoint asks `lit_moe.load` for this class.
        data_kind: The name of the data module that feeds it.
        taken_from_data: Hyperparameters that the model fills in from the data, and so are not flags.
    """

    kind: ClassVar[str]
    data_kind: ClassVar[str]
    taken_from_data: ClassVar[tuple[str, ...]] = ()

    def setup(self, stage: str) -> None:
        check_strategy(self.trainer, getattr(self, "arch", None))
        prepare_threads(self.trainer)
        if stage == "fit" and not self.training:  # `load` returns evaluation mode, and Lightning would keep it.
            self.train()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or last_epoch:
            trainer.should_stop = True  # Lightning validates before it obeys this, wherever the interval falls.

    @property
    def stepped(self) -> bool:
        """In `on_train_batch_end`: whether this batch ended an optimizer step."""
        return not self.trainer.fit_loop._should_accumulate()

    @property
    def logs_step(self) -> bool:
        """In `on_train_batch_end`: whether this batch belongs to an optimizer step that is logged."""
        return self.is_logged(self.global_step + (not self.stepped))

    def is_logged(self, step: int) -> bool:
        """Say whether an optimizer step, counted from 1, is logged: the first, the last and every n-th."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return every > 0 and (step % every == 0 or step in (1, self.trainer.max_steps))

    def record(self, values: Mapping[str, float]) -> None:
        """Send values that are the same on all ranks to the loggers. It costs far less than `log_dict`."""
        self.trainer.callback_metrics.update(zip(values, torch.tensor([*values.values()]).float(), strict=True))
        for logger in self.loggers:
            logger.log_metrics(dict(values), step=self.global_step)

    def record_validation(self, values: Mapping[str, float]) -> None:
        """Like `record`, at the end of validation, for values that `Trainer.validate` should return too."""
        # Lightning warns unless it synchronises, and the maximum of equal values is exact.
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        for name, value in {**values, "step": self.global_step}.items():
            self.log(name, torch.tensor(value, dtype=dtype, device=self.device), reduce_fx="max", sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        precision = self._trainer and self._trainer.precision
        checkpoint["lit_moe"] = {"format": FORMAT, "model": self.kind, "precision": precision}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer is None or (trainer.state.fn == "fit" and trainer.max_steps == -1):
            return
        # A run that is measured in steps needs only its step. Lightning's own counters would replay or skip a
        # validation, and go wrong when the accumulation count changes.
        checkpoint.pop("loops", None)
        loop, step = trainer.fit_loop.epoch_loop, checkpoint["global_step"]
        for progress in (loop.automatic_optimization.optim_progress.optimizer.step, loop.batch_progress):
            progress.reset()
        loop.automatic_optimization.optim_progress.optimizer.step.increment_by(step)
        loop.batch_progress.increment_by(step * trainer.accumulate_grad_batches)
        loop._batches_that_stepped = step
