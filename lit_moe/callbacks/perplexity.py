"""The loss in the units that papers quote."""

import math
from typing import Any

from lightning import Callback, Trainer

from lit_moe.models import LanguageModel


class Perplexity(Callback):
    """Logs `train/perplexity`, and `val/perplexity`, `val/bits_per_char`, `val/accuracy` and `val/tokens`."""

    def on_train_batch_end(self, trainer: Trainer, model: Any, *_: Any) -> None:
        if isinstance(model, LanguageModel) and model.stepped and model.logs_step:
            model.record({"train/perplexity": math.exp(min(model.step_losses["loss"], 80))})

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if not isinstance(model, LanguageModel):
            return
        score = {name: value.item() for name, value in model.val_score.compute().items()}
        chars_per_token = getattr(trainer.datamodule, "val_chars_per_token", 1)  # type: ignore[attr-defined]
        score["bits_per_char"] = score.pop("loss") / math.log(2) / chars_per_token
        model.record_validation({f"val/{name}": value for name, value in score.items()})
