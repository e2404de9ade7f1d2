"""The Switch feed-forward layer (Fedus, Zoph and Shazeer, 2021): a router in front of a stack of experts."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_moe.errors import UserError, check_choice, check_positive, check_range
from lit_moe.nn.feed_forward import Experts, FeedForward
from lit_moe.ops.precision import autocast
from lit_moe.ops.routing import Routing, check_routing, route

PRIORITIES = ("position", "probability", "random")


class Switched(NamedTuple):
    """The layer's `output`, its `routing` with tokens in the input's order, and the router's `logits`."""

    output: Tensor
    routing: Routing
    logits: Tensor


class SwitchFeedForward(nn.Module):
    """y = Σ pᵢ(x) · expertᵢ(x) over the token's `top_k` experts.

    `lit_moe.nn.Architecture` describes the options; `expert_device` is `Experts`' `device`.
    """

    bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        n_experts: int,
        *,
        top_k: int = 1,
        capacity_factor: float = 1.25,
        eval_capacity_factor: float | None = None,
        overflow: str = "none",
        priority: str = "position",
        pass_through: bool = False,
        scale_by_gate: bool = True,
        renormalize: bool = False,
        shared_experts: int = 0,
        router_jitter: float = 0.0,
        expert_dropout: float = 0.0,
        bias_rate: float = 0.0,
        activation: str = "relu",
        zero_init: bool = False,
        expert_device: str | None = None,
    ) -> None:
        super().__init__()
        check_routing(n_experts, top_k, capacity_factor, overflow)
        check_choice("priority", priority, PRIORITIES)
        check_range("shared_experts", shared_experts, 0)
        check_range("router_jitter", router_jitter, 0, 1)
        check_range("bias_rate", bias_rate, 0)
        if eval_capacity_factor is not None:
            check_positive("eval_capacity_factor", eval_capacity_factor)
        if renormalize and top_k == 1:
            raise UserError("renormalize needs top_k of 2 or more: a lone gate would be 1, and the router not learn.")
        self.top_k, self.overflow, self.priority = top_k, overflow, priority
        self.capacity_factor, self.eval_capacity_factor = capacity_factor, eval_capacity_factor
        self.pass_through, self.scale_by_gate, self.renormalize = pass_through, scale_by_gate, renormalize
        self.router_jitter, self.bias_rate = router_jitter, bias_rate

        self.router = nn.Linear(d_model, n_experts, bias=False)
        self.experts = Experts(n_experts, d_model, d_ff, activation, expert_dropout, zero_init, expert_device)
        self.shared = FeedForward(d_model, shared_experts * d_ff, activation, zero_init) if shared_experts else None
        self.register_buffer("bias", torch.zeros(n_experts) if bias_rate else None)

    def forward(self, x: Tensor) -> Switched:
        """Transform `[batch, time, d_model]`, or `[tokens, d_model]`."""
        tokens = x.flatten(0, -2)
        logits = self._score(tokens)
        # With the tokens along the fast axis the softmax vectorises, however few experts there are.
        probs = logits.softmax(dim=0).T
        capacity_factor, overflow = self._policy()
        routing = route(probs, capacity_factor, overflow, self.top_k, self.bias, self._order(probs, x.shape[-2]))

        tokens = autocast(tokens)
        y = self.experts(tokens, routing.expert, routing.slot, overflow == "pad").unflatten(0, (-1, self.top_k))
        may_drop = overflow in ("drop", "reroute")
        if may_drop and self.pass_through:
            y = y.addcmul(tokens[:, None], (routing.expert < 0).to(y.dtype).unsqueeze(-1))
        y = y * self._gate(routing, may_drop).to(y.dtype).unsqueeze(-1)
        y = y.sum(dim=1) if self.top_k > 1 else y.squeeze(1)
        if self.shared is not None:
            y = y + self.shared(tokens)
        return Switched(y.view(x.shape), routing, logits.T)

    def rebalance(self, load: Tensor) -> None:
        """Take one step of loss-free balancing (Wang et al., 2024), given an optimizer step's load on all devices."""
        if self.bias is not None:
            self.bias += self.bias_rate * (load.sum() - len(load) * load).sign()

    def _score(self, tokens: Tensor) -> Tensor:
        """Return the logits, `[experts, tokens]`, in float32 or better: rounding them would change the routes."""
        tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        if self.training and self.router_jitter:
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - self.router_jitter, 1 + self.router_jitter)
        with torch.autocast(tokens.device.type, enabled=False):
            return self.router.weight.to(tokens.dtype) @ tokens.T

    def _policy(self) -> tuple[float, str]:
        if self.training:
            return self.capacity_factor, self.overflow
        if self.eval_capacity_factor is None:
            return self.capacity_factor, "none"
        return self.eval_capacity_factor, "reroute" if self.overflow == "reroute" else "drop"

    def _order(self, probs: Tensor, time: int) -> Tensor | None:
        """Return the tokens in the order in which they get slots; None if that is the order that they are in."""
        if self.training and self.priority == "random":
            return torch.randperm(len(probs), device=probs.device)
        if self.training and self.priority == "probability":
            return probs.amax(dim=-1).argsort(descending=True, stable=True)
        if time in (1, len(probs)):
            return None
        # By time step and then by row, so that no token depends on a later one in any row.
        return torch.arange(len(probs), device=probs.device).view(-1, time).T.flatten()

    def _gate(self, routing: Routing, may_drop: bool) -> Tensor:
        """Return the weight of each of a token's experts, `[tokens, top_k]`; where dropped, that of its choice."""
        expert = torch.where(routing.expert < 0, routing.choice, routing.expert) if may_drop else routing.expert
        gate = routing.probs.gather(1, expert)
        if self.renormalize:
            gate = gate / gate.sum(dim=-1, keepdim=True).clamp(min=1e-20)
        if self.scale_by_gate:
            return gate
        gate = gate.clamp(min=1e-20)
        return gate / gate.detach()
