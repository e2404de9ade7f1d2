import multiprocessing
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_moe.errors import UserError
from lit_moe.ops.fast_weights import DPFP, EluPlusOne, Favor, SiluL2, delta_rule, sum_rule
from lit_moe.ops.fast_weights.chunked import CHUNK

FAST = ["chunked", "numba"]
RULES = ["delta", "gated", "sum"]
MAPS = {
    "dpfp": lambda d: DPFP(),
    "elu": lambda d: EluPlusOne(),
    "favor": lambda d: Favor(d, 7),
    "silu": lambda d: SiluL2(),
}


def draw(rule, phi, batch=2, time=9, heads=3, d_key=6, d_value=5, with_state=True):
    inputs = {
        name: torch.randn(batch, time, heads, size) for name, size in [("q", d_key), ("k", d_key), ("v", d_value)]
    }
    if rule != "sum":
        inputs["beta"] = torch.rand(batch, time, heads)
    if rule == "gated":
        inputs["log_decay"] = F.logsigmoid(2 + 3 * torch.randn(batch, time, heads))
    if with_state:
        inputs["state"] = torch.rand(batch, heads, phi.size(d_key), d_value + (rule == "sum"))
    return inputs


def apply(inputs, phi, backend):
    return (delta_rule if "beta" in inputs else sum_rule)(**inputs, feature_map=phi, backend=backend)


def differentiate(inputs, phi, backend, dtype=torch.float32, outputs=("y", "state")):
    inputs = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
    result = apply(inputs, phi, backend)._asdict()
    loss = sum((result[name].flatten() * torch.arange(result[name].numel()).cos()).sum() for name in outputs)
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    return result | {f"d_{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def assert_matches_the_float64_loop(inputs, phi, backend, tolerance=1e-4, **options):
    actual = differentiate(inputs, phi, backend, **options)
    for name, expected in differentiate(inputs, phi, "reference", **options | {"dtype": torch.float64}).items():
        assert actual[name].shape == expected.shape, name
        assert (actual[name] - expected).abs().max() <= tolerance * (1 + expected.abs().max()), name


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("time", [1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 3])
def test_lengths_around_a_chunk_match_the_loop(backend, rule, with_state, time):
    inputs = draw(rule, DPFP(), time=time, d_key=16, with_state=with_state)
    assert_matches_the_float64_loop(inputs, DPFP(), backend)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("name", "rule"), [(m, r) for m in MAPS for r in RULES if (m, r) != ("silu", "sum")])
@given(data=st.data())
def test_any_shape_matches_the_loop(backend, name, rule, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    limits = {"batch": 3, "time": 20, "heads": 3, "d_key": 40, "d_value": 31}
    sizes = {size: data.draw(st.integers(1, limit), label=size) for size, limit in limits.items()}
    d_key = sizes["d_key"]
    phi = DPFP(data.draw(st.integers(1, 2 * d_key - 1), label="nu")) if name == "dpfp" else MAPS[name](d_key)
    inputs = draw(rule, phi, **sizes, with_state=data.draw(st.booleans(), label="with_state"))
    assert_matches_the_float64_loop(inputs, phi, backend, tolerance=1e-3)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("rule", RULES)
def test_float64_is_kept_throughout(backend, rule):
    assert_matches_the_float64_loop(draw(rule, DPFP(2)), DPFP(2), backend, tolerance=1e-11, dtype=torch.float64)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("output", ["y", "state"])
def test_either_output_alone_has_the_right_gradient(backend, output):
    assert_matches_the_float64_loop(draw("gated", DPFP()), DPFP(), backend, outputs=[output])


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("log_decay", [0, -1e-3, -1, -13, -200, -torch.inf])
def test_any_decay_matches_the_loop(backend, log_decay):
    inputs = draw("gated", DPFP(), time=150)
    inputs["log_decay"][:, ::2] = log_decay
    assert_matches_the_float64_loop(inputs, DPFP(), backend)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("name", MAPS)
def test_zeros_and_huge_values_match_the_loop(backend, name):
    phi = MAPS[name](6)
    inputs = draw("delta", phi)
    for x in inputs["q"], inputs["k"]:
        x[:, 1], x[:, 2, :, 1:], x[:, 3, :, ::3] = 0, 0, 0
        x[:, 4] *= 1e30
    assert_matches_the_float64_loop(inputs, phi, backend)


@pytest.mark.parametrize("backend", ["reference", *FAST])
@pytest.mark.parametrize("name", ["q", "k", "v", "beta", "log_decay"])
def test_a_nan_is_not_hidden(backend, name):
    inputs = draw("gated", DPFP())
    inputs[name][0, 4].view(-1)[0] = torch.nan
    y = apply(inputs, DPFP(), backend).y
    assert y[0, 4, 0].isnan().any()
    assert y[1].isfinite().all()


@pytest.mark.parametrize("backend", ["reference", *FAST])
def test_a_second_write_replaces_the_first(backend):
    key = torch.tensor([1.0, 1, 0]).expand(1, 2, 1, 3)
    assert DPFP()(key)[0, 0, 0].tolist() == pytest.approx([0, 1, 0, 0, 0, 0], abs=1e-5)
    v, beta = torch.tensor([3.0, 5]).view(1, 2, 1, 1), torch.ones(1, 2, 1)
    assert delta_rule(key, key, v, beta, backend=backend).y.flatten().tolist() == pytest.approx([3, 5], abs=1e-4)
    assert sum_rule(key, key, v, backend=backend).y.flatten().tolist() == pytest.approx([3, 4], abs=1e-4)
    halved = delta_rule(key, key, v, beta / 2, backend=backend, log_decay=(beta / 2).log())
    assert halved.y.flatten().tolist() == pytest.approx([1.5, 0.75 + (5 - 0.75) / 2], abs=1e-4)


def test_the_sum_rule_is_attention_with_a_feature_kernel():
    phi = EluPlusOne()
    q, k, v = draw("sum", phi, with_state=False).values()
    scores = torch.einsum("bthf,bshf->bhts", phi(q), phi(k)).tril()
    y, state = sum_rule(q, k, v, phi, backend="reference")
    torch.testing.assert_close(y, torch.einsum("bhts,bshv->bthv", scores / scores.sum(-1, keepdim=True), v))
    torch.testing.assert_close(state[..., -1], phi(k).sum(dim=1))


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("name", MAPS)
def test_one_key_repeated_stays_finite_under_autocast(backend, name):
    key = (30 * torch.randn(8)).bfloat16().repeat(1, 4096, 1, 1).requires_grad_()
    v, beta = torch.randn(1, 4096, 1, 8).bfloat16(), torch.full((1, 4096, 1), 0.998).bfloat16()
    with torch.autocast("cpu"):
        y, state = delta_rule(key, key, v, beta, MAPS[name](8), backend=backend)
    y.sum().backward()
    assert (y.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert y.abs().max() < 10
    assert key.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["reference", *FAST])
@pytest.mark.parametrize("rule", RULES)
def test_inputs_are_left_as_they_were(backend, rule):
    inputs = draw(rule, DPFP(), d_value=16 - (rule == "sum"))
    before = {name: x.clone() for name, x in inputs.items()}
    differentiate(inputs, DPFP(), backend)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["reference", *FAST])
def test_no_tokens_leave_the_state_as_it_was(backend):
    inputs = draw("delta", DPFP(), time=0)
    y, state = apply(inputs, DPFP(), backend)
    assert y.shape == inputs["v"].shape
    assert torch.equal(state, inputs["state"])


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("rule", ["gated", "sum"])
def test_the_chunked_form_makes_no_float64_tensor(name, rule):
    seen = set()

    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            seen.update(x.dtype for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    with Types():
        phi = EluPlusOne() if (name, rule) == ("silu", "sum") else MAPS[name](6)
        differentiate(draw(rule, phi, time=70), phi, "chunked")
    assert torch.float32 in seen
    assert torch.float64 not in seen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "fast"}, "backend must be one of"),
        ({"q": torch.zeros(2, 9, 18)}, "q and v must be"),
        ({"k": torch.zeros(2, 9, 3, 5)}, "k must have shape"),
        ({"v": torch.zeros(2, 8, 3, 5)}, "v must have shape"),
        ({"beta": torch.zeros(2, 9, 3, 1)}, "beta must have shape"),
        ({"log_decay": torch.zeros(2, 9)}, "log_decay must have shape"),
        ({"state": torch.zeros(1, 3, 12, 5)}, "state must have shape"),
        ({"feature_map": DPFP(12)}, "nu must be from 1 to 11"),
        ({"feature_map": Favor(7, 6)}, "built for keys of size 7"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, message):
    with pytest.raises(UserError, match=message):
        delta_rule(**draw("delta", DPFP()) | {"backend": "numba"} | change)


def test_the_sum_rule_refuses_features_of_either_sign():
    with pytest.raises(UserError, match="can be negative"):
        apply(draw("sum", SiluL2()), SiluL2(), "auto")


@pytest.mark.parametrize("heads", [1, 2, 3, 50])
def test_the_thread_count_does_not_change_the_result(three_threads, heads):
    inputs = draw("gated", DPFP(), batch=1, time=200, heads=heads)
    threaded = differentiate(inputs, DPFP(), "numba")
    torch.set_num_threads(1)
    torch.testing.assert_close(differentiate(inputs, DPFP(), "numba"), threaded, rtol=0, atol=0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_the_kernel_runs_in_a_child_forked_after_it_ran(three_threads):
    inputs = draw("delta", DPFP())
    expected = apply(inputs, DPFP(), "numba").y
    child = multiprocessing.get_context("fork").Process(
        target=lambda: torch.testing.assert_close(apply(inputs, DPFP(), "numba").y, expected), daemon=True
    )
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0


def test_numba_is_first_imported_by_training_and_then_finds_its_cache():
    differentiate(draw("delta", DPFP()), DPFP(), "numba")
    script = """
import sys, torch
from lit_moe.ops.fast_weights import delta_rule
x = torch.rand(1, 64, 4, 16)
delta_rule(x, x, x, x[..., 0])
assert "numba" not in sys.modules
delta_rule(x, x, x.requires_grad_(), x[..., 0])
stats = sys.modules["lit_moe.ops.fast_weights.kernel"].forward.stats
assert stats.cache_hits and not stats.cache_misses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_kernel_refuses_a_second_derivative_and_the_chunked_form_has_one():
    inputs = {name: x.double().requires_grad_() for name, x in draw("gated", DPFP(), 1, 3, 1, 3, 2).items()}
    assert torch.autograd.gradgradcheck(lambda k: apply(inputs | {"k": k}, DPFP(), "chunked"), [inputs["k"]])
    with pytest.raises(UserError, match="second derivative"):
        torch.autograd.grad(apply(inputs, DPFP(), "numba").y.sum(), inputs["k"], create_graph=True)
