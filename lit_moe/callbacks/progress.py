"""A progress bar that counts optimizer steps."""

import sys
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

SHOWN = {
    "train/loss": "loss {:.3f}",
    "train/perplexity": "perplexity {:.2f}",
    "perf/tokens_per_second": "{:,.0f} tokens/s",
}


class Progress(ProgressBar):
    """Shows the loss, perplexity and tokens per second, and prints a line for each validation."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm | None = None
        self._enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if self._enabled:
            self._bar = tqdm(
                initial=trainer.global_step,
                total=trainer.max_steps if trainer.max_steps != -1 else None,
                bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]{postfix}",
                dynamic_ncols=True,
                mininterval=0.25 if sys.stderr.isatty() else 15,  # Every redraw stays in a log file.
            )

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        if self._bar is not None and model.stepped:
            if model.logs_step:
                # The model records this step's losses after its callbacks have run.
                losses = {f"train/{name}": loss for name, loss in getattr(model, "step_losses", {}).items()}
                values = trainer.callback_metrics | losses
                shown = [text.format(float(values[key])) for key, text in SHOWN.items() if key in values]
                self._bar.set_postfix_str(", ".join(shown), refresh=False)
            self._bar.update()

    def on_validation_end(self, trainer: Trainer, model: Any) -> None:
        if self._bar is not None:
            self._bar.write(f"step {trainer.global_step}: val/loss {trainer.callback_metrics['val/loss']:.4f}")

    def _close(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    on_train_end = on_exception = _close  # type: ignore[assignment]
