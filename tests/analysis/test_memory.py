import pytest
import torch
import torch.nn.functional as F

from lit_moe import analysis
from lit_moe.errors import UserError

WORDS = "the quick brown fox jumps over the lazy dog, and then it rests.\nthe quick"


def watch(model, layer):
    """Return a mixer, with its input and its result on `WORDS`."""
    mixer, seen = model.net.blocks[layer].mixer, []
    with mixer.register_forward_hook(lambda _, args, result: seen.extend([args[0], result])), torch.no_grad():
        model(model.tokenizer.encode(WORDS)[None])
    return mixer, *seen


@pytest.mark.parametrize(("rule", "feature_map"), [("delta", "dpfp"), ("gated_delta", "silu"), ("sum", "elu")])
def test_implicit_attention_reproduces_the_layers_output(make_model, rule, feature_map):
    model = make_model(mixer="fast_weights", rule=rule, feature_map=feature_map)
    mixer, x, result = watch(model, 1)
    table = analysis.implicit_attention(model, WORDS, layer=1).table
    weights = torch.tensor(table["weight"].to_numpy()).view(2, len(WORDS), len(WORDS))
    y = torch.einsum("hqk,khd->qhd", weights, mixer.project(x).v[0])
    torch.testing.assert_close(mixer.out(F.layer_norm(y, (8,)).flatten(1)), result.output[0], atol=1e-4, rtol=1e-4)
    assert not weights.triu(1).any()


def test_write_strength_is_the_layers_beta(make_model):
    model = make_model(mixer="fast_weights")
    mixer, x, _ = watch(model, 1)
    table = analysis.write_strength(model, WORDS).table.query("layer == 1 and head == 1")
    assert table["beta"].tolist() == pytest.approx(mixer.beta(x)[0, :, 1].sigmoid().tolist())
    assert "".join(table["text"][:5]) == "the·q"


@pytest.mark.parametrize("rule", ["delta", "sum"])
def test_the_last_state_norm_is_that_of_a_whole_pass(make_model, rule):
    model = make_model(mixer="fast_weights", rule=rule)
    table = analysis.state_norm(model, WORDS).table.query(f"layer == 1 and position == {len(WORDS) - 1}")
    weights = watch(model, 1)[2].state[0, ..., :8]
    assert table["norm"].tolist() == pytest.approx(weights.norm(dim=(1, 2)).tolist(), rel=1e-4)


def test_kept_and_forgotten_context_part_only_past_the_window(make_model, text):
    table = analysis.loss_by_position(analysis.Probe(make_model(mixer="fast_weights"), text, 64)).table
    loss = table.pivot(index="position", columns="context", values="loss")
    gap = (loss["kept"] - loss["forgotten"]).abs()
    assert len(gap) == 32
    assert gap[:8].max() < 1e-5 < gap[8:].min()


def test_what_a_model_lacks_is_named(make_model):
    with pytest.raises(UserError, match="no fast weights"):
        analysis.state_norm(make_model(), WORDS)
    with pytest.raises(UserError, match="sum rule has no write strength"):
        analysis.write_strength(make_model(mixer="fast_weights", rule="sum"), WORDS)
    with pytest.raises(UserError, match="up to 512"):
        analysis.implicit_attention(make_model(mixer="fast_weights"), "a" * 513)
