import subprocess
import sys
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from helpers import transformer
from hypothesis import given
from hypothesis import strategies as st

from lit_moe.nn import SoftmaxAttention
from lit_moe.nn.convolution import ShortConvolution

MODELS = {
    "switch": {},
    "dense": {"n_experts": 0},
    "fast_weights": {"mixer": "fast_weights", "n_experts": 0},
    "hybrid": {"mixer": "fast_weights"},
    "gated": {"mixer": "fast_weights", "rule": "gated_delta", "feature_map": "silu", "top_k": 2, "shared_experts": 1},
    "sum": {"mixer": "fast_weights", "rule": "sum", "feature_map": "elu", "expert_every": 2},
}
each_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)


@given(st.sampled_from([1, 7, 128, 129, 300]), st.sampled_from([1, 5, 128, 400]), st.booleans(), st.integers(0, 2))
def test_attention_matches_a_banded_mask_with_alibi(time, window, half, induction_heads):
    torch.manual_seed(0)
    layer = SoftmaxAttention(8, 2, window, induction_heads=induction_heads)
    x = torch.randn(2, time, 8, requires_grad=True)
    q, k, v = layer.qkv(x).view(2, time, 3, 2, 4).permute(2, 0, 3, 1, 4)
    distance = torch.arange(time)[:, None] - torch.arange(time)
    k = torch.stack([(distance == (head >= 2 - induction_heads)).float() @ k[:, head] for head in range(2)], dim=1)
    scores = q @ k.mT / 2 - torch.tensor([2**-4, 2**-8]).view(2, 1, 1) * distance
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(dim=-1)
    expected = layer.out((weights @ v).transpose(1, 2).flatten(2))
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        ours = layer(x).output.float()
    grad, tolerance = torch.randn_like(x), {"atol": 0.03, "rtol": 0.03} if half else {}
    torch.testing.assert_close(ours, expected, **tolerance)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, expected)), **tolerance)


def test_an_untrained_induction_head_reads_what_followed_the_same_token():
    layer, x = SoftmaxAttention(64, 1, induction_heads=1), torch.randn(1, 30, 64)
    x[0, -1] = x[0, 10]
    values = layer.out(layer.qkv(x)[0, :, 128:])
    assert F.cosine_similarity(layer(x).output[0, -1:], values).argmax() == 11


@given(st.integers(1, 9), st.integers(1, 5))
def test_the_convolution_and_its_gradients_match_conv1d(time, width):
    layer, x = ShortConvolution(3, width), torch.randn(2, time, 3, requires_grad=True)
    ours, expected = layer(x).output, F.conv1d(F.pad(x.mT, (width - 1, 0)), layer.weight.T[:, None], groups=3).mT
    grad = torch.randn_like(x)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, layer.weight], grad) for y in (ours, expected)))


@each_model
@pytest.mark.parametrize("piece", [1, 7, 20])
@torch.no_grad()
def test_whole_split_and_token_by_token_passes_agree_past_the_window(settings, piece):
    net, tokens = transformer(**settings).eval(), torch.randint(11, (2, 30))
    state, logits = None, []
    for part in tokens.split(piece, dim=1):
        output = net(part, state)
        state = output.state
        logits.append(output.logits)
    torch.testing.assert_close(torch.cat(logits, dim=1), net(tokens).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", ["softmax", "fast_weights"])
@pytest.mark.parametrize("overflow", ["drop", "reroute"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_later_tokens_in_any_row_leave_earlier_logits_alone(mixer, overflow, top_k):
    net = transformer(mixer=mixer, overflow=overflow, top_k=top_k, capacity_factor=0.4)
    tokens = torch.randint(11, (3, 12))
    before = net(tokens)
    assert before.routings[0].overflow.view(3, 12, -1)[:, :7].any()
    tokens[:, 7:] = (tokens[:, 7:] + 1) % 11
    torch.testing.assert_close(net(tokens).logits[:, :7], before.logits[:, :7], atol=1e-6, rtol=0)


def test_evaluation_depends_on_neither_chance_nor_the_batch():
    noisy = {"dropout": 0.5, "router_jitter": 0.5, "priority": "random", "overflow": "drop", "capacity_factor": 0.2}
    net, tokens = transformer(**noisy).eval(), torch.randint(11, (4, 8))
    assert torch.equal(net(tokens).logits, net(tokens).logits)
    torch.testing.assert_close(net(tokens[2:3]).logits, net(tokens).logits[2:3])


@each_model
def test_every_parameter_gets_a_gradient(settings):
    net = transformer(**settings)
    net(torch.randint(11, (4, 8))).logits.square().sum().backward()
    assert [name for name, p in net.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_experts_and_layers_start_with_different_weights():
    net = transformer(zero_init=True)
    for matrices in [
        torch.cat([s.experts.up for s in net.switches.values()]),
        [b.mixer.qkv.weight for b in net.blocks],
    ]:
        assert not any(torch.equal(a, b) for a, b in combinations(matrices, 2))


@pytest.mark.parametrize("mixer", ["softmax", "fast_weights"])
def test_activation_checkpointing_changes_nothing(mixer):
    results, tokens = [], torch.randint(11, (4, 8))
    for recompute in (False, True):
        torch.manual_seed(1)
        noisy = {"dropout": 0.2, "router_jitter": 0.1, "overflow": "drop", "priority": "random", "capacity_factor": 0.8}
        net = transformer(mixer=mixer, activation_checkpointing=recompute, **noisy)
        output = net(tokens)
        loss = output.logits.square().mean() + output.routings[1].probs.square().mean()
        results.append([loss, torch.autograd.grad(loss, [*net.parameters()]), output.routings[1].load])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_experts_go_in_every_nth_layer():
    assert list(transformer(n_layers=4, expert_every=2)(torch.zeros(1, 3).long()).routings) == [1, 3]


def test_active_parameters_count_only_a_tokens_own_experts():
    total, active = transformer(n_experts=5, top_k=2, activation="relu").count_parameters()
    assert total - active == 2 * 3 * (2 * 16 * 24)


@pytest.mark.parametrize("name", ["switch", "hybrid"])
def test_compile_traces_a_model_with_no_graph_break(name):
    net, tokens = transformer(n_layers=1, **MODELS[name]), torch.randint(11, (4, 8))
    losses = [f(tokens).logits.square().sum() for f in (net, torch.compile(net, fullgraph=True, backend="aot_eager"))]
    grads = [torch.autograd.grad(loss, [*net.parameters()]) for loss in losses]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_compile_leaves_the_reroute_loop_alone():
    code = """
import torch
from lit_moe.nn import SwitchFeedForward
layer, x = SwitchFeedForward(8, 8, 4, capacity_factor=1, overflow="reroute"), torch.randn(32, 8)
torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x).output, layer(x).output)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_layers_import_without_lightning():
    code = "import sys, lit_moe.nn, lit_moe.ops; sys.exit(bool({'lightning', 'wandb', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
