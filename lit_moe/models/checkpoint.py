"""Reading and writing checkpoint files. A file may be a stranger's, and a write may be cut short."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from lit_moe.errors import UserError
from lit_moe.models.base import FORMAT, Module
from lit_moe.models.language import FastWeightsLM, SwitchLM
from lit_moe.models.retrieval import RetrievalModel

MODELS: dict[str, type[Module]] = {model.kind: model for model in (SwitchLM, FastWeightsLM, RetrievalModel)}


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a checkpoint's contents, mapped from the file, refusing any that this version did not or cannot know."""
    if not Path(path).is_file():
        raise UserError(f"{path} is not a file. A run keeps its checkpoints in checkpoints/best.ckpt and last.ckpt.")
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is truncated, or is not a checkpoint.")
    foreign = UserError(f"{path} is not a lit_moe checkpoint.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but would read flipped bits as weights.
            if member := archive.testzip():
                raise zipfile.BadZipFile(member)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise foreign from error
    except Exception as error:  # Damage can surface as an error of any type.
        raise UserError(f"{path} is damaged, or is not a checkpoint.") from error
    match checkpoint:
        case {"lit_moe": {"format": int(version)}} if version > FORMAT:
            raise UserError(f"{path} has format {version}, and this lit_moe reads up to {FORMAT}: upgrade lit_moe.")
        case {"lit_moe": {"model": str(kind)}, "hyper_parameters": dict(), "state_dict": dict()} if kind in MODELS:
            return checkpoint
    raise foreign


def load(path: str | os.PathLike[str]) -> Any:
    """Return the model in a checkpoint: on the CPU, in evaluation mode, with its tokenizer."""
    checkpoint = read_checkpoint(path)
    try:
        with torch.random.fork_rng(devices=[]):
            model = MODELS[checkpoint["lit_moe"]["model"]](**checkpoint["hyper_parameters"])
            model.on_load_checkpoint(checkpoint)
            model.load_state_dict(checkpoint["state_dict"])
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (TypeError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is damaged: its settings and weights do not fit together.") from error
    return model.eval()


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint only with a complete file, and reads through `read_checkpoint`."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, RuntimeError) as error:  # torch turns the file's error into a RuntimeError.
            cause = getattr(error.__context__ or error, "strerror", None) or error
            raise UserError(f"Could not write {path}: {cause}. The checkpoints before it are whole.") from error
        finally:
            partial.unlink(missing_ok=True)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # ddp_spawn brings its weights home through here, as a bare state dict in a file of this name.
        if Path(path).name == ".temp.ckpt":
            return super().load_checkpoint(path, weights_only=True)
        return read_checkpoint(path)
