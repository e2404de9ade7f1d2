"""The run's record in Weights & Biases: offline unless asked, and never a reason for training to stop."""

import os
import secrets
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only
lazy import wandb

from lit_moe.errors import UserError, check_choice

STEP = "trainer/global_step"
BEST = {"val/loss": "min", "val/perplexity": "min", "val/bits_per_char": "min", "val/accuracy": "max"}


@dataclass
class WandbOptions:
    """Weights & Biases.

    Args:
        mode: Only online uploads anything. Unset, it follows WANDB_MODE, and failing that is offline.
        project: The project. Unset, it follows WANDB_PROJECT, and failing that is lit-moe.
        entity: The user or team.
        name: The run's name; by default, its folder's.
        tags: Labels for the run, as in [a, b].
        log_model: Keep the best checkpoint as an artifact.
    """

    mode: Literal["offline", "online", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    log_model: bool = False

    @property
    def chosen_mode(self) -> str:
        """The mode, after the environment and the default."""
        mode = self.mode or os.environ.get("WANDB_MODE") or "offline"
        check_choice("WANDB_MODE", mode, ("offline", "online", "disabled"))
        return mode


class WandbRecord(WandbLogger):
    """Sends W&B one row for each step, and turns its failures in mid-run into one warning."""

    def __init__(self, folder: Path, options: WandbOptions) -> None:
        self.folder, self.options, self.online = folder, options, options.chosen_mode == "online"
        # W&B names a part of a run [offline-]run-TIME-ID. Online it can be continued; offline the parts share a group.
        parts = sorted(folder.glob("wandb/*run-*-*"), key=lambda part: part.name.removeprefix("offline-"))
        ids = {part.name.removeprefix("offline-").split("-", 2)[2]: part.name.startswith("run-") for part in parts}
        continued = [run_id for run_id, was_online in ids.items() if was_online and self.online]
        run_id = continued[-1] if continued else (not ids and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(4)
        super().__init__(
            name=options.name or os.environ.get("WANDB_NAME") or folder.absolute().name,
            save_dir=folder.absolute(),  # W&B's own process may have another working folder.
            id=run_id,
            project=options.project or os.environ.get("WANDB_PROJECT") or "lit-moe",
            entity=options.entity,
            tags=options.tags,
            group=os.environ.get("WANDB_RUN_GROUP") or next(iter(ids), run_id),
            mode=options.chosen_mode,
            resume="allow" if self.online else None,
            settings={"silent": True, "console": "off", "finish_timeout": 600},
        )
        del self._wandb_init["anonymous"]  # Lightning passes it, and W&B warns that it is gone.
        self._row: dict[str, Any] = {}
        self._step, self._failed = 0, False

    def start(self, config: Mapping[str, Any], hidden: Iterable[str]) -> None:
        """Open the run, with its resolved config, and with no panels for the `hidden` keys."""
        if not self.online:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        try:
            run = self.experiment
        except wandb.Error as error:
            cause = str(error).strip().partition("\n")[0]
            fix = "\nRun `wandb login`, or use --wandb.mode offline." if self.online else ""
            raise UserError(f"W&B could not start: {cause}{fix}") from error
        run.config.update(config, allow_val_change=True)
        for name, best in BEST.items():
            run.define_metric(name, step_metric=STEP, summary=f"{best},last")
        for name in hidden:
            run.define_metric(name, step_metric=STEP, hidden=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = self._step = max(step or 0, self._step)  # Lightning's own `log` counts one step behind.
        if step != self._row.get(STEP):
            self.save()
        self._row |= {**metrics, STEP: step}

    @rank_zero_only
    def save(self) -> None:
        row, self._row = self._row, {}
        if row and not self._failed:
            with self._carrying_on():
                self.experiment.log(row)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.save()

    def finish(self, exit_code: int) -> str:
        """Close the run, and return a line that says where it is."""
        self.save()
        url, best = None, self.folder / "checkpoints" / "best.ckpt"
        with self._carrying_on():
            if self.options.log_model and best.exists():
                self.experiment.log_artifact(best, name=f"model-{self.experiment.id}", type="model", aliases=["best"])
            url = self.online and self.experiment.url
            self.experiment.finish(exit_code)
        if self._failed:
            with self._carrying_on():  # Otherwise it tries again as Python exits, and prints a traceback.
                wandb.teardown()
        if self.online:
            return f"W&B: {url or 'the run did not close'}"
        parts = [str(part) for part in sorted(self.folder.glob("wandb/offline-run-*"))]
        return f"W&B is offline. To upload the run: {shlex.join(['wandb', 'sync', *parts])}"

    @contextmanager
    def _carrying_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                print(f"\nW&B failed ({error!r}). The run goes on, and metrics.csv stays complete.", file=sys.stderr)
            self._failed = True
