import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY_FLAGS, checkpoint, command, metric, wandb_history, wandb_records

from lit_moe import load
from lit_moe.cli import main
from lit_moe.cli.arguments import PRESETS
from lit_moe.data import CorpusUnavailable, download

MODEL_PRESETS = sorted(set(PRESETS) - {"ddp", "fsdp", "expert_parallel", "debug"})
QUIET = ["--wandb.mode=disabled", "--trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def real_run(text_file, tmp_path_factory):
    """A real process with a W&B key and no WANDB_MODE, whose W&B server would be a closed port on this machine."""
    folder = tmp_path_factory.mktemp("real")
    env = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    env |= {"WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": "http://127.0.0.1:9"}
    steps = ["--trainer.max_steps=5", "--trainer.val_check_interval=2", "--trainer.log_every_n_steps=2"]
    steps += ["--trainer.accumulate_grad_batches=3", "--trainer.enable_progress_bar=true", "--wandb.log_model=true"]
    args = command("fit", *TINY_FLAGS, *steps, f"--data.corpus={text_file}", f"--run_dir={folder}")
    done = subprocess.run(args, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return folder, done


def test_a_run_is_offline_quiet_and_says_how_to_sync(real_run):
    folder, done = real_run
    (part,) = folder.glob("wandb/*run-*-*")
    assert part.name.startswith("offline-")
    assert done.stdout.endswith(f"wandb sync {part}\n")
    assert all("%|" in line for line in done.stderr.splitlines() if line.strip()), done.stderr
    assert all(word in done.stderr for word in ("loss", "perplexity", "tokens/s"))


def test_logged_steps_are_optimizer_steps_and_the_last_is_validated(real_run):
    folder, _ = real_run
    assert list(metric(folder, "step")) == list(metric(folder, "train/loss")) == [1, 2, 4, 5]
    assert len((folder / "metrics.csv").read_text().splitlines()) == 5
    assert list(metric(folder, "val/loss")) == [2, 4, 5]
    assert metric(folder, "val/tokens")[5] == 399
    assert metric(folder, "params/active")[5] < metric(folder, "params/total")[5]
    assert metric(folder, "val/bits_per_char")[5] == pytest.approx(metric(folder, "val/loss")[5] / math.log(2))
    seconds = list(metric(folder, "perf/train_seconds").values())
    assert metric(folder, "perf/tokens_per_second")[4] == pytest.approx(2 * 3 * 4 * 16 / (seconds[2] - seconds[1]))


def test_wandb_holds_the_load_the_histogram_and_the_perplexity(real_run):
    folder, _ = real_run
    rows = wandb_history(records := wandb_records(folder))
    assert [row["trainer/global_step"] for row in rows] == [1, 2, 4, 5]
    last = rows[-1]
    assert last["val/perplexity"] == pytest.approx(math.exp(metric(folder, "val/loss")[5]))
    assert sum(last[f"router/layer_1/load/expert_{i}"] for i in range(4)) == pytest.approx(1)
    assert sum(last["router/layer_1/route_prob.values"]) == 399
    assert last["router/layer_1/route_prob.bins"] == [i / 32 for i in range(33)]
    assert last["samples.nrows"] == 3
    assert [record["artifact"]["type"] for record in records if "artifact" in record].count("model") == 1


def test_each_run_keeps_a_config_that_reruns_it(flags):
    main(["fit", *flags, "--model.dropout=0.1", "--seed_everything=true"])
    (first,) = Path("runs").iterdir()
    main(["fit", *flags, "--config=fast_weights"])
    main(["validate", f"--ckpt_path={first}/checkpoints/best.ckpt", *QUIET])
    folders = list(Path("runs").iterdir())
    assert len(folders) == 3
    for index, folder in enumerate(folders):
        fitted = (folder / "checkpoints").exists()
        main(["fit" if fitted else "validate", f"--config={folder}/config.yaml", f"--run_dir=again{index}"])
        assert metric(Path(f"again{index}"), "val/loss") == metric(folder, "val/loss")


def test_validate_needs_only_the_checkpoint_and_flags_win(finished, tmp_path):
    alone = tmp_path / "alone.ckpt"
    alone.write_bytes((finished / "checkpoints/last.ckpt").read_bytes())
    main(["validate", f"--ckpt_path={alone}", "--run_dir=same", *QUIET])
    main(["validate", f"--ckpt_path={alone}", "--run_dir=tight", "--model.eval_capacity_factor=0.1", *QUIET])
    assert metric(Path("same"), "val/loss") == {4: metric(finished, "val/loss")[4]}
    assert metric(Path("tight"), "val/loss") != metric(Path("same"), "val/loss")


def test_validate_scores_other_text_with_the_checkpoints_vocabulary(finished):
    Path("other.txt").write_text("the cat.\n" * 100, newline="")
    main(
        ["validate", f"--ckpt_path={finished}/checkpoints/last.ckpt", "--data.corpus=other.txt", "--run_dir=v", *QUIET]
    )
    assert metric(Path("v"), "val/tokens") == {4: 89}


def test_init_from_starts_a_new_run_from_the_weights(finished):
    start = f"--init_from={finished}/checkpoints/last.ckpt"
    main(["fit", start, "--model.lr=0", "--trainer.max_steps=2", "--samples.max_new_tokens=0", "--run_dir=new", *QUIET])
    assert checkpoint(Path("new"))["global_step"] == 2
    torch.testing.assert_close(
        checkpoint(Path("new"))["state_dict"], checkpoint(finished)["state_dict"], atol=0, rtol=0
    )


def test_a_config_with_a_byte_order_mark_crlf_and_any_script_applies(flags):
    Path("my config.yaml").write_bytes("\ufeffmodel:\r\n  lr: 1e-3\r\nwandb:\r\n  name: 実験\r\ndata:\r\n".encode())
    main(["fit", *flags, "--config", "my config.yaml", "--run_dir=a b ü"])
    config = yaml.safe_load(Path("a b ü/config.yaml").read_bytes())
    assert (config["model"]["init_args"]["lr"], config["wandb"]["name"]) == (0.001, "実験")


def test_max_epochs_ends_a_run_and_validates_it(text_file):
    limits = ["--trainer.max_epochs=2", "--trainer.limit_train_batches=3", "--trainer.log_every_n_steps=1"]
    main(["fit", *TINY_FLAGS, f"--data.corpus={text_file}", *limits, "--run_dir=r", *QUIET])
    assert list(metric(Path("r"), "val/loss")) == [6]


@pytest.mark.parametrize("preset", MODEL_PRESETS)
def test_every_preset_trains_and_loads(preset):
    text = [] if preset.startswith("retrieval") else ["--data.corpus=python_docs", "--data.batch_size=2"]
    small = ["--model.n_layers=1", "--samples.prompt=It", "--samples.max_new_tokens=2"] if text else []
    main(["fit", f"--config={preset}", "--config=debug", *text, *small, "--run_dir=r", *QUIET])
    assert math.isfinite(metric(Path("r"), "val/loss")[4])
    assert not load("r/checkpoints/best.ckpt").training


def test_no_flags_means_the_switch_preset(capsys):
    printed = []
    for preset in ([], ["--config=switch"]):
        with pytest.raises(SystemExit):
            main(["fit", *preset, "--print_config"])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert "n_experts: 4" in printed[0]


def test_help_lists_the_models_options(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    assert "Experts that each token goes to." in capsys.readouterr().out


def test_generate_prints_the_prompt_as_typed_and_repeats_with_a_seed(finished, capsys):
    path = finished / "checkpoints/last.ckpt"
    main(["generate", f"--ckpt_path={path}", "--prompt=null", "--max_new_tokens=9", "--seed=3"])
    assert capsys.readouterr().out == load(path).generate("null", 9, seed=3) + "\n"


def test_terminal_escapes_in_a_corpus_are_printed_as_text(flags, capsys):
    Path("colour.txt").write_text("\x1b[31m" * 200)
    main(["fit", *flags, "--data.corpus=colour.txt", "--samples.prompt=\x1b", "--run_dir=r"])
    main(["generate", "--ckpt_path=r/checkpoints/last.ckpt", "--prompt=\x1b[", "--max_new_tokens=20"])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "\\x1b[" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no C locale")
def test_generate_prints_any_script_in_an_ascii_locale(flags):
    Path("greek.txt").write_text("αβγ " * 200, encoding="utf-8")
    main(["fit", *flags, "--data.corpus=greek.txt", "--run_dir=r"])
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(command("generate", "--ckpt_path=r/checkpoints/last.ckpt"), capture_output=True, env=env)
    assert "α" in done.stdout.decode(), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["switch", "fast_weights"])
def test_250_steps_on_shakespeare_reach_a_loss_below_2_1(preset):
    try:
        download()
    except CorpusUnavailable:
        pytest.skip("tiny Shakespeare is not in the cache: run `lit-moe download`")
    short = ["--trainer.max_steps=250", "--data.batch_size=12", "--data.seq_len=64"]
    main(["fit", f"--config={preset}", *short, "--run_dir=r", *QUIET])
    main(["validate", "--ckpt_path=r/checkpoints/best.ckpt", "--run_dir=v", *QUIET])
    assert metric(Path("v"), "val/loss")[250] == metric(Path("r"), "val/loss")[250] < 2.1
    assert metric(Path("v"), "val/tokens")[250] == 111_539


def test_a_flag_that_cannot_change_training_gets_a_note(flags, capsys):
    main(["fit", *flags, "--model.capacity_factor=0.5", "--model.muon_steps=3"])
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Note")]
    assert notes == ["Note: capacity_factor does not change training while overflow is none."]


def test_validating_on_other_text_forgets_the_runs_validation_file(flags, text_file):
    Path("held.txt").write_text(text_file.read_text()[:50], newline="")
    Path("other.txt").write_text(text_file.read_text()[:1000], newline="")
    main(["fit", *flags, "--data.val_corpus=held.txt", "--run_dir=run"])
    other = ["--data.corpus=other.txt", "--wandb.mode=disabled", "--run_dir=score"]
    main(["validate", "--ckpt_path=run/checkpoints/last.ckpt", *other])
    assert (metric(Path("run"), "val/tokens"), metric(Path("score"), "val/tokens")) == ({4: 49}, {4: 99})
