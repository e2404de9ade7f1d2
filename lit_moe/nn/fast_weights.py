"""Attention whose memory is a matrix of constant size."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_moe.errors import UserError, check_choice, check_range
from lit_moe.nn.mixer import Mixed
from lit_moe.ops.fast_weights import DPFP, EluPlusOne, Favor, FeatureMap, SiluL2, delta_rule, sum_rule

FEATURE_MAPS = {
    "dpfp": lambda d_key, nu: DPFP(nu),
    "elu": lambda d_key, nu: EluPlusOne(),
    "favor": lambda d_key, nu: Favor(d_key, d_key * nu),
    "silu": lambda d_key, nu: SiluL2(),
}
RULES = ("delta", "gated_delta", "sum")


class Projected(NamedTuple):
    """A rule's inputs: `q`, `k`, `v`, `[batch, time, heads, d_head]`, and the gates it has, `[batch, time, heads]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None
    log_decay: Tensor | None


class FastWeightAttention(nn.Module):
    """Multi-head fast-weight attention (Schlag, Irie and Schmidhuber, 2021).

    Args:
        d_model: Width of the input and the output.
        n_heads: Number of heads; it must divide `d_model`.
        feature_map: `dpfp`, `elu`, `favor` or `silu`.
        nu: With `dpfp` or `favor`, each head has `2 · d_head · nu` features.
        rule: `delta`, `gated_delta` or `sum`.
        head_norm: Whether to normalise each head's output.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        feature_map: str = "dpfp",
        nu: int = 1,
        rule: str = "delta",
        head_norm: bool = True,
    ) -> None:
        super().__init__()
        check_range("d_model", d_model, 1)
        check_range("n_heads", n_heads, 1)
        check_choice("feature_map", feature_map, FEATURE_MAPS)
        check_choice("rule", rule, RULES)
        if d_model % n_heads:
            raise UserError(f"d_model ({d_model}) must be divisible by n_heads ({n_heads}).")
        self.n_heads, self.d_head, self.rule, self.head_norm = n_heads, d_model // n_heads, rule, head_norm
        check_range("nu", nu, 1, 2 * self.d_head - 1)
        if nu != 1 and feature_map not in ("dpfp", "favor"):
            raise UserError(f"nu must be 1 with feature_map {feature_map}: only dpfp and favor use it; got {nu}.")
        if head_norm and self.d_head == 1:
            raise UserError("head_norm would turn heads of size 1 into zeros. Use fewer heads.")

        self.feature_map: FeatureMap = FEATURE_MAPS[feature_map](self.d_head, nu)
        self.qkv = nn.Linear(d_model, 3 * d_model, bias=False)
        self.out = nn.Linear(d_model, d_model, bias=False)
        if rule == "sum":
            self.feature_map.check_summable()
        else:
            self.beta = nn.Linear(d_model, n_heads, bias=False)
        if rule == "gated_delta":
            self.decay = nn.Linear(d_model, n_heads, bias=False)
            # The heads start with memories from about 400 tokens down to about 8.
            self.decay_offset = nn.Parameter(torch.linspace(6, 2, n_heads))

    def project(self, x: Tensor) -> Projected:
        """Return the rule's inputs for `x`, `[batch, time, d_model]`."""
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.n_heads, self.d_head).unbind(dim=2)
        beta = None if self.rule == "sum" else self.beta(x).sigmoid()
        log_decay = F.logsigmoid(self.decay(x) + self.decay_offset) if self.rule == "gated_delta" else None
        return Projected(q, k, v, beta, log_decay)

    def forward(self, x: Tensor, state: Tensor | None = None) -> Mixed:
        """Mix `x`, `[batch, time, d_model]`, over time, starting from the `state` that an earlier call returned."""
        q, k, v, beta, log_decay = self.project(x)
        if beta is None:
            y, state = sum_rule(q, k, v, self.feature_map, state)
        else:
            y, state = delta_rule(q, k, v, beta, self.feature_map, state, log_decay=log_decay)
        if self.head_norm:
            y = F.layer_norm(y, (self.d_head,))
        return Mixed(self.out(y.flatten(2)), state)

    def extra_repr(self) -> str:
        return f"n_heads={self.n_heads}, rule={self.rule}, head_norm={self.head_norm}"
