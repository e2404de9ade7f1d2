"""How the routing of one fixed text changes over a run."""

from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, Trainer

from lit_moe.analysis.probe import infer, spread
from lit_moe.models import LanguageModel


class RouteHistory(Callback):
    """At each validation, saves the first choices of the same 2,048 validation tokens, for `analysis.saturation`.

    Each is `routes/step_N.npy`, `[blocks, tokens]`, with -1 for a block that has no experts. The tokens do not depend
    on the window, the batch size or the devices, any of which a resumed run may change.

    Args:
        folder: The run's folder.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder, "routes")

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        for path in self.folder.glob("step_*[0-9].npy") if trainer.is_global_zero else ():
            if int(path.stem[5:]) > trainer.global_step:  # A resumed run takes these steps again.
                path.unlink()

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        tokens = getattr(trainer.datamodule, "val_tokens", None)  # type: ignore[attr-defined]
        routed = isinstance(model, LanguageModel) and model.arch.n_experts
        if trainer.state.fn != "fit" or trainer.sanity_checking or tokens is None or not routed:
            return
        windows = spread(tokens, 64, 32)
        routings = infer(model, windows).routings  # On every rank: a sharded model needs them all.
        if trainer.is_global_zero:
            choices = np.full((model.arch.n_layers, windows.numel()), -1, dtype=np.int32)
            choices[list(routings)] = [routing.choice[:, 0].cpu().numpy() for routing in routings.values()]
            self.folder.mkdir(parents=True, exist_ok=True)
            np.save(partial := self.folder / ".partial.npy", choices)
            partial.replace(self.folder / f"step_{trainer.global_step}.npy")
