import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lit_moe.data import IGNORE, CorpusUnavailable, TextDataModule, download, shakespeare
from lit_moe.data.cache import folder

BODY = b"A stand-in for the plays.\n" * 100


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hangs_up":
            return
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write({"/cut": BODY[:50], "/altered": BODY.upper()}.get(self.path, BODY))

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Return a function that points the download at one path of a local server."""
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(BODY).hexdigest())
    monkeypatch.setenv("LIT_MOE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lambda path: monkeypatch.setenv("LIT_MOE_CORPUS_URL", f"http://127.0.0.1:{server.server_port}/{path}")
        server.shutdown()


def test_it_downloads_once_and_keeps_tokens_elsewhere(mirror, tmp_path, monkeypatch):
    mirror("good")
    assert download().read_bytes() == BODY
    monkeypatch.setattr("lit_moe.data.shakespeare.pooch", None)
    TextDataModule().setup()
    assert list(tmp_path.iterdir()) == [tmp_path / "tiny_shakespeare.txt"]


@pytest.mark.parametrize(
    ("path", "cause"), [("missing", "HTTP 404"), ("altered", "checksum"), ("cut", ""), ("hangs_up", "Connection")]
)
def test_a_broken_download_says_what_to_do_and_leaves_nothing(mirror, tmp_path, path, cause):
    mirror(path)
    with pytest.raises(CorpusUnavailable, match=rf"(?s){cause}.*tiny_shakespeare\.txt.*--data\.corpus python_docs"):
        TextDataModule().setup()
    assert not list(tmp_path.iterdir())


def test_a_damaged_copy_is_replaced_only_by_a_correct_one(mirror, write):
    copy = write(BODY[:9], "tiny_shakespeare.txt")
    mirror("missing")
    with pytest.raises(CorpusUnavailable, match="wrong checksum"):
        download()
    assert copy.read_bytes() == BODY[:9]
    mirror("good")
    assert download().read_bytes() == BODY


@pytest.mark.parametrize("seq_len", [64, 257])
def test_the_split_is_the_published_one(seq_len):
    if not (folder("LIT_MOE_DATA_DIR") / "tiny_shakespeare.txt").exists():
        pytest.skip("needs tiny Shakespeare: run `lit-moe download`")
    data = TextDataModule(seq_len=seq_len)
    data.setup()
    assert (data.tokenizer.vocab_size, len(data.train_tokens), len(data.val_tokens)) == (65, 1_003_854, 111_540)
    assert sum((batch.targets != IGNORE).sum() for batch in data.val_dataloader()) == 111_539
