import torch
from hypothesis import given
from hypothesis import strategies as st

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
