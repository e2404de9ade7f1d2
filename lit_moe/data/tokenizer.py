"""Text to token ids and back. A tokenizer's whole state is plain values, so it travels in the checkpoint."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_moe.errors import UserError

BOM = "\ufeff"


def code_points(text: str) -> np.ndarray:
    """Return the Unicode number of each character."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")


def refuse_unknown(unknown: Collection[str]) -> None:
    """Name the pieces of text that have no token, if there are any."""
    if unknown:
        names = [f"{text!r} (U+{ord(text):04X})" if len(text) == 1 else repr(text) for text in sorted(unknown)[:20]]
        more = f" and {len(unknown) - len(names)} more" if len(unknown) > len(names) else ""
        raise UserError(
            f"The vocabulary has no token for {', '.join(names)}{more}. "
            "Remove such characters, or train a model whose vocabulary has them."
        )


class Tokenizer(ABC):
    """A fixed vocabulary of `vocab_size` tokens. Two tokenizers are equal when their states are."""

    vocab_size: int

    def encode(self, text: str) -> Tensor:
        """Return the ids of `text`, `[tokens]`, treating line ends and a byte-order mark as a corpus does."""
        ids = self._encode(re.sub("\r\n?", "\n", text.removeprefix(BOM)))
        return torch.from_numpy(ids.astype(np.int64))

    def decode(self, ids: Tensor | Iterable[int]) -> str:
        """Return the text of `ids`."""
        return self._decode(ids.tolist() if isinstance(ids, Tensor) else [int(i) for i in ids])

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yield the text of `ids` piece by piece, each as soon as its characters are complete."""
        return (self.decode([i]) for i in ids)

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the ids of a long text that arrives in chunks."""
        return map(self._encode, chunks)

    def check(self, characters: Iterable[str]) -> None:
        """Refuse, by name, characters that have no token."""
        refuse_unknown(self._unknown(set(characters)))

    @abstractmethod
    def state(self) -> dict[str, str]:
        """Return the plain values from which `from_state` rebuilds this tokenizer."""

    @staticmethod
    def from_state(state: dict[str, Any]) -> Tokenizer:
        """Rebuild a tokenizer. The state may be a stranger's: it names no file, address or module."""
        match state:
            case {"kind": "char", "characters": str(characters)}:
                return CharTokenizer(characters)
            case {"kind": "huggingface", "definition": str(definition)}:
                return HuggingFaceTokenizer(definition)
        raise UserError("The saved tokenizer is damaged, or of a kind that this version of lit_moe does not know.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.state() == other.state()

    def __hash__(self) -> int:
        return hash(tuple(self.state().values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_state, (self.state(),)

    @abstractmethod
    def _encode(self, text: str) -> np.ndarray: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _unknown(self, characters: set[str]) -> set[str]: ...


class CharTokenizer(Tokenizer):
    """One token for each distinct character of `characters`, in sorted order."""

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set(characters)))
        self.vocab_size = len(self.characters)
        codes = code_points(self.characters)
        # The last entry stands for every higher code point.
        self._ids = np.full(int(codes.max(initial=0)) + 2, -1, dtype=np.int32)
        self._ids[codes] = np.arange(self.vocab_size)

    def state(self) -> dict[str, str]:
        return {"kind": "char", "characters": self.characters}

    def _encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            self.check(text)
        return ids

    def _decode(self, ids: list[int]) -> str:
        return "".join(self.characters[i] for i in ids)

    def _unknown(self, characters: set[str]) -> set[str]:
        return characters.difference(self.characters)


def _import_tokenizers() -> ModuleType:
    try:
        import tokenizers
    except ImportError as error:
        raise UserError("A Hugging Face tokenizer needs one more package: pip install 'tokenizers<1'") from error
    if not tokenizers.__version__.startswith("0."):
        raise UserError(f"tokenizers {tokenizers.__version__} is not supported: pip install 'tokenizers<1'")
    return tokenizers


class HuggingFaceTokenizer(Tokenizer):
    """Any tokenizer of the `tokenizers` library, given the contents of its `tokenizer.json`."""

    def __init__(self, definition: str) -> None:
        library = _import_tokenizers()
        try:
            self._backend = library.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise UserError(f"The tokenizer is not a valid tokenizer.json: {error}.") from error
        # Many published files cut every text to 512 tokens, or pad it.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._definition: str = self._backend.to_str()
        self.vocab_size = max(self._backend.get_vocab().values(), default=-1) + 1
        model = json.loads(self._definition)["model"]
        self._unknown_id = self._backend.token_to_id(name) if (name := model.get("unk_token")) else model.get("unk_id")

    @classmethod
    def load(cls, source: str) -> HuggingFaceTokenizer:
        """Read a `.json` file, or fetch a tokenizer from the Hugging Face Hub by name."""
        backend = _import_tokenizers().Tokenizer
        read = backend.from_file if Path(source).suffix == ".json" else backend.from_pretrained
        try:
            return cls(read(source).to_str())
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Could not load the tokenizer {source!r}: {cause}\n"
                "tokenizer takes char, a tokenizer.json file, or a Hugging Face name such as openai-community/gpt2."
            ) from error

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        decoder = _import_tokenizers().decoders.DecodeStream(skip_special_tokens=False)
        pending = []
        for token in map(int, ids):
            pending.append(token)
            if piece := decoder.step(self._backend, token):
                pending.clear()
                yield piece
        if rest := self._decode(pending):  # The ids ended inside a character.
            yield rest

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        # Each chunk's last word waits for the next chunk, so that no word is tokenized in halves.
        rest = ""
        for chunk in chunks:
            text = rest + chunk
            rest = re.findall(r"\s?\S{0,250}\s{0,250}\Z", text[-501:])[0]
            yield self._encode(text.removesuffix(rest))
        yield self._encode(rest)

    def state(self) -> dict[str, str]:
        return {"kind": "huggingface", "definition": self._definition}

    def _encode(self, text: str) -> np.ndarray:
        self.check(text)
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
        spans = (encoding.token_to_chars(int(i)) for i in np.flatnonzero(ids == self._unknown_id))
        # Text may spell out the unknown token itself, as WikiText does.
        pieces = {text[start:stop].strip() for start, stop in spans}
        refuse_unknown({piece for piece in pieces if self._backend.token_to_id(piece) != self._unknown_id})
        return ids

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def _unknown(self, characters: set[str]) -> set[str]:
        # These would vanish without a trace. White space may: many tokenizers only split on it.
        return {
            character
            for character in characters
            if "\ud800" <= character <= "\udfff"
            or not (character.isspace() or self._backend.encode(character, add_special_tokens=False).ids)
        }
