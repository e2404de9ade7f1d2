"""Two CPU ranks against one, with one thread a rank and the same batch on each: `python -m benchmarks.parallel`."""

import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from lightning import Callback, Trainer

from lit_moe.parallel.shards import local

TARGETS = {"ddp": 1.7, "expert_parallel": 1.5}
BATCH, SEQ_LEN, STEPS, WINDOW = 16, 64, 48, 4
WIDE = {"n_experts": 64, "d_model": 256, "d_ff": 1024, "n_layers": 2}


class Footprint(Callback):
    """Writes, for each rank, its resident bytes at their peak before step 1 and the bytes that it holds at the end."""

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if sys.platform == "win32":
            self.peak = psutil.Process().memory_info().peak_wset
        else:
            import resource

            self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def on_train_end(self, trainer: Trainer, model: Any) -> None:
        states = [tensor for state in trainer.optimizers[0].state.values() for tensor in state.values()]
        held = sum(local(tensor).untyped_storage().nbytes() for tensor in [*model.parameters(), *states])
        torch.save((held, self.peak), Path(trainer.default_root_dir, f"rank{trainer.global_rank}.pt"))


def fit(folder: Path, preset: str | None, *flags: str) -> None:
    """Train the Switch preset through the command line, with no validation and no checkpoints."""
    command = [sys.executable, "-m", "lit_moe", "fit", "--config=switch", *[f"--config={preset}"] * bool(preset)]
    command += ["--data.corpus=python_docs", "--wandb.mode=disabled", f"--run_dir={folder}", *flags]
    command += ["--trainer.accelerator=cpu", "--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false"]
    command += ["--trainer.enable_progress_bar=false", f"--trainer.default_root_dir={folder}"]
    root = Path(__file__).parent.parent
    subprocess.run(command, cwd=root, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True)


def seconds_per_token(preset: str | None, precision: str, batch: int = BATCH, steps: int = STEPS) -> float:
    """Return the median over the logged windows, the first two being warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = [f"--data.batch_size={batch}", f"--data.seq_len={SEQ_LEN}", f"--trainer.max_steps={steps}"]
        fit(Path(folder), preset, *sizes, f"--trainer.precision={precision}", f"--trainer.log_every_n_steps={WINDOW}")
        with Path(folder, "metrics.csv").open() as file:
            return 1 / median([float(row["perf/tokens_per_second"]) for row in csv.DictReader(file)][2:])


def rows() -> Iterator[dict[str, Any]]:
    """Yield each strategy's seconds per token on two ranks, beside one rank's."""
    alone = seconds_per_token(None, "32-true")
    for preset, target in TARGETS.items():
        yield {
            "work": f"`fit` on two ranks, `{preset}`, {BATCH} × {SEQ_LEN} tokens each",
            "precision": "float32",
            "peer": "one rank",
            "peer_seconds": alone,
            "our_seconds": seconds_per_token(preset, "32-true"),
            "target": target,
        }


def memory() -> dict[str, float]:
    """Return the bytes of parameters and optimizer state, and the peak resident bytes of starting, with wide experts.

    A rank's figure is that of the larger of two under expert parallelism.
    """
    flags = [f"--model.{name}={value}" for name, value in WIDE.items()]
    flags += ["--model.optimizer=adamw", "--trainer.max_steps=1", "--trainer.callbacks=benchmarks.parallel.Footprint"]
    result = {}
    for side, preset in [("process", None), ("rank", "expert_parallel")]:
        with tempfile.TemporaryDirectory() as folder:
            fit(Path(folder), preset, *flags)
            held, peak = zip(*map(torch.load, Path(folder).glob("rank*.pt")), strict=True)
        result |= {f"{side}_bytes": max(held), f"{side}_startup_peak_bytes": max(peak)}
    return result | {"ratio": result["rank_bytes"] / result["process_bytes"], "target": 0.6}


if __name__ == "__main__":
    for row in rows():
        print(f"{row['work']}: {row['peer_seconds'] / row['our_seconds']:.2f}× (target {row['target']}×)")
    print(memory())
