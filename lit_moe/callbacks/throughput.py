"""How fast training goes."""

from time import perf_counter
from typing import Any

from lightning import Callback, Trainer


class Throughput(Callback):
    """Logs `perf/tokens_per_second` and `perf/train_seconds`, leaving out start-up, validation and checkpoints."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None
        self._logged_seconds, self._tokens = 0.0, 0

    def on_train_batch_start(self, trainer: Trainer, model: Any, *_: Any) -> None:
        # Otherwise the clock has run since the last batch, so that fetching this one counts.
        self._since = self._since or perf_counter()

    def on_train_batch_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any, *_: Any) -> None:
        now = perf_counter()
        self.seconds, self._since = self.seconds + now - (self._since or now), now
        self._tokens += batch[0].shape[:2].numel() * trainer.world_size
        if model.stepped and (model.logs_step or trainer.should_stop):
            rate = self._tokens / (self.seconds - self._logged_seconds)
            model.record({"perf/tokens_per_second": rate, "perf/train_seconds": self.seconds})
            self._logged_seconds, self._tokens = self.seconds, 0

    def _pause(self, *_: Any) -> None:
        if self._since is not None:
            self.seconds += perf_counter() - self._since
        self._since = None

    on_train_end = on_exception = on_validation_start = on_save_checkpoint = _pause  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = self._logged_seconds = float(state_dict["seconds"])
