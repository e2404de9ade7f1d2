import math

import pytest
import torch
from helpers import TINY, trainer
from lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lit_moe import FastWeightsLM, SwitchLM, TextDataModule
from lit_moe.errors import UserError
from lit_moe.models.language import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|validation_step)")
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0, "schedule": "constant", "warmup_steps": 0, "weight_decay": 0}


def repeated(times):
    tokens = torch.randint(11, (4, 9), generator=torch.Generator().manual_seed(5))
    return DataLoader([(tokens[:, :-1], tokens[:, 1:])] * times, batch_size=None)


def test_four_identical_micro_batches_give_the_step_of_one():
    weights = []
    for accumulate in (1, 4):
        torch.manual_seed(0)
        model = SwitchLM(11, **TINY, **PLAIN_SGD, balance_loss_weight=1, z_loss_weight=1, bias_rate=0.1)
        trainer(max_steps=1, accumulate_grad_batches=accumulate).fit(model, repeated(4))
        weights.append(model.state_dict())
    assert weights[0]["net.blocks.0.feed_forward.bias"].abs().max() == pytest.approx(0.1)
    torch.testing.assert_close(*weights)


def test_layers_collapsed_onto_opposite_experts_are_not_pooled():
    model = SwitchLM(11, **TINY, n_experts=2)
    for layer, switch in model.net.switches.items():
        switch.register_forward_pre_hook(lambda _, inputs: (torch.ones_like(inputs[0]),))
        switch.router.weight.data.zero_()[layer] = 10
    run = trainer(max_steps=1)
    run.fit(model, repeated(1))
    assert run.callback_metrics["train/balance_loss"].item() == pytest.approx(2)
    assert run.callback_metrics["train/z_loss"].item() == pytest.approx(160**2)
    assert run.callback_metrics["train/loss"] < 4


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", math.inf)])
def test_clipping_bounds_the_step(algorithm, order):
    model = SwitchLM(11, **TINY, **PLAIN_SGD)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    trainer(max_steps=1, gradient_clip_val=0.01, gradient_clip_algorithm=algorithm).fit(model, repeated(1))
    moved = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm(order).item() == pytest.approx(0.1 * 0.01, rel=1e-3)


@pytest.mark.parametrize("model_class", [SwitchLM, FastWeightsLM])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_model_learns_in_a_plain_trainer(text_file, model_class, precision):
    model, data = model_class(**TINY), TextDataModule(text_file, seq_len=16, batch_size=8)
    run = trainer(max_steps=40, precision=precision)
    run.fit(model, data)
    assert run.validate(model, data, verbose=False)[0]["val/loss"] < 0.6 * math.log(data.tokenizer.vocab_size)
    assert model.window == 16


def test_a_run_measured_in_epochs_ends_its_schedule_at_the_last_step(text_file):
    run = trainer(max_epochs=2, log_every_n_steps=1)
    run.fit(SwitchLM(**TINY, lr=1e-3, decay_share=1, warmup_steps=0), TextDataModule(text_file, seq_len=64))
    assert run.callback_metrics["train/lr"].item() == pytest.approx(1e-3 / run.global_step)


def test_carried_state_makes_one_stream_of_the_validation_text(text_file):
    data = TextDataModule(text_file, seq_len=8, batch_size=1, carry_state=True)
    data.setup()
    model, tokens = FastWeightsLM(tokenizer=data.tokenizer, **TINY), torch.tensor(data.val_tokens).long()
    expected = torch.nn.functional.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:])
    assert trainer().validate(model, data, verbose=False)[0]["val/loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("carry_state", [False, True])
def test_training_carries_state_only_when_asked(text_file, carry_state):
    data, given = TextDataModule(text_file, seq_len=8, batch_size=2, carry_state=carry_state), []
    data.setup()
    model = FastWeightsLM(tokenizer=data.tokenizer, **TINY)
    model.net.register_forward_pre_hook(lambda _, inputs: given.append(inputs[1] is not None))
    trainer(max_steps=3, limit_val_batches=0).fit(model, data)
    assert given == [False, carry_state, carry_state]


def test_input_noise_replaces_its_share_of_the_inputs():
    model, seen = SwitchLM(1000, **TINY, input_noise=0.25), []
    model.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    zeros = torch.zeros(64, 64).long()
    trainer(max_steps=1).fit(model, DataLoader([(zeros, zeros)], batch_size=None))
    assert (seen[0] != 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("settings", [{}, {"mixer": "fast_weights", "overflow": "drop", "dropout": 0.1}])
def test_a_step_makes_no_float64_tensor(settings):
    found = []

    class Watch(TorchDispatchMode, Callback):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            found.append(getattr(result, "dtype", None))
            return result

        def on_train_batch_start(self, *_):
            self.__enter__()

        def on_train_batch_end(self, *_):
            self.__exit__(None, None, None)

    trainer(max_steps=2, gradient_clip_val=0.1, callbacks=[Watch()]).fit(SwitchLM(11, **TINY, **settings), repeated(2))
    assert torch.float32 in found
    assert torch.float64 not in found


@pytest.mark.parametrize(
    "settings",
    [
        {"n_heads": 3},
        {"top_k": 5},
        {"capacity_factor": math.nan},
        {"eval_capacity_factor": 0},
        {"renormalize": True},
        {"nu": 2},
        {"nu": 99, "mixer": "fast_weights"},
        {"top_k": 2, "n_experts": 0},
        {"optimizer": "lion"},
        {"lr": -1},
        {"dropout": 1},
    ],
    ids=str,
)
def test_an_impossible_or_idle_setting_is_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        SwitchLM(**TINY | settings)


def test_every_setting_has_help():
    assert [name for name in Settings.__dataclass_fields__ if f" {name}: " not in Settings.__doc__] == []
