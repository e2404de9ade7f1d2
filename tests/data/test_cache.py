import errno
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lit_moe.data import CharTokenizer, TextDataModule, corpus
from lit_moe.data.cache import cached
from lit_moe.data.corpus import Corpus
from lit_moe.data.tokens import tokenize
from lit_moe.errors import UserError


def test_writers_at_once_fill_an_entry_once_and_all_read_it_whole():
    writers = []

    def write(file):
        writers.append(file)
        file.write(b"first half, ")
        file.flush()
        time.sleep(0.1)
        file.write(b"second half")

    def start(delay):
        time.sleep(delay)
        return cached("entry", write, Path.read_bytes)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(start, [0, 0, 0.03, 0.06])) == {b"first half, second half"}
    assert len(writers) == 1


def test_a_full_disk_is_named_and_leaves_no_entry(cache):
    def write(file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"No space left.*LIT_MOE_CACHE_DIR"):
        cached("entry", write, Path.read_bytes)
    assert {path.name for path in cache.iterdir()} <= {"entry.lock"}


def test_a_second_start_does_not_read_the_text(write, text, monkeypatch):
    path = write(text)
    TextDataModule(path).setup()
    monkeypatch.delattr(corpus, "read_text")
    data = TextDataModule(path)
    data.setup()
    assert isinstance(data.train_tokens, np.memmap)
    assert data.tokenizer.decode(data.train_tokens) == text[:900]


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_truncated_entries_are_written_again(write, text, cache, kept):
    path = write(text)
    TextDataModule(path).setup()
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[: int(kept * entry.stat().st_size)])
    data = TextDataModule(path)
    data.setup()
    assert data.tokenizer.decode([*data.train_tokens, *data.val_tokens]) == text


@pytest.mark.parametrize(("size", "width"), [(256, 1), (257, 2), (65_537, 4)])
def test_ids_take_the_narrowest_type_that_holds_them(write, size, width):
    text = "".join(map(chr, range(0x10000, 0x10000 + size)))
    tokens = tokenize(Corpus(str(write(text)), "utf-8"), CharTokenizer(text), 0, size)
    assert tokens.itemsize == width
    assert np.array_equal(tokens, np.arange(size))
