"""Callbacks that tests name on the command line, to disturb a run at a chosen step."""

import os
import signal

import psutil
from lightning import Callback


class Signal(Callback):
    def __init__(self, steps: list[int], name: str = "SIGTERM"):
        self.steps, self.name = steps, name

    def on_train_batch_end(self, trainer, model, *_):
        if model.stepped and trainer.global_step in self.steps:
            signal.raise_signal(signal.Signals[self.name])


class Crash(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == int(os.environ.get("CRASH_AT", -1)):
            raise InterruptedError("crashed")


class Poison(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_end(self, trainer, model, *_):
        if trainer.global_step == self.step:
            model.net.head.weight.data.fill_(float("nan"))


class ScriptedLoss(Callback):
    def __init__(self, losses: list[float]):
        self.losses = losses

    def on_validation_start(self, trainer, model):
        loss, record = self.losses[trainer.global_step - 1], type(model).record_validation
        model.record_validation = lambda values: record(model, dict.fromkeys(values, loss))


class KillWandb(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            (service,) = [child for child in psutil.Process().children() if "wandb-core" in child.cmdline()[0]]
            service.kill()
