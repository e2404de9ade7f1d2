"""Getting on with gloo's threads, on a machine whose cores the ranks keep busy."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil
import torch
from lightning import Trainer


def prepare_threads(trainer: Trainer) -> None:
    """Set up a rank's threads, once the ranks have met."""
    if getattr(trainer.strategy, "_start_method", None) == "fork":
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them hangs.
    if sys.platform == "linux" and trainer.world_size > 1 and trainer.strategy.root_device.type == "cpu":
        # On waking, gloo's polling thread would take the core from the thread whose lock it then spins on, and every
        # collective would last a time slice. A batch thread has the same share of the core, but waits for its turn.
        for thread in psutil.Process().threads():
            with suppress(OSError):
                if os.sched_getscheduler(thread.id) == os.SCHED_OTHER:
                    os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def claim_core(rank: int, n_ranks: int) -> Callable[[], None]:
    """With a core for each rank and none spare, keep this thread and those that it starts on one. Return the undoing.

    A message then passes between a rank's threads without queueing behind another rank's arithmetic.
    """
    if sys.platform == "linux" and torch.get_num_threads() == 1:
        cores = sorted(os.sched_getaffinity(0))
        if n_ranks == len(cores):
            os.sched_setaffinity(0, [cores[rank]])
            return partial(os.sched_setaffinity, 0, cores)
    return lambda: None
