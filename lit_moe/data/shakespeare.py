"""Downloading tiny Shakespeare."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

lazy import pooch

from lit_moe.data.cache import folder
from lit_moe.errors import UserError

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class CorpusUnavailable(UserError):
    """Tiny Shakespeare is not on this machine and could not be downloaded."""


def download() -> Path:
    """Return the path of tiny Shakespeare, downloading it unless a correct copy is there."""
    path = folder("LIT_MOE_DATA_DIR") / "tiny_shakespeare.txt"
    with suppress(OSError):
        if hashlib.sha256(path.read_bytes()).hexdigest() == SHA256:
            return path

    url = os.environ.get("LIT_MOE_CORPUS_URL") or URL
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(url, SHA256, path.name, path.parent, downloader=pooch.HTTPDownloader(timeout=10))
    except (OSError, ValueError) as error:
        # The errors of `requests` are OSErrors that hold a response; pooch's failed checksum is a bare ValueError.
        if hasattr(error, "response"):
            cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        else:
            cause = f"cannot write to {path.parent}" if isinstance(error, OSError) else "wrong checksum"
        damaged = " (the file there now has the wrong checksum)" if path.is_file() else ""
        raise CorpusUnavailable(
            f"Could not download tiny Shakespeare from {url} ({cause}).\n"
            f"Save it as {path}{damaged}, set LIT_MOE_DATA_DIR to a folder that holds it, "
            "or choose other text: --data.corpus python_docs, or the path of your own."
        ) from error
    return path
