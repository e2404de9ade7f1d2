"""The peers' training loops at their own defaults. Each runs in a process of its own and prints its result as JSON."""

import json
import math
import sys
import time
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import clock


def windows(tokens: torch.Tensor, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw random inputs and targets, `[batch, length]`."""
    rows = tokens[torch.randint(len(tokens) - length, (batch, 1)) + torch.arange(length + 1)]
    return rows[:, :-1], rows[:, 1:]


def corpus(path: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the training and validation characters as ids."""
    with open(path, "rb") as file:  # noqa: PTH123
        tokens = torch.frombuffer(bytearray(file.read()), dtype=torch.uint8).unique(return_inverse=True)[1]
    return tokens[: len(tokens) * 9 // 10], tokens[len(tokens) * 9 // 10 :]


def labml(path: str, device: str, steps: str, n_experts: str) -> dict[str, float]:
    """Time the step of labml's Switch experiment or, with no experts, of its fast-weights one. Logging is left out."""
    from labml import tracker
    from labml_nn.optimizers.noam import Noam
    from labml_nn.transformers import MultiHeadAttention, fast_weights, switch
    from labml_nn.transformers.feed_forward import FeedForward
    from labml_nn.transformers.utils import subsequent_mask

    tracker.debug = lambda *args: None  # labml-nn calls it, and the released labml lacks it.
    experts = int(n_experts)
    if experts:
        width, batch, length = 128, 32, 64
        options = {"capacity_factor": 1.2, "drop_tokens": True, "is_scale_prob": True, "n_experts": experts}
        mixture = switch.SwitchFeedForward(expert=FeedForward(width, 256, 0.0), d_model=width, **options)
        parts = {"attn": MultiHeadAttention(4, width, 0.0), "feed_forward": mixture}
        body = switch.SwitchTransformer(switch.SwitchTransformerLayer(d_model=width, dropout_prob=0.0, **parts), 6)
    else:
        width, batch, length = 512, 16, 128
        attention = fast_weights.FastWeightsAttention(8, width, 0.0, fast_weights.DPFP(nu=1))
        parts = {"attn": attention, "feed_forward": FeedForward(width, 2048, 0.0)}
        layer = fast_weights.FastWeightsAttentionTransformerLayer(d_model=width, dropout_prob=0.0, **parts)
        body = fast_weights.FastWeightsAttentionTransformer(layer, 6)
    embedding, head = nn.Embedding(65, width), nn.Linear(width, 65)
    model = nn.ModuleList([embedding, body, head]).to(device)
    optimizer = Noam(model.parameters(), lr=1.0, warmup=2000, d_model=width)
    train, mask = corpus(path)[0], subsequent_mask(length).to(device)

    def step() -> None:
        inputs, targets = (rows.T.contiguous().to(device) for rows in windows(train, batch, length))
        if experts:
            hidden, counts, probability, *_ = body(embedding(inputs), mask)
            balance = experts * (counts * probability).sum() / inputs.numel() ** 2
        else:
            hidden, balance = body(embedding(inputs)), 0
        (F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten()) + 0.01 * balance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"step_seconds": median([clock(step) for _ in range(int(steps))][1:])}


def gpt2(vocab: int, width: int, layers: int, positions: int, **options: object) -> nn.Module:
    """Return the GPT-2 of `transformers` with four heads, plain GELU and no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    off = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
    sizes = {"vocab_size": vocab, "n_positions": positions, "n_embd": width, "n_layer": layers, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(activation_function="gelu", **sizes, **off, **options))


def nanogpt(path: str) -> dict[str, float]:
    """Run nanoGPT's CPU recipe on that GPT-2: 2,000 AdamW steps of 12 x 64, with warm-up and a cosine decay."""
    train, val = corpus(path)
    model = gpt2(65, 128, 4, 64, use_cache=False)
    matrices, rest = ([p for p in model.parameters() if (p.ndim > 1) == flag] for flag in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": rest, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    start = time.perf_counter()
    for step in range(2000):
        decayed = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / 1900))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else decayed
        inputs, targets = windows(train, 12, 64)
        F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        rows = val.unfold(0, 65, 64)
        logits = torch.cat([model(part[:, :-1]).logits for part in rows.split(64)])
    return {"train_seconds": seconds, "loss": F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item()}


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps({"labml": labml, "nanogpt": nanogpt}[sys.argv[1]](*sys.argv[2:])))
