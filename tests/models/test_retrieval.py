import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer

from lit_moe.data import IGNORE, RetrievalDataModule, TextDataModule
from lit_moe.data.retrieval import draw
from lit_moe.errors import UserError
from lit_moe.models import RetrievalModel, load
from lit_moe.ops.fast_weights import DPFP, EluPlusOne


def trainer(**settings):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **settings)


def trained_loss(task, n_keys, **settings):
    run = trainer(max_steps=200, val_check_interval=200)
    run.fit(RetrievalModel(**settings, lr=0.02), RetrievalDataModule(task, n_keys, seed=0))
    return run.callback_metrics["val/loss"].item()


def recall_pair_by_pair(model, keys, values):
    """The paper's equations, for one sequence."""
    v = F.one_hot(values, model.n_keys).float()
    x = torch.cat([v, model.embedding[keys]], dim=-1)
    q, k = model.query(model.embedding), model.key(x)
    if model.feature_map == "softmax":
        return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
    q, k = map(DPFP(model.nu) if model.feature_map == "dpfp" else EluPlusOne(), (q, k))
    if model.rule == "sum":
        return q @ k.T @ v / (q @ k.sum(dim=0) + 1e-6)[:, None]
    q, k = (features / features.sum(dim=-1, keepdim=True) for features in (q, k))
    memory = torch.zeros(k.shape[1], model.n_keys)
    for key, value, beta in zip(k, v, model.beta(x).sigmoid(), strict=True):
        memory = memory + beta * torch.outer(key, value - key @ memory)
    return q @ memory


@pytest.mark.parametrize(
    ("feature_map", "rule"), [("dpfp", "sum"), ("dpfp", "delta"), ("elu", "sum"), ("elu", "delta"), ("softmax", "sum")]
)
def test_the_loss_follows_the_papers_equations(feature_map, rule):
    model, batch = RetrievalModel(feature_map, 2, rule, d_key=8), draw(np.arange(3), 0, 7, 9, True)
    model.build(7)
    expected = []
    for keys, values, targets in zip(*batch, strict=True):
        seen = targets != IGNORE
        error = recall_pair_by_pair(model, keys, values)[seen] - F.one_hot(targets[seen], 7)
        expected.append(error.square().sum(dim=-1).mean() / 2)
    torch.testing.assert_close(model.loss(batch), torch.stack(expected).mean())


def test_a_memory_holds_only_as_many_keys_as_it_has_features():
    # 16 keys: elu+1 has 8 features here, so its loss is at least ½ (1 − 8/16). DPFP-2 has 32.
    assert 0.24 < trained_loss("capacity", 16, feature_map="elu", d_key=8) < 0.35
    assert trained_loss("capacity", 16, nu=2, d_key=8) < 0.1


def test_only_the_delta_rule_overwrites():
    assert trained_loss("update", 10, rule="delta") < 0.01
    assert trained_loss("update", 10, rule="sum") > 0.07


def test_favor_learns_while_keys_are_few():
    assert trained_loss("capacity", 4, feature_map="favor", d_key=8) < 0.25


def test_a_resumed_run_ends_with_the_same_weights_and_loads_alone(tmp_path):
    def fit(steps, checkpoint=None):
        torch.manual_seed(0)
        model, run = RetrievalModel(rule="delta"), trainer(max_steps=steps)
        run.fit(model, RetrievalDataModule("update", 6), ckpt_path=checkpoint, weights_only=True)
        run.save_checkpoint(tmp_path / "last.ckpt")
        return model.state_dict()

    whole, _ = fit(6), fit(2)
    fit(6, tmp_path / "last.ckpt")
    model = load(tmp_path / "last.ckpt")
    torch.testing.assert_close(model.state_dict(), whole, atol=0, rtol=0)
    with pytest.raises(UserError, match="n_keys: 6 and 7"):
        trainer().validate(model, RetrievalDataModule("update", 7))
    fresh = RetrievalModel(**model.hparams)
    with pytest.raises(UserError, match="n_keys"):
        trainer().validate(fresh, RetrievalDataModule(n_keys=7), ckpt_path=tmp_path / "last.ckpt")
    with pytest.raises(UserError, match="rule cannot change"):
        trainer().validate(RetrievalModel(), RetrievalDataModule(n_keys=6), ckpt_path=tmp_path / "last.ckpt")


def test_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MOE_CACHE_DIR", str(tmp_path))
    with pytest.raises(UserError, match="needs a RetrievalDataModule"):
        trainer(max_steps=1).fit(RetrievalModel(), TextDataModule("python_docs"))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"feature_map": "silu"}, "feature_map"),
        ({"rule": "gated"}, "rule"),
        ({"nu": 128}, "nu"),
        ({"d_key": 0}, "d_key"),
        ({"lr": 0}, "lr"),
        ({"feature_map": "softmax", "rule": "delta"}, "delta rule"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, named):
    with pytest.raises(UserError, match=named):
        RetrievalModel(**settings)
