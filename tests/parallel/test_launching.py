"""Starting, stopping and losing ranks, through the real command line and from Python."""

import csv
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from parallel.jobs import Job
from parallel.scenarios import VAL_TOKENS, write_texts

import lit_moe
from lit_moe.cli import main
from lit_moe.models import read_checkpoint

LIT_MOE = [sys.executable, "-m", "lit_moe"]
TINY = {
    "model": {"d_model": 32, "n_heads": 1, "n_layers": 2, "zero_init": False, "optimizer": "sgd", "warmup_steps": 0},
    "data": {"corpus": "train.txt", "val_corpus": "val.txt", "seq_len": 16, "batch_size": 4},
    "trainer": {"accelerator": "cpu", "precision": "32-true", "max_steps": 4, "val_check_interval": 2},
    "samples": {"max_new_tokens": 4},
}
FIT = ["fit", "--config=hybrid", "--config=tiny.yaml"]
QUIET = ["--wandb.mode=disabled", "--run_dir=run"]
ENDLESS = [*QUIET, "--trainer.max_steps=100000", "--trainer.log_every_n_steps=1", "--model.schedule=constant"]
LAST = Path("run", "checkpoints", "last.ckpt")

# Node 0's agent would serve the rendezvous on every interface. It shares this one instead, and node 1 is told its port.
TORCHRUN = """
import sys, pathlib, torch.distributed.run
from lit_moe.parallel.rendezvous import loopback_store
store = loopback_store()
pathlib.Path("port").write_text(f"{store.port}\\n")
torch.distributed.run.main([f"--master-port={store.port}", *sys.argv[1:]])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_texts(tmp_path)
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIT_MOE_DATA_DIR", str(tmp_path / "cache"))
    return tmp_path


def run(folder, *args):
    with Job([*LIT_MOE, *args], folder) as job:
        return job.succeed()


def rows(run_folder):
    path = Path(run_folder, "metrics.csv")
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def assert_trained_as_on_one_device(run_folder):
    main([*FIT, "--data.batch_size=8", "--wandb.mode=disabled", "--run_dir=one"])
    ours, theirs = (lit_moe.load(Path(run, "checkpoints", "last.ckpt")).state_dict() for run in (run_folder, "one"))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert [row["step"] for row in rows(run_folder)] == [row["step"] for row in rows("one")]
    assert float(rows(run_folder)[-1]["val/loss"]) == pytest.approx(float(rows("one")[-1]["val/loss"]), abs=1e-5)


def assert_resumes_on_one_device():
    step = read_checkpoint(LAST)["global_step"]
    main(
        [
            "fit",
            f"--ckpt_path={LAST}",
            f"--trainer.max_steps={step + 2}",
            "--trainer.devices=1",
            "--trainer.strategy=auto",
        ]
    )
    assert [int(row["step"]) for row in rows("run")] == list(range(1, step + 3))


def second_rank(job):
    (rank,) = (child for child in psutil.Process(job.pid).children() if "fit" in child.cmdline())
    return rank


@pytest.mark.parametrize(
    "flags",
    [["--trainer.devices=2"], ["--trainer.devices=2", "--trainer.strategy=ddp"], ["--config=expert_parallel"]],
    ids=" ".join,
)
def test_two_ranks_make_one_run_with_the_result_of_one_device_and_no_warning(folder, flags):
    output = run(folder, *FIT, *flags, "--trainer.enable_progress_bar=false")
    (run_folder,) = Path("runs").iterdir()
    assert len(list(folder.glob("**/*run-*/*.wandb"))) == 1
    sample, summary = output.strip().split("\n\n")
    assert len(sample) <= 4
    assert [line.split()[0] for line in summary.splitlines()] == ["val/loss", "The", "W&B"]
    assert ("comm/remote_share" in rows(run_folder)[-1]) == ("--config=expert_parallel" in flags)
    assert_trained_as_on_one_device(run_folder)


def test_validate_on_three_sharded_ranks_reproduces_the_loss(folder):
    main([*FIT, *QUIET])
    flags = ["--config=fsdp", "--trainer.devices=3", "--trainer.accelerator=cpu", "--wandb.mode=disabled"]
    output = run(folder, "validate", f"--ckpt_path={LAST}", *flags, "--run_dir=scores")
    (scores,) = rows("scores")
    assert output.count("val/loss") == 1
    assert int(scores["val/tokens"]) == VAL_TOKENS
    assert float(scores["val/loss"]) == pytest.approx(float(rows("run")[-1]["val/loss"]), abs=1e-5)


def test_two_torchrun_nodes_train_as_one_device(folder):
    args = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", "-m", "lit_moe", *FIT]
    args += ["--config=expert_parallel", "--trainer.devices=1", "--trainer.num_nodes=2", "--wandb.mode=disabled"]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with Job([sys.executable, "-c", TORCHRUN, "--node-rank=0", *args], folder, **env) as first:
        first.until(lambda: Path("port").exists() and Path("port").read_text().endswith("\n"))
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={Path('port').read_text().strip()}"]
        with Job([*torchrun, "--node-rank=1", *args], folder, **env) as second:
            assert "The run is in" in first.succeed()
            assert "The run is in" not in second.succeed()
    (run_folder,) = Path("runs").iterdir()
    assert_trained_as_on_one_device(run_folder)


@pytest.mark.parametrize(("victim", "preset"), [(0, "ddp"), (1, "expert_parallel")])
def test_a_killed_rank_ends_the_job_with_an_error_and_its_checkpoint_resumes(folder, victim, preset):
    with Job([*LIT_MOE, *FIT, f"--config={preset}", *ENDLESS], folder) as job:
        job.until(lambda: LAST.exists() and job.descendants)
        ranks = [psutil.Process(job.pid), second_rank(job)]
        listening = {link.laddr.ip for rank in ranks for link in rank.net_connections() if link.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        ranks[victim].kill()
        assert job.finish(seconds=30) != 0
    assert_resumes_on_one_device()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("number", "preset"), [(signal.SIGINT, "fsdp"), (signal.SIGTERM, "expert_parallel")])
def test_a_signal_stops_every_rank_after_writing_last_ckpt(folder, number, preset):
    with Job([*LIT_MOE, *FIT, f"--config={preset}", *ENDLESS, "--trainer.val_check_interval=100000"], folder) as job:
        job.until(lambda: len(rows("run")) > 2)
        # A terminal sends Ctrl-C to all the ranks; a scheduler may signal any one.
        os.killpg(job.pid, number) if number == signal.SIGINT else second_rank(job).send_signal(number)
        assert job.finish(seconds=30) == 128 + number
        assert job.output.count(f"Stopped after step {read_checkpoint(LAST)['global_step']}.") == 1
        assert "Traceback" not in job.output
    assert_resumes_on_one_device()


def test_a_loss_that_is_not_finite_stops_every_rank_with_one_message(folder):
    with Job([*LIT_MOE, *FIT, "--config=expert_parallel", *QUIET, "--model.lr=1e38"], folder) as job:
        assert job.finish() == 2
        assert job.output.count("so the run has stopped") == job.output.lower().count("error") == 1
    assert not LAST.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=expert_parallel --trainer.devices=3", "4 experts do not divide among 3 ranks"),
        ("--config=expert_parallel --trainer.devices=3 --trainer.strategy.group_size=2", "must divide the number"),
        ("--config=expert_parallel --trainer.strategy.group_size=0", "group_size"),
        ("--config=expert_parallel --model.n_experts=0", "needs a model with experts"),
        ("--config=fsdp --trainer.precision=bf16-true", "use bf16-mixed"),
        ("--config=fsdp --trainer.strategy.timeout_seconds=0", "timeout_seconds"),
        ("--trainer.devices=2 --trainer.strategy=fsdp", "presets fsdp and expert_parallel"),
        (
            '--trainer.devices=2 --trainer.strategy={"class_path":"ModelParallelStrategy"}',
            "presets fsdp and expert_parallel",
        ),
        ("--config=ddp --trainer.devices=99 --trainer.accelerator=cuda", "(?i)cuda|gpu"),
        ("--config=ddp --trainer.devices=100000", "fewer devices"),
    ],
)
def test_a_mistake_is_named_before_any_process_or_folder_is_made(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("The ranks would have started."))
    with pytest.raises(SystemExit, match="2"):
        main([*FIT, *flags.split()])
    error = capsys.readouterr().err
    assert re.search(message, error)
    assert len(error.splitlines()) <= 2
    assert not Path("runs").exists()


def test_a_model_that_cannot_be_sharded_is_refused(capsys, monkeypatch):
    monkeypatch.setattr("lightning.Trainer.fit", lambda *_, **__: pytest.fail("The ranks would have started."))
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "--model=RetrievalModel", "--data=RetrievalDataModule", "--config=fsdp"])
    assert "is for language models: use ddp" in capsys.readouterr().err


def test_ranks_started_from_a_warm_python_process_hand_back_the_trained_model(folder):
    with Job([sys.executable, Path(__file__).with_name("from_python.py")], folder) as job:
        job.succeed()
    results = torch.load("results.pt")
    one = results.pop("one")
    assert len(results) == 4
    for result in results.values():
        torch.testing.assert_close(result["weights"], one["weights"], atol=1e-5, rtol=0)
        assert result["perplexity"] == pytest.approx(one["perplexity"], rel=1e-5)
        assert (result["sample"], result["window"]) == (one["sample"], 32)
