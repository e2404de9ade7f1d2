"""The tokens here are their own positions, so a batch shows where it was cut from."""

from itertools import islice, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lit_moe.data import IGNORE
from lit_moe.data.shuffle import shuffle
from lit_moe.data.windows import BLOCK, TrainingWindows, ValidationWindows


def position(rank=0, ranks=1, step=0, accumulate=1, max_steps=10**6):
    return SimpleNamespace(
        global_rank=rank, world_size=ranks, global_step=step, accumulate_grad_batches=accumulate, max_steps=max_steps
    )


def training(batch_size=4, length=1000, seq_len=5, carry_state=False, seed=0, **where):
    return TrainingWindows(batch_size, position(**where), np.arange(length), seq_len, carry_state, seed)


def starts(loader, batches):
    return torch.stack([batch.inputs[:, 0] for batch in islice(loader, batches)])


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_shuffle_is_a_permutation(size, key):
    index = np.arange(size, dtype=np.uint64)
    assert np.array_equal(np.sort(shuffle(index, size, np.full_like(index, key))), index)


def test_shuffle_leaves_neighbours_unrelated():
    index = np.arange(10_000, dtype=np.uint64)
    order = shuffle(index, len(index), np.zeros_like(index))
    assert abs(np.corrcoef(order, index)[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@given(st.integers(1, 9), st.integers(1, 40), st.booleans(), st.integers(0, 2**64 - 1))
def test_training_windows_are_full_and_inside_even_the_shortest_text(seq_len, spare, carry_state, seed):
    length = seq_len * (4 if carry_state else 1) + spare
    for inputs, targets, continues in islice(training(4, length, seq_len, carry_state, seed), 30):
        assert inputs.dtype == targets.dtype == torch.int64
        assert torch.equal(inputs, inputs[:, :1] + torch.arange(seq_len))
        assert torch.equal(targets, inputs + 1)
        assert carry_state or continues is False


def test_each_pass_tiles_the_text_in_a_fresh_order_from_a_fresh_offset():
    passes = starts(training(batch_size=199), 20)
    assert (passes.sort().values.diff() == 5).all()
    assert set(passes.min(dim=1).values.tolist()) == set(range(5))
    assert len({tuple(order) for order in passes.argsort().tolist()}) == 20


def test_the_seed_sets_the_order():
    assert torch.equal(starts(training(seed=1), 9), starts(training(seed=1), 9))
    assert not torch.equal(starts(training(seed=1), 9), starts(training(seed=2), 9))


@pytest.mark.parametrize("carry_state", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_number_of_ranks_sees_the_same_global_batch(ranks, carry_state):
    shares = [starts(training(12 // ranks, carry_state=carry_state, rank=r, ranks=ranks), 40) for r in range(ranks)]
    assert torch.equal(torch.cat(shares, dim=1), starts(training(12, carry_state=carry_state), 40))


def test_accumulated_halves_are_the_whole_batch():
    assert torch.equal(starts(training(8, step=3, accumulate=2), 20).view(10, 16), starts(training(16, step=3), 10))


@pytest.mark.parametrize("carry_state", [False, True])
def test_iteration_starts_at_the_step_that_holds_at_the_first_batch(carry_state):
    loader = training(carry_state=carry_state)
    whole, batches = starts(loader, BLOCK // 2), iter(loader)
    loader.trainer.global_step = 7
    assert torch.equal(starts(batches, BLOCK // 2 - 7), whole[7:])


def test_rows_follow_on_exactly_when_the_batch_says_so():
    batches = list(islice(training(carry_state=True), 120))
    assert [step for step, batch in enumerate(batches) if not batch.continues] == [0, 49, 98]
    for before, after in pairwise(batches):
        assert torch.equal(before.targets[:, -1], after.inputs[:, 0]) == after.continues
    assert torch.cat([batch.inputs for batch in batches[:49]]).unique().numel() == 49 * 4 * 5


def test_an_epoch_is_one_pass_in_whole_steps_or_endless_under_max_steps():
    assert len(list(training(max_steps=-1))) == 49
    assert len(training(max_steps=-1, accumulate=3)) == 48
    assert len(training(batch_size=500, max_steps=-1, accumulate=3)) == 3
    assert int(float(len(training()))) == len(training()) > 10**9


@settings(max_examples=100)
@given(st.integers(2, 200), st.integers(1, 20), st.integers(1, 5), st.integers(1, 4), st.booleans())
@example(7 * 8 + 1, 8, 2, 2, False)
@example(7 * 8 + 1, 8, 2, 3, False)
@example(2, 64, 16, 4, True)
def test_validation_scores_every_token_but_the_first_once(length, seq_len, batch_size, ranks, carry_state):
    scored = []
    for rank in range(ranks):
        loader = ValidationWindows(batch_size, position(rank, ranks), np.arange(length), seq_len, carry_state)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-(length - 1) // (seq_len * batch_size * ranks))
        for step, (inputs, targets, continues) in enumerate(batches):
            real = targets != IGNORE
            scored += targets[real].tolist()
            assert torch.equal(inputs[real] + 1, targets[real])
            assert continues is (carry_state and step > 0)
            assert continues or len(inputs) == 1 or real[:, 0].all()
            if continues:
                assert torch.equal(batches[step - 1].targets[:, -1][real[:, 0]], inputs[:, 0][real[:, 0]])
    assert sorted(scored) == list(range(1, length))
