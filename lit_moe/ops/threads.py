"""Choose the threads that compiled code runs on."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

# After each operation torch's OpenMP threads spin for milliseconds, so threads of our own would have to fight them for
# the cores. This entry point, which GNU's, LLVM's and Intel's runtimes all have, hands the work to them instead.
_OPENMP = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value
_PID = os.getpid()


def launch(work: Callable[..., None], parts: int, *args: object, brief: bool = False) -> None:
    """Do `parts` parts of compiled `work`, which calls `team.on_team`, on `torch.get_num_threads()` threads.

    `brief` work is not worth starting threads for, so it stays on this one where OpenMP's are not to be had.
    """
    left = np.array([parts, 0], np.intp)  # The parts still to do, and whether one has failed.
    threads, job = torch.get_num_threads(), (left, args)
    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    openmp = _OPENMP if os.getpid() == _PID else None
    if min(parts, threads) == 1 or (brief and not openmp):
        work(0, 1, job)
    elif openmp:
        work(openmp, threads, job)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: work(0, 1, job), range(parts)))
    if left[1]:
        raise RuntimeError(f"The compiled {work.__name__} failed: memory ran out, or the arrays' shapes do not match.")
