"""How a language model is trained: the optimizer's settings and the learning-rate schedule."""

import math
from dataclasses import dataclass

from lit_moe.errors import check_choice, check_range

DEFAULT_RATES = {"muon": 0.02, "adamw": 0.003, "sgd": 0.1}


@dataclass(frozen=True)
class Recipe:
    """Training settings.

    Args:
        optimizer: muon (on the blocks' matrices, with AdamW on the rest), adamw or sgd.
        lr: Peak learning rate; with the noam schedule, its factor. Unset: 0.02 for muon, 0.003 for adamw, 0.1 for sgd.
        adam_lr_ratio: With muon, AdamW's learning rate as a multiple of lr.
        embedding_lr_ratio: With muon, the learning rate of the embedding and the convolutions, as a multiple of lr.
        momentum: Momentum of muon and sgd.
        muon_steps: Newton-Schulz steps that make muon's update orthogonal.
        beta1: AdamW's decay of the mean gradient.
        beta2: AdamW's decay of the mean squared gradient.
        weight_decay: Decoupled weight decay of the blocks' matrices.
        schedule: After warm-up: linear (hold, then decay to the last step), constant, or noam (inverse square root).
        warmup_steps: Optimizer steps over which the learning rate rises from zero.
        decay_share: With the linear schedule, the last share of the steps, over which the learning rate falls.
        final_lr_ratio: With the linear schedule, the share of lr that it falls to.
        average_decay: Keep a moving average of the weights with this decay, and end the run on it; 0 for none.
        input_noise: Share of the input tokens that is replaced at random in training.
        balance_loss_weight: Weight of each Switch layer's balance loss.
        z_loss_weight: Weight of each Switch layer's router z-loss.
        compile: Train through torch.compile.
    """

    optimizer: str = "muon"
    lr: float | None = None
    adam_lr_ratio: float = 0.5
    embedding_lr_ratio: float = 2.5
    momentum: float = 0.9
    muon_steps: int = 5
    beta1: float = 0.9
    beta2: float = 0.95
    weight_decay: float = 0.1
    schedule: str = "linear"
    warmup_steps: int = 10
    decay_share: float = 0.7
    final_lr_ratio: float = 0.0
    average_decay: float = 0.0
    input_noise: float = 0.0
    balance_loss_weight: float = 0.01
    z_loss_weight: float = 0.0
    compile: bool = False

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, DEFAULT_RATES)
        check_choice("schedule", self.schedule, ("linear", "constant", "noam"))
        check_range("lr", self.peak_lr, 0)
        check_range("muon_steps", self.muon_steps, 1, 100)
        for name in ("adam_lr_ratio", "embedding_lr_ratio", "weight_decay", "warmup_steps"):
            check_range(name, getattr(self, name), 0)
        for name in ("balance_loss_weight", "z_loss_weight"):
            check_range(name, getattr(self, name), 0)
        for name in ("momentum", "beta1", "beta2", "average_decay"):
            check_range(name, getattr(self, name), 0, 0.999999)
        for name in ("decay_share", "final_lr_ratio", "input_noise"):
            check_range(name, getattr(self, name), 0, 1)

    @property
    def peak_lr(self) -> float:
        """`lr`, or the optimizer's default."""
        return DEFAULT_RATES[self.optimizer] if self.lr is None else self.lr

    def rate(self, step: int, total_steps: float, d_model: int) -> float:
        """Return the learning rate of optimizer step `step`, counted from 1."""
        warmup = max(self.warmup_steps, 1)
        if self.schedule == "noam":
            return self.peak_lr * d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
        factor = min(1, step / warmup)
        if self.schedule == "linear" and self.decay_share and math.isfinite(total_steps):
            left = min(1, max(0, total_steps + 1 - step) / max(1, self.decay_share * total_steps))
            factor = min(factor, self.final_lr_ratio + (1 - self.final_lr_ratio) * left)
        return self.peak_lr * factor
