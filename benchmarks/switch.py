"""The Switch feed-forward, forward and backward: against peers, against a dense layer, and option by option."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch
from torch import Tensor, nn

from benchmarks.commands import row
from benchmarks.timing import race
from benchmarks.training import precisions
from lit_moe.nn import FeedForward, SwitchFeedForward

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
OPTIONS = {
    "drop": {"overflow": "drop"},
    "none": {},
    "reroute": {"overflow": "reroute"},
    "pad": {"overflow": "pad"},
    "top-2": {"overflow": "drop", "top_k": 2},
    "top-2, reroute": {"overflow": "reroute", "top_k": 2},
    "priority by probability": {"overflow": "drop", "priority": "probability"},
    "random priority, pass-through": {"overflow": "drop", "priority": "random", "pass_through": True},
    "jitter": {"router_jitter": 0.01},
    "expert dropout": {"expert_dropout": 0.1},
    "selection bias": {"bias_rate": 0.001},
    "shared expert": {"shared_experts": 1},
    "GELU": {"activation": "gelu"},
    "SwiGLU": {"activation": "swiglu"},
}


def labml_twin(ours: SwitchFeedForward) -> nn.Module:
    """Return labml's layer with the same weights and no dropping."""
    from labml_nn.transformers.feed_forward import FeedForward as Expert
    from labml_nn.transformers.switch import SwitchFeedForward as Switch

    n_experts, d_ff, d_model = ours.experts.up.shape
    expert = Expert(d_model, d_ff, dropout=0.0, bias1=False, bias2=False)
    options = {"capacity_factor": 1.0, "drop_tokens": False, "is_scale_prob": True}
    twin = Switch(n_experts=n_experts, expert=expert, d_model=d_model, **options)
    weights = {"switch.weight": ours.router.weight, "switch.bias": torch.zeros(n_experts)}
    for i in range(n_experts):
        weights |= {
            f"experts.{i}.layer1.weight": ours.experts.up[i],
            f"experts.{i}.layer2.weight": ours.experts.down[i],
        }
    twin.load_state_dict(weights)
    return twin


def hugging_face_twin(ours: SwitchFeedForward) -> nn.Module:
    """Return the layer of `transformers` with the same weights and room for every token."""
    from transformers.models.switch_transformers import modeling_switch_transformers as hf

    n_experts, d_ff, d_model = ours.experts.up.shape
    options = {"expert_capacity": 10**9, "router_jitter_noise": 0.0, "dropout_rate": 0.0}
    config = hf.SwitchTransformersConfig(d_model=d_model, d_ff=d_ff, num_experts=n_experts, **options)
    twin, weights = hf.SwitchTransformersSparseMLP(config), {"router.classifier.weight": ours.router.weight}
    for i in range(n_experts):
        name = f"experts.expert_{i}"
        weights |= {f"{name}.wi.weight": ours.experts.up[i], f"{name}.wo.weight": ours.experts.down[i]}
    twin.load_state_dict(weights)
    return twin


def output(layer: nn.Module, x: Tensor) -> Tensor:
    """Return a layer's output without whatever else it reports."""
    result = layer(x)
    return result[0] if isinstance(result, tuple) else result


def passes(layer: nn.Module, batches: Tensor) -> Callable[[], None]:
    """Return a forward and backward pass. Each call takes the next batch, so that the routing varies as in training."""
    inputs, grad = cycle(batch.clone().requires_grad_() for batch in batches), torch.randn_like(batches[0])

    def run() -> None:
        x = next(inputs)
        torch.autograd.grad(output(layer, x), [x, *layer.parameters()], grad, allow_unused=True)

    return run


def rows(device: str) -> Iterator[dict]:
    """Yield 2,048 tokens through each size, with weights and inputs of one type on both sides."""
    for d_model, d_ff, n_experts in [(128, 256, 4), (128, 256, 64), (512, 2048, 8)]:
        ours, batches = SwitchFeedForward(d_model, d_ff, n_experts), torch.randn(16, 32, 64, d_model, device=device)
        peers = {"labml": labml_twin(ours), "Hugging Face": hugging_face_twin(ours)}
        for twin in peers.values():
            expected = output(twin.to(device), batches[0])
            torch.testing.assert_close(output(ours.to(device), batches[0]), expected, atol=1e-4, rtol=1e-4)
        layers = [ours, FeedForward(d_model, d_ff).to(device), *peers.values()]
        for precision in precisions(device):
            dtype = DTYPES[precision]
            sides = [passes(layer.to(dtype), batches.to(dtype)) for layer in layers]
            # Every side first meets, and compiles, the shapes of every batch, as it soon would in training.
            ours_seconds, dense_seconds, *theirs = race(*sides, rounds=len(batches), warm_up=len(batches))
            work, (best, name) = (
                f"Switch layer, {d_model} → {d_ff}, {n_experts} experts",
                min(zip(theirs, peers, strict=True)),
            )
            yield row(work, precision, name, best, ours_seconds, 2 if d_model == 128 else None)
            if d_model == 512:
                yield row(work, precision, "one dense layer", dense_seconds, ours_seconds, round(1 / 1.3, 2))


def options(dtype: torch.dtype) -> Iterator[dict]:
    """Yield each option's time per routed token, with 8 experts of 128 → 256 and a capacity factor of 1."""
    layers = {name: SwitchFeedForward(128, 256, 8, capacity_factor=1.0, **values) for name, values in OPTIONS.items()}
    for tokens in (2_000, 100_000):
        batches = torch.randn(2, tokens // 50, 50, 128, dtype=dtype)
        times = race(*(passes(layer.to(dtype), batches) for layer in layers.values()), rounds=2)
        for (name, layer), seconds in zip(layers.items(), times, strict=True):
            yield {"option": name, "tokens": tokens, "seconds": seconds / (tokens * layer.top_k)}


def growth(dtype: torch.dtype) -> Iterator[dict]:
    """Yield the time of 8,192 tokens through more and more experts of 128 → 256."""
    batches = torch.randn(4, 128, 64, 128, dtype=dtype)
    for n_experts in (4, 16, 64, 256):
        ours = SwitchFeedForward(128, 256, n_experts)
        sides = [passes(layer.to(dtype), batches) for layer in (hugging_face_twin(ours), ours)]
        theirs, seconds = race(*sides, seconds=1, rounds=6)
        yield {"experts": n_experts, "seconds": seconds, "peer_seconds": theirs}
