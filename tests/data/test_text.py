import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import trainer
from lightning import LightningModule

from lit_moe.data import IGNORE, CharTokenizer, TextDataModule
from lit_moe.errors import UserError


class Reader(LightningModule):
    """Keeps the batches that it is given."""

    def __init__(self, tokenizer=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.tokenizer, self.seen, self.scored = tokenizer, [], []

    def training_step(self, batch):
        self.seen.append((batch.inputs.tolist(), batch.continues))
        return self.weight.square()

    def validation_step(self, batch):
        self.scored += batch.targets[batch.targets != IGNORE].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def ready(*args, stage=None, **kwargs):
    data = TextDataModule(*args, **kwargs)
    data.setup(stage)
    return data


@pytest.fixture
def fit(tmp_path):
    """Return a function that trains, resuming the previous call if asked, and gives the batches seen."""

    def fit(data, resume=False, **settings):
        model, run, checkpoint = Reader(), trainer(**settings), tmp_path / "last.ckpt"
        run.fit(model, data, ckpt_path=checkpoint if resume else None, weights_only=True)
        run.save_checkpoint(checkpoint)
        return model.seen

    return fit


def test_the_first_nine_tenths_train_and_the_rest_validates(write, text):
    data = ready(write(text))
    assert data.tokenizer == CharTokenizer(text)
    assert data.tokenizer.decode(data.train_tokens) == text[:900]
    assert data.tokenizer.decode(data.val_tokens) == text[900:]
    assert data.val_chars_per_token == 1


def test_separate_validation_text_is_scored_whole_and_joins_the_vocabulary(write, text):
    data = ready(write(text), write("Zoo", "val.txt"))
    assert data.tokenizer.decode(data.train_tokens) == text
    assert data.tokenizer.decode(data.val_tokens) == "Zoo"


def test_a_validation_file_inside_the_corpus_folder_does_not_train(write, text):
    data = ready(write(text).parent, write("Zoo", "val.txt"))
    assert data.tokenizer.decode(data.train_tokens) == text


def test_every_tokenizer_is_scored_on_the_same_characters(write, text, gpt2):
    data = ready(write(text), tokenizer=write(gpt2.state()["definition"], "tokenizer.json"))
    assert data.train_tokens.tolist() == gpt2.encode(text[:900]).tolist()
    assert gpt2.decode(data.val_tokens) == text[900:]
    scored = data.val_tokens[1:]
    assert data.val_chars_per_token * len(scored) == pytest.approx(len(gpt2.decode(scored)), abs=1)


def test_hyperparameters_are_plain_values_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = TextDataModule([Path("a.txt"), "python_docs"], "b.txt", np.int64(8), tokenizer=Path("t.json"))
    saved = json.loads(json.dumps(data.hparams))
    assert saved["corpus"] == [str(tmp_path / "a.txt"), "python_docs"]
    assert (saved["val_corpus"], saved["tokenizer"]) == (str(tmp_path / "b.txt"), str(tmp_path / "t.json"))
    assert TextDataModule(**saved).hparams == saved


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "corpus": ["", [], None, 3, ["a", None]],
        "val_corpus": [""],
        "seq_len": [0, 1.5],
        "batch_size": [-1, "8"],
        "tokenizer": ["", None],
        "encoding": ["utf-9", "base64", None],
        "seed": [-1, 2**64],
    }.items(),
)
def test_bad_values_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(UserError, match=f"^{name} must"):
            TextDataModule(**{name: value})


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ({"seq_len": 64}, 73),
        ({"seq_len": 2}, 11),
        ({"seq_len": 8, "batch_size": 16, "carry_state": True}, 144),
        ({"stage": "validate"}, 11),
    ],
)
def test_short_text_is_named_with_exactly_how_much_is_needed(write, settings, needed):
    for length in (0, needed - 1):
        with pytest.raises(UserError, match=rf"corpus\.txt is too short.*{needed} in all"):
            ready(write("a" * length), **settings)
    ready(write("a" * needed), **settings)


def test_an_empty_folder_or_validation_file_is_named(write, text, tmp_path):
    with pytest.raises(UserError, match="too short"):
        ready(tmp_path)
    with pytest.raises(UserError, match=r"val\.txt is too short"):
        ready(write(text), write("", "val.txt"))


def test_the_models_vocabulary_replaces_one_made_earlier(write):
    data, model = ready(write("c" * 18 + "bc"), stage="validate"), Reader(CharTokenizer("abcd"))
    trainer().validate(model, data, verbose=False)
    assert model.scored == [2]
    assert data.tokenizer is model.tokenizer


def test_characters_outside_an_assigned_vocabulary_are_named_with_the_file(write):
    data = TextDataModule(write("é" + "ab" * 50))
    data.tokenizer = CharTokenizer("ab")
    with pytest.raises(UserError, match=r"corpus\.txt.*'é'"):
        data.setup("validate")


def test_scoring_separate_text_does_not_need_the_training_text(write, tmp_path):
    data, model = TextDataModule(tmp_path / "gone.txt", write("abba")), Reader(CharTokenizer("ab"))
    trainer().validate(model, data, verbose=False)
    assert model.scored == [1, 1, 0]
    with pytest.raises(UserError, match=r"gone\.txt"):
        data.setup("fit")


def test_a_second_setup_does_nothing(write, text):
    data = ready(path := write(text))
    tokens = data.train_tokens
    path.unlink()
    data.setup("fit")
    assert data.train_tokens is tokens


def test_a_pickle_leaves_the_tokens_on_disk(write, text):
    data = ready(write(text * 100))
    assert len(pickle.dumps(data)) < 5000
    assert torch.equal(*(next(iter(d.train_dataloader())).inputs for d in (data, pickle.loads(pickle.dumps(data)))))


def test_the_seed_is_the_given_one_or_else_the_global_one(write, text, monkeypatch):
    path = write(text)
    assert ready(path).seed == 0
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert (ready(path).seed, ready(path, seed=0).seed) == (5, 0)


@pytest.mark.filterwarnings("error::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.filterwarnings("ignore:.PU available but not used")
@pytest.mark.parametrize("carry_state", [False, True])
@pytest.mark.parametrize(("limit", "stops"), [("max_steps", [5, 8, 12]), ("max_epochs", [1, 3])])
def test_a_resumed_run_sees_the_batches_of_one_never_stopped(write, text, fit, monkeypatch, carry_state, limit, stops):
    path = write(text)

    def run(stop, resume):
        data = TextDataModule(path, seq_len=16, batch_size=4, carry_state=carry_state)
        return fit(data, resume, accumulate_grad_batches=2, **{limit: stop})

    whole, parts = run(stops[-1], False), run(stops[0], False)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    for stop in stops[1:]:
        parts += run(stop, True)
    assert parts == whole
    assert len(whole) == (24 if limit == "max_steps" else 36)


def test_a_resume_accepts_moved_text_and_refuses_changed_text(write, text, fit, tmp_path):
    fit(TextDataModule(write(text)), max_steps=1)
    assert fit(TextDataModule(write(text.replace("\n", "\r\n"), "moved.txt")), True, max_steps=2)
    changed = write(text[::-1], "changed.txt")
    for data in (TextDataModule(changed), TextDataModule(write(text), changed)):
        with pytest.raises(UserError, match=r"corpus has changed.*changed\.txt"):
            fit(data, True, max_steps=3)
    trainer().validate(model := Reader(), TextDataModule(changed), ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert len(model.scored) == 99


def test_a_resume_with_carried_state_must_keep_its_global_batch(write, text, fit):
    path = write(text)
    fit(TextDataModule(path, batch_size=4, carry_state=True), max_steps=1)
    with pytest.raises(UserError, match="global batch of 4; got 2"):
        fit(TextDataModule(path, batch_size=2, carry_state=True), True, max_steps=2)
