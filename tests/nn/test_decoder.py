import pytest
import torch
from helpers import transformer
from hypothesis import given
from hypothesis import strategies as st

from lit_moe.nn import decoder

SETTINGS = st.fixed_dictionaries(
    {
        "activation": st.sampled_from(["relu", "gelu", "swiglu"]),
        "conv_width": st.sampled_from([0, 1, 4]),
        "n_experts": st.sampled_from([0, 1, 3]),
        "expert_every": st.integers(1, 2),
        "n_heads": st.sampled_from([1, 4]),
    }
)
MIXERS = st.fixed_dictionaries({"alibi": st.booleans(), "induction_heads": st.integers(0, 1)}) | st.fixed_dictionaries(
    {"mixer": st.just("fast_weights"), "nu": st.integers(1, 3), "head_norm": st.booleans()}
)


@given(SETTINGS, MIXERS, st.integers(1, 3), st.sampled_from([1, 5, 20]), st.sampled_from([1, 8]))
@torch.no_grad()
def test_the_compiled_loops_give_the_logits_of_the_torch_layers(settings, mixer, rows, prompt, window):
    torch.manual_seed(0)
    net, tokens = transformer(window=window, **settings, **mixer).eval(), torch.randint(11, (rows, 40))
    for name, parameter in net.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
    assert decoder.applies(net, rows)
    decode = decoder.Decoder(net, net(tokens[:, :prompt]).state)
    logits = torch.stack([decode(token) for token in tokens[:, prompt:].split(1, dim=1)], dim=1)
    torch.testing.assert_close(logits, net(tokens).logits[:, prompt:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("mixer", ["softmax", "fast_weights"])
@torch.no_grad()
def test_the_number_of_threads_does_not_change_the_logits(three_threads, mixer):
    torch.manual_seed(0)
    net, tokens = transformer(mixer=mixer).eval(), torch.randint(11, (37, 30))
    state, logits = net(tokens[:, :5]).state, []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        decode = decoder.Decoder(net, state)
        logits.append(torch.stack([decode(token) for token in tokens[:, 5:].split(1, dim=1)]))
    assert torch.equal(*logits)


@pytest.mark.parametrize("rows", [1, 5])
@torch.no_grad()
def test_an_error_inside_the_loops_is_raised(three_threads, rows):
    net, tokens = transformer().eval(), torch.randint(11, (rows, 3))
    state, qkv = net(tokens).state, net.blocks[0].mixer.qkv
    qkv.weight.data = qkv.weight.data[:-1]
    with pytest.raises(RuntimeError, match="compiled attend failed"):
        decoder.Decoder(net, state)(tokens[:, :1])


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 2}, {"shared_experts": 1}, {"bias_rate": 0.1}, {"mixer": "fast_weights", "rule": "gated_delta"}],
)
def test_a_setting_that_the_loops_lack_is_left_to_torch(settings):
    assert not decoder.applies(transformer(**settings), 1)


def test_a_hooked_model_is_left_to_torch():
    net = transformer()
    net.blocks[0].mixer.register_forward_hook(lambda *_: None)
    assert not decoder.applies(net, 1)
