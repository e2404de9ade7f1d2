import pytest
import torch
from helpers import TINY

from lit_moe import FastWeightsLM, SwitchLM
from lit_moe.data import CharTokenizer
from lit_moe.errors import UserError
from lit_moe.models import Sampler


@pytest.fixture(params=[SwitchLM, FastWeightsLM])
def model(request):
    model = request.param(tokenizer=CharTokenizer("abcdefg \n"), dropout=0.5, **TINY)
    model.set_window(8)
    return model


@pytest.mark.parametrize("compiled", [False, True])
def test_greedy_text_is_what_whole_passes_predict(model, compiled):
    prompt = "a bad cafe " * 100  # Far longer than the window.
    text = model.generate(prompt, max_new_tokens=70, temperature=0, compiled=compiled)
    assert model.training
    tokens = model.tokenizer.encode(text)
    assert text.startswith(prompt)
    assert torch.equal(model.eval()(tokens[None, :-1]).logits[0, -70:].argmax(dim=-1), tokens[-70:])


def test_a_seed_repeats_a_sample_and_streaming_gives_the_same(model):
    text = model.generate("a", 30, seed=1)
    assert text == model.generate("a", 30, seed=1) == "a" + "".join(model.stream("a", 30, seed=1))
    assert text != model.generate("a", 30, seed=2)


def test_several_samples_differ(model):
    samples = model.generate("", 20, n_samples=3, seed=0)
    assert [len(sample) for sample in set(samples)] == [20] * 3


def test_a_stream_yields_before_it_has_finished(model):
    assert len(next(model.stream("a", 10**9))) == 1


@torch.no_grad()
def test_the_state_stops_growing(model):
    sizes = [[x.shape for x in model(torch.zeros(1, time).long()).state[0]] for time in (10, 500)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(1), [0.1, 0.5, 0.3, 0.1]),
        (Sampler(0.5), [1 / 36, 25 / 36, 9 / 36, 1 / 36]),
        (Sampler(0), [0, 1, 0, 0]),
        (Sampler(1, top_k=2), [0, 5 / 8, 3 / 8, 0]),
        (Sampler(1, top_k=99), [0.1, 0.5, 0.3, 0.1]),
        (Sampler(1, top_p=0.6), [0, 5 / 8, 3 / 8, 0]),
        (Sampler(1, top_p=0), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_shaped_distribution(sampler, expected):
    draws = sampler.draw(torch.tensor([0.1, 0.5, 0.3, 0.1]).log().expand(20_000, -1), None)
    assert (draws.flatten().bincount(minlength=4) / 20_000).tolist() == pytest.approx(expected, abs=0.012)


def test_an_unknown_character_is_named(model):
    with pytest.raises(UserError, match="'é'"):
        model.generate("café")
