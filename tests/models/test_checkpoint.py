import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, TINY_FLAGS, metric, trainer

from lit_moe import FastWeightsLM, SwitchLM, TextDataModule, load
from lit_moe.cli import main
from lit_moe.errors import UserError

FRESH = """
import json, sys
from lit_moe import load
for path in sys.argv[1:]:
    model = load(path)
    tokens = model.tokenizer.encode("the old cat follows a small dog.")
    print(json.dumps([type(model).__name__, tokens.tolist(), model(tokens[None]).logits.tolist()]))
"""


@pytest.fixture(scope="module")
def saved(text_file, tmp_path_factory):
    """A model that Python built and trained, and its checkpoint."""
    model, path = SwitchLM(**TINY), tmp_path_factory.mktemp("saved") / "python.ckpt"
    run = trainer(max_steps=3)
    run.fit(model, TextDataModule(text_file, seq_len=8))
    run.save_checkpoint(path)
    return model.eval(), path


def test_a_fresh_process_recovers_the_vocabulary_and_the_logits(saved, text_file, tmp_path):
    model, path = saved
    again = trainer()
    again.strategy.connect(load(path))
    again.save_checkpoint(tmp_path / "again.ckpt")
    steps = ["--trainer.max_steps=2", "--wandb.mode=disabled", f"--data.corpus={text_file}"]
    main(["fit", "--config=fast_weights", *TINY_FLAGS, *steps, f"--run_dir={tmp_path / 'run'}"])
    paths = [path, tmp_path / "again.ckpt", tmp_path / "run/checkpoints/last.ckpt"]

    printed = subprocess.run([sys.executable, "-c", FRESH, *paths], capture_output=True, check=True).stdout
    tokens = model.tokenizer.encode("the old cat follows a small dog.")
    for line, original in zip(printed.splitlines(), [model, model, load(paths[2])], strict=True):
        name, ids, logits = json.loads(line)
        assert (name, ids) == (type(original).__name__, tokens.tolist())
        torch.testing.assert_close(torch.tensor(logits), original(tokens[None]).logits)


def test_lightnings_own_loading_works_too(saved, text_file):
    model, path = saved
    assert SwitchLM.load_from_checkpoint(path).generate("the", 9, seed=0) == model.generate("the", 9, seed=0)
    data = TextDataModule(text_file, seq_len=8)
    restored = trainer().validate(SwitchLM(**TINY), data, ckpt_path=path, verbose=False)
    assert restored[0]["val/loss"] == trainer().validate(model, data, verbose=False)[0]["val/loss"]


def test_weights_for_another_shape_are_refused_by_name(saved, text_file):
    with pytest.raises(UserError, match="mixer cannot change"):
        trainer(max_steps=5).fit(FastWeightsLM(**TINY), TextDataModule(text_file), ckpt_path=saved[1])


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, marker: c["lit_moe"].update(format=2), "has format 2"),
        (lambda c, marker: c.pop("lit_moe"), "not a lit_moe checkpoint"),
        (lambda c, marker: c["lit_moe"].update(model="os.system"), "not a lit_moe checkpoint"),
        (lambda c, marker: c.update(extra=Trap(marker)), "not a lit_moe checkpoint"),
        (lambda c, marker: c["hyper_parameters"].update(_instantiator="this.s"), "damaged"),
        (lambda c, marker: c["hyper_parameters"].update(lr={"class_path": "this.s"}), "damaged"),
        (lambda c, marker: c["state_dict"].popitem(), "damaged"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_and_runs_no_code(saved, tmp_path, change, message):
    checkpoint, path, marker = torch.load(saved[1]), tmp_path / "odd.ckpt", tmp_path / "marker"
    change(checkpoint, marker)
    torch.save(checkpoint, path)
    with pytest.raises(UserError, match=f"odd.ckpt.*{message}"):
        load(path)
    with pytest.raises(SystemExit, match="2"):
        main(["validate", f"--ckpt_path={path}", f"--run_dir={tmp_path / 'run'}", "--wandb.mode=disabled"])
    assert not marker.exists()
    assert "this" not in sys.modules


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_truncated_file_is_refused_by_name(saved, tmp_path, share):
    whole = saved[1].read_bytes()
    (tmp_path / "cut.ckpt").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(UserError, match=r"cut\.ckpt is truncated"):
        load(tmp_path / "cut.ckpt")


def test_one_flipped_bit_in_the_weights_is_noticed(saved, tmp_path):
    model, path = saved
    whole = bytearray(path.read_bytes())
    whole[whole.index(model.net.head.weight.detach().numpy().tobytes()) + 3] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(whole)
    with pytest.raises(UserError, match=r"flipped\.ckpt is damaged"):
        load(tmp_path / "flipped.ckpt")


def test_a_setting_that_a_checkpoint_lacks_takes_its_default(saved, tmp_path):
    model, path = saved
    checkpoint = torch.load(path)
    del checkpoint["hyper_parameters"]["shared_experts"]
    torch.save(checkpoint, tmp_path / "older.ckpt")
    assert load(tmp_path / "older.ckpt").arch == model.arch


def test_a_loaded_model_trains_in_training_mode_and_validates_its_last_step(saved, text_file):
    model, run = load(saved[1]), trainer(max_steps=2)
    modes = []
    model.net.register_forward_hook(lambda net, *_: modes.append(net.training))
    run.fit(model, TextDataModule(text_file, seq_len=8))
    assert modes[:3] == [True, True, False]
    assert "val/loss" in run.callback_metrics


@pytest.mark.parametrize(
    ("name", "first_logits", "resumed_loss"),
    [
        ("switch", [-1.0446, 1.1799, 1.1698, -1.1492], 1.72871),
        ("hybrid", [-0.46545, 0.61469, 0.99695, -0.27285], 1.86305),
    ],
)
def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path, monkeypatch, name, first_logits, resumed_loss):
    # Twenty steps of a tiny model; the hybrid has a selection bias, a moving average and carried state. The figures are
    # those of the version that wrote it.
    path = Path(__file__).with_name("format_1") / f"{name}.ckpt"
    model = load(path)
    logits = model(model.tokenizer.encode("the old")[None]).logits[0, -1, :4]
    assert logits.tolist() == pytest.approx(first_logits, abs=1e-4)

    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text("the old cat sees a small bird.\n" * 20)
    flags = ["--trainer.max_steps=23", "--trainer.accelerator=cpu", "--wandb.mode=disabled", "--run_dir=run"]
    main(["fit", f"--ckpt_path={path}", *flags])
    assert metric(Path("run"), "val/loss") == pytest.approx({23: resumed_loss}, abs=1e-3)
