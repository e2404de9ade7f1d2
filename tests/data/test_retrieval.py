from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_moe.data import IGNORE, RetrievalDataModule
from lit_moe.data.retrieval import TrainingPairs, draw
from lit_moe.errors import UserError


@given(st.integers(1, 12), st.integers(0, 2**64 - 1))
def test_the_target_is_each_keys_latest_value(n_keys, seed):
    for keys, values, targets in zip(*draw(np.arange(3), seed, n_keys, 2 * n_keys, True), strict=True):
        latest = dict(zip(keys.tolist(), values.tolist(), strict=True))
        assert targets.tolist() == [latest.get(key, IGNORE) for key in range(n_keys)]


def test_the_capacity_task_pairs_every_key_with_every_value_once_in_fresh_orders():
    data = RetrievalDataModule("capacity", n_keys=30, batch_size=4)
    batches = [*islice(data.train_dataloader(), 5), *data.val_dataloader()]
    rows = torch.cat([torch.cat([batch.keys, batch.values]) for batch in batches])
    assert (rows.sort().values == torch.arange(30)).all()
    assert len(rows.unique(dim=0)) == 2 * (5 * 4 + 20)


def test_the_update_task_trains_on_twice_the_pairs_that_it_validates_on():
    data = RetrievalDataModule("update", n_keys=30)
    assert next(iter(data.train_dataloader())).keys.shape == (2, 60)
    (batch,) = data.val_dataloader()
    assert batch.keys.shape == (20, 30)
    assert (batch.targets == IGNORE).float().mean() == pytest.approx(1 / np.e, abs=0.05)


def test_ranks_share_out_the_sequences_of_one_process():
    def keys(batch_size, rank, ranks):
        trainer = SimpleNamespace(global_rank=rank, world_size=ranks, global_step=3, accumulate_grad_batches=1)
        return next(iter(TrainingPairs(batch_size, trainer, 0, 10, True))).keys

    assert torch.equal(torch.cat([keys(2, 0, 2), keys(2, 1, 2)]), keys(4, 0, 1))


@pytest.mark.parametrize(("name", "value"), [("task", "recall"), ("n_keys", 0), ("batch_size", 0), ("seed", -1)])
def test_bad_values_are_refused_by_name(name, value):
    with pytest.raises(UserError, match=f"^{name} must"):
        RetrievalDataModule(**{name: value})
