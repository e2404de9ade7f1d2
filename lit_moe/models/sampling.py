"""Drawing tokens from a transformer, one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_moe.errors import check_range
from lit_moe.nn import Transformer, decoder

PROMPT_CHUNK = 1024  # A long prompt is read in pieces, so that memory does not grow with it.
WORTH_COMPILING = 64  # For fewer tokens, importing numba takes longer than sampling in torch.


@dataclass(frozen=True)
class Sampler:
    """How the next token is chosen.

    Attributes:
        temperature: Divides the logits; 0 always takes the most probable token.
        top_k: Choose among this many most probable tokens.
        top_p: Choose among the fewest most probable tokens whose probabilities add up to this.
        seed: Makes the draws repeatable. Unset, they follow torch's global generator.
        compiled: On a CPU, use compiled loops where they apply. They are several times faster, but take half a second
            to load in each process, and some seconds to compile the first time.
    """

    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    compiled: bool = True

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0)
        for name, low, high in [("top_k", 1, 2**31), ("top_p", 0, 1), ("seed", 0, 2**63 - 1)]:
            if (value := getattr(self, name)) is not None:
                check_range(name, value, low, high)

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return a token for each row of `[batch, vocab]`, `[batch, 1]`."""
        if self.temperature < 1e-6:
            return logits.argmax(dim=-1, keepdim=True)
        logits = logits / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits.softmax(dim=-1).multinomial(1, generator=generator)
        logits, tokens = logits.topk(min(self.top_k or 2**31, logits.shape[-1]))
        probs = logits.softmax(dim=-1)
        if self.top_p is not None:
            probs[:, 1:] *= probs.cumsum(dim=-1)[:, :-1] < self.top_p
        return tokens.gather(1, probs.multinomial(1, generator=generator))

    @torch.no_grad()
    def tokens(self, net: Transformer, prompt: Tensor, count: int) -> Iterator[Tensor]:
        """Yield `count` tokens for each row of `prompt`, `[batch, time]`, a `[batch, 1]` at a time, on the CPU."""
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        fast = self.compiled and count >= WORTH_COMPILING and decoder.applies(net, len(prompt))
        tokens, state, decode = prompt, None, None
        for _ in range(count):
            if decode is None:
                for chunk in tokens.to(net.head.weight.device).split(PROMPT_CHUNK, dim=1):
                    output = net(chunk, state)
                    state = output.state
                logits = output.logits[:, -1].float().cpu()
                decode = decoder.Decoder(net, output.state) if fast else None
            else:
                logits = decode(tokens)
            tokens = self.draw(logits, generator)
            yield tokens
