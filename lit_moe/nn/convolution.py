"""A short causal convolution, which hands each token its last few neighbours."""

import torch
from torch import Tensor, nn

from lit_moe.nn.mixer import Mixed


class ShortConvolution(nn.Module):
    """A per-channel weighted sum of the last `width` tokens. It starts as the identity."""

    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, d_model))
        nn.init.ones_(self.weight[-1])

    def forward(self, x: Tensor, state: Tensor | None = None) -> Mixed:
        """Mix `[batch, time, d_model]`. The state is the last `width - 1` inputs."""
        batch, time, d_model = x.shape
        past = x.new_zeros(batch, len(self.weight) - 1, d_model) if state is None else state.to(x.dtype)
        padded, weight = torch.cat([past, x], dim=1), self.weight.to(x.dtype)
        if time == 1:
            return Mixed((padded * weight).sum(dim=1, keepdim=True), padded[:, 1:])
        y = x * weight[-1]
        for start, tap in enumerate(weight[:-1]):
            y = y.addcmul(padded[:, start : start + time], tap)
        return Mixed(y, padded[:, time:])
