"""Runs as tables: their settings, their curves, and how their routing changed."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from lit_moe.analysis.plots import Analysis, heat, lines, tidy
from lit_moe.analysis.probe import Probe
from lit_moe.data import TextDataModule
from lit_moe.errors import UserError, check_choice
from lit_moe.models import load, read_checkpoint
from lit_moe.terminal import printable

RESULTS = {"val/loss": "min", "val/perplexity": "min", "perf/train_seconds": "max", "perf/tokens_per_second": "median"}
RESULTS |= {"params/total": "max", "params/active": "max"}


@dataclass(repr=False)
class Run:
    """A run's `config`, by flag names, and its `metrics`, a row for each step. Its config is only ever data."""

    name: str
    config: dict[str, Any]
    metrics: pd.DataFrame
    folder: Path | None = None

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> Run:
        """Read a run folder, finished or not."""
        folder = Path(folder).expanduser()
        if not (folder / "config.yaml").is_file():
            raise UserError(f"{folder} is not a run folder: it has no config.yaml.")
        log = (folder / "metrics.csv").read_bytes() if (folder / "metrics.csv").exists() else b""
        try:
            settings = pd.json_normalize(dict(yaml.safe_load((folder / "config.yaml").read_bytes()) or {}))
            # A last line with no line feed was cut short.
            metrics = pd.read_csv(io.BytesIO(log.rpartition(b"\n")[0] or b"step"), dtype=float).astype({"step": int})
        except (yaml.YAMLError, ValueError, TypeError, KeyError) as error:
            raise UserError(f"{folder} has a damaged config.yaml or metrics.csv.") from error
        config = {str(key).replace("init_args.", ""): values.tolist()[0] for key, values in settings.items()}
        return cls(folder.resolve().name, config, metrics, folder)

    @classmethod
    def from_wandb(cls, run: Any) -> Run:
        """Read one of `wandb.Api().runs(project)`. It has curves and settings, but no checkpoint."""
        rows = pd.DataFrame([{"trainer/global_step": None}, *run.scan_history()]).select_dtypes("number")
        steps = rows.groupby(rows.pop("trainer/global_step").rename("step")).last() if len(rows.columns) else rows[:0]
        return cls(run.name, dict(run.config), steps.reset_index(names="step").astype({"step": int}))

    @property
    def checkpoint(self) -> Path:
        """`best.ckpt`, or failing that `last.ckpt`."""
        for name in ("best.ckpt", "last.ckpt"):
            if self.folder and (path := self.folder / "checkpoints" / name).is_file():
                return path
        raise UserError(f"{self.name} has no checkpoint of its own.")

    def probe(self, n_tokens: int = 8192, corpus: str | None = None) -> Probe:
        """Return the checkpoint's model with the run's validation text, or with all of another `corpus`."""
        model, saved = load(self.checkpoint), read_checkpoint(self.checkpoint)
        if "corpus_hash" not in (state := saved.get("TextDataModule", {})) and not corpus:
            raise UserError(f"{self.name} was not trained on a TextDataModule.")
        settings = saved.get("datamodule_hyper_parameters", {})
        settings |= {"val_corpus": corpus, "encoding": "utf-8"} if corpus else {}
        names = ("corpus", "val_corpus", "encoding", "seq_len", "batch_size")
        data = TextDataModule(**{name: settings[name] for name in names if name in settings})
        data.tokenizer = model.tokenizer
        data.setup("validate" if corpus else "fit")
        # Without this check, a stranger's checkpoint could have any file quoted in a report.
        if not corpus and data.corpus_hash != state["corpus_hash"]:
            raise UserError(f"{data.corpus} is no longer the text that {self.name} was trained with.")
        return Probe(model, data.val_tokens, n_tokens, data.batch_size)


def names_of(runs: Sequence[Run]) -> list[str]:
    """Return a printable name for each run, numbered where two are alike."""
    uses = Counter(run.name for run in runs)
    return [printable(run.name) + f" ({index + 1})" * (uses[run.name] > 1) for index, run in enumerate(runs)]


def curves(runs: Sequence[Run], metric: str = "val/loss", against: str = "step") -> Analysis:
    """One logged `metric` of each run, by `step` and by `seconds` of training."""
    check_choice("against", against, ("step", "seconds"))
    parts = []
    for name, run in zip(names_of(runs), runs, strict=True):
        rows = run.metrics.reindex(columns=["step", "perf/train_seconds"]).set_axis(["step", "seconds"], axis=1)
        rows["seconds"] = rows.set_index("step")["seconds"].astype(float).interpolate("index").to_numpy()
        parts.append(rows.assign(**{"run": name, metric: run.metrics.get(metric)}).dropna(subset=[metric, against]))
    if not (parts := [part for part in parts if len(part)]):
        raise UserError(f"There is no {metric} to plot against {against}.")
    table, limits = pd.concat(parts, ignore_index=True), None
    if metric == "train/loss" and (later := table[metric][table["step"] > 1]).nunique() > 1:
        limits = 0.95 * later.min(), 1.05 * later.max()  # The untrained first step would flatten the rest.
    return Analysis(f"{metric} by {against.removesuffix('s')}", "", table, lines(against, metric, "run", ylim=limits))


def compare(runs: Sequence[Run]) -> pd.DataFrame:
    """Return a row for each run: its last step, its best losses, its speed and size, and the settings that differ."""
    names = names_of(runs)
    results = [
        {"step": run.metrics["step"].max()}
        | {k: run.metrics[k].agg(how) for k, how in RESULTS.items() if k in run.metrics}
        for run in runs
    ]
    settings = pd.DataFrame([run.config for run in runs], names, dtype=object)
    differ = [key for key, values in settings.items() if values.map(repr).nunique() > 1]
    return pd.DataFrame(results, names).join(settings[differ]).rename_axis("run")


def load_history(run: Run) -> Analysis:
    """Each expert's `share` of first choices at each validation."""
    load = run.metrics.set_index("step").filter(regex=r"^router/layer_\d+/load/expert_\d+$").dropna()
    if load.empty:
        raise UserError(f"{run.name} has logged no expert load.")
    table = load.melt(ignore_index=False, value_name="share").reset_index()
    table[["layer", "expert"]] = table.pop("variable").str.extract(r"(\d+)\D+(\d+)").astype(int)
    table = table.sort_values(["layer", "expert", "step"], ignore_index=True)
    n_experts = table["expert"].nunique()
    few = lines("step", "share", "expert", "layer", level=("even", 1 / n_experts), ylim=(0, 1.1 * load.max(axis=None)))
    caption = f"First choices on the validation text. An even share is {1 / n_experts:.3g}."
    return Analysis(
        "Load over training", caption, table, few if n_experts <= 8 else heat("step", "expert", "share", "layer")
    )


def saturation(run: Run) -> Analysis:
    """The `agreement` of each validation's first choices with the last one's, as in OLMoE (arXiv 2409.02060)."""
    files = {int(path.stem[5:]): path for path in run.folder.glob("routes/step_*[0-9].npy")} if run.folder else {}
    if len(steps := sorted(files)) < 2:
        raise UserError(f"Saturation needs the routes of two validations, and {run.name} has {len(steps)}.")
    try:
        history = np.stack([np.load(files[step]) for step in steps])
    except (ValueError, EOFError) as error:
        raise UserError(f"A file in the routes folder of {run.name} is damaged.") from error
    layers = np.flatnonzero(history[-1, :, 0] >= 0)
    table = tidy({"step": steps, "layer": layers}, agreement=(history == history[-1]).mean(axis=2)[:, layers])
    caption = f"First choices for the same {history.shape[2]:,} validation tokens, beside those at step {steps[-1]:,}."
    return Analysis("Router saturation", caption, table, lines("step", "agreement", "layer", ylim=(0, 1.03)))
