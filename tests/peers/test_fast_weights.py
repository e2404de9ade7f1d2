import inspect

import pytest
import torch

from lit_moe.nn.fast_weights import FastWeightAttention
from lit_moe.ops.fast_weights import DPFP, SiluL2, delta_rule

pytestmark = pytest.mark.peer


def with_gradients(output, inputs):
    return output, torch.autograd.grad(output, inputs, torch.arange(output.numel()).cos().view(output.shape))


@pytest.fixture
def labml():
    return pytest.importorskip("labml_nn.transformers.fast_weights")


@pytest.mark.parametrize("nu", [1, 3, 15])
def test_dpfp_matches_labml(labml, nu):
    x = torch.randn(5, 8, requires_grad=True)
    torch.testing.assert_close(with_gradients(DPFP(nu)(x), x), with_gradients(labml.DPFP(nu)(x), x))


@pytest.mark.parametrize("nu", [1, 2])
def test_the_layer_matches_labml(labml, nu):
    ours, theirs = (
        FastWeightAttention(48, 3, nu=nu, head_norm=False),
        labml.FastWeightsAttention(3, 48, 0, labml.DPFP(nu)),
    )
    parts = [theirs.query, theirs.key, theirs.value, theirs.interpolation_weight[0]]
    q, k, v, beta, out = weights = [*(part.linear.weight for part in parts), theirs.output.weight]
    ours.load_state_dict({"qkv.weight": torch.cat([q, k, v]), "beta.weight": beta, "out.weight": out})
    x = torch.randn(2, 70, 48, requires_grad=True)

    y, (dx, dqkv, *rest) = with_gradients(ours(x).output, [x, ours.qkv.weight, ours.beta.weight, ours.out.weight])
    # labml puts time first, and has a bias on its output.
    expected = with_gradients(theirs(x.transpose(0, 1)).transpose(0, 1) - theirs.output.bias, [x, *weights])
    torch.testing.assert_close((y, (dx, *dqkv.chunk(3), *rest)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "chunked", "numba"])
@pytest.mark.parametrize("phi", [DPFP(), SiluL2()], ids=repr)
def test_the_gated_delta_rule_matches_hugging_face(backend, phi):
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    (q, k), v, (beta, log_decay) = torch.randn(2, 2, 131, 3, 12), torch.randn(2, 131, 3, 7), torch.rand(2, 2, 131, 3)
    state, log_decay = torch.randn(2, 3, phi.size(12), 7), -0.2 * log_decay
    inputs = [x.requires_grad_() for x in (q, k, v, beta, log_decay, state)]

    ours = delta_rule(q, k, v, beta, phi, state, backend, log_decay)
    # The peer divides queries by the root of their size.
    theirs = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)(
        phi(q) * phi.size(12) ** 0.5, phi(k), v, log_decay, beta, initial_state=state, output_final_state=True
    )
    actual, expected = (with_gradients(torch.cat([x.flatten() for x in side]), inputs) for side in (ours, theirs))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
