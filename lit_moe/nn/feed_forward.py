"""The dense feed-forward layer, and a stack of them as experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_moe.errors import check_choice, check_range
from lit_moe.ops.dispatch import plan
from lit_moe.ops.dropout import dropout
from lit_moe.ops.grouped import grouped_linear


def swiglu(hidden: Tensor) -> Tensor:
    """Gate one half of the features by the SiLU of the other (Shazeer, 2020)."""
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "gelu": F.gelu, "swiglu": swiglu}


def _hidden_width(d_ff: int, activation: str) -> int:
    check_choice("activation", activation, ACTIVATIONS)
    return 2 * d_ff if activation == "swiglu" else d_ff


class FeedForward(nn.Module):
    """down(activation(up(x))). With `zero_init` it starts by returning zero."""

    def __init__(self, d_model: int, d_ff: int, activation: str = "relu", zero_init: bool = False) -> None:
        super().__init__()
        self.up = nn.Linear(d_model, _hidden_width(d_ff, activation), bias=False)
        self.down = nn.Linear(d_ff, d_model, bias=False)
        self.activation = ACTIVATIONS[activation]
        if zero_init:
            nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Experts(nn.Module):
    """Feed-forward layers with stacked weights: `up` is `[experts, d_ff, d_model]`, `down` `[experts, d_model, d_ff]`.

    With `device="meta"` the weights take no memory until a strategy has given each rank its share.
    """

    def __init__(
        self,
        n_experts: int,
        d_model: int,
        d_ff: int,
        activation: str = "relu",
        dropout: float = 0.0,
        zero_init: bool = False,
        device: str | None = None,
    ) -> None:
        super().__init__()
        check_range("expert_dropout", dropout, 0, 0.99)
        self.up = nn.Parameter(torch.empty(n_experts, _hidden_width(d_ff, activation), d_model, device=device))
        self.down = nn.Parameter(torch.empty(n_experts, d_model, d_ff, device=device))
        self.activation, self.dropout, self.zero_init = ACTIVATIONS[activation], dropout, zero_init
        self.seed = int(torch.randint(2**31, (), device="cpu"))
        if not self.up.is_meta:
            self.initialize(self.up.data, self.down.data)

    def initialize(self, up: Tensor, down: Tensor, first: int = 0) -> None:
        """Fill the weights of experts `first`, `first + 1`, …, each from its own seed, as `nn.Linear` would."""
        for index, matrices in enumerate(zip(up, down, strict=True), start=first):
            generator = torch.Generator().manual_seed(self.seed + index)
            for matrix in matrices:
                bound = matrix.shape[1] ** -0.5
                matrix.copy_(torch.empty(matrix.shape, device="cpu").uniform_(-bound, bound, generator=generator))
        if self.zero_init:
            down.zero_()

    def forward(self, x: Tensor, expert: Tensor, slot: Tensor, pad: bool = False) -> Tensor:
        """Return each token's output from each of its experts, `[tokens · top_k, d_model]`; zero where dropped."""
        return self.compute(x, expert, slot, self.up, self.down, pad)

    def compute(self, x: Tensor, expert: Tensor, slot: Tensor, up: Tensor, down: Tensor, pad: bool) -> Tensor:
        """Do `forward` with the given weights, which may be one rank's share."""
        layout = plan(expert, slot, up, x.dtype, pad)
        hidden = self.activation(grouped_linear(layout.gather(x), up, layout.ends))
        return layout.scatter(grouped_linear(dropout(hidden, self.dropout, self.training), down, layout.ends))
