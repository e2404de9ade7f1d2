import math

import pytest
import torch
from helpers import TINY, trainer
from lightning.pytorch.loggers import CSVLogger

from lit_moe import FastWeightsLM, SwitchLM, TextDataModule
from lit_moe.callbacks import (
    ExpertLoad,
    ParameterCount,
    Perplexity,
    RouteProbabilityHistogram,
    TextSamples,
    Throughput,
)


def callbacks():
    return [
        ExpertLoad(),
        RouteProbabilityHistogram(),
        Perplexity(),
        ParameterCount(),
        Throughput(),
        TextSamples("a", 3),
    ]


@pytest.mark.parametrize("with_logger", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"n_layers": 1, "n_experts": 1}, {"overflow": "pad", "top_k": 2, "bias_rate": 0.001}]
)
def test_the_callbacks_work_with_another_logger_or_none(text_file, tmp_path, with_logger, settings):
    logger = with_logger and CSVLogger(tmp_path, name="", version="")
    run = trainer(max_steps=2, val_check_interval=2, num_sanity_val_steps=1, logger=logger, callbacks=callbacks())
    run.fit(model := SwitchLM(**TINY | settings), TextDataModule(text_file, seq_len=16))
    values = {name: value.item() for name, value in run.callback_metrics.items()}
    assert values["val/perplexity"] == pytest.approx(math.exp(values["val/loss"]))
    assert values["train/perplexity"] == pytest.approx(math.exp(values["train/loss"]))
    assert sum(value for name, value in values.items() if "layer_0/load" in name) == pytest.approx(1)
    assert values["params/total"] == sum(parameter.numel() for parameter in model.parameters())
    assert ("router/layer_0/padding" in values) == ("overflow" in settings)
    if (bias := model.net.switches[0].bias) is not None:
        assert values["router/layer_0/bias_range"] == bias.max() - bias.min() > 0
    if with_logger:
        assert "router/layer_0/max_violation" in (tmp_path / "metrics.csv").read_text()


def test_the_load_is_that_of_every_validation_token_and_no_padding(text_file):
    data = TextDataModule(text_file, seq_len=16)  # The last of 25 windows has one place of padding.
    data.setup()
    model, run = SwitchLM(tokenizer=data.tokenizer, **TINY), trainer(callbacks=[ExpertLoad()])
    windows = torch.tensor(data.val_tokens[None, :-1]).long().split(16, dim=1)
    load = sum(model(window).routings[1].load for window in windows)
    run.validate(model, data, verbose=False)
    assert [run.callback_metrics[f"router/layer_1/load/expert_{i}"] for i in range(4)] == pytest.approx(load / 399)


def test_without_validation_the_load_comes_from_training(text_file):
    run = trainer(max_steps=1, limit_val_batches=0, callbacks=[ExpertLoad()])
    run.fit(SwitchLM(**TINY, overflow="drop", capacity_factor=0.01), TextDataModule(text_file, seq_len=8, batch_size=2))
    used = sum(run.callback_metrics[f"router/layer_0/load/expert_{i}"] > 0 for i in range(4))
    assert run.callback_metrics["router/layer_0/dropped"] == 1 - used / 16


def test_the_router_callbacks_pass_over_a_model_without_experts(text_file):
    run = trainer(max_steps=2, val_check_interval=2, callbacks=callbacks())
    run.fit(FastWeightsLM(**TINY), TextDataModule(text_file, seq_len=16))
    assert "val/perplexity" in run.callback_metrics
    assert not [name for name in run.callback_metrics if name.startswith("router")]
