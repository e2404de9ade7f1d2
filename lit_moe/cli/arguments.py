"""Turning what the user typed into what LightningCLI parses: presets by name, and a checkpoint's saved settings."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lit_moe.errors import UserError
from lit_moe.models import read_checkpoint
from lit_moe.models.checkpoint import MODELS
from lit_moe.ops.precision import PRECISIONS

_PACKAGE = Path(__file__).parent.parent
# A wheel has the presets inside the package, and a checkout has them beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
PRESETS = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
PATHS = ("ckpt_path", "init_from")


@dataclass
class Arguments:
    """A command line in which every config has been read.

    Attributes:
        args: The arguments, with each config's contents in place of its name.
        name: The first config's name, for the run folder.
        paths: `ckpt_path` and `init_from`, if given.
        keys: The settings that the user gave, presets aside, by their flags' names.
    """

    args: list[str] = field(default_factory=list)
    name: str | None = None
    paths: dict[str, str] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, typed: list[str]) -> Arguments:
        """Read a command line, without its command."""
        self, words = cls(), iter(typed)
        for word in words:
            flag, equals, value = word.partition("=")
            if flag not in ("-c", "--config", "--ckpt_path", "--init_from"):
                self.args.append(word)
                self.keys.add(flag.removeprefix("--").replace("init_args.", ""))
                continue
            if not (value := value if equals else next(words, "")):
                raise UserError(f"{flag} needs a value.")
            config = read_config(value) if flag in ("-c", "--config") else {flag[2:]: value}
            if flag in ("-c", "--config"):
                self.name = self.name or Path(value).stem
            if value not in PRESETS:
                self.keys.update(_flag_names(config))
            self.paths |= {key: str(Path(str(config[key])).expanduser()) for key in PATHS if config.get(key)}
            self.args.append(as_argument(config))
        return self


def _flag_names(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flag_names(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}"


def as_argument(config: dict[str, Any]) -> str:
    """Return the argument that applies `config`."""
    return f"--config={json.dumps(config, default=str, ensure_ascii=False)}"


def read_config(name: str | Path) -> dict[str, Any]:
    """Return the settings in a preset or a YAML file."""
    path = PRESETS.get(str(name), Path(name).expanduser())
    if not path.is_file():
        raise UserError(f"{name} is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {error.problem}" if mark else "save it as UTF-8"  # type: ignore[attr-defined]
        raise UserError(f"{path} is not valid YAML: {problem}.") from error
    if not isinstance(config, dict | None):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`, with settings indented under them.")
    # A section whose settings are all commented out changes nothing.
    return {key: value for key, value in (config or {}).items() if value is not None}


def saved_settings(path: str, with_precision: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a checkpoint, and the config that it may supply: plain model and data values, for classes that we name."""
    checkpoint = read_checkpoint(path)
    model = MODELS[checkpoint["lit_moe"]["model"]]
    config: dict[str, Any] = {}
    for section, class_name, key in [
        ("model", model.kind, "hyper_parameters"),
        ("data", model.data_kind, "datamodule_hyper_parameters"),
    ]:
        values = checkpoint.get(key, {})
        if not isinstance(values, dict) or not all(map(_is_plain, values.values())):
            raise UserError(f"{path} is not a lit_moe checkpoint: its {section} settings are not plain values.")
        values = {name: value for name, value in values.items() if name not in model.taken_from_data}
        config[section] = {"class_path": class_name, "init_args": values}
    if with_precision and checkpoint["lit_moe"].get("precision") in PRECISIONS:
        config["trainer"] = {"precision": checkpoint["lit_moe"]["precision"]}
    return checkpoint, config


def _is_plain(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, str | int | float | None) for item in items)
