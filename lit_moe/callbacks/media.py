"""Logging histograms, tables, images and pages, which only W&B takes."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger
lazy import wandb


def record_media(trainer: Trainer, make: Callable[[ModuleType], dict[str, Any]]) -> None:
    """Log `make(wandb)` at this step. Only rank 0 calls `make`, and only if a W&B logger is there to take it."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            try:
                logger.log_metrics(make(wandb), step=trainer.global_step)
            except (OSError, wandb.Error) as error:  # Media pass through temporary files, which a cleaner may remove.
                warnings.warn(f"W&B did not take a table or picture ({error!r}). The run goes on.", stacklevel=2)
