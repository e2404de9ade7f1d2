"""The presets' losses on tiny Shakespeare. These take long, so they run only when named."""

from collections.abc import Iterator

from benchmarks.commands import Fit, fit

PRESETS = ("switch", "fast_weights", "hybrid", "dense")


def summary(preset: str, run: Fit) -> dict:
    """Return a run's final figures."""
    names = ("step", "val/loss", "perf/train_seconds", "params/total", "params/active")
    return {"preset": preset, "whole_seconds": run.process.seconds} | {name: run.last(name) for name in names}


def compare() -> Iterator[dict]:
    """Train each preset as it is, which gives equal steps and active parameters, and then for the time of `switch`."""
    runs = [summary(preset, fit(f"--config={preset}", "--trainer.accelerator=cpu")) for preset in PRESETS]
    yield from (run | {"equal": "active parameters"} for run in runs)
    for run in runs:
        steps = round(run["step"] * runs[0]["perf/train_seconds"] / run["perf/train_seconds"])
        if abs(steps / run["step"] - 1) > 0.05:
            flags = f"--config={run['preset']}", f"--trainer.max_steps={steps}", "--trainer.accelerator=cpu"
            run = summary(run["preset"], fit(*flags))
        yield run | {"equal": "time"}


def record() -> Iterator[dict]:
    """Train `record` from three seeds. The last validation is of the weights in `last.ckpt`."""
    for seed in range(3):
        run = fit("--config=record", f"--seed_everything={seed}", "--trainer.accelerator=cpu")
        yield summary("record", run) | {"seed": seed}
