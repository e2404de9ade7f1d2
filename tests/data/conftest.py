import random

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LIT_MOE_CACHE_DIR", str(folder))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    return folder / "tokens"


@pytest.fixture
def write(tmp_path):
    def write(content, name="corpus.txt"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def text():
    words = ["to ", "be ", "or ", "not\n", "café ", "语言 ", "🙂\n\n"]
    return "".join(random.Random(0).choices(words, k=400))[:1000]


@pytest.fixture(scope="session")
def gpt2():
    from lit_moe.data import HuggingFaceTokenizer
    from lit_moe.errors import UserError

    try:
        return HuggingFaceTokenizer.load("openai-community/gpt2")
    except UserError as error:
        pytest.skip(f"needs the tokenizers package and the Hugging Face Hub: {error}")
