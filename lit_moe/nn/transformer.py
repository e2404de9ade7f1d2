"""The one transformer. The Switch, fast-weights, hybrid and dense models are settings of it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_moe.nn.architecture import Architecture
from lit_moe.nn.attention import SoftmaxAttention
from lit_moe.nn.block import Block, BlockState
from lit_moe.nn.switch import SwitchFeedForward
from lit_moe.ops.precision import autocast
from lit_moe.ops.routing import Routing

State = tuple[BlockState, ...]


class Output(NamedTuple):
    """A forward pass.

    Attributes:
        logits: Scores of the next token, `[batch, time, vocab]`.
        state: Pass it to the next call to continue the same rows.
        routings: The routing of each block with experts, by the block's index. Token t of row b is `b · time + t`.
        router_logits: The routers' logits, `[tokens, experts]`, by the block's index.
    """

    logits: Tensor
    state: State
    routings: dict[int, Routing]
    router_logits: dict[int, Tensor]


class Transformer(nn.Module):
    """An embedding, a stack of blocks, a norm and a linear head."""

    def __init__(self, arch: Architecture, vocab_size: int, expert_device: str | None = None) -> None:
        super().__init__()
        self.arch = arch
        self.embedding = nn.Embedding(vocab_size, arch.d_model)
        self.blocks = nn.ModuleList(Block(arch, layer, expert_device) for layer in range(arch.n_layers))
        self.norm = nn.LayerNorm(arch.d_model, bias=False)
        self.head = nn.Linear(arch.d_model, vocab_size, bias=False)

    def forward(self, tokens: Tensor, state: State | None = None) -> Output:
        """Predict the token after each of `[batch, time]`."""
        # The residual stream is in the products' type: casting at every branch would cost a fifth of a CPU step.
        x = autocast(self.embedding(tokens))
        recompute = self.arch.activation_checkpointing and torch.is_grad_enabled()
        states, routings, router_logits = [], {}, {}
        for layer, block in enumerate(self.blocks):
            past = BlockState() if state is None else state[layer]
            x, present, routing, logits = (
                checkpoint(block, x, past, use_reentrant=False) if recompute else block(x, past)
            )
            states.append(present)
            if routing is not None:
                routings[layer], router_logits[layer] = routing, logits
        return Output(self.head(self.norm(x)), tuple(states), routings, router_logits)

    @property
    def switches(self) -> dict[int, SwitchFeedForward]:
        """The Switch layers, by their block's index."""
        return {layer: self.blocks[layer].feed_forward for layer in self.arch.expert_layers}  # type: ignore[misc]

    def set_window(self, window: int) -> None:
        """Set how many tokens softmax attention has in view."""
        for module in self.modules():
            if isinstance(module, SoftmaxAttention):
                module.window = window

    @property
    def routed_parameters(self) -> int:
        """The number of parameters in the routed experts."""
        return sum(weight.numel() for switch in self.switches.values() for weight in switch.experts.parameters())

    def count_parameters(self) -> tuple[int, int]:
        """Return the number of all parameters, and of those that one token uses."""
        total, routed = sum(parameter.numel() for parameter in self.parameters()), self.routed_parameters
        return total, total - routed + routed * self.arch.top_k // max(1, self.arch.n_experts)
