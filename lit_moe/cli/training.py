"""`lit-moe fit` and `lit-moe validate`: check everything, claim a folder, run, and say where the results are."""

import logging
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product, starmap
from pathlib import Path
from typing import Any

from lightning import Callback

from lit_moe import callbacks
from lit_moe.callbacks.checkpoints import Stopped
from lit_moe.cli import run_folder
from lit_moe.cli.arguments import Arguments, as_argument, read_config, saved_settings
from lit_moe.cli.csv_logger import MetricsFile
from lit_moe.cli.lightning_cli import Cli
from lit_moe.cli.memory import check_memory
from lit_moe.cli.messages import explained
from lit_moe.cli.wandb_logger import WandbRecord
from lit_moe.errors import UserError
from lit_moe.models import LanguageModel
from lit_moe.models.checkpoint import AtomicCheckpointIO
from lit_moe.parallel import check_strategy, private_rendezvous
from lit_moe.terminal import printable


def fit(args: list[str]) -> None:
    """Train, from nothing, from a checkpoint's weights, or from where a run stopped."""
    run = Run("fit", args)
    if run.resuming and 0 <= run.trainer.max_steps <= run.checkpoint["global_step"]:
        run.say(f"The run is at step {run.checkpoint['global_step']} already. To go on, raise --trainer.max_steps.")
        return
    with run.recording():
        run.trainer.fit(run.model, datamodule=run.data, ckpt_path=run.ckpt_path)
        if rows := run.cli.config_init.samples.rows:
            run.say(f"\n{rows[-1][1].strip()}\n")
        run.summarise(("val/loss", "val/perplexity", "perf/train_seconds"))


def validate(args: list[str]) -> None:
    """Score a checkpoint."""
    run = Run("validate", args)
    with run.recording():
        run.trainer.validate(run.model, datamodule=run.data, ckpt_path=run.ckpt_path, verbose=False)
        run.summarise(("val/loss", "val/perplexity", "val/bits_per_char", "val/accuracy", "val/tokens"))


class Run:
    """All the parts of one command, built and checked. Nothing is written until `recording`."""

    def __init__(self, command: str, args: list[str]) -> None:
        for library in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(library).setLevel(logging.WARNING)
        logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # Their results are log messages.
        if command == "validate":  # It has no use for the state of the callbacks that trained the checkpoint.
            warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`")
        self.command, typed = command, Arguments.read(args)
        self.ckpt_path, self.init_from = typed.paths.get("ckpt_path"), typed.paths.get("init_from")
        self.resuming = command == "fit" and self.ckpt_path is not None
        self.cli = Cli(command, self._with_saved_settings(typed))
        self.model, self.data = self.cli.model, self.cli.datamodule
        if command == "validate" and self.ckpt_path is None:
            raise UserError("validate needs a checkpoint: --ckpt_path RUN/checkpoints/best.ckpt.")
        self._choose_folder(typed.name or ("switch" if command == "fit" else command))

        options = self.cli.config_init.wandb
        self.metrics = MetricsFile(self.folder)
        self.wandb = None if options.chosen_mode == "disabled" else WandbRecord(self.folder, options)
        loggers = [self.metrics, self.wandb] if self.wandb else [self.metrics]
        self.trainer = self.cli.make_trainer(self._callbacks(), loggers, [AtomicCheckpointIO()])
        self._check(typed)
        if command == "fit":
            self.cli.count_epochs_as_steps()
        for note in self._notes(typed):
            self.say(f"Note: {note}")

    def _with_saved_settings(self, typed: Arguments) -> list[str]:
        """Put what a checkpoint and its run supply before the user's arguments, which therefore win."""
        self.checkpoint: dict[str, Any] = {}
        self.source = run_folder.folder_of(self.ckpt_path) if self.ckpt_path and self.resuming else None
        self.source_config = read_config(self.source / "config.yaml") if self.source else {}
        self.source_config.pop("run_dir", None)
        configs, args = [self.source_config], typed.args
        if self.ckpt_path and self.init_from:
            raise UserError("Give --ckpt_path, to resume or validate, or --init_from, to start a new run; not both.")
        if path := self.ckpt_path or self.init_from:
            self.checkpoint, saved = saved_settings(path, with_precision=self.ckpt_path is not None)
            if self.source:  # Its config may name the user's own classes.
                saved["model"].pop("class_path")
                saved["data"].pop("class_path")
            if "data.corpus" in typed.keys and not self.resuming:  # Or the old text would be scored as the new.
                saved["data"]["init_args"].pop("val_corpus", None)
            configs.append(saved)
        if "trainer.max_epochs" in typed.keys and "trainer.max_steps" not in typed.keys:
            args = [*args, "--trainer.max_steps=-1"]
        return [*map(as_argument, filter(None, configs)), *args]

    def _choose_folder(self, name: str) -> None:
        given, home = self.cli.config.run_dir, self.source
        # Going on from an earlier checkpoint in the same folder would overwrite the steps after it.
        if Path(self.ckpt_path or "").name != "last.ckpt":
            home = None
        self.folder = Path(given).expanduser() if given else home or run_folder.new_folder(name)
        self.in_place = home is not None and self.folder.resolve() == home.resolve()

    def _callbacks(self) -> list[Callback]:
        config = self.cli.config
        chosen: list[Callback] = [callbacks.Throughput()]
        if isinstance(self.model, LanguageModel):
            chosen += [
                callbacks.Perplexity(),
                callbacks.ExpertLoad(),
                callbacks.RouteProbabilityHistogram(),
                callbacks.ParameterCount(),
                callbacks.Traffic(),
                callbacks.LoadMap(),
                callbacks.RouterViewLogger(),
                callbacks.RouteHistory(self.folder),
            ]
            if self.command == "fit":
                chosen.append(self.cli.config_init.samples)
        if config.trainer.enable_progress_bar is not False:
            chosen.append(callbacks.Progress())
        if config.trainer.enable_checkpointing is not False:
            chosen.append(callbacks.Checkpoints(self.folder / "checkpoints", config.checkpoint_seconds))
        return chosen

    def _check(self, typed: Arguments) -> None:
        """Meet every mistake that can be met before a folder is made or a process is started."""
        model, data, seed = self.model, self.data, self.cli.config.seed_everything
        saved = self.source_config.get("seed_everything", self.checkpoint.get("lit_moe", {}).get("seed"))
        if self.resuming and "seed_everything" in typed.keys and saved not in (None, seed):
            raise UserError(f"A resumed run keeps its seed, {saved}. To start a new run from it, use --init_from.")
        if type(data).__name__ != model.data_kind and type(data).__module__.startswith("lit_moe"):
            raise UserError(f"{type(model).__name__} needs {model.data_kind}, not {type(data).__name__}.")
        check_strategy(self.trainer, getattr(model, "arch", None))
        if not isinstance(model, LanguageModel):
            if self.checkpoint and not self.ckpt_path:
                raise UserError("--init_from is for language models.")
            return
        if self.checkpoint:
            if self.checkpoint["lit_moe"].get("tokenizer") is None:
                raise UserError("The checkpoint has no tokenizer: its model was not trained on a TextDataModule.")
            model.adopt(self.checkpoint) if self.ckpt_path else model.start_from(self.checkpoint)
            saved = self.checkpoint.get("datamodule_hyper_parameters", data.hparams)["tokenizer"]
            if data.hparams["tokenizer"] != saved:
                raise UserError(f"The tokenizer cannot change: the checkpoint's weights are for {saved}.")
            data.tokenizer = model.tokenizer
        data.setup(self.command)
        if self.resuming:
            model.check_resumable(self.checkpoint)
            data.check_unchanged(self.checkpoint.get(type(data).__qualname__))
        if self.command == "fit":
            data.tokenizer.encode(self.cli.config.samples.prompt)
        check_memory(model, data, self.trainer, training=self.command == "fit")

    def _notes(self, typed: Arguments) -> Iterator[str]:
        """Yield what the user would otherwise not expect of this run."""
        if isinstance(self.model, LanguageModel) and self.command == "fit":
            for name, reason in self.model.recipe.idle().items():
                if f"model.{name}" in typed.keys:
                    yield f"{name} does not change training while {reason}."
        if self.resuming and not self.source:
            yield (
                "the checkpoint is not in its run's folder, so the trainer's settings are your flags and the defaults: "
                f"the schedule ends at step {self.trainer.max_steps}."
            )
        if self.source and self.cli.config.wandb.mode == "online" and "wandb.mode" not in typed.keys:
            yield f"W&B is online, as {self.source / 'config.yaml'} says."

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Open the run's folder and logs on rank 0, and close them however the run ends."""
        first = self.trainer.is_global_zero
        try:
            with self._opened() if first else nullcontext(), private_rendezvous(self.trainer):
                self.checkpoint = {}  # Windows cannot replace a file that is still mapped.
                with explained():
                    yield
        except Stopped:
            resume = ["lit-moe", "fit", "--ckpt_path", str(self.folder / "checkpoints" / "last.ckpt")]
            self.say(f"Stopped after step {self.trainer.global_step}. To resume: {shlex.join(resume)}")
            raise
        except UserError:
            if not first:
                sys.exit(0 if self.trainer.local_rank else 2)  # Rank 0 has met it too, and reports it.
            raise

    @contextmanager
    def _opened(self) -> Iterator[None]:
        # Without its folder and the checkpoint that it resumed, the config starts the same run afresh.
        config = self.cli.config.clone()
        config.run_dir = None
        config.ckpt_path = str(Path(self.ckpt_path).absolute()) if self.ckpt_path and not self.resuming else None
        config.init_from = self.init_from and str(Path(self.init_from).absolute())
        text = self.cli.parser.dump(config, skip_unset=False, skip_validation=True)
        with (run_folder.resuming if self.in_place else run_folder.starting)(self.folder, text):
            if self.wandb:
                arch = getattr(self.model, "arch", None)
                # The heat map stands for these: a panel each could be hundreds.
                loads = product(arch.expert_layers, range(arch.n_experts)) if arch else ()
                self.wandb.start(self.cli.flat_config(), starmap("router/layer_{}/load/expert_{}".format, loads))
            if self.in_place:
                self.metrics.keep_until(self.checkpoint["global_step"])
            exit_code = 1
            try:
                yield
                exit_code = 0
            finally:
                lines = [f"The run is in {self.folder}", *([self.wandb.finish(exit_code)] if self.wandb else [])]
                if exit_code == 0 or run_folder.has_results(self.folder):
                    self.say("\n".join(lines))

    def summarise(self, keys: tuple[str, ...]) -> None:
        """Print the latest value of each of these metrics that the run has."""
        values = {key: float(value) for key in keys if (value := self.trainer.callback_metrics.get(key)) is not None}
        self.say(", ".join(f"{key} {value:,.{0 if value.is_integer() else 4}f}" for key, value in values.items()))

    def say(self, text: str) -> None:
        """Print once, however many ranks there are."""
        if self.trainer.is_global_zero:
            print(printable(text))
