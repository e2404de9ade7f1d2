"""Run work that releases the GIL on torch's own threads."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

# After each operation torch's OpenMP threads spin for milliseconds, so threads of our own would have to fight them for
# the cores. This entry point, which GNU's, LLVM's and Intel's runtimes all have, hands the work to them instead.
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_pid = os.getpid()


def share(work: Callable[[int, int], None], n: int) -> None:
    """Call `work(first, last)` on ranges that cover `range(n)`, on `torch.get_num_threads()` threads at most."""
    threads = torch.get_num_threads()
    parts = min(threads, n)
    if parts <= 1:
        work(0, n)
        return
    ranges = iter([(n * i // parts, n * (i + 1) // parts) for i in range(parts)])
    failures = []

    def take(_: object) -> None:
        try:
            for first, last in ranges:
                work(first, last)
        except BaseException as failure:  # It cannot pass through C.
            failures.append(failure)

    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    if _openmp and os.getpid() == _pid:
        _openmp(_Task(take), None, threads, 0)
    else:
        with ThreadPoolExecutor(parts) as pool:
            pool.map(take, range(parts))
    if failures:
        raise failures[0]
