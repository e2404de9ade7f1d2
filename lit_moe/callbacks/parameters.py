"""How large the model is."""

from typing import Any

from lightning import Callback, Trainer

from lit_moe.models import LanguageModel


class ParameterCount(Callback):
    """Logs `params/total`, and `params/active`, those that one token uses, with every validation and at step 1."""

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        if trainer.global_step == 1:
            self._record(model)

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if not trainer.sanity_checking:
            self._record(model)

    def _record(self, model: Any) -> None:
        if isinstance(model, LanguageModel):
            total, active = model.net.count_parameters()
            model.record({"params/total": total, "params/active": active})
