"""Saying in a line or two what jsonargparse says in a page, and Lightning in a traceback."""

import inspect
import re
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from typing import NoReturn

import torch
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_moe.data import RetrievalDataModule, TextDataModule
from lit_moe.errors import UserError
from lit_moe.models.language import Settings

TYPES = {"int": "a whole number", "float": "a finite number", "bool": "true or false", "str": "text"}
TYPES["list"] = "a list, as in [a, b]"


@contextmanager
def explained() -> Iterator[None]:
    """Turn the mistakes that come to light only once the trainer runs into a `UserError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("The device ran out of memory. Lower batch_size, seq_len or the model's size.") from error
    except (MisconfigurationException, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping"):
            raise
        raise UserError(f"trainer: {' '.join(str(error).split())[:400]}") from error


class ShortErrors(LightningArgumentParser):
    """A parser that raises instead of printing its usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # The parsers of sections and configs call this too, and each builds on the message of the one inside it.
        raise ArgumentError(None, message) from ex

    def explain(self, error: Exception) -> UserError:
        """Return the mistake behind an error from parsing or from building a class."""
        if cause := re.search(r"Errors:\n  - (.*)\n  - Expected a <class 'NoneType'>\n.*Namespace'>", str(error)):
            return UserError(cause[1])
        return UserError(f"{self._shorten(str(error))} See {self.prog} --help.")

    def _shorten(self, message: str) -> str:
        keys = [key for key in re.findall(r'Parser key "([\w.]+)"', message) if key != "config"]
        if unknown := re.search(r"Option '(.+?)' is not accepted|unrecognized arguments: ([^\s=]+)", message):
            return self._unknown(".".join([*keys, unknown[1]]) if unknown[1] else unknown[2])
        if missing := re.match(r"argument (\S+): expected one argument", message):
            return f"An option under {missing[1].partition('/')[0]} needs a value."
        given = re.search(r"(?:Given|(?<!NoneType'>\. )Got) value: (.*)", message)
        literals = ", ".join(re.findall(r"Expected a typing\.Literal\[(.*?)\]", message)).replace("'", "")
        if "import path" in message or "subclass" in message:
            expected = "the name or import path of a class of the right kind, with its settings"
        elif literals:
            expected = f"one of {', '.join(dict.fromkeys(literals.split(', ')))}"
        else:
            kinds = re.findall(r"Expected (?:a )?<class '(\w+)'>", message)
            expected = " or ".join(dict.fromkeys(TYPES[kind] for kind in kinds if kind in TYPES))
        if keys and expected:
            return f"{'.'.join(keys)} must be {expected}" + (f"; got {given[1][:80]}." if given else ".")
        return " ".join(message.split())[:300].rstrip(".") + "."

    def _unknown(self, name: str) -> str:
        if not name.startswith("-") and "." not in name and name.isalpha() and name not in self._options():
            hint = f" A preset or file goes after --config, as in --config {name}."
        else:
            hint = ""
        name = name.lstrip("-").replace("init_args.", "")
        elsewhere = [option for option in self._options() if option.endswith("." + name.rpartition(".")[2])]
        if close := [option for option in elsewhere or get_close_matches(name, self._options(), 1) if option != name]:
            hint = f" Did you mean {close[0]}?"
        return f"There is no option {name} here.{hint}"

    def _options(self) -> list[str]:
        data = [
            name for module in (TextDataModule, RetrievalDataModule) for name in inspect.signature(module).parameters
        ]
        ours = [f"model.{field.name}" for field in fields(Settings)] + [f"data.{name}" for name in data]
        return ours + [action.dest for action in self._actions]
