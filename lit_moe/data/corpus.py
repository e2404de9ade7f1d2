"""Finding a corpus's files and reading them as one text, in constant memory."""

import hashlib
import json
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO
lazy from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

from lit_moe.data.cache import cached, digest
from lit_moe.data.shakespeare import download
from lit_moe.data.tokenizer import BOM, code_points
from lit_moe.errors import UserError

CHUNK = 2**18  # Characters read at a time.


def python_docs() -> Path:
    """Return a file of the language reference that ships inside Python."""
    text = "\n".join(topics[name] for name in sorted(topics))
    return cached(f"{digest(text)}.txt", lambda file: file.write(text.encode()), lambda path: path.resolve(strict=True))


BUILT_IN = {"tiny_shakespeare": download, "python_docs": python_docs}


def find_files(source: str, held_out: Collection[Path] = ()) -> list[Path]:
    """Return the file that `source` names, or a folder's files in order of name, less hidden and held-out ones."""
    if source in BUILT_IN:
        return [BUILT_IN[source]()]
    root = Path(source)
    if root.is_file():
        return [root]
    if not root.is_dir():
        raise UserError(f"There is no file or folder {source}. A corpus is a path, {' or '.join(BUILT_IN)}.")

    def fail(error: OSError) -> None:
        raise error

    files = []
    for parent, folders, names in os.walk(root, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    skipped = {path.resolve() for path in held_out}
    # `is_file` would pass over a file that cannot be reached, and training would lack its text.
    files = [file for file in files if stat.S_ISREG(file.stat().st_mode)]
    files = [file for file in files if not (skipped and file.resolve() in skipped)]
    return sorted(files, key=lambda file: file.parts)  # By parts, because Windows compares paths without case.


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in chunks, with LF line ends and no byte-order mark."""
    try:
        with path.open(encoding=encoding) as file:
            chunk = file.read(1).removeprefix(BOM)
            while chunk := chunk + file.read(CHUNK - len(chunk)):
                if "\0" in chunk:  # Valid UTF-8, but the mark of a binary file or of UTF-16.
                    raise UnicodeError
                yield chunk
                chunk = ""
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text. Name its encoding, as in --data.encoding cp1252 or utf-16, "
            "or leave the file out."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


class Corpus:
    """Files joined end to end. They are read through once, and again only when one changes.

    Attributes:
        hash: SHA-256 of the text, whatever its paths, encoding and line ends.
        length: The number of characters.
        characters: The distinct characters, sorted.
    """

    def __init__(self, sources: str | list[str], encoding: str, held_out: Corpus | None = None) -> None:
        skipped = [path for path, _ in held_out.files] if held_out else []
        sources = [sources] if isinstance(sources, str) else sources
        self.name = ", ".join(sources)
        try:
            self.files: list[tuple[Path, str]] = [
                (path, "utf-8" if source in BUILT_IN else encoding)
                for source in sources
                for path in find_files(source, skipped)
            ]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
        self._stamp = self._current_stamp()
        summary = cached(f"{self._stamp}.json", self._summarise, lambda path: json.loads(path.read_bytes()))
        self.hash: str = summary["hash"]
        self.length: int = summary["length"]
        self.characters: str = summary["characters"]

    def read(self, task: str, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Yield the characters from `start` to `stop` in chunks, with a progress bar if that takes a while."""
        position = 0
        with tqdm(desc=task, total=stop, unit=" chars", unit_scale=True, delay=1, leave=False) as bar:
            for chunk in (chunk for path, encoding in self.files for chunk in read_text(path, encoding)):
                if stop is not None and position >= stop:
                    break
                if part := chunk[max(start - position, 0) : None if stop is None else stop - position]:
                    yield part
                position += len(chunk)
                bar.update(len(chunk))
        if self._current_stamp() != self._stamp:
            raise UserError(f"{self.name} changed while it was being read. Try again once it is complete.")

    def _current_stamp(self) -> str:
        stats = ((str(path), encoding, path.stat()) for path, encoding in self.files)
        return digest(*((path, encoding, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, encoding, s in stats))

    def _summarise(self, file: BinaryIO) -> None:
        sha, length, seen = hashlib.sha256(), 0, np.zeros(0x110000, dtype=bool)
        for chunk in self.read("Reading"):
            sha.update(chunk.encode(errors="surrogatepass"))
            length += len(chunk)
            seen[code_points(chunk)] = True
        characters = "".join(map(chr, np.flatnonzero(seen)))
        file.write(json.dumps({"hash": sha.hexdigest(), "length": length, "characters": characters}).encode())
