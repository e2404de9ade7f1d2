"""Sampling, against the GPT-2 of `transformers` with its cache, at the same sizes."""

from collections.abc import Iterator
from functools import partial

from benchmarks.commands import row
from benchmarks.peers import gpt2
from benchmarks.timing import race
from lit_moe import FastWeightsLM, SwitchLM
from lit_moe.data import CharTokenizer

TOKENS = 200


def rows(device: str) -> Iterator[dict]:
    """Yield the time of 200 tokens from 4 layers of 128 → 256, for one sample and for 16 at once."""
    tokenizer = CharTokenizer(map(chr, range(32, 97)))
    peer = gpt2(tokenizer.vocab_size, 128, 4, 256, n_inner=256).to(device).eval()
    sizes = {"tokenizer": tokenizer, "d_model": 128, "n_layers": 4, "n_heads": 4, "d_ff": 256, "zero_init": False}
    sizes["activation"] = "gelu"  # As in GPT-2.
    models = {"Switch": SwitchLM(**sizes), "fast weights": FastWeightsLM(**sizes)}
    for samples in (1, 16):
        prompt = tokenizer.encode("ROMEO:").expand(samples, -1).to(device)
        sampling = {"max_new_tokens": TOKENS, "temperature": 0.8}
        theirs = partial(peer.generate, prompt, attention_mask=prompt * 0 + 1, do_sample=True, top_k=0, **sampling)
        ours = [
            partial(model.to(device).generate, "ROMEO:", n_samples=samples, **sampling) for model in models.values()
        ]
        assert theirs().shape[1] == len(ours[0]()[0]) == 6 + TOKENS
        their_seconds, *times = race(theirs, *ours)
        for name, seconds in zip(models, times, strict=True):
            yield row(f"Generating {samples} × {TOKENS} tokens, {name}", "float32", "GPT-2", their_seconds, seconds, 2)
