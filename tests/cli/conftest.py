import pytest
from helpers import TINY_FLAGS

from lit_moe.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def flags(text_file):
    """The flags of a tiny run of four steps, without W&B."""
    steps = ["--trainer.max_steps=4", "--trainer.log_every_n_steps=1", "--wandb.mode=disabled"]
    return [*TINY_FLAGS, f"--data.corpus={text_file}", *steps]


@pytest.fixture(scope="session")
def finished(flags, tmp_path_factory):
    """The folder of such a run. Do not change it."""
    folder = tmp_path_factory.mktemp("finished")
    main(["fit", *flags, f"--run_dir={folder}"])
    return folder
