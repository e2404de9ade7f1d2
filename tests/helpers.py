"""Small models and runs that many tests share."""

import csv
import json
import subprocess
import sys

import torch
from lightning import Trainer

from lit_moe.nn import Architecture, Transformer

TINY = {"d_model": 16, "n_layers": 2, "n_heads": 2, "d_ff": 24, "zero_init": False}
TINY_FLAGS = [f"--model.{name}={str(value).lower()}" for name, value in TINY.items()]
TINY_FLAGS += ["--data.seq_len=16", "--data.batch_size=4", "--samples.max_new_tokens=5"]
TINY_FLAGS += ["--trainer.accelerator=cpu", "--trainer.precision=32", "--trainer.enable_progress_bar=false"]


def transformer(vocab=11, window=8, **settings):
    net = Transformer(Architecture(**TINY | settings), vocab)
    net.set_window(window)
    return net


def trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0}
    return Trainer(**quiet | settings)


def command(*args):
    return [sys.executable, "-m", "lit_moe", *map(str, args)]


def metric(folder, name):
    """Return a column of metrics.csv as {step: value}."""
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return {int(row["step"]): float(row[name]) for row in rows if row[name]}


def checkpoint(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def wandb_records(folder):
    """Read a finished offline run back with W&B's own tool."""
    (file,) = folder.glob("wandb/offline-run-*/*.wandb") if (folder / "wandb").exists() else folder.glob("*.wandb")
    done = subprocess.run([sys.executable, "-m", "wandb", "leet", "inspect", "--json", file], capture_output=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def wandb_history(records):
    """Return the logged rows, with the parts of a histogram or table under `name.part`."""
    return [record["history"]["item"] for record in records if "history" in record]
