"""The language models: what one step of training and of validation computes."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch._functorch import config as functorch_config

from lit_moe.data import IGNORE, Batch, Tokenizer
from lit_moe.errors import UserError
from lit_moe.metrics import LanguageScore
from lit_moe.models.optimizer import Optimizer
from lit_moe.models.recipe import Recipe
from lit_moe.models.text import TextModel
from lit_moe.nn import Architecture, Output, State, Transformer
from lit_moe.nn.block import BlockState
from lit_moe.ops import balance_loss, z_loss
from lit_moe.parallel.shards import all_rows, local, total_norm


@dataclass(frozen=True)
class Settings(Recipe, Architecture):
    __doc__ = f"{Architecture.__doc__}".rstrip() + f"{Recipe.__doc__}".partition("Args:")[2]

    def __post_init__(self) -> None:
        Architecture.__post_init__(self)
        Recipe.__post_init__(self)

    def idle(self) -> dict[str, str]:
        """Return the settings that are not at their defaults and cannot change training, each with the reason."""
        idle_under = {
            ("overflow", "none"): ("capacity_factor", "priority"),
            ("overflow", "pad"): ("capacity_factor", "priority"),
            ("mixer", "fast_weights"): ("alibi", "induction_heads"),
            ("optimizer", "adamw"): ("muon_steps", "adam_lr_ratio", "embedding_lr_ratio", "momentum"),
            ("optimizer", "sgd"): ("muon_steps", "adam_lr_ratio", "embedding_lr_ratio", "beta1", "beta2"),
            ("schedule", "constant"): ("decay_share", "final_lr_ratio"),
            ("schedule", "noam"): ("decay_share", "final_lr_ratio"),
        }
        return {
            name: f"{cause} is {value}"
            for (cause, value), names in idle_under.items()
            for name in names
            if getattr(self, cause) == value and getattr(self, name) != getattr(Settings, name)
        }


class LanguageModel(TextModel):
    """Trains a transformer to predict the next token. Its steps hand callbacks the `routings` and a token `mask`.

    Args:
        vocab_size: Builds the network at once. Unset, it is built for the data module's vocabulary.
        tokenizer: Builds the network at once, with this vocabulary.
    """

    def __init__(self, vocab_size: int | None = None, tokenizer: Tokenizer | None = None, **settings: Any) -> None:
        values = Settings(**settings)
        super().__init__(values, vocab_size, tokenizer)
        self.recipe = values
        self.save_hyperparameters(asdict(values) | {"vocab_size": self.hparams.get("vocab_size")})
        self.val_score = LanguageScore()
        self.step_losses: dict[str, float] = {}
        self._seed: int | None = None
        self._carried: State | None = None
        self._val_carried: State | None = None
        self._compiled: Callable[..., Output] | None = None
        self._losses: list[dict[str, Tensor]] = []
        self._loads: list[Tensor] = []

    def configure_optimizers(self) -> Optimizer:
        dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
        return Optimizer(self.net, self.recipe, dtype)

    def on_train_start(self) -> None:
        trainer = self.trainer
        self._total_steps = trainer.max_steps if trainer.max_steps != -1 else trainer.estimated_stepping_batches
        if self._total_steps == -1:
            self._total_steps = math.inf
        if trainer.ckpt_path is None or self._seed is None:
            self._seed, self._carried = trainer.strategy.broadcast(torch.initial_seed()), None
        self._carried = apply_to_collection(self._carried, Tensor, Tensor.to, self.device)
        self._compiled = _compile(self.net) if self.recipe.compile else None
        self._longest = 0
        self._losses.clear()
        self._loads.clear()
        self._set_rate()

    def on_train_end(self) -> None:
        self._compiled = None

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch[0].shape[1] > self._longest:
            self._longest = batch[0].shape[1]
            self.set_window(self._longest)
        # Noise is a function of the place in the run, so resuming needs no generator's state and ranks differ.
        place = self._seed, self.global_rank, self.global_step, len(self._losses)
        seed = int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:7])
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        inputs, targets, continues = Batch(*batch)
        if self.recipe.input_noise:
            noisy = torch.rand(inputs.shape, device=self.device) < self.recipe.input_noise
            inputs = torch.where(noisy, torch.randint_like(inputs, self.hparams["vocab_size"]), inputs)
        output = (self._compiled or self.net)(inputs, self._carried if continues else None)
        if getattr(self.trainer.datamodule, "carry_state", False):  # type: ignore[attr-defined]
            self._carried = apply_to_collection(output.state, Tensor, Tensor.detach)

        loss = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORE)
        losses = {"loss": loss} | self._router_losses(output)
        self._losses.append({name: value.detach() for name, value in losses.items()})
        for name, weight in [("balance_loss", self.recipe.balance_loss_weight), ("z_loss", self.recipe.z_loss_weight)]:
            if weight and name in losses:
                loss = loss + weight * len(output.routings) * losses[name]
        return {"loss": loss, "routings": output.routings, "mask": targets.flatten() != IGNORE}

    def _router_losses(self, output: Output) -> dict[str, Tensor]:
        """Return the mean over the Switch layers of each one's own balance loss and z-loss."""
        if not output.routings:
            return {}
        # With the load of all ranks, the mean of their gradients is the gradient of one large batch.
        loads = self.trainer.strategy.reduce(torch.stack([r.load for r in output.routings.values()]), reduce_op="sum")
        self._loads.append(loads)
        balance = [balance_loss(r.probs, load) for r, load in zip(output.routings.values(), loads, strict=True)]
        losses = {"balance_loss": torch.stack(balance).mean()}
        if self.recipe.z_loss_weight or self.is_logged(self.global_step + 1):
            with torch.set_grad_enabled(self.recipe.z_loss_weight > 0):
                losses["z_loss"] = torch.stack([z_loss(logits) for logits in output.router_logits.values()]).mean()
        return losses

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        means = torch.stack([torch.stack([*losses.values()]) for losses in self._losses]).mean(dim=0)
        self.step_losses = dict(zip(self._losses[0], self.trainer.strategy.reduce(means).tolist(), strict=True))
        self._losses.clear()
        self._require_finite("training", sum(self.step_losses.values()), self.global_step + 1)

    def _require_finite(self, stage: str, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            raise UserError(
                f"The {stage} loss is {loss} at step {step}, so the run has stopped and left its checkpoints as they "
                "were. Try a lower lr."
            )

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if not gradient_clip_val:
            return
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        parts = [local(grad) for grad in grads]
        if gradient_clip_algorithm == "value":
            for part in parts:
                part.clamp_(-gradient_clip_val, gradient_clip_val)
        elif (norm := total_norm(grads).item()) > gradient_clip_val:
            torch._foreach_mul_(parts, gradient_clip_val / norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.recipe.average_decay:
            self._optimizer.average(self.global_step, adopt=self.global_step == self._total_steps)
        if self.arch.bias_rate:
            for switch, load in zip(self.net.switches.values(), torch.stack(self._loads).sum(dim=0), strict=True):
                switch.rebalance(load)
        self._loads.clear()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if not self.stepped:
            return
        if self.logs_step:
            values = self.step_losses | {"lr": self._optimizer.param_groups[0]["lr"]}
            self.record({f"train/{name}": value for name, value in values.items()})
        self._set_rate()

    @property
    def _optimizer(self) -> Optimizer:
        return self.trainer.optimizers[0]  # type: ignore[return-value]

    def _set_rate(self) -> None:
        self._optimizer.set_rate(self.recipe.rate(self.global_step + 1, self._total_steps, self.arch.d_model))

    def on_validation_epoch_start(self) -> None:
        self.val_score.reset()

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        inputs, targets, continues = Batch(*batch)
        output = self.net(inputs, self._val_carried if continues else None)
        self._val_carried = output.state
        self.val_score.update(output.logits, targets)
        if batch_idx == 0:  # Before any callback samples from weights that have diverged.
            nats = self.trainer.strategy.reduce(self.val_score.nats[0].clone())
            self._require_finite("validation", nats.item(), self.global_step)
        return {"routings": output.routings, "mask": targets.flatten() != IGNORE}

    def on_validation_epoch_end(self) -> None:
        self._val_carried = None
        loss = self.val_score.compute()["loss"].item()
        self._require_finite("validation", loss, self.global_step)
        self.record_validation({"val/loss": loss})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # The rows of all ranks, so that the run can resume on any number of them.
        carried = [list(block) for block in self._carried or ()]
        if torch.distributed.is_initialized():
            carried = apply_to_collection(carried, Tensor, all_rows)
        checkpoint["lit_moe"] |= {"seed": self._seed, "carried": carried}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._trainer is None or self.trainer.state.fn != "fit":
            return
        self.check_resumable(checkpoint)
        world, rank = self.trainer.world_size, self.global_rank
        rows = apply_to_collection(checkpoint["lit_moe"]["carried"], Tensor, lambda rows: rows.chunk(world)[rank])
        self._seed, self._carried = checkpoint["lit_moe"]["seed"], tuple(BlockState(*block) for block in rows) or None

    def check_resumable(self, checkpoint: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose optimizer state this model cannot go on with."""
        saved = checkpoint["hyper_parameters"].get("optimizer")
        if saved != self.recipe.optimizer or not checkpoint.get("optimizer_states"):
            raise UserError(
                f"The checkpoint has no state for the optimizer {self.recipe.optimizer}, so the run cannot resume. "
                "To start a new run from its weights, use --init_from."
            )


def _compile(net: Transformer) -> Callable[..., Output]:
    # By default torch would trace the backward pass under autocast too, and round the router's gradient.
    return functorch_config.patch(backward_pass_autocast="off")(torch.compile(net.__call__))


class SwitchLM(LanguageModel):
    """The Switch transformer: softmax attention and a mixture of experts. With `n_experts=0`, a dense transformer."""

    kind = "SwitchLM"


class FastWeightsLM(LanguageModel):
    """The fast-weights transformer. With `n_experts`, the hybrid of the two.

    Args:
        mixer: How a token sees earlier ones: fast_weights or softmax.
        n_experts: Experts in each Switch layer; 0 for dense feed-forwards.
    """

    kind = "FastWeightsLM"

    def __init__(self, *args: Any, mixer: str = "fast_weights", n_experts: int = 0, **settings: Any) -> None:
        super().__init__(*args, mixer=mixer, n_experts=n_experts, **settings)
