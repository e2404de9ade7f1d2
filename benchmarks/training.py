"""`lit-moe fit` at our defaults against the peers at theirs."""

import json
from collections.abc import Iterator
from statistics import median

from benchmarks.commands import fit, python, row
from lit_moe.data import download
from lit_moe.ops.precision import has_native_bfloat16

NO_VALIDATION = ("--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false")
PRECISION_FLAGS = {"float32": "--trainer.precision=32-true", "bfloat16": "--trainer.precision=bf16-mixed"}


def default_precision(device: str) -> str:
    """Return what `fit` computes in here."""
    return "bfloat16" if has_native_bfloat16(device) else "float32"


def precisions(device: str) -> list[str]:
    """Return the precisions worth timing here. Emulated bfloat16 would take many minutes, and nobody trains in it."""
    return list(dict.fromkeys(["float32", default_precision(device)]))


def peer(*args: str) -> tuple[dict[str, float], float, int]:
    """Return a peer's result, and its process's time and peak memory."""
    process = python("-m", "benchmarks.peers", args[0], str(download()), *args[1:])
    return json.loads(process.output.splitlines()[-1]), process.seconds, process.bytes


def steps(device: str) -> Iterator[dict]:
    """One training step of each of labml's experiments. labml computes in float32."""
    for preset, experts, count, rounds, target in [
        ("labml_switch", 4, 30, 3, 4),
        ("labml_switch", 64, 15, 3, 5),
        ("labml_fast_weights", 0, 3, 1, 12),
    ]:
        if device == "cuda":
            count, target = max(count, 10), 10
        work = f"`fit` step, `{preset}`" + (f", {experts} experts" if experts else "")
        flags = [f"--config={preset}", f"--model.n_experts={experts}", f"--trainer.accelerator={device}"]
        flags += [f"--trainer.max_steps={2 * count}", f"--trainer.log_every_n_steps={max(1, count // 3)}"]
        their_seconds, ours = [], {precision: [] for precision in reversed(precisions(device))}
        for _ in range(rounds):  # In turns, because the machine's speed drifts.
            theirs, _, their_bytes = peer("labml", device, str(count), str(experts))
            their_seconds.append(theirs["step_seconds"])
            for precision, runs in ours.items():
                runs.append(fit(*flags, *NO_VALIDATION, PRECISION_FLAGS[precision]))
        for precision, runs in ours.items():
            goal, seconds = target if precision == "bfloat16" else None, median(run.step_seconds for run in runs)
            result = row(work, precision, "labml, float32", median(their_seconds), seconds, goal)
            yield result | ({"peer_bytes": their_bytes, "our_bytes": runs[0].process.bytes} if device == "cpu" else {})


def sprint() -> Iterator[dict]:
    """Reaching a validation loss of 1.88. Of five seeds, the slowest counts, and every one must get there."""
    theirs, their_seconds, _ = peer("nanogpt")
    runs = [fit("--config=sprint", f"--seed_everything={seed}", "--trainer.accelerator=cpu") for seed in range(5)]
    losses = [run.last("val/loss") for run in runs]
    assert max(losses) <= 1.88, losses
    name, precision = "nanoGPT's CPU recipe, float32", default_precision("cpu")
    notes = {"peer_loss": theirs["loss"], "our_losses": losses}
    seconds = max(run.last("perf/train_seconds") for run in runs)
    yield row("`sprint` to loss 1.88, training", precision, name, theirs["train_seconds"], seconds, 30) | notes
    seconds = max(run.process.seconds for run in runs)
    yield row("`sprint` to loss 1.88, whole command", precision, name, their_seconds, seconds, 8)
