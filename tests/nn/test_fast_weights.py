import pytest
import torch

from lit_moe.errors import UserError
from lit_moe.nn.fast_weights import FEATURE_MAPS, RULES, FastWeightAttention

VARIANTS = [{"feature_map": m, "rule": r} for m in FEATURE_MAPS for r in RULES if (m, r) != ("silu", "sum")]
variants = pytest.mark.parametrize("options", VARIANTS, ids=lambda options: "-".join(options.values()))


@variants
@pytest.mark.parametrize("training", [False, True])
def test_whole_split_and_token_by_token_passes_agree(options, training):
    layer, x = FastWeightAttention(24, 2, **options), torch.randn(2, 70, 24)
    with torch.set_grad_enabled(training):
        whole = layer(x)
        for sizes in ([3, 66, 1], 1):
            outputs, state = [], None
            for part in x.split(sizes, dim=1):
                output, state = layer(part, state)
                outputs.append(output)
            torch.testing.assert_close((torch.cat(outputs, dim=1), state), tuple(whole), rtol=1e-4, atol=1e-4)


@variants
def test_every_parameter_learns_under_autocast(options):
    layer, x = FastWeightAttention(24, 2, **options), torch.randn(2, 20, 24)
    with torch.autocast("cpu"):
        output, state = layer(x)
    output.float().square().sum().backward()
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert (output - layer(x).output).norm() < 0.1 * output.norm()
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in layer.parameters())


@variants
def test_it_can_be_built_without_memory(options):
    with torch.device("meta"):
        assert all(x.is_meta for x in FastWeightAttention(24, 2, **options).state_dict().values())


def test_the_gates_are_in_range_and_present_only_where_the_rule_has_them():
    x = 10 * torch.randn(2, 5, 24)
    gated = FastWeightAttention(24, 2, rule="gated_delta").project(x)
    assert gated.q.shape == gated.k.shape == gated.v.shape == (2, 5, 2, 12)
    assert ((gated.beta >= 0) & (gated.beta <= 1) & (gated.log_decay <= 0)).all()
    assert FastWeightAttention(24, 2).project(x).log_decay is None
    assert FastWeightAttention(24, 2, rule="sum").project(x).beta is None


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("training", [False, True])
def test_it_compiles_to_one_graph_with_the_same_results(rule, training):
    torch.compiler.reset()
    layer, x = FastWeightAttention(24, 2, rule=rule), torch.randn(2, 70, 24)

    def run(module):
        with torch.set_grad_enabled(training):
            output, state = module(x, module(x).state if rule == "gated_delta" else None)
        return output, state, torch.autograd.grad(output.square().sum(), list(layer.parameters())) if training else ()

    torch.testing.assert_close(run(torch.compile(layer, fullgraph=True, backend="aot_eager")), run(layer))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_heads": 5}, "divisible by n_heads"),
        ({"n_heads": 0}, "n_heads must be"),
        ({"n_heads": 24}, "head_norm"),
        ({"d_model": 0}, "d_model must be"),
        ({"feature_map": "relu"}, "feature_map must be"),
        ({"rule": "hebb"}, "rule must be"),
        ({"nu": 0}, "nu must be from 1 to 23"),
        ({"nu": 24}, "nu must be from 1 to 23"),
        ({"nu": 2, "feature_map": "elu"}, "nu must be 1"),
        ({"feature_map": "silu", "rule": "sum"}, "unstable"),
    ],
)
def test_a_bad_setting_is_refused_by_name(options, message):
    with torch.device("meta"), pytest.raises(UserError, match=message):
        FastWeightAttention(**{"d_model": 24, "n_heads": 2} | options)
