import copy

import pytest
import torch

from lit_moe.errors import UserError
from lit_moe.nn.fast_weights import FEATURE_MAPS, RULES, FastWeightAttention
from lit_moe.ops.fast_weights import delta_rule

pytestmark = pytest.mark.gpu
VARIANTS = [{"feature_map": m, "rule": r} for m in FEATURE_MAPS for r in RULES if (m, r) != ("silu", "sum")]
variants = pytest.mark.parametrize("options", VARIANTS, ids=lambda options: "-".join(options.values()))


def step(layer, x):
    output, state = layer(x[:, 70:], layer(x[:, :70]).state)
    loss = (output * x[:, 70:]).sum() + state.square().mean()
    return output, state, *torch.autograd.grad(loss, list(layer.parameters()))


def assert_near(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert (a.cpu().double() - b.cpu()).norm() <= tolerance * b.norm().item()


@variants
@pytest.mark.parametrize("time", [71, 201])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.15), (torch.float16, 0.1)])
def test_cuda_matches_float64_on_the_cpu(options, time, dtype, tolerance):
    layer, x = FastWeightAttention(48, 2, **options), torch.randn(2, time, 48)
    expected = step(copy.deepcopy(layer).double(), x.double())
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        actual = step(layer.cuda(), x.cuda())
    assert (actual[0].dtype, actual[1].dtype) == (dtype or torch.float32, torch.float32)
    assert_near(actual, expected, tolerance)


@variants
def test_a_step_never_waits_for_the_device(options):
    layer, x = FastWeightAttention(48, 2, **options).cuda(), torch.randn(2, 201, 48).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            output, *_ = step(layer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all()


@pytest.mark.parametrize("rule", RULES)
def test_it_compiles_to_one_graph_with_the_same_results(rule):
    torch.compiler.reset()
    layer, x = FastWeightAttention(48, 2, rule=rule).cuda(), torch.randn(2, 131, 48).cuda()
    results = []
    for module in torch.compile(layer, fullgraph=True), layer:
        output, state = module(x)
        results.append([output, state, *torch.autograd.grad((output * x).sum(), list(layer.parameters()))])
    assert_near(*results, 1e-4)


def test_the_cpu_kernel_refuses_cuda_tensors():
    x = torch.rand(1, 2, 3, 4).cuda()
    with pytest.raises(UserError, match="CPU only"):
        delta_rule(x, x, x, x[..., 0], backend="numba")
