"""The argument parser of the commands that do not train."""

import argparse
from typing import NoReturn

from lit_moe.cli import COMMANDS
from lit_moe.errors import UserError


class Parser(argparse.ArgumentParser):
    """Takes text exactly as typed, where LightningCLI's parser would read it as YAML, and keeps its errors short."""

    def __init__(self, command: str) -> None:
        super().__init__(f"lit-moe {command}", description=COMMANDS[command][1], allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")
