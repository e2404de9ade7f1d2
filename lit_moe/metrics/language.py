"""Loss, perplexity and accuracy over tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lit_moe.data import IGNORE


class LanguageScore(Metric):
    """Cross-entropy in nats per token, its exponential, accuracy, and the number of tokens scored.

    torchmetrics' own `Perplexity` takes the log of a softmax, which is inexact in bfloat16 and can be infinite.
    """

    full_state_update = False
    nats: list[Tensor]
    correct: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        # One sum a batch, added up at the end on the CPU: a float32 running sum drifts, and MPS has no float64.
        self.add_state("nats", [], dist_reduce_fx="cat")
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        """Score `logits`, `[..., vocab]`, against `targets`, `[...]`, leaving out those that are `IGNORE`."""
        logits, targets = logits.detach().flatten(0, -2).float(), targets.flatten()
        self.nats.append(F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")[None])
        self.correct += (logits.max(dim=-1).indices == targets).sum()
        self.tokens += (targets != IGNORE).sum()

    def compute(self) -> dict[str, Tensor]:
        tokens = self.tokens.cpu().double()
        loss = dim_zero_cat(self.nats).cpu().double().sum() / tokens
        return {"loss": loss, "perplexity": loss.exp(), "accuracy": self.correct.cpu() / tokens, "tokens": tokens}
