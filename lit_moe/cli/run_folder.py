"""The folder that holds one run."""

import re
import secrets
import shutil
from datetime import datetime
from pathlib import Path

from lit_moe.errors import UserError

CONTENTS = ("config.yaml", "metrics.csv", "checkpoints", "wandb")


def new_folder(name: str) -> Path:
    """Name a folder under `runs/`. The random end keeps apart runs that start in the same second."""
    return Path(
        "runs", f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:40]}-{secrets.token_hex(3)}"
    )


def folder_of(checkpoint: str) -> Path | None:
    """Return the run folder that a checkpoint lies in, if it lies in one."""
    parent = Path(checkpoint).absolute().parent
    return parent.parent if parent.name == "checkpoints" and (parent.parent / "config.yaml").is_file() else None


def claim(folder: Path, config: str) -> None:
    """Make `folder` this run's, by being the first to create its `config.yaml`."""
    taken = UserError(
        f"{folder} already holds a run. Choose another --run_dir, or resume that run with "
        f"--ckpt_path {folder / 'checkpoints' / 'last.ckpt'}."
    )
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


def release(folder: Path) -> None:
    """Undo `claim` for a run that could not start, so that the same command can be tried again."""
    shutil.rmtree(folder / "wandb", ignore_errors=True)
    (folder / "config.yaml").unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def replace_text(path: Path, text: str) -> None:
    """Rewrite a file so that a crash leaves the old one or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)
