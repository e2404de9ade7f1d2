"""The LightningCLI that turns the flags of `fit` and `validate` into a model, a data module and a trainer."""

import warnings
from argparse import ArgumentError
from typing import Any

import torch
from jsonargparse import Namespace
from lightning import LightningDataModule, Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_moe.callbacks import TextSamples
from lit_moe.cli import COMMANDS
from lit_moe.cli.arguments import PRESETS
from lit_moe.cli.messages import ShortErrors
from lit_moe.cli.wandb_logger import WandbOptions
from lit_moe.data import TextDataModule
from lit_moe.errors import UserError, check_range
from lit_moe.models import Module, SwitchLM
from lit_moe.ops.precision import has_native_bfloat16
from lit_moe.parallel.strategies import USE_INSTEAD

TRAINER_DEFAULTS = {
    "devices": 1,
    "max_steps": 2000,
    "val_check_interval": 500,
    "check_val_every_n_epoch": None,
    "log_every_n_steps": 25,
    "gradient_clip_val": 1.0,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}


class Cli(LightningCLI):
    """Parses `args`, and builds the model and the data module. `make_trainer` builds the rest."""

    parser: ShortErrors

    def __init__(self, command: str, args: list[str]) -> None:
        self.command, self.listing_help = command, "--help" in args or "-h" in args
        super().__init__(
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=ShortErrors,
            parser_kwargs={
                "prog": f"lit-moe {command}",
                "description": f"{COMMANDS[command][1]} --config takes a file or a preset: {', '.join(PRESETS)}.",
                "allow_abbrev": False,
                "usage": "%(prog)s [--config PRESET_OR_FILE ...] [OPTIONS]",
            },
            args=["--help"] if self.listing_help else ["--model=SwitchLM", "--data=TextDataModule", *args],
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--run_dir", type=str | None, help="The run's folder; by default, a new one under runs/.")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume or validate.")
        parser.add_argument("--init_from", type=str | None, help="Start a new run from this checkpoint's weights.")
        parser.add_argument("--checkpoint_seconds", type=float, default=180, help="Longest wait for a last.ckpt.")
        skip = {"vocab_size", "tokenizer"}
        if self.listing_help:  # A choice of classes would hide their options behind --model.help.
            parser.add_class_arguments(SwitchLM, "model", skip=skip)
            parser.add_class_arguments(TextDataModule, "data")
        else:
            parser.add_subclass_arguments(Module, "model", skip=skip, required=True)
            parser.add_subclass_arguments(LightningDataModule, "data", required=True)
        parser.add_class_arguments(WandbOptions, "wandb")
        parser.add_class_arguments(TextSamples, "samples")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            with warnings.catch_warnings():  # Settings carry over to a later preset's class, which is what we want.
                warnings.filterwarnings("ignore", message=r"\s*(Changing class_path|By default only one)")
                self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise self.parser.explain(error) from error

    def _set_seed(self) -> None:
        seed = self.config.seed_everything
        if seed is not False:
            seed = torch.seed() % 2**32 if seed is True else seed
            check_range("seed_everything", seed, 0, 2**32 - 1)
            self.config.seed_everything = seed_everything(seed, verbose=False)

    def instantiate_classes(self) -> None:
        try:
            self.config_init = self.parser.instantiate(self.config)
        except UserError:
            raise
        except (ValueError, TypeError, MisconfigurationException) as error:
            raise self.parser.explain(error) from error
        self.model, self.datamodule = self.config_init.model, self.config_init.data

    def make_trainer(self, callbacks: list[Any], loggers: list[Any], plugins: list[Any]) -> Trainer:
        """Build the trainer, with these parts added to any that the user gave."""
        settings = self.config_init.trainer.as_dict()
        for name in ("accumulate_grad_batches", "log_every_n_steps"):
            check_range(f"trainer.{name}", settings[name], 1)
        if settings["max_steps"] != -1:
            check_range("trainer.max_steps", settings["max_steps"], 1)
        if settings["default_root_dir"] is not None:
            raise UserError("trainer.default_root_dir has no effect here: use --run_dir.")
        if settings["overfit_batches"]:
            raise UserError("trainer.overfit_batches cannot repeat these windows: use a short --data.corpus.")
        if settings["limit_train_batches"] == 0:
            raise UserError("trainer.limit_train_batches of 0 would train nothing. To score a model, use validate.")
        check_range("trainer.gradient_clip_val", settings["gradient_clip_val"] or 0, 0)
        if isinstance(settings["strategy"], str) and settings["strategy"].startswith(("fsdp", "deepspeed", "expert")):
            raise UserError(f"Lightning's {settings['strategy']} strategy cannot train these models. {USE_INSTEAD}")
        for name, ours in [("callbacks", callbacks), ("logger", loggers), ("plugins", plugins)]:
            given = settings[name] if isinstance(settings[name], list) else [settings[name]]
            theirs = [part for part in given if not isinstance(part, bool | None)]
            # A callback that the user has configured takes the place of ours.
            ours = [part for part in ours if not any(isinstance(other, type(part)) for other in theirs)]
            settings[name] = False if settings[name] is False else ours + theirs
        settings |= self._validation_interval(settings)
        if settings["precision"] is None:
            settings["precision"] = _best_precision(settings["accelerator"])
        try:
            self.trainer = Trainer(**settings)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"trainer: {' '.join(str(error).split())[:400]}") from error
        return self.trainer

    def count_epochs_as_steps(self) -> None:
        """Turn `max_epochs` into `max_steps`, by which the schedule, validation and resuming all go."""
        trainer, data = self.trainer, self.datamodule
        if (trainer.max_epochs or -1) < 0 or not type(data).__module__.startswith("lit_moe"):
            return
        if not isinstance(data, TextDataModule):
            raise UserError(f"{type(data).__name__} has no epochs: use trainer.max_steps.")
        batches, limit = len(data.train_dataloader()) // trainer.world_size, trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        steps = (trainer.max_epochs or 1) * max(1, batches // trainer.accumulate_grad_batches)
        steps = steps if trainer.max_steps == -1 else min(steps, trainer.max_steps)
        trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = steps, -1
        self.config.trainer.max_steps, self.config.trainer.max_epochs = steps, None
        vars(trainer).update(self._validation_interval(self.config_init.trainer.as_dict() | {"max_steps": steps}))

    @staticmethod
    def _validation_interval(settings: dict[str, Any]) -> dict[str, Any]:
        """Count in optimizer steps, where Lightning counts batches. A fraction is one of the run, if that ends."""
        interval, steps = settings["val_check_interval"], settings["max_steps"]
        if isinstance(interval, float) and steps == -1:
            return {"check_val_every_n_epoch": settings["check_val_every_n_epoch"] or 1}
        if isinstance(interval, float):
            check_range("trainer.val_check_interval, as a share of the run,", interval, 0, 1)
            interval = max(1, round(interval * steps))
        if not isinstance(interval, int):
            return {}
        check_range("trainer.val_check_interval", interval, 1)
        return {"val_check_interval": interval * settings["accumulate_grad_batches"]}

    def flat_config(self) -> dict[str, Any]:
        """Return the resolved settings by their flags' names, as a sweep names them."""
        return {key.replace("init_args.", ""): value for key, value in Namespace(self.config).items()}


def _best_precision(accelerator: object) -> str:
    device = "cpu" if accelerator == "cpu" else "cuda" if torch.cuda.is_available() else "mps"
    if device == "mps" and not torch.backends.mps.is_available():
        device = "cpu"
    return "bf16-mixed" if has_native_bfloat16(device) else "32-true"
