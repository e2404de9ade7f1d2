import copy

import pytest
import torch
import torch.nn.functional as F

from lit_moe import analysis
from lit_moe.errors import UserError


def choices(probe, layer):
    return probe.model(probe.inputs).routings[layer].choice[:, 0].view(probe.inputs.shape)


def loss(model, windows):
    return F.cross_entropy(model(windows[:, :-1]).logits.mT, windows[:, 1:]).item()


@pytest.fixture
def probe(make_model, text):
    return analysis.Probe(make_model(), text, n_tokens=128)


def test_a_probe_spreads_over_the_whole_text(probe):
    assert probe.windows.shape == (16, 9)
    assert torch.equal(probe.windows[0], probe.tokens[:9])
    assert torch.equal(probe.windows[-1], probe.tokens[-9:])


def test_experts_that_are_never_chosen_are_dead(make_model, text):
    model = make_model(bias_rate=0.1, n_layers=4, expert_every=2)
    model.net.switches[3].bias[2] = 5
    table = analysis.dead_experts(analysis.Probe(model, text, batch_size=7)).table.query("layer == 3")
    assert table["share"].tolist() == [0, 0, 1, 0]
    assert table["dead"].tolist() == [True, True, False, True]


def test_the_histogram_counts_each_first_choice(probe):
    best = probe.model(probe.inputs).routings[1].probs.amax(dim=1)
    table = analysis.route_probabilities(probe, bins=4).table.query("layer == 1")
    assert table["share"].tolist() == pytest.approx((best.histc(4, 0, 1) / 128).tolist())


def test_specialisation_is_the_share_of_a_token_that_an_expert_takes(probe):
    spaces = choices(probe, 1)[probe.inputs == probe.model.tokenizer.encode(" ")]
    table = analysis.specialisation(probe).table.query("layer == 1 and text == '·'")
    assert table["share"].tolist() == pytest.approx((spaces.bincount(minlength=4) / len(spaces)).tolist())


def test_repetition_counts_neighbours_within_a_window(probe):
    rows = choices(probe, 0).tolist()
    same = [row[t] == row[t + 1] for row in rows for t in range(7)]
    chance = sum((sum(row.count(expert) for row in rows) / 128) ** 2 for expert in range(4))
    table = analysis.repetition(probe).table
    assert table.loc[0, ["observed", "chance"]].tolist() == pytest.approx([sum(same) / len(same), chance])


def test_traffic_follows_each_token_from_its_device_to_its_experts(make_model, text):
    probe, expected = analysis.Probe(make_model(top_k=2), text, 128), [0] * 4
    for routing in probe.model(probe.inputs).routings.values():
        for token, experts in enumerate(routing.expert.tolist()):
            for expert in experts:
                expected[2 * (token // 8 % 2) + expert // 2] += 1
    assert analysis.traffic(probe, n_devices=2).table["tokens"].tolist() == expected
    with pytest.raises(UserError, match="n_devices must divide"):
        analysis.traffic(probe, n_devices=3)


def test_a_collapsed_router_drops_all_but_the_first_positions(make_model, text):
    model = make_model(bias_rate=0.1)
    model.net.switches[0].bias[0] = 5
    table = analysis.drops_by_position(analysis.Probe(model, text, 256), 1.0).table
    assert table.query("layer == 0")["dropped"].tolist() == [0, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("overflow", ["drop", "reroute"])
def test_capacity_loss_is_that_of_a_model_with_that_capacity(probe, make_model, overflow):
    before, capped = loss(probe.model, probe.windows), make_model(eval_capacity_factor=0.75, overflow=overflow)
    capped.load_state_dict(probe.model.state_dict())
    table = analysis.capacity_loss(probe, [0.75, 4]).table.query("overflow == @overflow")
    assert table["loss"].tolist() == pytest.approx([loss(capped, probe.windows), before])
    assert table["loss_increase"].iloc[0] != 0
    assert loss(probe.model, probe.windows) == before


@pytest.mark.parametrize("top_k", [1, 2])
def test_removing_an_expert_equals_zeroing_its_weights(make_model, text, top_k):
    probe = analysis.Probe(make_model(top_k=top_k), text, 128)
    zeroed = copy.deepcopy(probe.model)
    zeroed.net.switches[1].experts.down.data[2] = 0
    rise = loss(zeroed, probe.windows) - loss(probe.model, probe.windows)
    table = analysis.ablation(probe).table.query("layer == 1 and expert == 2")
    assert abs(rise) > 1e-4
    assert table["loss_increase"].item() == pytest.approx(rise, abs=1e-5)


def test_cost_agrees_with_the_parameter_count(make_model):
    model = make_model(top_k=2, shared_experts=1, activation="relu")
    table = analysis.cost(model).table.set_index("part")
    assert (table["total"].sum(), table["active"].sum()) == model.net.count_parameters()
    assert table.loc["experts", "flops"] == 2 * 2 * 2 * (2 * 16 * 16)  # Layers, experts, matrices.


@pytest.mark.parametrize(
    "name",
    [
        *("dead_experts", "route_probabilities", "specialisation", "repetition"),
        *("traffic", "drops_by_position", "capacity_loss", "ablation"),
    ],
)
def test_a_dense_model_is_told_that_it_has_no_routing(make_model, text, name):
    with pytest.raises(UserError, match="no experts"):
        getattr(analysis, name)(analysis.Probe(make_model(n_experts=0), text))


def test_tokens_are_plotted_as_text_with_labelled_axes(make_model, nasty, recwarn):
    plot = analysis.specialisation(analysis.Probe(make_model(n_experts=64, n_layers=1), nasty))
    assert (plot.plot().get_supxlabel(), plot.plot().get_supylabel()) == ("token", "expert")
    svg = plot.image("svg").decode()
    assert "\x1b" not in svg
    assert "&lt;" in svg
    assert not recwarn
