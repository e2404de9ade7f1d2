"""Tensor functions: routing, dispatch to experts, feature maps and fast-weight rules."""

from lit_moe.ops.fast_weights import DPFP, EluPlusOne, Favor, SiluL2, delta_rule, sum_rule
from lit_moe.ops.routing import Routing, balance_loss, expert_capacity, route, z_loss

__all__ = [
    "DPFP",
    "EluPlusOne",
    "Favor",
    "Routing",
    "SiluL2",
    "balance_loss",
    "delta_rule",
    "expert_capacity",
    "route",
    "sum_rule",
    "z_loss",
]
