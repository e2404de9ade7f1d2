import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_moe.errors import UserError
from lit_moe.ops import balance_loss, expert_capacity, route, z_loss

POLICIES = ["none", "drop", "reroute", "pad"]


def oracle(scores, capacity, overflow, top_k, order):
    """Route one token at a time, in plain Python."""
    used, rows = [0] * len(scores[0]), {}
    for token in order:
        ranking = sorted(range(len(used)), key=lambda expert: (-scores[token][expert], expert))
        choices, spare, rows[token] = ranking[:top_k], ranking[top_k:], []
        for choice in choices:
            expert, full = choice, used[choice] >= capacity
            if full and overflow == "drop":
                expert = -1
            if full and overflow == "reroute":
                expert = next((other for other in spare if used[other] < capacity), -1)
                spare = [other for other in spare if other != expert]
            rows[token].append([choice, expert, used[expert] if expert >= 0 else -1, full])
            used[expert] += expert >= 0
    return [rows[token] for token in range(len(scores))]


@settings(max_examples=300)
@given(st.data(), st.integers(1, 40), st.integers(1, 6), st.sampled_from(POLICIES), st.booleans(), st.booleans())
def test_routing_matches_a_token_by_token_oracle(data, n_tokens, n_experts, overflow, shuffled, biased):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    top_k, factor = data.draw(st.integers(1, n_experts)), data.draw(st.sampled_from(["0.1", "0.5", "1", "1.1", "3"]))
    probs = torch.randint(1, 5, (n_tokens, n_experts)).float().softmax(dim=-1)  # Few values, so many ties.
    bias = torch.randint(3, (n_experts,)) / 8 if biased else None
    order = torch.randperm(n_tokens) if shuffled else None
    r = route(probs, float(factor), overflow, top_k, bias, order)

    assert r.capacity == math.ceil(Fraction(factor) * top_k * n_tokens / n_experts)
    turns = order.tolist() if shuffled else range(n_tokens)
    expected = oracle((probs + bias if biased else probs).tolist(), r.capacity, overflow, top_k, turns)
    assert torch.stack([r.choice, r.expert, r.slot, r.overflow], dim=-1).tolist() == expected
    assert r.load.tolist() == [sum(row[0][0] == expert for row in expected) for expert in range(n_experts)]


def test_four_tokens_share_two_experts():
    r = route(torch.tensor([[0.8, 0.2], [0.1, 0.9], [0.7, 0.3], [0.2, 0.8]]), capacity_factor=1, overflow="drop")
    assert (r.expert.tolist(), r.slot.tolist()) == ([[0], [1], [0], [1]], [[0], [0], [1], [1]])
    assert (r.load.tolist(), r.capacity) == ([2, 2], 2)


def test_capacity_is_exact_for_a_decimal_factor():
    assert expert_capacity(100, 10, 1.1) == 11


def test_a_capacity_above_the_token_count_drops_nothing():
    probs = torch.rand(30, 4).softmax(dim=-1)
    assert torch.equal(route(probs, 1e30, "drop").expert, route(probs, overflow="none").expert)


@pytest.mark.parametrize("overflow", POLICIES)
def test_one_token_among_eight_experts_is_kept(overflow):
    assert route(torch.eye(8)[5:6], 1.0, overflow).expert.tolist() == [[5]]


def test_padding_counts_the_wasted_slots():
    assert route(torch.eye(3)[[0, 0, 0, 1]], overflow="pad").padding == 5


def test_balance_loss_is_1_when_even_and_the_expert_count_when_collapsed():
    assert balance_loss(torch.full((8, 4), 0.25), torch.tensor([2, 2, 2, 2])) == 1
    assert balance_loss(torch.eye(4)[[1] * 8], torch.tensor([0, 8, 0, 0])) == 4


def test_z_loss_is_the_mean_squared_logsumexp():
    assert z_loss(torch.zeros(3, 4)).item() == pytest.approx(math.log(4) ** 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("top_k", 5), ("top_k", 0), ("overflow", "spill")] + [("capacity_factor", c) for c in (0, -1, math.nan, math.inf)],
)
def test_an_impossible_value_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=name):
        route(torch.rand(3, 4), **{name: value})
