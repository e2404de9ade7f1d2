"""A short causal convolution, which hands each token its last few neighbours."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_moe.nn.mixer import Mixed


class ShortConvolution(nn.Module):
    """A per-channel weighted sum of the last `width` tokens. It starts as the identity plus noise.

    The noise lets the layer after it tell the neighbours apart from the first step on.
    """

    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(width, d_model))
        self.weight.data[-1] += 1

    def forward(self, x: Tensor, state: Tensor | None = None) -> Mixed:
        """Mix `[batch, time, d_model]`. The state is the last `width - 1` inputs."""
        batch, time, d_model = x.shape
        past = x.new_zeros(batch, len(self.weight) - 1, d_model) if state is None else state.to(x.dtype)
        padded, weight = torch.cat([past, x], dim=1), self.weight.to(x.dtype)
        if time == 1:
            return Mixed((padded * weight).sum(dim=1, keepdim=True), padded[:, 1:])
        return Mixed(_Convolve.apply(padded, weight), padded[:, time:])


class _Convolve(torch.autograd.Function):
    """Σᵢ weight[i] · padded[:, i : i + time]. Its backward pass makes half as many passes over memory as autograd's."""

    @staticmethod
    def forward(ctx: Any, padded: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(padded, weight)
        time = padded.shape[1] - len(weight) + 1
        y = padded[:, :time] * weight[0]
        for i in range(1, len(weight)):
            y.addcmul_(padded[:, i : i + time], weight[i])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        padded, weight = ctx.saved_tensors
        time, spread, taps = grad.shape[1], torch.zeros_like(padded), []
        for i in range(len(weight)):
            spread[:, i : i + time].addcmul_(grad, weight[i])
            taps.append((grad * padded[:, i : i + time]).sum(dim=(0, 1)))
        return spread, torch.stack(taps)
