"""The frame of the callbacks that sum a metric over the routers' decisions."""

from typing import Any

from lightning import Callback, Trainer
from torchmetrics import Metric


class RoutingCallback(Callback):
    """Feeds a metric each validation, and each logged optimizer step, and reports it at their ends.

    It does nothing on a model without experts.
    """

    metric: Metric | None = None

    def make_metric(self, n_layers: int, n_experts: int) -> Metric:
        """Return a metric whose `update` takes the routings and a token mask."""
        raise NotImplementedError

    def report_step(self, trainer: Trainer, model: Any, value: Any) -> None:
        """Log what is particular to training."""

    def report_usage(self, trainer: Trainer, model: Any, value: Any) -> None:
        """Log how the experts are used: over the validation text or, in a run without any, over a training step."""

    def wants_steps(self, trainer: Trainer) -> bool:
        """Say whether training steps need to be measured at all."""
        return True

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, *_: Any) -> None:
        if model.logs_step and self.wants_steps(trainer):
            self._update(model, outputs)
            if model.stepped and (value := self._finish()) is not None:
                self.report_step(trainer, model, value)
                if not trainer.enable_validation:
                    self.report_usage(trainer, model, value)

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        self._paused, self.metric = self.metric, None  # A validation may interrupt a step that accumulates.

    def on_validation_batch_end(self, trainer: Trainer, model: Any, outputs: Any, *_: Any) -> None:
        if not trainer.sanity_checking:
            self._update(model, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if (value := self._finish()) is not None:
            self.report_usage(trainer, model, value)
        self.metric = self._paused

    def _update(self, model: Any, outputs: Any) -> None:
        if routings := isinstance(outputs, dict) and outputs.get("routings"):
            if self.metric is None:
                self.metric = self.make_metric(len(routings), model.arch.n_experts).to(model.device)
            self.metric.update(routings.values(), outputs["mask"])

    def _finish(self) -> Any:
        metric, self.metric = self.metric, None
        return None if metric is None else metric.compute()
