"""A run's last weights are always validated."""

from typing import Any

from lightning import Callback, Trainer


class FinalValidation(Callback):
    """Validates after the last step, wherever `val_check_interval` falls."""

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or last_epoch:
            trainer.should_stop = True  # Lightning validates before it obeys this.
