import math

import pytest
import torch

from lit_moe.data import IGNORE
from lit_moe.metrics import LanguageScore, RouteProbabilities, RouterStatistics
from lit_moe.ops import route


def score(*batches):
    metric = LanguageScore()
    for logits, targets in batches:
        metric.update(logits, torch.tensor(targets))
    return {name: value.item() for name, value in metric.compute().items()}


def test_perplexity_weighs_tokens_and_not_batches():
    assert score((torch.zeros(3, 2), [0, 1, 0]), (torch.zeros(1, 32), [7]))["perplexity"] == pytest.approx(4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_uniform_logits_give_the_vocabulary_size(dtype):
    assert score((torch.zeros(2, 65, dtype=dtype), [3, 64]))["perplexity"] == pytest.approx(65)


def test_a_large_logit_gap_stays_exact():
    assert score((torch.tensor([[0.0, -200.0]]), [1]))["loss"] == 200


def test_padding_is_not_scored():
    result = score((torch.eye(3) * 100, [0, 2, IGNORE]))
    assert (result["tokens"], result["accuracy"], result["loss"]) == (2, 0.5, 50)


def test_router_statistics_of_a_known_routing():
    probs = torch.tensor([[0.5, 0.5], [1, 0], [1, 0], [0, 1], [0, 1]])
    metric = RouterStatistics(1, 2)
    metric.update([route(probs, 0.8, "drop")], mask=torch.tensor([True] * 4 + [False]))
    result = metric.compute()
    assert result["load"].tolist() == [[0.75, 0.25]]
    assert (result["dropped"], result["max_violation"]) == (0.25, 0.5)
    assert result["entropy"].item() == pytest.approx(math.log(2) / 4)


@pytest.mark.parametrize(
    ("probs", "counts"),
    [
        (torch.tensor([[0.6, 0.4], [0.2, 0.8], [1.0, 0.0]]), [0, 0, 1, 2]),
        (torch.tensor([[math.nan, math.nan], [0.6, 0.4]]), [0, 0, 1, 0]),
        (torch.full((300, 2), 0.5, dtype=torch.bfloat16), [0, 0, 300, 0]),
        (torch.empty(0, 2), [0, 0, 0, 0]),
    ],
)
def test_a_histogram_takes_nan_constant_bfloat16_and_empty_values(probs, counts):
    metric = RouteProbabilities(1, bins=4)
    metric.update([route(probs)], mask=torch.ones(len(probs), dtype=torch.bool))
    assert metric.compute().tolist() == [counts]
