"""Batches of windows over an array of tokens, each rank taking its own share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from lightning import Trainer
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lit_moe.data.shuffle import mix, shuffle

IGNORE = -100
ENDLESS = 10**12  # Never reached, and exact as a float, which Lightning turns it into.
BLOCK = 4096  # Windows whose places are worked out together.


class Batch(NamedTuple):
    """Windows of text.

    Attributes:
        inputs: Token ids, `[batch, time]`.
        targets: The next token at each place, `[batch, time]`; `IGNORE` on padding.
        continues: Whether each row follows on from the same row of the previous batch.
    """

    inputs: Tensor
    targets: Tensor
    continues: bool = False


@dataclass(eq=False)
class Loader:
    """Batches of `batch_size` rows for this rank of `trainer`, or for one process if there is none."""

    batch_size: int
    trainer: Trainer | None

    @property
    def global_batch(self) -> int:
        """Rows in a batch, over all ranks."""
        return self.batch_size * (self.trainer.world_size if self.trainer else 1)

    @property
    def rows(self) -> np.ndarray:
        """This rank's rows of the global batch."""
        return np.arange(self.batch_size) + self.batch_size * (self.trainer.global_rank if self.trainer else 0)

    @property
    def accumulation(self) -> int:
        """Batches in an optimizer step."""
        return self.trainer.accumulate_grad_batches if self.trainer else 1

    @property
    def batches_done(self) -> int:
        """Training batches that the run has used. Read inside a generator, it comes after a checkpoint is restored."""
        return self.trainer.global_step * self.accumulation if self.trainer else 0

    def state_dict(self) -> dict[str, int]:
        """Return nothing, since the trainer's step is the only state. Lightning warns on resume without this pair."""
        return {}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Restore nothing."""


@dataclass(eq=False)
class TrainingWindows(Loader):
    """Full windows, from the trainer's current step on. A window depends on the seed and its index alone.

    Each pass cuts the text at a fresh offset and visits every window once: in a fresh random order, or with
    `carry_state` in one contiguous stream for each row of the global batch.
    """

    tokens: np.ndarray
    seq_len: int
    carry_state: bool
    seed: int

    @property
    def streams(self) -> int:
        """The number of parts that the text is read in, side by side."""
        return self.global_batch if self.carry_state else 1

    @property
    def per_pass(self) -> int:
        """Windows in a pass, leaving room for any offset within a window."""
        return max((len(self.tokens) // self.seq_len - 1) // self.streams, 1) * self.streams

    def starts(self, index: np.ndarray) -> np.ndarray:
        """Return the first token's position for each window `index`."""
        lap, place = np.divmod(index.astype(np.uint64), self.per_pass)
        key = mix(mix(np.full_like(lap, self.seed)) + lap)
        if self.carry_state:
            step, stream = np.divmod(place, self.streams)
            window = stream * (self.per_pass // self.streams) + step
        else:
            window = shuffle(place, self.per_pass, key)
        offset = key % (len(self.tokens) - self.per_pass * self.seq_len)
        return (window * self.seq_len + offset).astype(np.int64)

    def __len__(self) -> int:
        if self.trainer and self.trainer.max_steps != -1:
            return ENDLESS
        return max(self.per_pass // (self.global_batch * self.accumulation), 1) * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        windows = sliding_window_view(np.asarray(self.tokens), self.seq_len + 1)
        steps = range(self.batches_done, self.batches_done + len(self))
        per_stream = self.per_pass // self.streams
        size = max(BLOCK // self.batch_size, 1)
        for first in range(0, len(steps), size):
            block = steps[first : first + size]
            starts = self.starts(np.array(block)[:, None] * self.global_batch + self.rows)
            for step, start in zip(block, starts, strict=True):
                rows = windows[start]
                inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
                continues = self.carry_state and step % per_stream > 0
                yield Batch(torch.from_numpy(inputs), torch.from_numpy(targets), continues)


@dataclass(eq=False)
class ValidationWindows(Loader):
    """Windows in which every token but the first is a target exactly once, in as many batches on every rank."""

    tokens: np.ndarray
    seq_len: int
    carry_state: bool

    def __len__(self) -> int:
        return -((1 - len(self.tokens)) // (self.seq_len * self.global_batch))

    def __iter__(self) -> Iterator[Batch]:
        tokens, last = np.asarray(self.tokens), len(self.tokens) - 1
        for step in range(len(self)):
            window = self.rows * len(self) + step if self.carry_state else step * self.global_batch + self.rows
            # A rank with nothing left keeps one masked row: sharded models hang if it skips a batch.
            first_use = self.rows * len(self) if self.carry_state else window
            window = window[: max(np.count_nonzero(first_use * self.seq_len < last), 1)]
            position = window[:, None] * self.seq_len + np.arange(min(self.seq_len, last))
            inputs = tokens.take(position, mode="clip").astype(np.int64)
            targets = tokens.take(position + 1, mode="clip").astype(np.int64)
            targets[position >= last] = IGNORE
            yield Batch(torch.from_numpy(inputs), torch.from_numpy(targets), self.carry_state and step > 0)
