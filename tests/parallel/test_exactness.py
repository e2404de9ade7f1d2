"""Several ranks train the model that one process does. `scenarios.py` does the training, once for all these tests."""

import math
import sys

import pytest
import torch
from lightning import seed_everything
from parallel import scenarios
from parallel.jobs import Job
from parallel.scenarios import ADAPTIVE, CLIP, EXACT, LAYOUTS, MOVES, NUMBERED, RUNS, THREE, VAL_TOKENS

import lit_moe
from lit_moe.models import read_checkpoint

ONE = "one", 1


class Results:
    def __init__(self, folder):
        self.folder = folder

    def checkpoint(self, *run):
        return scenarios.run_folder(self.folder, *run) / "last.ckpt"

    def weights(self, *run):
        return lit_moe.load(self.checkpoint(*run)).state_dict()

    def seen(self, *run, rank=0):
        return torch.load(scenarios.run_folder(self.folder, *run) / f"rank{rank}.pt")

    def logged(self, *run):
        """Every scalar, by step and name, but for those that describe the devices."""
        return {
            (step, name): value
            for step, row in self.seen(*run)["rows"].items()
            for name, value in row.items()
            if not name.startswith(("perf/", "comm/"))
        }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    with Job([sys.executable, scenarios.__file__, folder], folder) as job:
        job.succeed(seconds=280)
    return Results(folder)


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def distance(ours, theirs):
    return math.hypot(*[(ours[name] - theirs[name]).norm() for name in ours])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
class TestWithClippingAccumulationAndBalancing:
    def test_weights_end_as_on_one_device(self, results, layout):
        assert_close(results.weights("everything", *layout), results.weights("everything", *ONE))

    def test_logged_values_histograms_and_samples_are_those_of_one_device(self, results, layout):
        assert results.logged("everything", *layout) == pytest.approx(results.logged("everything", *ONE), rel=1e-5)
        ours, theirs = results.seen("everything", *layout), results.seen("everything", *ONE)
        assert ours["histogram"].sum(dim=1).tolist() == [VAL_TOKENS] * 2
        assert torch.equal(ours["histogram"], theirs["histogram"])
        assert ours["samples"] == theirs["samples"] != []

    def test_validate_scores_each_token_of_seven_windows_once(self, results, layout):
        validated, trained = results.seen("everything", *layout)["validated"], results.logged("everything", *ONE)
        assert validated["val/tokens"] == VAL_TOKENS
        assert validated["val/perplexity"] == pytest.approx(trained[3, "val/perplexity"], rel=1e-5)

    def test_gathered_weights_start_as_on_one_device(self, results, layout):
        assert_close(results.seen("everything", *layout)["start"], results.seen("everything", *ONE)["start"], 0)


def test_the_reference_run_clips_and_moves_every_weight(results):
    seen, end = results.seen("everything", *ONE), results.weights("everything", *ONE)
    assert torch.nn.utils.get_total_norm(seen["grads"].values()) > 5 * CLIP
    assert all((end[name] - start).abs().max() > 1e-4 for name, start in seen["start"].items())
    experts = torch.cat([weight.flatten(1)[:, :100] for weight in seen["held"]])
    assert len(experts.unique(dim=0)) == len(experts)


@pytest.mark.parametrize("layout", [*[(strategy, 2) for strategy in THREE], ("pairs", 4)], ids=str)
def test_raw_gradients_equal_those_of_one_device(results, layout):
    assert_close(results.seen("plain", *layout)["grads"], results.seen("plain", *ONE)["grads"], 1e-6)


@pytest.mark.parametrize("run", [run for run in RUNS if run[0] in (*EXACT, "dense") and run[2] > 1], ids=str)
def test_each_option_trains_as_on_one_device(results, run):
    assert_close(results.weights(*run), results.weights(run[0], *ONE))
    assert results.logged(*run)[3, "val/loss"] == pytest.approx(results.logged(run[0], *ONE)[3, "val/loss"], abs=1e-5)


@pytest.mark.parametrize("run", [run for run in RUNS if run[0] in (*ADAPTIVE, "uneven") and run[2] > 1], ids=str)
def test_muon_and_adamw_train_as_on_one_device(results, run):
    # They divide by the gradient's size, which magnifies rounding where it is near zero.
    theirs = results.weights(run[0], *ONE)
    assert distance(results.weights(*run), theirs) < 1e-3 * distance(results.seen(*run)["start"], theirs)


@pytest.mark.parametrize("strategy", ["fsdp", "experts"])
@pytest.mark.parametrize("case", ["drop", "reroute"])
def test_overflow_does_not_depend_on_the_strategy(results, case, strategy):
    assert_close(results.weights(case, strategy, 2), results.weights(case, "ddp", 2))
    assert results.logged(case, strategy, 2)[1, "router/layer_0/dropped"] > 0.1


@pytest.mark.parametrize("strategy", THREE)
def test_bfloat16_follows_float32(results, strategy):
    ours, theirs = results.logged("bfloat16", strategy, 2), results.logged("muon", *ONE)
    progress = theirs[1, "train/loss"] - theirs[3, "val/loss"]
    assert 0 < abs(ours[3, "val/loss"] - theirs[3, "val/loss"]) < progress / 10


@pytest.mark.parametrize("run", [run for run in RUNS if run[0].startswith("collapsed")], ids=str)
def test_training_goes_on_when_every_token_takes_expert_0(results, run):
    logged = results.logged(*run)
    assert logged[3, "router/layer_0/load/expert_0"] == logged[3, "router/layer_1/load/expert_0"] == 1
    assert logged[3, "val/loss"] < logged[1, "train/loss"]


def test_expert_gradients_of_3_and_4_on_two_ranks_clip_as_a_norm_of_5(results):
    clipped = [results.seen("three_and_four", "experts", 2, rank=rank)["clipped"][0].sum() for rank in (0, 1)]
    assert clipped == pytest.approx([3 / 5, 4 / 5])


@pytest.mark.parametrize("strategy", THREE)
def test_dropout_masks_differ_between_ranks(results, strategy):
    first, second = (results.seen("noisy", strategy, 2, rank=rank)["mask"] for rank in (0, 1))
    assert not torch.equal(first, second)


def test_a_model_built_before_the_trainer_keeps_its_weights(results):
    seed_everything(0, verbose=False)
    built = lit_moe.SwitchLM(**scenarios.MODEL | scenarios.CASES["built_early"]).state_dict()
    for strategy in THREE:
        assert_close(results.seen("built_early", strategy, 2)["start"], built, 0)


@pytest.mark.parametrize("layout", [("fsdp", 2), ("experts", 2), ("pairs", 4)], ids=str)
def test_a_sharded_model_goes_on_with_its_own_strategy_and_no_other(results, layout):
    seen = results.seen("plain", *layout)
    assert seen["again"]["val/loss"] == pytest.approx(seen["rows"][3]["val/loss"])
    assert seen["refusal"].startswith("Another strategy has sharded this model")


@pytest.mark.parametrize(("saved", "strategy", "world"), MOVES)
@pytest.mark.parametrize("case", ["carried", "moments"])
def test_a_checkpoint_resumes_on_other_ranks_as_if_never_stopped(results, case, saved, strategy, world):
    resumed, whole = (read_checkpoint(results.checkpoint(case, *run)) for run in [(strategy, world, saved), ONE])
    assert list(results.seen(case, strategy, world, saved)["rows"]) == [3]
    tolerance = 1e-5 if case == "carried" else 1e-4
    assert_close(resumed["state_dict"], whole["state_dict"], tolerance)
    assert_close(resumed["optimizer_states"][0]["state"], whole["optimizer_states"][0]["state"], tolerance)
    assert_close(resumed["lit_moe"]["carried"], whole["lit_moe"]["carried"], 1e-4)
    assert bool(resumed["lit_moe"]["carried"]) == (case == "carried")


@pytest.mark.parametrize(("strategy", "world"), NUMBERED)
def test_each_rank_loads_its_own_experts_and_their_optimizer_state(results, strategy, world):
    group = 2 if strategy == "pairs" else world
    for rank in range(world):
        seen = results.seen("numbered", strategy, world, "experts", rank=rank)
        numbers = torch.arange(12.0).chunk(group)[rank % group][:, None, None]
        assert len(seen["held"]) == 4
        for weight, state in zip(seen["held"], seen["held_state"], strict=True):
            assert torch.equal(weight, numbers.expand_as(weight))
            assert torch.equal(state, weight + 100)


@pytest.mark.parametrize("run", [run for run in RUNS if run[1] in ("experts", "pairs") and len(run) == 3], ids=str)
def test_logged_traffic_is_what_crossed_between_ranks(results, run):
    sent = sum(results.seen(*run, rank=rank)["wire"] for rank in range(run[2]))
    assert results.seen(*run)["rows"][3]["comm/all_to_all_bytes"] == sent


def test_collapsed_routing_names_the_busiest_pair(results):
    row = results.seen("collapsed", "experts", 2)["rows"][3]
    assert (row["comm/remote_share"], row["comm/busiest_from"], row["comm/busiest_to"]) == (0.5, 1, 0)
    assert row["comm/busiest_bytes"] == row["comm/all_to_all_bytes"] > 0


def test_no_rank_warns(results):
    caught = {text for run in RUNS for rank in range(run[2]) for text in results.seen(*run, rank=rank)["warnings"]}
    assert not caught
