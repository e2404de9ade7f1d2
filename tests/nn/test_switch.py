import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_moe.nn import SwitchFeedForward
from lit_moe.ops import balance_loss, dispatch


def reference(layer, x, routing):
    """Compute the layer's output one token and one expert at a time."""
    rows = []
    for token, experts, choices in zip(x.flatten(0, 1), routing.expert, routing.choice, strict=True):
        gates = (layer.router.weight @ token).softmax(dim=0)[torch.where(experts < 0, choices, experts)]
        gates = gates / gates.sum() if layer.renormalize else gates
        gates = gates if layer.scale_by_gate else gates / gates.detach()
        y = layer.shared(token) if layer.shared else 0
        for expert, gate in zip(experts, gates, strict=True):
            out = layer.experts.down[expert] @ layer.experts.activation(layer.experts.up[expert] @ token)
            y = y + gate * (out if expert >= 0 else token * layer.pass_through + 0 * out)
        rows.append(y)
    return torch.stack(rows).view_as(x)


OPTIONS = st.fixed_dictionaries(
    {
        "top_k": st.integers(1, 3),
        "capacity_factor": st.sampled_from([0.3, 1.0, 2.0]),
        "overflow": st.sampled_from(["none", "drop", "reroute", "pad"]),
        "priority": st.sampled_from(["position", "probability", "random"]),
        "activation": st.sampled_from(["relu", "gelu", "swiglu"]),
        "shared_experts": st.integers(0, 1),
        "pass_through": st.booleans(),
        "scale_by_gate": st.booleans(),
    }
)


@settings(max_examples=100)
@given(OPTIONS, st.integers(3, 9), st.integers(1, 3), st.integers(1, 7), st.sampled_from([0, 1e9]), st.booleans())
def test_both_layouts_match_a_loop_over_tokens(options, n_experts, batch, time, call_cost, renormalize):
    torch.manual_seed(0)
    layer = SwitchFeedForward(6, 5, n_experts, renormalize=renormalize and options["top_k"] > 1, **options).double()
    x = torch.randn(batch, time, 6, dtype=torch.float64, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(dispatch.CALL_COST, torch.float64, call_cost)
        ours, routing, _ = layer(x)
    expected, grad = reference(layer, x, routing), torch.randn_like(x)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, *layer.parameters()], grad) for y in (ours, expected)))


def collapsed(n_experts=4, **options):
    """Return a layer that sends every positive input to expert 0."""
    layer = SwitchFeedForward(8, 8, n_experts, **options)
    layer.router.weight.data.zero_()[0] = 1
    return layer


def test_the_gate_scales_the_output_and_not_the_input():
    layer = SwitchFeedForward(1, 1, 2)
    layer.experts.activation = torch.square
    for weight in layer.experts.parameters():
        weight.data.fill_(1)
    layer.router.weight.data = torch.tensor([[0.75], [0.25]]).log() / 2
    assert layer(torch.tensor([[[2.0]]])).output.item() == pytest.approx(3)


def test_dropped_tokens_get_exactly_zero():
    y, routing, _ = collapsed(capacity_factor=1, overflow="drop")(torch.rand(1, 8, 8))
    assert routing.expert.flatten().tolist() == [0, 0] + [-1] * 6
    assert y[0, :2].any(dim=-1).all()
    assert not y[0, 2:].any()


def test_slots_go_by_time_step_and_then_by_row():
    assert collapsed()(torch.rand(2, 3, 8)).routing.slot.view(2, 3).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_priority_by_probability_keeps_the_surest_tokens():
    x = torch.tensor([0.1, 0.4, 0.2, 0.3]).view(1, 4, 1).expand(-1, -1, 8)
    routing = collapsed(2, capacity_factor=1, overflow="drop", priority="probability")(x).routing
    assert routing.slot.flatten().tolist() == [-1, 0, -1, 1]


def test_random_priority_drops_other_tokens_each_time():
    layer, x = collapsed(capacity_factor=1, overflow="drop", priority="random"), torch.rand(1, 64, 8)
    assert not torch.equal(layer(x).routing.expert, layer(x).routing.expert)


@pytest.mark.parametrize(("eval_capacity_factor", "kept"), [(None, 8), (2, 4)])
def test_evaluation_keeps_every_token_unless_it_has_a_capacity(eval_capacity_factor, kept):
    layer = collapsed(capacity_factor=0.5, overflow="drop", eval_capacity_factor=eval_capacity_factor).eval()
    assert (layer(torch.rand(1, 8, 8)).routing.expert >= 0).sum() == kept


def test_jitter_moves_the_scores_and_never_reaches_the_experts():
    layer, x = collapsed(router_jitter=0.5, scale_by_gate=False), torch.rand(2, 4, 8)
    original, noisy, clean = x.clone(), layer(x), layer.eval()(x)
    assert not torch.allclose(noisy.routing.probs, clean.routing.probs)
    assert torch.equal(noisy.output, clean.output)
    assert torch.equal(x, original)


def test_expert_dropout_acts_in_training_only():
    layer, x = SwitchFeedForward(8, 8, 2, expert_dropout=0.5), torch.randn(2, 4, 8)
    assert not torch.equal(layer(x).output, layer(x).output)
    assert torch.equal(layer.eval()(x).output, layer(x).output)


@pytest.mark.parametrize("scale_by_gate", [True, False])
@pytest.mark.parametrize("loss", [lambda y, r: y.square().sum(), lambda y, r: balance_loss(r.probs, r.load)])
def test_each_loss_alone_gives_the_router_a_gradient(loss, scale_by_gate):
    layer = SwitchFeedForward(8, 8, 4, scale_by_gate=scale_by_gate)
    loss(*layer(torch.randn(3, 7, 8))[:2]).backward()
    assert layer.router.weight.grad.abs().max() > 1e-4


def test_bfloat16_counts_exactly_and_routes_in_float32():
    layer, x = collapsed(), torch.rand(1, 257, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y, routing, _ = layer(x)
    assert routing.load.tolist() == [257, 0, 0, 0]
    assert (y.dtype, routing.probs.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(routing.probs, layer(x).routing.probs)
    torch.testing.assert_close(y.float(), layer(x).output, atol=0.01, rtol=0.02)


@pytest.mark.parametrize("overflow", ["none", "pad"])
def test_an_idle_expert_has_a_zero_gradient(overflow):
    layer = collapsed(overflow=overflow)
    layer(torch.rand(2, 4, 8)).output.sum().backward()
    for weight in layer.experts.parameters():
        assert weight.grad[0].any()
        assert not weight.grad[1:].any()


def test_the_selection_bias_moves_against_the_load_and_leaves_the_gate_alone():
    layer, x = collapsed(3, bias_rate=2.0), torch.rand(1, 4, 8)
    layer.rebalance(torch.tensor([4, 0, 2]))
    assert layer.bias.tolist() == [-2, 2, 0]
    y, routing, _ = layer(x)
    assert routing.expert.flatten().tolist() == [1] * 4
    expert = F.linear(F.linear(x, layer.experts.up[1]).relu(), layer.experts.down[1])
    torch.testing.assert_close(y, expert * layer.router(x).softmax(dim=-1)[..., 1:2])
