import pytest
import torch

from lit_moe.ops.dropout import dropout


@pytest.mark.parametrize("rate", [0.01, 0.25, 0.9])
def test_dropout_zeroes_its_share_of_every_place_and_keeps_the_mean(rate):
    x = torch.ones(100_001, 4)
    y = dropout(x, rate, training=True)
    assert (y == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert dropout(x, rate, training=False) is x
