"""Reproduce the associative-retrieval results of Schlag, Irie and Schmidhuber (2021) with the two retrieval presets.

python -m benchmarks.retrieval [--n_keys 20 80 200] [--memory DPFP-2]
"""

import argparse
import csv
import logging
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

from lit_moe.data import RetrievalDataModule
from lit_moe.models import RetrievalModel

ROOT = Path(__file__).parents[1]
MEMORIES: dict[str, dict[str, Any]] = {
    "elu+1": {"feature_map": "elu"},
    "FAVOR+": {"feature_map": "favor"},
    "DPFP-1": {"nu": 1},
    "DPFP-2": {"nu": 2},
    "DPFP-3": {"nu": 3},
    "softmax": {"feature_map": "softmax"},
}
SIZES = (20, 40, 80, 100, 140, 200, 300)
# The best evaluation loss at each size in `synthetic/logs` of github.com/ischlag/fast-weight-transformers, one seed.
PUBLISHED = {
    ("capacity", "elu+1", "sum"): (0.0009, 0.0008, 0.108, 0.164, 0.271, 0.342, 0.397),
    ("capacity", "FAVOR+", "sum"): (0.117, 0.274, 0.500, 0.496, 0.500, 0.500, 0.500),
    ("capacity", "DPFP-1", "sum"): (0.0008, 0.0003, 0.0002, 0.0002, 0.051, 0.173, 0.286),
    ("capacity", "DPFP-2", "sum"): (0.0003, 0.0006, 0.0006, 0.0005, 0.0005, 0.0004, 0.068),
    ("capacity", "DPFP-3", "sum"): (0.0005, 0.0009, 0.0007, 0.0005, 0.0009, 0.0009, 0.0003),
    ("capacity", "softmax", "sum"): (0.0006, 0.0003, 0.0000, 0.0000, 0.0000, 0.0000, 0.0000),
    ("update", "DPFP-1", "sum"): (0.097, 0.104, 0.113, 0.111, 0.155, 0.231),
    ("update", "DPFP-1", "delta"): (0.0008, 0.0010, 0.006, 0.0001, 0.048, 0.171),
}


def measure(task: str, memory: str, rule: str, n_keys: int, seed: int = 0) -> dict[str, Any]:
    """Train until the preset's stopping rule holds, and return the best validation loss beside the authors'."""
    preset = yaml.safe_load((ROOT / "configs" / f"retrieval_{task}.yaml").read_text(encoding="utf-8"))
    seed_everything(seed, verbose=False)
    model = RetrievalModel(**preset["model"]["init_args"] | MEMORIES[memory] | {"rule": rule})
    data = RetrievalDataModule(**preset["data"]["init_args"] | {"n_keys": n_keys})
    losses = []
    callbacks = [
        EarlyStopping(**preset["trainer"].pop("callbacks")[0]["init_args"]),
        LambdaCallback(on_validation_end=lambda trainer, _: losses.append(trainer.callback_metrics["val/loss"].item())),
    ]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = Trainer(**preset["trainer"], **quiet, devices=1, num_sanity_val_steps=0, callbacks=callbacks)
    trainer.fit(model, data)
    published = dict(zip(SIZES, PUBLISHED[task, memory, rule], strict=False)).get(n_keys)
    cell = {"task": task, "memory": memory, "rule": rule, "n_keys": n_keys, "seed": seed}
    return cell | {"steps": trainer.global_step, "loss": round(min(losses), 4), "published_loss": published}


def main() -> None:
    """Measure each cell of the table and write it as soon as it is known."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_keys", type=int, nargs="+", default=[20, 80, 200])
    parser.add_argument("--memory", nargs="+", choices=MEMORIES, default=list(MEMORIES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "results" / "retrieval.csv")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)

    rows = []
    for task, memory, rule in PUBLISHED:
        for n_keys in args.n_keys if memory in args.memory else ():
            rows.append(measure(task, memory, rule, n_keys, args.seed))
            print(*(f"{name}={value}" for name, value in rows[-1].items()), flush=True)
            with args.output.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)


if __name__ == "__main__":
    main()
