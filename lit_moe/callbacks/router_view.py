"""Where the tokens of one text go."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from lit_moe import analysis
from lit_moe.callbacks.media import record_media
from lit_moe.models import LanguageModel


class RouterViewLogger(Callback):
    """Logs `router/view` to W&B at each validation: the router view of one text, as an interactive page.

    Args:
        text: By default, the start of the data module's validation text.
    """

    def __init__(self, text: str | None = None) -> None:
        self.text = text

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if trainer.sanity_checking or not (isinstance(model, LanguageModel) and model.arch.n_experts):
            return
        if model.tokenizer is None or not any(isinstance(logger, WandbLogger) for logger in trainer.loggers):
            return
        tokens = getattr(trainer.datamodule, "val_tokens", [])  # type: ignore[attr-defined]
        if text := self.text or model.tokenizer.decode(tokens[:160])[:160]:
            view = analysis.RouterView(model, text)  # On every rank: a sharded model needs them all.
            # The page has reroute only if the model does: its compiler takes a second to load.
            record_media(trainer, lambda wandb: {"router/view": wandb.Html(view.html(("none", "drop")), inject=False)})
