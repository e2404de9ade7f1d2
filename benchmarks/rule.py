"""The fast-weight rules, forward and backward, against Hugging Face on CPU and flash-linear-attention on CUDA."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import race
from benchmarks.training import precisions
from lit_moe.nn.fast_weights import FEATURE_MAPS
from lit_moe.ops.fast_weights import DPFP, FeatureMap, delta_rule, sum_rule

LABML = (16, 128, 8, 64)
# Feature map, nu, rule, (batch, time, heads, head size), precision, target.
CASES = {
    "cpu": [
        ("dpfp", 1, "delta", LABML, "float32", 10),
        ("dpfp", 1, "delta", (12, 64, 4, 32), "float32", 7),
        ("dpfp", 1, "delta", (12, 256, 8, 16), "float32", 7),
        ("dpfp", 1, "delta", (8, 100, 5, 24), "float32", 7),
        ("dpfp", 1, "delta", (4, 256, 4, 128), "float32", 7),
        ("dpfp", 1, "delta", (1, 256, 4, 32), "float32", 7),
        ("dpfp", 1, "delta", (1, 4096, 4, 64), "float32", 7),
        ("dpfp", 3, "delta", (12, 128, 4, 32), "float32", 7),
        ("dpfp", 1, "delta", LABML, "bfloat16", 7),
        ("dpfp", 1, "delta", (12, 256, 4, 32), "bfloat16", 7),
        ("dpfp", 1, "gated_delta", LABML, "float32", 2),
        ("dpfp", 1, "sum", LABML, "float32", 2),
        ("elu", 1, "delta", LABML, "float32", 2),
        ("elu", 1, "sum", LABML, "float32", 2),
        ("favor", 1, "delta", LABML, "float32", 2),
        ("favor", 1, "sum", LABML, "float32", 2),
        ("silu", 1, "delta", LABML, "float32", 2),
        ("silu", 1, "gated_delta", LABML, "float32", 2),
    ],
    "cuda": [
        (name, 1, "delta", shape, "bfloat16", target)
        for shape in (LABML, (4, 2048, 8, 64))
        for name, target in (("no map", 1), ("dpfp", 2))
    ],
}


def hugging_face(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> Tensor:
    """Return y from the chunked gated delta rule of `transformers`, which scales it by features^-½."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # The wrapper would hand over to flash-linear-attention where that is installed.
    return inspect.unwrap(torch_chunk_gated_delta_rule)(q, k, v, log_decay, beta)[0]


def flash_linear_attention(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, _: Tensor) -> Tensor:
    """Return y from that library's chunked delta rule, which scales it by features^-½."""
    from fla.ops.delta_rule import chunk_delta_rule

    return chunk_delta_rule(q.to(v.dtype), k.to(v.dtype), v, beta)[0]


def draw(shape: tuple[int, ...], precision: str = "float32", device: str = "cpu") -> list[Tensor]:
    """Return q, k, v and β."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape)
    inputs = (q, F.normalize(k, dim=-1), v, torch.rand(shape[:3]))
    return [x.to(device, getattr(torch, precision)).requires_grad_() for x in inputs]


def with_backward(forward: Callable[[], Tensor], inputs: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Return a call that gives y and the gradients of `inputs`."""
    dy = inputs[2].detach().flip(1)

    def work() -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return work


def check(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...], scale: float, precision: str) -> None:
    """Stop unless our results are `scale` times the peer's."""
    for a, b in zip(ours, theirs, strict=True):
        error = (a.float() - scale * b.float()).norm() / a.float().norm()
        if not error < (1e-4 if precision == "float32" else 3e-2):
            raise AssertionError(f"The two sides differ by {error:.1e}.")


def measure(device: str, name: str, nu: int, rule: str, shape: tuple[int, ...], precision: str) -> dict[str, Any]:
    """Check one case, then time it."""
    batch, time, heads, size = shape
    phi: FeatureMap | None = FEATURE_MAPS[name](size, nu) if name in FEATURE_MAPS else None
    peer_rule = hugging_face if device == "cpu" else flash_linear_attention
    q, k, v, beta = inputs = draw(shape, precision, device)
    log_decay = torch.zeros(shape[:3], device=device)
    if rule == "gated_delta":
        inputs.append(log_decay.uniform_(-0.2, 0).requires_grad_())

    features = phi.bounded if phi else lambda x: x
    peer = with_backward(lambda: peer_rule(features(q), features(k), v, beta, log_decay).to(v.dtype), inputs)
    if rule == "sum":
        # The peer has no sum rule: its delta rule sets the time, and our plain loop the right answer.
        ours = with_backward(lambda: sum_rule(q, k, v, phi).y, inputs[:3])
        check((ours()[0][:1],), (sum_rule(q[:1], k[:1], v[:1], phi, backend="reference").y,), 1, precision)
    else:
        gate = log_decay if rule == "gated_delta" else None
        ours = with_backward(lambda: delta_rule(q, k, v, beta, phi, log_decay=gate).y, inputs)
        check(ours(), peer(), (phi.size(size) if phi else size) ** 0.5, precision)

    our_seconds, peer_seconds = race(ours, peer, seconds=0.8)
    label = f"{name}-{nu}" if name == "dpfp" else name
    return {
        "work": f"{rule.replace('_', ' ')} rule, {label}, {batch} × {time}, {heads} heads of {size}",
        "precision": precision,
        "peer": ("Hugging Face" if device == "cpu" else "flash-linear-attention") + "'s delta rule" * (rule == "sum"),
        "peer_seconds": peer_seconds,
        "our_seconds": our_seconds,
    }


def rows(device: str) -> Iterator[dict[str, Any]]:
    """Yield one row of the speed table per case."""
    for name, nu, rule, shape, precision, target in CASES[device]:
        if precision in precisions(device):
            yield measure(device, name, nu, rule, shape, precision) | {"target": float(target)}


def peak_bytes(work: Callable[[], object]) -> int:
    """Return the most memory that torch's tensors held at once during a call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(dim=0).max())


def growth() -> Iterator[dict[str, float]]:
    """Yield the time and memory of DPFP and the delta rule on one sequence with 8 heads of 64, by length."""
    for length in (256, 1024, 4096, 16384):
        inputs = draw((1, length, 8, 64))
        work = with_backward(lambda inputs=inputs: delta_rule(*inputs, feature_map=DPFP()).y, inputs)
        yield {"length": length, "seconds": race(work, seconds=0.5)[0], "bytes": peak_bytes(work)}
