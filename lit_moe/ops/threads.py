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


def launch(work: Callable[..., None], parts: int, *args: object) -> None:
    """Do `parts` parts of compiled `work`, which calls `team.on_team`, on `torch.get_num_threads()` threads."""
    threads, job = torch.get_num_threads(), (np.array([parts], np.intp), args)
    if min(parts, threads) == 1:
        work(0, 1, job)
    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    elif _OPENMP and os.getpid() == _PID:
        work(_OPENMP, threads, job)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: work(0, 1, job), range(parts)))
