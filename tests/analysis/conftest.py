"""Small models with random weights, and small real runs, on a text that holds markup and terminal escapes."""

import pytest
import torch

from lit_moe import SwitchLM
from lit_moe.cli import main
from lit_moe.data import CharTokenizer

NASTY = '</script><img src=x onerror="window.owned=1">\x1b[2J\u202e$x^$ & 中文\n'
TEXT = "the quick brown fox jumps over the lazy dog, and then it rests.\n" * 20 + NASTY * 4
SMALL = "--model.d_model 16 --model.d_ff 16 --model.n_layers 2 --model.n_heads 2 --data.seq_len 8 --data.batch_size 4"
SHORT = "--trainer.max_steps 6 --trainer.val_check_interval 2 --trainer.log_every_n_steps 1 --samples.max_new_tokens 0"


@pytest.fixture(scope="session")
def text():
    return TEXT


@pytest.fixture(scope="session")
def nasty():
    return NASTY


@pytest.fixture
def make_model():
    def make(**settings):
        sizes = {"d_model": 16, "d_ff": 16, "n_layers": 2, "n_heads": 2, "n_experts": 4, "zero_init": False}
        model = SwitchLM(tokenizer=CharTokenizer(TEXT), **sizes | settings)
        model.set_window(8)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.2 * torch.randn_like(weight))
        return model.eval()

    return make


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    def fit(name, *flags):
        home = tmp_path_factory.mktemp("runs")
        (corpus := home / "corpus.txt").write_text(TEXT, encoding="utf-8")
        places = ["--data.corpus", str(corpus), "--run_dir", str(home / name), "--wandb.mode", "disabled"]
        main(["fit", *SMALL.split(), *SHORT.split(), "--trainer.accelerator=cpu", *places, *flags])
        return home / name

    return fit


@pytest.fixture(scope="session")
def hybrid_run(fit):
    return fit("hybrid", "--model.mixer", "fast_weights", "--model.n_experts", "4", "--wandb.mode", "offline")


@pytest.fixture(scope="session")
def dense_run(fit):
    return fit("dense", "--model.n_experts", "0")
