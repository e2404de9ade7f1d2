"""When `last.ckpt` and `best.ckpt` are written."""

import math
import signal
import threading
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_moe.errors import UserError, check_positive
from lit_moe.parallel.shards import local


class Stopped(SystemExit):
    """A signal ended the run, after `last.ckpt` was written."""


class Checkpoints(Checkpoint):
    """Keeps `best.ckpt`, by `val/loss`, and `last.ckpt`, which is always the newest.

    `last.ckpt` is written at each validation, every few minutes, at the end, and on Ctrl-C or SIGTERM, always between
    two optimizer steps.

    Args:
        folder: Where they go.
        every_seconds: The longest time between two.
    """

    def __init__(self, folder: str | Path, every_seconds: float = 180) -> None:
        check_positive("checkpoint_seconds", every_seconds)
        self.best_path, self.last_path = Path(folder, "best.ckpt"), Path(folder, "last.ckpt")
        self.every_seconds = every_seconds
        self.best_loss = math.inf
        self._handlers: dict[signal.Signals, Any] = {}

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self._saved_at, self._saved_step, self._signal = monotonic(), -1, 0
        if not trainer.strategy.broadcast(self.best_path.exists()):
            self.best_loss = math.inf  # A run that goes on in a new folder needs a best of its own.
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def _note(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number

    def on_train_batch_start(self, trainer: Trainer, model: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return
        stop, due = self._signal, monotonic() - self._saved_at > self.every_seconds
        if trainer.world_size > 1:  # Every rank must take part in a save, whichever one was signalled.
            stop, due = trainer.strategy.reduce(
                torch.tensor([stop, due], device=model.device), reduce_op="max"
            ).tolist()
        if stop or due:
            self._save(trainer, model, self.last_path)
        if stop:
            # Lightning kills rank 0, which still has logs to close, if a rank that it started fails.
            raise Stopped(128 + stop if trainer.local_rank == 0 else 0)

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if (loss := float(trainer.callback_metrics["val/loss"])) < self.best_loss:
            self.best_loss = loss
            self._save(trainer, model, self.best_path)
        self._save(trainer, model, self.last_path)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        if self._saved_step != trainer.global_step:
            self._save(trainer, model, self.last_path)
        self._restore_handlers()

    def on_exception(self, trainer: Trainer, model: Any, exception: BaseException) -> None:
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _save(self, trainer: Trainer, model: Any, path: Path) -> None:
        finite = bool(torch.stack([local(weight).detach().sum() for weight in model.parameters()]).isfinite().all())
        if not trainer.strategy.reduce_boolean_decision(finite):
            raise UserError(
                f"The weights are not finite after step {trainer.global_step}, so the run has stopped and left its "
                "checkpoints as they were. Try a lower lr."
            )
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_at, self._saved_step = monotonic(), trainer.global_step

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = float(state_dict["best_loss"])
