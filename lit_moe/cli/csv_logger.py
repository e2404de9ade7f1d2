"""`metrics.csv`: one row for each step, in a file that is always up to date."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_moe.cli.run_folder import replace_text


class MetricsFile(Logger):
    """Unlike Lightning's CSVLogger, it merges all that is logged at one step, and carries on a resumed run's file."""

    name, version = "metrics", ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self._columns: list[str] = []
        self._row: dict[str, Any] = {}
        self._row_start = self._step = 0

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`config.yaml` has them."""

    def keep_until(self, step: int) -> None:
        """Forget the steps after a checkpoint's, which the resumed run will take again."""
        self._rewrite([], step)
        self._step = step + 1

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = self._step = max(step or 0, self._step)  # Lightning's own `log` counts one step behind.
        if step != self._row.get("step"):
            self._row = {"step": step}
            self._row_start = self.path.stat().st_size if self._columns else 0
        self._row |= {name: int(value) if float(value).is_integer() else value for name, value in metrics.items()}
        if self._row.keys() - self._columns:
            self._rewrite(list(self._row), step - 1)
            self._row_start = self.path.stat().st_size
        with self.path.open("r+b") as file:
            file.seek(self._row_start)
            file.write(self._line(self._row).encode())
            file.truncate()

    def _line(self, row: Mapping[str, Any]) -> str:
        return ",".join(str(row.get(name, "")) for name in self._columns) + "\n"

    def _rewrite(self, columns: list[str], last_step: int) -> None:
        # A last line with no line feed was cut short by a crash.
        lines = self.path.read_text(encoding="utf-8-sig").split("\n")[:-1] if self.path.exists() else []
        old = csv.DictReader(lines, restval="")
        self._columns = list(dict.fromkeys(["step", *(old.fieldnames or ()), *columns]))
        rows = [self._line(row) for row in old if int(row["step"]) <= last_step]
        replace_text(self.path, "".join([",".join(self._columns) + "\n", *rows]))
