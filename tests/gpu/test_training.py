import copy

import pytest
import torch
from helpers import TINY, trainer, transformer

from lit_moe import FastWeightsLM, SwitchLM, TextDataModule, load
from lit_moe.callbacks import ExpertLoad, Perplexity, RouteProbabilityHistogram, TextSamples
from lit_moe.nn import SwitchFeedForward
from lit_moe.parallel import ExpertParallel, FullySharded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("overflow", ["none", "drop", "reroute", "pad"])
@pytest.mark.parametrize(("half", "d_ff"), [(False, 64), (True, 64), (True, 50)])
def test_the_switch_layer_matches_the_cpu(overflow, half, d_ff):
    layer = SwitchFeedForward(32, d_ff, 7, top_k=2, capacity_factor=0.7, overflow=overflow, activation="gelu")
    x, grad, results = torch.randn(4, 33, 32), torch.randn(4, 33, 32), []
    for device in ("cpu", "cuda"):
        twin, inputs = copy.deepcopy(layer).to(device), x.to(device).requires_grad_()
        with torch.autocast("cuda", torch.bfloat16, enabled=half and device == "cuda"):
            y = twin(inputs).output.float()
        results.append([y, *torch.autograd.grad(y, [inputs, *twin.parameters()], grad.to(device))])
    for expected, ours in zip(*results, strict=True):
        assert (ours.cpu() - expected).norm() < (2e-2 if half else 1e-4) * expected.norm()


@pytest.mark.parametrize("mixer", ["softmax", "fast_weights"])
@pytest.mark.parametrize("overflow", ["none", "drop"])
def test_a_pass_never_waits_for_the_device(mixer, overflow):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on other GPUs, grouped_mm reads the experts' sizes on the host")
    net, tokens = (
        transformer(d_model=64, d_ff=64, mixer=mixer, overflow=overflow).cuda(),
        torch.randint(11, (4, 70)).cuda(),
    )
    for mode in ("default", "error"):  # The first pass may tune kernels.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                net(tokens).logits.float().square().mean().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize(
    ("model_class", "strategy", "compiled"),
    [
        (SwitchLM, "auto", False),
        (SwitchLM, "auto", True),
        (FastWeightsLM, "auto", False),
        (SwitchLM, FullySharded, False),
        (SwitchLM, ExpertParallel, False),
    ],
)
def test_a_model_learns_on_the_gpu_and_opens_on_the_cpu(text_file, tmp_path, model_class, strategy, compiled):
    model, data = model_class(**TINY, compile=compiled, dropout=0.05), TextDataModule(text_file, seq_len=16)
    callbacks = [ExpertLoad(), Perplexity(), RouteProbabilityHistogram(), TextSamples(max_new_tokens=5)]
    settings = {"accelerator": "cuda", "precision": "bf16-mixed", "gradient_clip_val": 1, "callbacks": callbacks}
    run = trainer(
        max_steps=40, val_check_interval=40, strategy=strategy if strategy == "auto" else strategy(), **settings
    )
    run.fit(model, data)
    loss = run.callback_metrics["val/loss"].item()
    assert loss < 1.8
    if strategy == "auto":
        run.save_checkpoint(tmp_path / "model.ckpt")
        on_cpu = trainer().validate(load(tmp_path / "model.ckpt"), data, verbose=False)
        assert on_cpu[0]["val/loss"] == pytest.approx(loss, abs=0.02)
