"""Settings that keep every test offline, seeded and out of the user's folders."""

import os
import random

import pytest
import torch
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LIT_MOE_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        # A missing local file, so that no test downloads the corpus by accident.
        patch.setenv("LIT_MOE_CORPUS_URL", (tmp_path_factory.mktemp("mirror") / "absent.txt").as_uri())
        yield


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that whatever a test's `seed_everything` sets is undone.
    monkeypatch.delenv("PL_GLOBAL_SEED")
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # A command that a test starts runs its own.
    torch.manual_seed(0)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """4,000 characters of made-up sentences."""
    words, draw = "the a cat dog bird sees hears follows near under old small".split(), random.Random(0)  # noqa: SIM905
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text("".join(" ".join(draw.choices(words, k=6)) + ".\n" for _ in range(200))[:4000], newline="")
    return path
