"""Corpora, tokenizers, windows of tokens, and the data modules built from them."""

from lit_moe.data.retrieval import Pairs, RetrievalDataModule
from lit_moe.data.shakespeare import CorpusUnavailable, download
from lit_moe.data.text import TextDataModule
from lit_moe.data.tokenizer import CharTokenizer, HuggingFaceTokenizer, Tokenizer
from lit_moe.data.windows import IGNORE, Batch

__all__ = [
    "IGNORE",
    "Batch",
    "CharTokenizer",
    "CorpusUnavailable",
    "HuggingFaceTokenizer",
    "Pairs",
    "RetrievalDataModule",
    "TextDataModule",
    "Tokenizer",
    "download",
]
