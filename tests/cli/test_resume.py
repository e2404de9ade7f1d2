import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, command, metric, wandb_records

from lit_moe import load
from lit_moe.cli import main
from lit_moe.cli.training import Run

RUN, RESUME = Path("run"), ["fit", "--ckpt_path=run/checkpoints/last.ckpt"]
NOISY = ["--model.dropout=0.2", "--model.router_jitter=0.1", "--model.bias_rate=0.01", "--model.average_decay=0.9"]
NOISY += ["--model.overflow=drop", "--model.priority=random", "--model.input_noise=0.1", "--model.warmup_steps=2"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")


def callback(name, /, **settings):
    return f"--trainer.callbacks+={json.dumps({'class_path': f'interruptions.{name}', 'init_args': settings})}"


def exit_code(args):
    with pytest.raises(SystemExit) as stop:
        main(args)
    return stop.value.code


def assert_same_run(a, b):
    torch.testing.assert_close(checkpoint(a)["state_dict"], checkpoint(b)["state_dict"], atol=0, rtol=0)
    for name in ("train/loss", "train/lr", "val/loss"):
        assert metric(a, name) == metric(b, name)
    assert len((a / "metrics.csv").read_text().splitlines()) == len((b / "metrics.csv").read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "code", "extra"),
    [
        ("SIGTERM", 143, []),
        ("SIGINT", 130, ["--trainer.accumulate_grad_batches=2", "--model.optimizer=adamw"]),
        ("SIGTERM", 143, ["--config=hybrid", "--data.carry_state=true", "--trainer.precision=bf16-mixed"]),
    ],
)
def test_twelve_steps_equal_five_and_three_and_four(flags, name, code, extra):
    flags = ["fit", *flags, *NOISY, *extra, "--trainer.max_steps=12", "--trainer.val_check_interval=4"]
    main([*flags, "--run_dir=whole"])
    assert exit_code([*flags, "--run_dir=run", callback("Signal", steps=[5, 8], name=name)]) == code
    assert checkpoint(RUN)["global_step"] == 5
    assert exit_code(RESUME) == code
    assert checkpoint(RUN)["global_step"] == 8
    main(RESUME)
    assert_same_run(RUN, Path("whole"))
    seconds = list(metric(RUN, "perf/train_seconds").values())
    assert seconds == sorted(seconds)
    assert not Path("runs").exists()


def test_steps_after_the_checkpoint_are_logged_once(flags, monkeypatch):
    flags = ["fit", *flags, "--trainer.max_steps=8", "--trainer.val_check_interval=3"]
    main([*flags, "--run_dir=whole"])
    monkeypatch.setenv("CRASH_AT", "5")
    assert exit_code([*flags, "--run_dir=run", callback("Crash")]) == 1
    with (RUN / "metrics.csv").open("a") as file:
        file.write("1")  # A row that was cut short.
    monkeypatch.delenv("CRASH_AT")
    main(RESUME)
    assert_same_run(RUN, Path("whole"))


def test_last_is_the_newest_and_best_the_lowest_across_a_resume(flags):
    script = [callback("ScriptedLoss", losses=[3, 2, 4]), "--trainer.val_check_interval=1"]
    main(["fit", *flags, *script, "--trainer.max_steps=2", "--run_dir=run"])
    main([*RESUME, "--trainer.max_steps=3"])
    assert metric(RUN, "val/loss") == {1: 3, 2: 2, 3: 4}
    assert (checkpoint(RUN)["global_step"], checkpoint(RUN, "best")["global_step"]) == (3, 2)


def test_a_flag_beside_the_checkpoint_is_applied_and_remembered(finished):
    shutil.copytree(finished, RUN)
    main([*RESUME, "--trainer.max_steps=6", "--model.lr=0"])
    assert list(metric(RUN, "train/lr").values())[4:] == [0, 0]
    torch.testing.assert_close(checkpoint(RUN)["state_dict"], checkpoint(finished)["state_dict"], atol=0, rtol=0)
    assert "max_steps: 6" in (RUN / "config.yaml").read_text()


def test_resuming_from_best_goes_on_in_a_new_folder(finished):
    before = (finished / "metrics.csv").read_text()
    main(["fit", f"--ckpt_path={finished}/checkpoints/best.ckpt", "--trainer.max_steps=6"])
    (branch,) = Path("runs").iterdir()
    assert list(metric(branch, "train/loss")) == [5, 6]
    assert checkpoint(branch, "best")["global_step"] == 6
    assert (finished / "metrics.csv").read_text() == before


def test_a_changed_corpus_is_refused_and_the_run_is_untouched(flags, text_file, capsys):
    shutil.copy(text_file, "mine.txt")
    main(["fit", *flags, "--data.corpus=mine.txt", "--run_dir=run"])
    before = (RUN / "config.yaml").read_text()
    Path("mine.txt").write_text(text_file.read_text()[::-1], newline="")
    assert exit_code([*RESUME, "--trainer.max_steps=9"]) == 2
    assert "mine.txt is not the text" in capsys.readouterr().err
    assert (RUN / "config.yaml").read_text() == before


def test_a_resume_that_is_refused_late_keeps_the_old_config(finished):
    shutil.copytree(finished, RUN)
    assert exit_code([*RESUME, "--trainer.max_steps=6", "--wandb.mode=offline", "--wandb.project=a/b"]) == 2
    assert (RUN / "config.yaml").read_text() == (finished / "config.yaml").read_text()


def test_a_run_that_is_still_going_cannot_be_resumed(finished, capsys):
    shutil.copytree(finished, RUN)
    with Run("fit", [*RESUME[1:], "--trainer.max_steps=6"]).recording():
        assert exit_code([*RESUME, "--trainer.max_steps=7"]) == 2
    assert "still going" in capsys.readouterr().err
    assert "max_steps: 6" in (RUN / "config.yaml").read_text()


def test_a_run_counted_in_epochs_resumes_exactly(flags):
    flags = ["fit", *(flag for flag in flags if "max_steps" not in flag), *NOISY, "--data.batch_size=64"]
    flags += ["--trainer.max_epochs=3", "--trainer.val_check_interval=0.5"]
    main([*flags, "--run_dir=whole"])
    assert exit_code([*flags, "--run_dir=run", callback("Signal", steps=[5], name="SIGTERM")]) == 143
    main(RESUME)
    assert list(metric(RUN, "val/loss")) == [4, 8, 9]  # 3,600 tokens hold three batches of 64 × 16.
    assert_same_run(RUN, Path("whole"))


def test_lightnings_own_logging_keeps_one_row_a_step_across_a_resume(flags):
    main(["fit", *flags, "--trainer.callbacks+=LearningRateMonitor", "--run_dir=run"])
    main([*RESUME, "--trainer.max_steps=6"])
    steps = [int(line.partition(",")[0]) for line in (RUN / "metrics.csv").read_text().splitlines()[1:]]
    assert steps == list(range(7))


def test_a_checkpoint_away_from_its_folder_says_what_it_lacks_and_keeps_its_seed(finished, capsys):
    shutil.copy(finished / "checkpoints/last.ckpt", "moved.ckpt")
    resume = ["fit", "--ckpt_path=moved.ckpt", "--trainer.max_steps=5", "--wandb.mode=disabled"]
    assert exit_code([*resume, "--seed_everything=3"]) == 2
    main(resume)
    assert "the schedule ends at step 5" in capsys.readouterr().out


def test_an_offline_run_is_grouped_with_its_first_part(flags):
    main(["fit", *flags, "--wandb.mode=offline", "--run_dir=run"])
    main([*RESUME, "--trainer.max_steps=6"])
    runs = [next(r["run"] for r in wandb_records(part) if "run" in r) for part in RUN.glob("wandb/offline-run-*")]
    assert len({run["run_id"] for run in runs}) == 2
    assert len({run["run_group"] for run in runs}) == 1


def test_an_online_run_continues_under_its_id():
    from lit_moe.cli.wandb_logger import WandbOptions, WandbRecord

    (RUN / "wandb" / "run-20270101_120000-abc123").mkdir(parents=True)
    opening = WandbRecord(RUN, WandbOptions(mode="online"))._wandb_init
    assert (opening["id"], opening["resume"]) == ("abc123", "allow")


@pytest.mark.parametrize("step", [3, 4])
def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoints(flags, capsys, step):
    poisoned = [callback("Poison", step=step), "--trainer.val_check_interval=2", "--trainer.max_steps=9"]
    assert exit_code(["fit", *flags, *poisoned, "--run_dir=run"]) == 2
    assert "loss is nan at step 4" in capsys.readouterr().err
    assert checkpoint(RUN)["global_step"] == checkpoint(RUN, "best")["global_step"] == 2


def test_a_timed_checkpoint_never_holds_weights_that_are_not_finite(flags, capsys):
    assert exit_code(["fit", *flags, callback("Poison", step=3), "--checkpoint_seconds=1e-9", "--run_dir=run"]) == 2
    assert "weights are not finite" in capsys.readouterr().err
    assert checkpoint(RUN)["global_step"] == 2


def test_training_outlives_wandb(flags):
    args = command(
        "fit", *flags, "--wandb.mode=offline", "--trainer.max_steps=30", "--run_dir=run", callback("KillWandb")
    )
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(args, capture_output=True, text=True, env=env, timeout=90)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("W&B failed") == 1
    assert "Traceback" not in done.stderr
    assert list(metric(RUN, "val/loss")) == [30]


@posix
def test_a_full_disk_leaves_the_last_checkpoint_whole(finished):
    import resource

    shutil.copytree(finished, RUN)
    size = (RUN / "checkpoints/last.ckpt").stat().st_size // 2
    done = subprocess.run(
        command(*RESUME, "--trainer.max_steps=6"),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert done.returncode == 2
    assert done.stderr.startswith("lit-moe: error: Could not write")
    assert sorted(path.name for path in (RUN / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    assert checkpoint(RUN)["global_step"] == 4


@posix
@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(flags):
    context, last, draw = multiprocessing.get_context("forkserver"), RUN / "checkpoints/last.ckpt", random.Random(0)
    context.set_forkserver_preload(["lit_moe.cli.training", "torch._dynamo"])
    # A checkpoint before every step, so that most kills land in a write.
    flags = ["fit", *flags, *NOISY, "--trainer.max_steps=400", "--trainer.val_check_interval=50"]
    for attempt in range(20):
        args = [*flags, "--checkpoint_seconds=1e-9", "--run_dir=run"] if attempt == 0 else RESUME
        written = last.stat().st_mtime_ns if attempt else None
        process = context.Process(target=main, args=(args,))
        process.start()
        while process.is_alive() and (not last.exists() or last.stat().st_mtime_ns == written):
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.08))
        process.kill()
        process.join()
        assert process.exitcode == -9
        load(last)
    main([*RESUME, "--checkpoint_seconds=100"])
    main([*flags, "--run_dir=whole"])
    assert_same_run(RUN, Path("whole"))
