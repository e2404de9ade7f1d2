"""What a run pays beside its training: starting, and recording."""

import tempfile
from pathlib import Path
from statistics import mean
from time import perf_counter
from typing import Any

from lightning import Callback, Trainer

from benchmarks.commands import fit, python
from lit_moe.cli.training import Run

BLOCK = 25  # The default logging interval, so that every block holds one logged step.


class TakeTurns(Callback):
    """Switches the run's callbacks and loggers off for every other block of steps, and times the blocks."""

    def __init__(self, trainer: Trainer) -> None:
        self.everything = [*trainer.callbacks, self], trainer.loggers
        self.marks: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % BLOCK == 0:
            self.marks.append(perf_counter())
            trainer.callbacks, trainer.loggers = self.everything if len(self.marks) % 2 else ([self], [])


def callbacks() -> dict[str, float]:
    """Return the time of a default step with the default callbacks and loggers, and with none."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--trainer.max_steps={26 * BLOCK + 1}", "--trainer.limit_val_batches=0", "--trainer.accelerator=cpu"]
        run = Run("fit", [*flags, "--wandb.mode=offline", f"--run_dir={folder}"])
        run.trainer.callbacks.append(turns := TakeTurns(run.trainer))
        with run.recording():
            run.trainer.fit(run.model, datamodule=run.data)
    blocks = [(end - start) / BLOCK for start, end in zip(turns.marks[2:], turns.marks[3:], strict=False)]
    # The faster half of each, because other work on the machine only ever adds time.
    with_them, without = (mean(sorted(side)[: len(side) // 2]) for side in (blocks[::2], blocks[1::2]))
    return {"with": with_them, "without": without}


def start_up() -> dict[str, float]:
    """Return the seconds that importing Lightning takes, and those of some short commands."""
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "`python -c 'import lightning'`": ("-c", "import lightning"),
            "`lit-moe --help`": ("-m", "lit_moe", "--help"),
            "`lit-moe fit --help`": ("-m", "lit_moe", "fit", "--help"),
        }
        for preset in ("switch", "fast_weights"):
            fit(f"--config={preset}", "--config=debug", keep=Path(folder, preset))
            flags = f"--ckpt_path={Path(folder, preset, 'checkpoints', 'last.ckpt')}", "--max_new_tokens=200"
            commands[f"`lit-moe generate`, 200 tokens, `{preset}`"] = ("-m", "lit_moe", "generate", *flags)
        return {name: min(python(*args).seconds for _ in range(2)) for name, args in commands.items()}
