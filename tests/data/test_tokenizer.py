import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_moe.data import CharTokenizer, HuggingFaceTokenizer, Tokenizer
from lit_moe.errors import UserError


@pytest.fixture
def library():
    return pytest.importorskip("tokenizers")


def test_version_1_of_the_library_is_refused_with_the_fix(library, monkeypatch):
    monkeypatch.setattr(library, "__version__", "1.0.1")
    with pytest.raises(UserError, match="pip install 'tokenizers<1'"):
        HuggingFaceTokenizer("{}")


@given(st.text(st.characters(exclude_characters="\r\ufeff")))
def test_characters_of_any_script_round_trip(text):
    tokenizer = CharTokenizer(text)
    ids = tokenizer.encode(text)
    assert ids.dtype == torch.int64
    assert ids.tolist() == [sorted(set(text)).index(character) for character in text]
    assert tokenizer.decode(ids) == "".join(tokenizer.stream(ids)) == text


@pytest.mark.parametrize("prompt", ["a\nb", "a\r\nb", "a\rb", "\ufeffa\r\nb"])
def test_a_prompts_line_ends_and_byte_order_mark_do_not_matter(prompt):
    assert CharTokenizer("ab\n").encode(prompt).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("character", "shown"), [("b", "'b'"), ("☃", "'☃' (U+2603)"), ("\x1b", r"'\x1b'"), ("\udc80", r"'\udc80'")]
)
def test_an_unknown_character_is_named_and_escaped(character, shown):
    with pytest.raises(UserError) as error:
        CharTokenizer("ac").encode(f"a{character}c")
    assert shown in str(error.value)
    assert str(error.value).isprintable()


def test_many_unknown_characters_give_a_short_message():
    with pytest.raises(UserError, match="and 980 more"):
        CharTokenizer("a").encode("".join(map(chr, range(0x4E00, 0x4E00 + 1000))))


def test_the_state_survives_a_weights_only_checkpoint():
    tokenizer, file = CharTokenizer("a🙂\n"), io.BytesIO()
    torch.save(tokenizer.state(), file)
    file.seek(0)
    assert Tokenizer.from_state(torch.load(file, weights_only=True)) == tokenizer != CharTokenizer("a")
    assert len(pickle.dumps(tokenizer)) < 300


@pytest.mark.parametrize(
    "state",
    [
        None,
        {"kind": "os.system"},
        {"kind": "char", "characters": 3},
        {"kind": "huggingface", "name": "openai-community/gpt2"},
        {"kind": "huggingface", "definition": "openai-community/gpt2"},
    ],
)
def test_a_foreign_state_is_refused(state):
    with pytest.raises(UserError, match="tokenizer"):
        Tokenizer.from_state(state)


def test_gpt2_gives_its_published_ids_and_survives_its_state(gpt2):
    restored = Tokenizer.from_state(gpt2.state())
    assert restored == gpt2
    assert restored.vocab_size == 50257
    assert restored.encode("\ufeffHello world\r\n").tolist() == [15496, 995, 198]


def test_streaming_waits_for_a_character_that_tokens_split(gpt2):
    text = "héllo 🙂 日本語<|endoftext|>"
    ids = gpt2.encode(text).tolist()
    pieces = list(gpt2.stream(iter(ids)))
    assert "".join(pieces) == text
    assert 1 < len(pieces) < len(ids)
    cut = gpt2.encode("a🙂")[:-1]
    assert "".join(gpt2.stream(cut)) == gpt2.decode(cut) == "a\ufffd"


@pytest.mark.parametrize("size", [1, 7, 100])
def test_chunks_give_the_ids_of_the_whole_text(gpt2, text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    assert np.concatenate(list(gpt2.encode_chunks(chunks))).tolist() == gpt2.encode(text).tolist()


def test_a_tokenizer_file_neither_truncates_nor_hides_unknown_words(library, tmp_path):
    words = library.Tokenizer(library.models.WordLevel({"<unk>": 0, "to": 1, "be": 2}, unk_token="<unk>"))
    words.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    words.enable_truncation(2)
    words.enable_padding(length=9)
    words.save(str(tmp_path / "tokenizer.json"))
    tokenizer = HuggingFaceTokenizer.load(str(tmp_path / "tokenizer.json"))
    assert tokenizer.encode("to be <unk> to").tolist() == [1, 2, 0, 1]
    with pytest.raises(UserError, match="'or'"):
        tokenizer.encode("to be or")


def test_a_character_that_a_tokenizer_would_drop_is_named(library):
    tokenizer = HuggingFaceTokenizer(library.Tokenizer(library.models.BPE({"a": 0}, [])).to_str())
    with pytest.raises(UserError, match="'é'"):
        tokenizer.encode("aéa")


def test_a_missing_tokenizer_file_is_named(library, tmp_path):
    with pytest.raises(UserError, match=r"none\.json"):
        HuggingFaceTokenizer.load(str(tmp_path / "none.json"))
