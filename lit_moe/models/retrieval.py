"""One memory trained on associative retrieval (Schlag, Irie and Schmidhuber, 2021, section 6.1)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_moe.data import IGNORE, Pairs
from lit_moe.errors import UserError, check_choice, check_positive, check_range
from lit_moe.models.base import Module
from lit_moe.ops.fast_weights import DPFP, EluPlusOne, Favor, FeatureMap, delta_rule, sum_rule
from lit_moe.ops.fast_weights.feature_maps import EPS


class RetrievalModel(Module):
    """Writes key-value pairs to one memory, then asks it for the value of every key.

    Args:
        feature_map: dpfp, elu or favor; or softmax, which keeps every pair and attends to them.
        nu: With dpfp or favor, the memory has 2 * d_key * nu features.
        rule: sum adds each pair to the memory; delta replaces what the key held.
        d_key: Size of the memory's keys, before the feature map.
        lr: Adam's learning rate.
    """

    kind = "RetrievalModel"
    data_kind = "RetrievalDataModule"

    def __init__(
        self, feature_map: str = "dpfp", nu: int = 1, rule: str = "sum", d_key: int = 64, lr: float = 1e-3
    ) -> None:
        super().__init__()
        check_choice("feature_map", feature_map, ("dpfp", "elu", "favor", "softmax"))
        check_choice("rule", rule, ("sum", "delta"))
        check_range("d_key", d_key, 1)
        check_range("nu", nu, 1, 2 * d_key - 1)
        check_positive("lr", lr)
        if feature_map == "softmax" and rule == "delta":
            raise UserError("Softmax has no fast weights for the delta rule to edit. Use rule sum, or dpfp.")
        self.save_hyperparameters({"feature_map": feature_map, "nu": nu, "rule": rule, "d_key": d_key, "lr": lr})
        self.feature_map, self.nu, self.rule, self.d_key, self.lr = feature_map, nu, rule, d_key, lr
        self.n_keys: int | None = None

    def build(self, n_keys: int) -> None:
        """Make the weights for that many keys, unless they exist."""
        if self.n_keys is not None:
            if n_keys != self.n_keys:
                raise UserError(f"The weights and the data differ in n_keys: {self.n_keys} and {n_keys}.")
            return
        self.n_keys, width = n_keys, int(2.2 * n_keys)
        self.embedding = nn.Parameter(torch.randn(n_keys, width))
        self.query = nn.Linear(width, self.d_key)
        self.key = nn.Linear(n_keys + width, self.d_key)
        self.beta = nn.Linear(n_keys + width, 1) if self.rule == "delta" else None
        for layer in (self.query, self.key):
            nn.init.uniform_(layer.weight, -(self.d_key**-0.5), self.d_key**-0.5)

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        """Return the value recalled for each key, `[batch, n_keys, n_keys]`, after the pairs `[batch, time]`."""
        q, k = self.query(self.embedding), self._project(self.key, keys, values)
        v = k.new_zeros(*values.shape, len(q)).scatter_(-1, values[..., None], 1)
        if self.feature_map == "softmax":
            return (q * self.d_key**-0.5 @ k.mT).softmax(dim=-1) @ v

        phi: FeatureMap = DPFP(self.nu) if self.feature_map == "dpfp" else EluPlusOne()
        if self.feature_map == "favor":
            # As the authors do: new directions at every pass, and a kernel of exp(q · k) with no 1 / √d.
            phi = Favor(self.d_key, self.d_key * self.nu).to(self.device)
            q, k = q * self.d_key**0.25, k * self.d_key**0.25
        # One head. Only the last state is read, so the keys stand in for the queries of each step.
        k, v = k[:, :, None], v[:, :, None]
        if self.beta is not None:
            beta = self._project(self.beta, keys, values).sigmoid()
            return phi.bounded(q) @ delta_rule(k, k, v, beta, phi).state[:, 0]
        recalled, total = (phi(q) @ sum_rule(k, k, v, phi).state[:, 0]).split(len(q), dim=-1)
        return recalled / (total + EPS)

    def _project(self, layer: nn.Linear, keys: Tensor, values: Tensor) -> Tensor:
        """Apply `layer` to `[one-hot value, key embedding]`, once per symbol instead of once per pair."""
        for_value, for_key = layer.weight.split(self.embedding.shape, dim=1)
        return F.embedding(values, for_value.T) + F.embedding(keys, F.linear(self.embedding, for_key, layer.bias))

    def loss(self, batch: Pairs) -> Tensor:
        """Return ½ ‖v − v̂‖², averaged over the keys of each sequence and then over sequences."""
        recalled, seen = self(batch.keys, batch.values), batch.targets != IGNORE
        error = recalled.scatter_add(-1, batch.targets.clamp(min=0)[..., None], -torch.ones_like(recalled[..., :1]))
        return ((error.square().sum(dim=-1) * seen).sum(dim=-1) / seen.sum(dim=-1)).mean() / 2

    def configure_model(self) -> None:
        data = getattr(self._trainer, "datamodule", None)
        if data is not None and hasattr(data, "n_keys"):
            self.build(data.n_keys)
        elif data is not None:
            raise UserError(f"{self.kind} needs a {self.data_kind}; got {type(data).__name__}.")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr, fused=True)

    def training_step(self, batch: Pairs, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self._loss = loss.detach()
        return loss

    def on_train_batch_end(self, outputs: Any, batch: Pairs, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self.stepped and self.logs_step:
            self.record({"train/loss": self.trainer.strategy.reduce(self._loss).item()})

    def validation_step(self, batch: Pairs, batch_idx: int) -> None:
        self._loss = self.loss(batch)

    def on_validation_epoch_end(self) -> None:
        self.record_validation({"val/loss": self._loss.item()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        for name, saved in checkpoint["hyper_parameters"].items():
            if (ours := self.hparams[name]) != saved:
                raise UserError(f"{name} cannot change: the checkpoint has {saved}, not {ours}.")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.build(len(state_dict["embedding"]))
        return super().load_state_dict(state_dict, strict, assign)
