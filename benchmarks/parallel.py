"""Two CPU ranks against one, with one thread a rank and the same batch on each."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning import Callback, Trainer

from benchmarks.commands import Fit, fit, row
from benchmarks.training import NO_VALIDATION, PRECISION_FLAGS, precisions
from lit_moe.parallel.shards import local

TARGETS = {"ddp": 1.7, "expert_parallel": 1.5}
BATCH, SEQ_LEN, STEPS, WINDOW = 32, 64, 28, 2
WIDE = {"n_experts": 64, "d_model": 256, "d_ff": 1024, "n_layers": 2}


class Footprint(Callback):
    """Writes, for each rank, its resident bytes before step 1 and the bytes that it holds at the end."""

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.resident = psutil.Process().memory_info().rss

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        states = [tensor for state in trainer.optimizers[0].state.values() for tensor in state.values()]
        held = sum(local(tensor).untyped_storage().nbytes() for tensor in [*model.parameters(), *states])
        torch.save((held, self.resident), Path(trainer.log_dir, f"rank{trainer.global_rank}.pt"))


def train(preset: str | None, *flags: str, keep: Path | None = None) -> Fit:
    """Train the Switch preset with one thread a rank, with no validation and no checkpoints."""
    presets = ["--config=switch", *[f"--config={preset}"] * bool(preset)]
    quiet = *NO_VALIDATION, "--trainer.accelerator=cpu", "--wandb.mode=disabled"
    return fit(*presets, *flags, *quiet, keep=keep, threads=1)


def rows() -> Iterator[dict[str, Any]]:
    """Yield each strategy's seconds per token on two ranks, beside one rank's."""
    flags = [f"--data.batch_size={BATCH}", f"--data.seq_len={SEQ_LEN}"]
    flags += [f"--trainer.max_steps={STEPS}", f"--trainer.log_every_n_steps={WINDOW}"]
    for precision in precisions("cpu"):
        alone = train(None, *flags, PRECISION_FLAGS[precision]).step_seconds / (BATCH * SEQ_LEN)
        for preset, target in TARGETS.items():
            seconds = train(preset, *flags, PRECISION_FLAGS[precision]).step_seconds / (2 * BATCH * SEQ_LEN)
            yield row(f"`fit` on two ranks, `{preset}`, per token", precision, "one rank", alone, seconds, target)
        # Runs that exchange nothing show how much the machine's two cores can give.
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(train, None, *flags, PRECISION_FLAGS[precision]) for _ in range(2)]
        seconds = max(run.result().step_seconds for run in runs) / (2 * BATCH * SEQ_LEN)
        yield row("Two separate `fit` runs at once, per token", precision, "one rank", alone, seconds, None)


def memory() -> dict[str, float]:
    """Return the bytes of parameters and optimizer state, and the resident bytes after starting, with wide experts.

    A rank's figure is that of the larger of two under expert parallelism.
    """
    flags = [f"--model.{name}={value}" for name, value in WIDE.items()]
    flags += ["--model.optimizer=adamw", "--trainer.max_steps=1", "--trainer.callbacks=benchmarks.parallel.Footprint"]
    result = {}
    for side, preset in [("process", None), ("rank", "expert_parallel")]:
        with tempfile.TemporaryDirectory() as folder:
            train(preset, *flags, keep=Path(folder))
            held, resident = zip(*map(torch.load, Path(folder).glob("rank*.pt")), strict=True)
        result |= {f"{side}_bytes": max(held), f"{side}_start_bytes": max(resident)}
    return result | {"ratio": result["rank_bytes"] / result["process_bytes"], "target": 0.6}
