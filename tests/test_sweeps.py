"""The sweep files, run as a W&B agent would run them."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from lit_moe import analysis
from lit_moe.cli.training import Run

SWEEPS = sorted((Path(__file__).parents[1] / "sweeps").glob("*.yaml"))
# Added to the end of the agent's command, so that it takes seconds and needs no download.
QUICK = ["--config", "debug", "--data.corpus", "python_docs"]


def commands(path):
    """Yield each point of a sweep's grid, with the command line that an agent builds for it."""
    sweep = yaml.safe_load(path.read_bytes())
    for values in product(*(parameter["values"] for parameter in sweep["parameters"].values())):
        point = dict(zip(sweep["parameters"], values, strict=True))
        macros = create_sweep_command_args({"args": {name: {"value": value} for name, value in point.items()}})
        macros |= {"env": [], "interpreter": [sys.executable], "program": [sweep["program"]]}
        words = create_sweep_command(sweep["command"])
        yield point, [part for word in words for part in (macros[word[2:-1]] if word.startswith("${") else [word])]


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_an_agents_command_trains_its_point_under_its_id(path, tmp_path):
    *_, (point, command) = commands(path)
    save_config_file_from_dict(saved := tmp_path / "point.yaml", {name: {"value": point[name]} for name in point})
    env = os.environ | {"WANDB_RUN_ID": "agent123", "WANDB_SWEEP_ID": "sweep123", "WANDB_SWEEP_PARAM_PATH": str(saved)}
    assert not any("wandb" in word.lower() for word in command[1:])
    subprocess.run([*command, *QUICK], cwd=tmp_path, env=env, check=True)
    run = analysis.Run.read(*tmp_path.glob("runs/*"))
    assert {name: run.config[name] for name in point} == point
    assert run.metrics[yaml.safe_load(path.read_bytes())["metric"]["name"]].notna().any()
    assert list(run.folder.glob("wandb/offline-run-*-agent123"))


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_point_of_the_grid_is_accepted(path):
    for point, command in commands(path):
        arch = Run("fit", [*command[command.index("fit") + 1 :], *QUICK]).model.arch
        assert {name: getattr(arch, name.removeprefix("model.")) for name in point} == point
