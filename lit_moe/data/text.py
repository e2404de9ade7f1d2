"""The data module for language modelling."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningDataModule

from lit_moe.data.cache import digest
from lit_moe.data.corpus import Corpus
from lit_moe.data.settings import absolute, check_integer, check_seed, global_seed, plain_sources
from lit_moe.data.tokenizer import CharTokenizer, HuggingFaceTokenizer, Tokenizer
from lit_moe.data.tokens import tokenize
from lit_moe.data.windows import Loader, TrainingWindows, ValidationWindows
from lit_moe.errors import UserError


class TextDataModule(LightningDataModule):
    """Text to train and validate on.

    Args:
        corpus: tiny_shakespeare, python_docs, a text file, a folder of them, or a list of paths. The first 90% trains
            and the last 10% validates.
        val_corpus: Separate text to validate on, all of it. The whole of the corpus then trains, less any of
            these files that lie in its folder.
        seq_len: Tokens in a window.
        batch_size: Windows in a batch, per device.
        tokenizer: char, a Hugging Face name such as openai-community/gpt2, or a tokenizer.json file. A model that
            already has a vocabulary keeps it.
        encoding: The encoding of your text files.
        carry_state: Read the text in contiguous streams, so that fast weights carry their state from one window to
            the next. Results then depend on the global batch size.
        seed: Sets the order of the training windows. By default, the run's seed.
    """

    tokenizer: Tokenizer
    train_tokens: np.ndarray
    val_tokens: np.ndarray
    val_chars_per_token: float
    corpus_hash: str

    def __init__(
        self,
        corpus: list[str] | str = "tiny_shakespeare",
        val_corpus: list[str] | str | None = None,
        seq_len: int = 128,
        batch_size: int = 16,
        tokenizer: str = "char",
        encoding: str = "utf-8",
        carry_state: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not tokenizer or not isinstance(tokenizer, str | os.PathLike):
            raise UserError(f"tokenizer must be char, a Hugging Face name or a tokenizer.json file; got {tokenizer!r}.")
        try:
            "a".encode(encoding)
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"encoding must name a text encoding, such as utf-8; got {encoding!r}.") from error
        self.corpus = plain_sources("corpus", corpus)
        self.val_corpus = None if val_corpus is None else plain_sources("val_corpus", val_corpus)
        self.seq_len = check_integer("seq_len", seq_len, 1)
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.encoding, self.carry_state, self.seed = encoding, bool(carry_state), check_seed(seed)
        names = ("corpus", "val_corpus", "seq_len", "batch_size", "encoding", "carry_state", "seed")
        source = absolute(tokenizer) if Path(tokenizer).suffix == ".json" else str(tokenizer)
        self.save_hyperparameters({name: getattr(self, name) for name in names} | {"tokenizer": source}, logger=False)
        self._encoded_with: Tokenizer | None = None

    def setup(self, stage: str | None = None) -> None:
        """Tokenize the text, unless that is done. It needs no trainer; `stage` is "fit" by default.

        The vocabulary is that of the trainer's model if it has one, else `self.tokenizer` if that was assigned, else
        it is made as the `tokenizer` argument says.
        """
        fitting = stage in (None, "fit")
        model = self.trainer.lightning_module if self.trainer else None
        tokenizer = getattr(model, "tokenizer", None) or getattr(self, "tokenizer", None)
        if tokenizer is None or tokenizer != self._encoded_with or (fitting and not hasattr(self, "train_tokens")):
            self._load(tokenizer, fitting)
        else:
            self.tokenizer = tokenizer
        if self.seed is None:
            self.seed = global_seed()
        self._check_length(fitting)

    def _load(self, tokenizer: Tokenizer | None, fitting: bool) -> None:
        # Scoring separate text with a known vocabulary works on a machine that lacks the training text.
        needs_corpus = fitting or tokenizer is None or self.val_corpus is None
        train = val = Corpus(self.val_corpus or self.corpus, self.encoding)
        if self.val_corpus and needs_corpus:
            train = Corpus(self.corpus, self.encoding, held_out=val)
        if tokenizer is None and self.hparams["tokenizer"] == "char":
            tokenizer = CharTokenizer(train.characters + val.characters)
        self.tokenizer = tokenizer or HuggingFaceTokenizer.load(self.hparams["tokenizer"])

        # Split by characters, so that every tokenizer is scored on the same text.
        train_stop, val_start = (train.length, 0) if self.val_corpus else (train.length * 9 // 10,) * 2
        self.val_tokens = tokenize(val, self.tokenizer, val_start, val.length)
        if needs_corpus:
            self.train_tokens = tokenize(train, self.tokenizer, 0, train_stop)
        else:
            vars(self).pop("train_tokens", None)
        scored_characters = val.length - val_start - len(self.tokenizer.decode(self.val_tokens[:1]))
        self.val_chars_per_token = scored_characters / max(len(self.val_tokens) - 1, 1)
        self.corpus_hash = train.hash if train is val else digest(train.hash, val.hash)
        self._encoded_with = self.tokenizer

    def _check_length(self, fitting: bool) -> None:
        streams = Loader(self.batch_size, self.trainer).global_batch if self.carry_state else 1
        needed = streams * self.seq_len + 1 if fitting else 0
        if fitting and len(self.train_tokens) < needed:
            problem = f"{self.corpus} is too short: training needs {needed:,} tokens and has {len(self.train_tokens):,}"
            fix = f"Use more text, or a smaller seq_len{' or batch_size' if self.carry_state else ''}"
        elif len(self.val_tokens) < 2:
            source = self.val_corpus or self.corpus
            problem = f"{source} is too short: validation needs 2 tokens and has {len(self.val_tokens)}"
            fix = "Use more text"
        else:
            return
        # Eleven is the shortest text whose last tenth holds two tokens.
        total = (
            "" if self.val_corpus else f" ({max(math.ceil(needed * 10 / 9), 11):,} in all, as the last 10% validates)"
        )
        raise UserError(f"{problem}{total}. {fix}.")

    def train_dataloader(self) -> TrainingWindows:
        self.setup("fit")
        assert self.seed is not None
        return TrainingWindows(
            self.batch_size, self.trainer, self.train_tokens, self.seq_len, self.carry_state, self.seed
        )

    def val_dataloader(self) -> ValidationWindows:
        # Again, because a checkpoint hands the model its vocabulary after Lightning's call of `setup`.
        self.setup("validate")
        return ValidationWindows(self.batch_size, self.trainer, self.val_tokens, self.seq_len, self.carry_state)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run must share with this one. Its place in the text follows from the step."""
        loader = Loader(self.batch_size, self.trainer)
        streams = {"global batch": loader.global_batch, "accumulation": loader.accumulation, "seq_len": self.seq_len}
        return {"corpus_hash": self.corpus_hash, "seed": self.seed, "streams": streams if self.carry_state else {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up the saved order of windows when a fit resumes, refusing text or streams that have changed."""
        if not self.trainer or self.trainer.state.fn != "fit":
            return
        self.check_unchanged(state_dict)
        for name, value in self.state_dict()["streams"].items():
            if (saved := state_dict["streams"].get(name, value)) != value:
                raise UserError(f"With carry_state, a resumed run must keep its {name} of {saved}; got {value}.")
        if self.hparams["seed"] is None:
            self.seed = state_dict["seed"]

    def check_unchanged(self, state_dict: dict[str, Any] | None) -> None:
        """After `setup`, refuse text other than that of a checkpoint's saved state, if it has one."""
        if state_dict and state_dict["corpus_hash"] != self.corpus_hash:
            names = f"{self.corpus} or {self.val_corpus}" if self.val_corpus else self.corpus
            raise UserError(
                f"The corpus has changed: {names} is not the text that this checkpoint was trained with. "
                "Restore that text to resume, or start a new run from the checkpoint's weights."
            )

    def __getstate__(self) -> dict[str, Any]:
        # A memory map would be pickled with all its contents.
        files = {name: value.filename for name, value in vars(self).items() if isinstance(value, np.memmap)}
        return vars(self) | files | {"_mapped": list(files)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        mapped = {name: np.load(state[name], mmap_mode="r") for name in state.pop("_mapped")}
        vars(self).update(state | mapped)
