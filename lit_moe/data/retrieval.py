"""Associative retrieval (Schlag, Irie and Schmidhuber, 2021): see key-value pairs, then recall each key's value."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from lit_moe.data.settings import check_integer, check_seed, global_seed
from lit_moe.data.shuffle import mix
from lit_moe.data.windows import ENDLESS, IGNORE, Loader
from lit_moe.errors import check_choice

VAL_SEQUENCES = 20


class Pairs(NamedTuple):
    """Sequences of key-value pairs.

    Attributes:
        keys: `[batch, time]`, each below `n_keys`.
        values: Likewise.
        targets: Each key's latest value, `[batch, n_keys]`; `IGNORE` for a key that never came.
    """

    keys: Tensor
    values: Tensor
    targets: Tensor


def draw(index: np.ndarray, seed: int, n_keys: int, length: int, repeats: bool) -> Pairs:
    """Return one random sequence for each `index`, a function of that and the seed alone."""
    key = mix(mix(np.array([seed], dtype=np.uint64)) + index.astype(np.uint64))
    noise = mix(key[:, None] + np.arange(2 * length, dtype=np.uint64)).reshape(-1, 2, length)
    keys, values = torch.from_numpy((noise % n_keys if repeats else noise.argsort()).astype(np.int64)).unbind(1)
    latest = torch.full((len(keys), n_keys), -1).scatter_reduce(1, keys, torch.arange(length).expand_as(keys), "amax")
    return Pairs(keys, values, values.gather(1, latest.clamp(min=0)).masked_fill(latest < 0, IGNORE))


@dataclass(eq=False)
class TrainingPairs(Loader):
    """Fresh sequences without end, from the trainer's current step on."""

    seed: int
    n_keys: int
    repeats: bool

    def __len__(self) -> int:
        return ENDLESS

    def __iter__(self) -> Iterator[Pairs]:
        length = self.n_keys * (2 if self.repeats else 1)
        for step in range(self.batches_done, ENDLESS):
            # The first indices are the validation sequences'.
            index = VAL_SEQUENCES + step * self.global_batch + self.rows
            yield draw(index, self.seed, self.n_keys, length, self.repeats)


@dataclass(eq=False)
class ValidationPairs:
    """One batch, the same on every rank. Lightning would take a plain list for several loaders."""

    batch: Pairs

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Pairs]:
        yield self.batch


class RetrievalDataModule(LightningDataModule):
    """Random key-value pairs to memorise.

    Args:
        task: capacity gives every key once. update trains on twice as many pairs, drawn with repeats, so that values
            must be overwritten; like the authors' code, it validates on n_keys pairs.
        n_keys: The number of keys, and of values; at most 2,000, since memory grows with its square.
        batch_size: Sequences in a batch, per device. Every key of each is queried, so few are needed: the paper
            queries one key in each of 32.
        seed: Sets the sequences. By default, the run's seed.
    """

    def __init__(self, task: str = "capacity", n_keys: int = 20, batch_size: int = 2, seed: int | None = None) -> None:
        super().__init__()
        check_choice("task", task, ("capacity", "update"))
        self.n_keys = check_integer("n_keys", n_keys, 1, 2000)
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.repeats, seed = task == "update", check_seed(seed)
        self.seed = global_seed() if seed is None else seed
        values = {"task": task, "n_keys": self.n_keys, "batch_size": self.batch_size, "seed": seed}
        self.save_hyperparameters(values, logger=False)

    def train_dataloader(self) -> TrainingPairs:
        return TrainingPairs(self.batch_size, self.trainer, self.seed, self.n_keys, self.repeats)

    def val_dataloader(self) -> ValidationPairs:
        return ValidationPairs(draw(np.arange(VAL_SEQUENCES), self.seed, self.n_keys, self.n_keys, self.repeats))

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.hparams["seed"] is None:
            self.seed = state_dict["seed"]
