"""Dropout that is cheap on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 2**16


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Zero a share `rate` of the values, and scale the rest to keep the mean."""
    if not training or rate == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    # Drawing random numbers is most of the cost, so each 64-bit draw decides four values.
    draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    keep = draws.view(torch.int16)[: x.numel()].view(x.shape).ge_(dropped - LEVELS // 2)
    return x * keep.to(x.dtype) * (LEVELS / (LEVELS - dropped))
