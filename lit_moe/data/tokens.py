"""Token ids of a stretch of a corpus, written once and memory-mapped."""

from typing import BinaryIO

import numpy as np
from numpy.lib.format import write_array_header_1_0

from lit_moe.data.cache import cached, digest
from lit_moe.data.corpus import Corpus
from lit_moe.data.tokenizer import Tokenizer
from lit_moe.errors import UserError


def tokenize(corpus: Corpus, tokenizer: Tokenizer, start: int, stop: int) -> np.memmap:
    """Return the ids of the characters from `start` to `stop`, read-only, in the narrowest type that holds them."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)

    def write(file: BinaryIO) -> None:
        # NumPy pads its header so that the length can be filled in afterwards.
        header = {"descr": dtype.str, "fortran_order": False, "shape": (0,)}
        write_array_header_1_0(file, header)
        try:
            tokenizer.check(corpus.characters)
            chunks = tokenizer.encode_chunks(corpus.read("Tokenizing", start, stop))
            size = sum(file.write(ids.astype(dtype).data) for ids in chunks)
        except UserError as error:
            raise UserError(f"In {corpus.name}: {error}") from error
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (size // dtype.itemsize,)})

    name = f"{digest(corpus.hash, tokenizer.state(), start, stop)}.npy"
    return cached(name, write, lambda path: np.load(path, mmap_mode="r"))
