"""What the model writes."""

from typing import Any

from lightning import Callback, Trainer

from lit_moe.callbacks.media import record_media
from lit_moe.errors import check_range
from lit_moe.models import LanguageModel


class TextSamples(Callback):
    """Writes a sample at each validation, and keeps them all in the W&B table `samples`.

    Args:
        prompt: The text to continue.
        max_new_tokens: The length of a sample; 0 for none.
    """

    def __init__(self, prompt: str = "", max_new_tokens: int = 200) -> None:
        check_range("max_new_tokens", max_new_tokens, 0)
        self.prompt, self.max_new_tokens = prompt, max_new_tokens
        self.rows: list[tuple[int, str]] = []

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        if getattr(model, "tokenizer", None):
            model.tokenizer.encode(self.prompt)  # An unknown character is named now, not after the first validation.

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        if isinstance(model, LanguageModel) and model.tokenizer and self.max_new_tokens and not trainer.sanity_checking:
            # Every rank writes the same sample: a sharded model needs them all for each token.
            text = model.generate(self.prompt, self.max_new_tokens, seed=0, compiled=False)
            self.rows.append((trainer.global_step, text))
            rows = [list(row) for row in self.rows]
            record_media(trainer, lambda wandb: {"samples": wandb.Table(columns=["step", "text"], data=rows)})

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = [(int(step), str(text)) for step, text in state_dict["rows"]]
