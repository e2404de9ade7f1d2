"""Refusing, before it starts, a run that cannot fit in memory."""

import psutil
import torch
from lightning import Trainer

from lit_moe.data import TextDataModule
from lit_moe.errors import UserError
from lit_moe.models import LanguageModel
from lit_moe.parallel import ExpertParallel, FullySharded

PROCESS_BYTES = 400e6  # Python, torch and Lightning.


def estimate(model: LanguageModel, data: TextDataModule, trainer: Trainer, training: bool) -> tuple[float, float]:
    """Return low estimates of the bytes that one rank needs for its weights and for its batch."""
    arch, strategy, vocab = model.arch, trainer.strategy, data.tokenizer.vocab_size
    net = model.outline(vocab)
    weights: float = net.count_parameters()[0]
    if isinstance(strategy, FullySharded):
        weights /= trainer.world_size
    elif isinstance(strategy, ExpertParallel):
        weights -= net.routed_parameters * (1 - 1 / strategy.group_size)
    copies = 3 + (model.recipe.optimizer != "sgd") + bool(model.recipe.average_decay) if training else 1

    # What a block keeps of one token for the backward pass. Half precision on a CPU keeps the attention scores too.
    half = trainer.precision.endswith("mixed")
    kept = 10 * arch.d_model + arch.d_ff * (arch.top_k + arch.shared_experts)
    if arch.mixer == "softmax" and half and strategy.root_device.type == "cpu":
        kept += arch.n_heads * data.seq_len // 2
    blocks = arch.n_layers if training and not arch.activation_checkpointing else 1
    tokens = data.batch_size * data.seq_len
    if not training:
        tokens = min(tokens, len(data.val_tokens))
    per_token = blocks * (kept * (2 if half else 4) + 8 * arch.n_experts) + 10 * vocab
    return 4 * copies * weights, tokens * per_token


def check_memory(model: LanguageModel, data: TextDataModule, trainer: Trainer, training: bool) -> None:
    """Raise if even the low estimate is more than the device has."""
    weights, batch = estimate(model, data, trainer, training)
    device = trainer.strategy.root_device
    if device.type == "cuda":
        processes, needed, has = 1, weights + batch, torch.cuda.get_device_properties(device).total_memory
    else:
        processes = trainer.num_devices
        needed, has = processes * (weights + batch + PROCESS_BYTES), psutil.virtual_memory().total
    if needed <= has:
        return
    if max(weights, batch) < PROCESS_BYTES:
        fix = "Use fewer devices."
    elif weights > batch:
        fix = "Lower d_model, d_ff, n_layers or n_experts."
    else:
        fix = "Lower batch_size (accumulate_grad_batches makes up for it) or seq_len, or set activation_checkpointing."
    each = f" in each of {processes} processes" if processes > 1 else ""
    raise UserError(
        f"This needs at least {needed / 1e9:,.1f} GB of memory ({weights / 1e9:,.1f} for the model and "
        f"{batch / 1e9:,.1f} for the batch{each}), and there are {has / 1e9:,.1f} GB.\n{fix}"
    )
