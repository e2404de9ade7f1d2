import hashlib
import os
import subprocess
import sys

import pytest

from lit_moe.data import corpus
from lit_moe.data.corpus import Corpus
from lit_moe.errors import UserError


def read(*paths, encoding="utf-8"):
    return "".join(Corpus([str(path) for path in paths], encoding).read(""))


@pytest.mark.parametrize("chunk", [1, 3, 4096])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("saved", "named"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")])
def test_line_ends_and_byte_order_marks_give_the_same_text(write, text, monkeypatch, chunk, line_end, saved, named):
    monkeypatch.setattr(corpus, "CHUNK", chunk)
    found = Corpus(str(write(text.replace("\n", line_end).encode(saved))), named)
    assert found.hash == hashlib.sha256(text.encode()).hexdigest()
    assert (found.length, found.characters) == (len(text), "".join(sorted(set(text))))
    assert "".join(found.read("", 10, 901)) == text[10:901]


def test_the_locale_does_not_change_the_text(write, text):
    code = "import sys; from lit_moe.data.corpus import Corpus; print(Corpus(sys.argv[1], 'utf-8').hash)"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code, write(text)], env=ascii_locale, text=True)
    assert printed.strip() == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("saved", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_names_the_file_and_the_option(write, saved):
    path = write(("plain" if saved == "utf-16-le" else "café").encode(saved), "old.txt")
    with pytest.raises(UserError, match=r"old\.txt is not utf-8.*--data\.encoding"):
        read(path)


def test_a_folder_is_read_in_order_of_name_without_hidden_files(write, tmp_path):
    files = {"c.md": "3", "a.txt": "\ufeff1", "b/x.txt": "\ufeff2", "empty": "", ".DS_Store": "\0", ".git/HEAD": "!"}
    for name, content in files.items():
        write(content, name)
    assert read(tmp_path) == "123"
    assert read(tmp_path / "c.md", tmp_path / "b") == "32"


def test_a_file_in_a_folder_that_cannot_be_reached_is_named(write, tmp_path):
    write("here", "a.txt")
    (tmp_path / "b.txt").symlink_to(tmp_path / "unmounted" / "b.txt")
    with pytest.raises((UserError, OSError), match=r"b\.txt"):
        read(tmp_path)


def test_a_missing_path_is_named_with_the_alternatives(tmp_path):
    with pytest.raises(UserError, match=r"nothing\.txt.*python_docs"):
        read(tmp_path / "nothing.txt")


def test_an_edit_that_keeps_size_and_date_is_noticed(write):
    path = write("old")
    before = path.stat()
    old = Corpus(str(path), "utf-8")
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write("new"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Corpus(str(path), "utf-8").characters == "enw"
    with pytest.raises(UserError, match="changed while"):
        list(old.read(""))


def test_python_docs_ignores_the_encoding_of_the_users_files():
    assert "assert" in read("python_docs", encoding="utf-16")
