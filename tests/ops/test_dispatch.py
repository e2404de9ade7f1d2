import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_moe.ops.dropout import dropout
from lit_moe.ops.grouped import grouped_linear


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.booleans())
def test_grouped_products_and_their_gradients_match_one_product_a_row(sizes, equal):
    sizes = torch.tensor([sizes[0]] * len(sizes) if equal else sizes)
    rows = torch.randn(sizes.sum(), 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(len(sizes), 5, 3, dtype=torch.float64, requires_grad=True)
    ours = grouped_linear(rows, weight, None if equal else sizes.cumsum(0))
    expected = torch.einsum("ri,roi->ro", rows, weight.repeat_interleave(sizes, dim=0))
    grad = torch.randn_like(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, [rows, weight], grad) for y in (ours, expected)))


@pytest.mark.parametrize("rate", [0.01, 0.25, 0.9])
def test_dropout_zeroes_its_share_of_every_place_and_keeps_the_mean(rate):
    x = torch.ones(100_001, 4)
    y = dropout(x, rate, training=True)
    assert (y == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert dropout(x, rate, training=False) is x
