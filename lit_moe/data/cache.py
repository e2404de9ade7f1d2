"""A folder of derived files that any number of processes can fill at once, and that is safe to delete."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from platformdirs import user_cache_path

from lit_moe.errors import UserError


def folder(variable: str) -> Path:
    """Return the folder that an environment variable names, or else the user's cache."""
    return Path(os.environ.get(variable) or user_cache_path("lit_moe")).expanduser().absolute()


def digest(*values: object) -> str:
    """Return the SHA-256 of plain values."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def cached[T](name: str, write: Callable[[BinaryIO], object], read: Callable[[Path], T]) -> T:
    """Read an entry, first writing it if it is missing or damaged. No reader sees a half-written one."""
    path = folder("LIT_MOE_CACHE_DIR") / "tokens" / name
    partial = path.with_suffix(".partial")
    unreadable = suppress(OSError, ValueError, EOFError)
    with unreadable:
        return read(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with unreadable:  # Another process may have written it while this one waited.
                return read(path)
            try:
                with partial.open("wb") as file:
                    write(file)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {path.parent}: {error.strerror}. "
            "Set LIT_MOE_CACHE_DIR to a writable folder with room."
        ) from error
    return read(path)
