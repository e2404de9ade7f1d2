import pytest
import torch

from lit_moe.errors import UserError
from lit_moe.ops.fast_weights import DPFP, EluPlusOne, Favor, SiluL2

MAPS = [DPFP(), DPFP(15), EluPlusOne(), Favor(8, 11), SiluL2()]


def test_dpfp_multiplies_neighbours_of_one_sign():
    # relu([k, −k]) is [1, 2, 0, 0, 0, 3], and the first entry's neighbour is the last.
    assert DPFP()(torch.tensor([1.0, 2, -3])).tolist() == pytest.approx([3 / 5, 2 / 5, 0, 0, 0, 0])
    assert DPFP(2)(torch.tensor([1.0, 2, -3]))[6:].tolist() == pytest.approx([0, 6 / 11, 0, 0, 0, 0])


def test_favor_estimates_the_softmax_kernel():
    q, k = 0.5 * torch.randn(2, 20, 8)
    phi = Favor(8, 20_000)
    torch.testing.assert_close((phi(q) * phi(k)).sum(-1), ((q * k).sum(-1) / 8**0.5).exp(), rtol=0.05, atol=0)
    torch.testing.assert_close(phi.bounded(k), phi(k) / phi(k).sum(-1, keepdim=True))


def test_favor_saves_its_directions():
    saved, loaded, x = Favor(8, 4), Favor(8, 4), torch.randn(8)
    assert not torch.equal(saved(x), loaded(x))
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(saved(x), loaded(x))


@pytest.mark.parametrize("phi", MAPS, ids=repr)
def test_bounded_features_have_the_stated_size_and_length_one_at_most(phi):
    features = phi.bounded(torch.randn(50, 8) * torch.logspace(-3, 6, 50)[:, None])
    assert features.shape == (50, phi.size(8))
    assert features.norm(dim=-1).max() <= 1 + 1e-6


@pytest.mark.parametrize("phi", MAPS, ids=repr)
@pytest.mark.parametrize("method", ["forward", "bounded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_extreme_inputs_give_finite_features_and_gradients(phi, method, dtype):
    patterns = torch.stack([torch.zeros(8), torch.eye(8)[2], torch.ones(8), -torch.ones(8), 2 * torch.rand(8) - 1])
    x = torch.cat([patterns * size for size in (1, 1e4, torch.finfo(dtype).max)]).to(dtype).requires_grad_()
    features = getattr(phi, method)(x)
    features.backward(torch.randn_like(features))
    assert features.isfinite().all()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("nu", [0, -1, 1.5, float("nan"), 16])
def test_nu_out_of_range_is_refused_by_name(nu):
    with pytest.raises(UserError, match="nu must be"):
        DPFP(nu)(torch.zeros(8))
