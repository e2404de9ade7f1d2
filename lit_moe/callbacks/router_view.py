"""Where the tokens of one text go."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_moe.analysis.probe import encode
from lit_moe.analysis.view import MAX_CHARACTERS, RouterView
from lit_moe.callbacks.media import record_media
from lit_moe.models import LanguageModel


class RouterViewLogger(Callback):
    """Logs `router/view` to W&B at each validation: the router view of one text, as an interactive page.

    Args:
        text: By default, the start of the data module's validation text.
    """

    def __init__(self, text: str | None = None) -> None:
        self.text = text

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if self.text:
            encode(model, self.text, MAX_CHARACTERS)  # A mistake is named now, not after the first validation.

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.sanity_checking or not (isinstance(model, LanguageModel) and model.arch.n_experts):
            return
        if model.tokenizer is None or not any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
            return
        tokens = getattr(trainer.datamodule, "val_tokens", [])  # type: ignore[attr-defined]
        if len(text := self.text or tokens[:160]):
            view = RouterView(model, text)  # On every rank: a sharded model needs them all.
            # The page has reroute only if the model does: it has to import numba.
            record_media(trainer, lambda wandb: {"router/view": wandb.Html(view.html(("none", "drop")), inject=False)})
