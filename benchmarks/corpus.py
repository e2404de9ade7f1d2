"""How fast a large corpus is tokenized by character, and in how much memory: `python -m benchmarks.corpus 1000`."""

import os
import sys
import threading
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil

from benchmarks.timing import clock
from lit_moe.data import TextDataModule
from lit_moe.data.corpus import python_docs


def measure(megabytes: int) -> dict[str, float]:
    """Time a first and a second start on that much UTF-8 text, with an empty cache, and then a training batch."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, patch.dict(os.environ, LIT_MOE_CACHE_DIR=folder):
        path, sample = Path(folder, "corpus.txt"), python_docs().read_bytes()
        with path.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(sample)
        size = path.stat().st_size / 1e6

        process, done = psutil.Process(), threading.Event()
        memory = [process.memory_info().rss]

        def watch() -> None:
            while not done.wait(0.01):
                memory.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        try:
            first = clock(TextDataModule(str(path)).setup)
        finally:
            done.set()
        data = TextDataModule(str(path))
        second = clock(data.setup)
        batches = iter(data.train_dataloader())
        count = min(len(data.train_dataloader()), 2048)
        per_batch = clock(lambda: sum(1 for _ in islice(batches, count))) / count
    return {
        "megabytes": size,
        "megabytes_per_second": size / first,
        "extra_memory_megabytes": (max(memory) - memory[0]) / 1e6,
        "second_start_seconds": second,
        "batch_microseconds": per_batch * 1e6,
    }


if __name__ == "__main__":
    for name, value in measure(int(sys.argv[1]) if sys.argv[1:] else 1000).items():
        print(f"{name}: {value:.4g}")
