"""The delta rule by the Triton kernels of flash-linear-attention (the optional package `fla-core`)."""

from importlib.util import find_spec

from torch import Tensor, bfloat16

INSTALLED = find_spec("fla") is not None
NEEDS = (
    "the package fla-core, bfloat16 values on CUDA, the delta rule with no decay, 256 features at most, "
    "and sizes that 16 divides"
)


def applies(v: Tensor, beta: Tensor | None, log_decay: Tensor | None, features: int) -> bool:
    """Return whether `NEEDS` is met. The library's gated rule refuses to run on some GPUs, so it is not used."""
    fits = features <= 256 and features % 16 == v.shape[3] % 16 == 0
    return INSTALLED and v.is_cuda and v.dtype == bfloat16 and beta is not None and log_decay is None and fits


def scan(q: Tensor, k: Tensor, v: Tensor, beta: Tensor | None, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return what `reference.scan` does, with products in bfloat16 and the state in float32."""
    from fla.ops.delta_rule import chunk_delta_rule

    return chunk_delta_rule(q.to(v.dtype), k.to(v.dtype), v, beta, 1.0, state, output_final_state=True)
