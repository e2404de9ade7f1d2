"""Timing whole processes: ours through the real command line, and the peers' training loops."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil


class Process(NamedTuple):
    """A finished process: its wall-clock `seconds`, its peak resident `bytes`, and what it printed."""

    seconds: float
    bytes: int
    output: str


class Fit(NamedTuple):
    """A finished `lit-moe fit`, with the columns of its `metrics.csv` as {step: value}."""

    process: Process
    metrics: dict[str, dict[int, float]]

    def last(self, name: str) -> float:
        """Return a metric's final value."""
        return [*self.metrics[name].values()][-1]

    @property
    def step_seconds(self) -> float:
        """The median time of a step over the logged intervals, the first left out as warm-up."""
        steps, seconds = zip(*self.metrics["perf/train_seconds"].items(), strict=True)
        return median((seconds[i + 1] - seconds[i]) / (steps[i + 1] - steps[i]) for i in range(len(steps) - 1))


def python(*args: str, threads: int | None = None) -> Process:
    """Run Python with W&B offline."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        env = os.environ | {"WANDB_MODE": "offline"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        process = psutil.Popen([sys.executable, *args], stdout=output, stderr=subprocess.STDOUT, env=env)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(f"{args} failed:\n{printed}")
    return Process(seconds, peak, printed)


def fit(*args: str, keep: Path | None = None, threads: int | None = None) -> Fit:
    """Run `lit-moe fit` in a temporary folder, or in `keep`."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        process = python("-m", "lit_moe", "fit", *args, f"--run_dir={folder}", threads=threads)
        rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    return Fit(process, {name: {int(row["step"]): float(row[name]) for row in rows if row[name]} for name in rows[0]})


def row(work: str, precision: str, peer: str, peer_seconds: float, our_seconds: float, target: float | None) -> dict:
    """Return one line of the results table."""
    return dict(locals())
