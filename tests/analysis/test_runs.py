"""Run folders, the report on them, and the callbacks that fill them."""

import html
import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import trainer, wandb_history, wandb_records

from lit_moe import SwitchLM, TextDataModule, analysis, load
from lit_moe.analysis.probe import spread
from lit_moe.callbacks import LoadMap, RouteHistory, RouterViewLogger
from lit_moe.cli import main
from lit_moe.errors import UserError


def report(tmp_path, *args):
    main(["report", *map(str, args), "--output", str(tmp_path / "report.html")])
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def titles(page):
    return re.findall(r'<img alt="(.*?)"', page)


@pytest.fixture(scope="module")
def wandb_rows(hybrid_run):
    return wandb_history(wandb_records(hybrid_run))


def test_wandb_gets_the_view_and_the_load_map_at_each_validation(hybrid_run, wandb_rows):
    for key in ("router/view", "router/load_map"):
        assert [row["trainer/global_step"] for row in wandb_rows if any(k.startswith(key) for k in row)] == [2, 4, 6]
    page = max(hybrid_run.glob("wandb/offline-run-*/files/media/html/router/load_map_*")).read_text(encoding="utf-8")
    logged = analysis.load_history(analysis.Run.read(hybrid_run)).table.query("step == 6")["share"]
    assert np.ravel(json.loads(re.search(r'"shares":(.*?)}', page)[1])) == pytest.approx(logged, abs=1e-5)


def test_a_run_from_wandb_has_the_curves_of_its_folder(hybrid_run, wandb_rows):
    # The API's run needs a server, so this stands in for it with the rows of a real log.
    synced = analysis.Run.from_wandb(SimpleNamespace(name="hybrid", config={}, scan_history=lambda: iter(wandb_rows)))
    ours, theirs = (analysis.curves([run]).table for run in (analysis.Run.read(hybrid_run), synced))
    assert theirs["step"].tolist() == [2, 4, 6]
    assert theirs["val/loss"].tolist() == pytest.approx(ours["val/loss"].tolist())
    assert analysis.Run.from_wandb(SimpleNamespace(name="new", config={}, scan_history=list)).metrics.empty


def test_saturation_compares_each_validation_with_the_last_weights(hybrid_run):
    run, model = analysis.Run.read(hybrid_run), load(hybrid_run / "checkpoints" / "last.ckpt")
    last = model(spread(run.probe().tokens, 64, 32)).routings[1].choice[:, 0].numpy()
    first = np.load(hybrid_run / "routes" / "step_2.npy")[1]
    agreement = analysis.saturation(run).table.query("layer == 1")["agreement"].tolist()
    assert (agreement[0], agreement[-1]) == ((first == last).mean(), 1)
    assert agreement[0] < 1


def test_a_resumed_run_keeps_its_routes_and_forgets_those_it_will_retake(hybrid_run, tmp_path):
    folder = shutil.copytree(hybrid_run, tmp_path / "run", ignore=shutil.ignore_patterns("wandb"))
    shutil.copy(folder / "routes" / "step_2.npy", folder / "routes" / "step_7.npy")
    flags = "--trainer.max_steps 8 --data.batch_size 3 --wandb.mode disabled"
    main(["fit", "--ckpt_path", str(folder / "checkpoints" / "last.ckpt"), *flags.split()])
    assert analysis.saturation(analysis.Run.read(folder)).table["step"].unique().tolist() == [2, 4, 6, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_experts", [0, 1, 2])
def test_the_callbacks_work_in_a_plain_trainer(hybrid_run, tmp_path, n_experts):
    model = SwitchLM(d_model=16, d_ff=16, n_layers=2, n_experts=n_experts, expert_every=2)
    data = TextDataModule(str(hybrid_run.parent / "corpus.txt"), seq_len=8)
    callbacks = [LoadMap(), RouterViewLogger(), RouteHistory(tmp_path)]
    trainer(max_steps=4, val_check_interval=2, num_sanity_val_steps=2, callbacks=callbacks).fit(model, data)
    routes = [np.load(path) for path in tmp_path.glob("routes/*")]
    assert [(choices[0].max(), choices[1].min()) for choices in routes] == ([(-1, 0)] * 2 if n_experts else [])


def test_a_comparison_has_only_the_settings_that_differ(hybrid_run, dense_run):
    table = analysis.compare([analysis.Run.read(folder) for folder in (hybrid_run, dense_run, dense_run)])
    assert table["model.n_experts"].to_dict() == {"hybrid": 4, "dense (2)": 0, "dense (3)": 0}
    assert "model.d_model" not in table
    assert table.loc["hybrid", "val/loss"] == analysis.Run.read(hybrid_run).metrics["val/loss"].min()


def test_a_run_with_a_cut_line_and_no_checkpoint_is_reported(hybrid_run, tmp_path):
    folder = shutil.copytree(hybrid_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints", "wandb"))
    lines = (folder / "metrics.csv").read_text().splitlines(keepends=True)
    (folder / "metrics.csv").write_text("".join(lines[:2]) + lines[2][:9])
    assert analysis.Run.read(folder).metrics["step"].tolist() == [1]
    page = report(tmp_path, folder)
    assert "has no checkpoint" in page
    assert "train/loss by step" in titles(page)


def test_a_config_is_only_ever_text(tmp_path):
    (tmp_path / "config.yaml").write_text("model: {class_path: this.Model, init_args: {note: <script>x</script>}}")
    page = report(tmp_path, tmp_path)
    assert "this" not in sys.modules
    assert "&lt;script&gt;x" in page
    assert "<script>" not in page
    assert "logged nothing yet" in page


def test_validation_and_retrieval_runs_are_reported(dense_run, tmp_path):
    scored, retrieval, quiet = tmp_path / "scored", tmp_path / "retrieval", "--wandb.mode=disabled"
    main(["validate", f"--ckpt_path={dense_run / 'checkpoints' / 'best.ckpt'}", f"--run_dir={scored}", quiet])
    main(["fit", "--config=retrieval_update", "--trainer.max_steps=2", f"--run_dir={retrieval}", quiet])
    page = report(tmp_path, scored, retrieval)
    for folder in (scored, retrieval):
        assert f"<td>{analysis.Run.read(folder).metrics['val/loss'].min():.5g}</td>" in page


def test_a_corpus_that_has_changed_or_moved_is_not_read(fit, tmp_path, text):
    folder = fit("moved", "--model.n_experts", "0")
    (corpus := folder.parent / "corpus.txt").write_text(text[::-1], encoding="utf-8")
    with pytest.raises(UserError, match="no longer the text"):
        analysis.Run.read(folder).probe()
    moved = corpus.rename(tmp_path / "moved.txt")
    page = report(tmp_path, folder)
    assert "There is no file or folder" in html.unescape(page)
    assert titles(page)[-1] == "Parameters and FLOPs"
    assert len(analysis.Run.read(folder).probe(corpus=str(moved)).tokens) == len(text)


@pytest.mark.parametrize("config", [None, "a: [", "- a list", "a: !!python/name:os.system"])
def test_a_folder_that_is_not_a_run_is_named(tmp_path, config):
    if config:
        (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(UserError, match=r"config\.yaml"):
        analysis.Run.read(tmp_path)
