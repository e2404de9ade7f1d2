"""The folder that holds one run."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from lit_moe.errors import UserError

CONTENTS = ("config.yaml", "metrics.csv", "checkpoints", "wandb")
LOCK = ".lock"


def new_folder(name: str) -> Path:
    """Name a folder under `runs/`. The random end keeps apart runs that start in the same second."""
    return Path(
        "runs", f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:40]}-{secrets.token_hex(3)}"
    )


def folder_of(checkpoint: str) -> Path | None:
    """Return the run folder that a checkpoint lies in, if it lies in one."""
    parent = Path(checkpoint).absolute().parent
    is_run = parent.name == "checkpoints" and all((parent.parent / name).is_file() for name in CONTENTS[:2])
    return parent.parent if is_run else None


@contextmanager
def starting(folder: Path, config: str) -> Iterator[None]:
    """Hold a new run's folder. If the run is refused before it has any result, the same command can be tried again."""
    _claim(folder, config)
    (folder / "metrics.csv").touch()
    try:
        with _lock(folder):
            yield
    except UserError:
        if not has_results(folder):
            _release(folder)
        raise


@contextmanager
def resuming(folder: Path, config: str) -> Iterator[None]:
    """Hold an old run's folder. The new `config` stays only if the run gets as far as a new checkpoint."""
    path, last = folder / "config.yaml", folder / "checkpoints" / "last.ckpt"
    with _lock(folder):
        before, written = path.read_text(encoding="utf-8"), last.stat().st_mtime_ns
        replace_text(path, config)
        try:
            yield
        except BaseException:
            if last.stat().st_mtime_ns == written:
                replace_text(path, before)
            raise


def has_results(folder: Path) -> bool:
    """Say whether a run has logged or saved anything."""
    return (folder / "metrics.csv").stat().st_size > 0 or (folder / "checkpoints").exists()


def _claim(folder: Path, config: str) -> None:
    """Make `folder` this run's, by being the first to create its `config.yaml`."""
    last = folder / "checkpoints" / "last.ckpt"
    resume = f", or resume that run with --ckpt_path {last}" if last.exists() else ""
    taken = UserError(f"{folder} already holds a run. Choose another --run_dir{resume}.")
    if any((folder / name).exists() for name in CONTENTS):
        raise taken
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Could not make the run folder {folder}: {error.strerror}. Choose another --run_dir."
        ) from error
    try:
        with (folder / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(config)
    except FileExistsError:
        raise taken from None


def _release(folder: Path) -> None:
    shutil.rmtree(folder / "wandb", ignore_errors=True)
    for name in ("config.yaml", "metrics.csv", LOCK):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def _lock(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"The run in {folder} is still going. Stop it before you resume it.") from None


def replace_text(path: Path, text: str) -> None:
    """Rewrite a file so that a crash leaves the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)
