"""Running a model on text, in order to look at it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_moe.errors import UserError, check_range
from lit_moe.models import LanguageModel
from lit_moe.nn import Output
from lit_moe.ops import Routing
from lit_moe.terminal import printable


def infer(model: LanguageModel, tokens: Tensor) -> Output:
    """Run `[batch, time]` as validation would, and leave the model as it was."""
    with torch.no_grad(), model.evaluating():
        return model(tokens.to(model.device))


def encode(model: LanguageModel, text: str | np.ndarray, limit: float = np.inf) -> Tensor:
    """Return the tokens of a string, or of an array of ids, that is neither empty nor longer than `limit`."""
    if len(text) > limit:
        raise UserError(f"The text has {len(text):,} characters, and this view takes up to {limit:,}. Give it less.")
    if model.tokenizer is None:
        raise UserError("This model has no tokenizer: it was not trained on a TextDataModule.")
    tokens = model.tokenizer.encode(text) if isinstance(text, str) else torch.from_numpy(text.astype(np.int64))
    if not len(tokens):
        raise UserError("The text is empty.")
    return tokens


def labels(model: Any, tokens: Tensor) -> list[str]:
    """Return each token's text, with white space and control characters made visible."""
    visible = str.maketrans({" ": "·", "\n": "¶", "\t": "\\t"})
    return [printable(model.tokenizer.decode([token])).translate(visible) for token in tokens.tolist()]


def require_experts(model: LanguageModel) -> None:
    """Refuse a model with nothing to route."""
    if not model.arch.n_experts:
        raise UserError("This model has no experts, so it has no routing. Try the switch or hybrid preset.")


def spread(tokens: Any, length: int, count: int) -> Tensor:
    """Return up to `count` windows, `[windows, length]`, at even distances through `tokens`; shorter if those are."""
    length = min(length, len(tokens))
    starts = np.linspace(0, len(tokens) - length, max(1, min(count, len(tokens) // length))).astype(np.int64)
    return torch.from_numpy(np.asarray(tokens)[starts[:, None] + np.arange(length)].astype(np.int64))


class Probe:
    """A model, and windows of its training length from all through a text.

    Args:
        model: A language model.
        text: A string, or token ids such as a data module's `val_tokens`.
        n_tokens: About how many tokens to run; one window at least.
        batch_size: Windows that run together, and so share the experts' capacity.
    """

    def __init__(self, model: LanguageModel, text: Any, n_tokens: int = 8192, batch_size: int = 16) -> None:
        check_range("batch_size", batch_size, 1)
        self.model, self.batch_size = model, batch_size
        self.tokens = encode(model, text) if isinstance(text, str) else text
        if len(self.tokens) < 3:
            raise UserError(f"A probe needs 3 tokens or more; got {len(self.tokens)}.")
        self.windows = spread(self.tokens, model.window + 1, n_tokens // model.window)
        self.inputs = self.windows[:, :-1]

    def outputs(self) -> Iterator[Output]:
        """Run each batch."""
        return (infer(self.model, rows) for rows in self.inputs.split(self.batch_size))

    def losses(self, windows: Tensor | None = None) -> Tensor:
        """Return the loss of each token after the first, `[windows, time]`, in these windows or in the probe's own."""
        windows = self.windows if windows is None else windows
        size = max(1, self.batch_size * self.inputs.shape[1] // (windows.shape[1] - 1))  # As many tokens at any length.
        batches = windows.to(self.model.device).split(size)
        pairs = ((infer(self.model, rows[:, :-1]).logits.float().mT, rows[:, 1:]) for rows in batches)
        return torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).cpu()

    @cached_property
    def routings(self) -> list[dict[int, Routing]]:
        """Each batch's routing, by layer."""
        require_experts(self.model)
        return [output.routings for output in self.outputs()]

    def gather(self, field: str) -> Tensor:
        """Return one of `Routing`'s per-token fields for all batches, `[layers, windows, time, top_k]`."""
        batches = [torch.stack([getattr(routing, field) for routing in batch.values()]) for batch in self.routings]
        return torch.cat(batches, dim=1).unflatten(1, self.inputs.shape).cpu()
