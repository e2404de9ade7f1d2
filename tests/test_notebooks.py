"""The notebooks, as committed and as rerun."""

import functools
import http.server
import os
import re
import threading
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def printed(notebook):
    """Return what a notebook printed, which must hold no error, warning or path."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"] == []
    text = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"(?<!\S)/(tmp|home|root|Users|var)/", text)
    return text


@pytest.fixture
def empty_mirror(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/missing.txt"
        server.shutdown()


@each_notebook
def test_a_notebook_is_committed_small_and_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert path.stat().st_size < 500_000
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert printed(notebook)


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_with_no_corpus_and_leaves_nothing_behind(path, tmp_path, empty_mirror):
    notebook, folder = nbformat.read(path, as_version=4), tmp_path / "empty"
    folder.mkdir()
    env = os.environ | {"LIT_MOE_DATA_DIR": str(tmp_path / "data"), "LIT_MOE_CORPUS_URL": empty_mirror}
    NotebookClient(notebook).execute(cwd=folder, env=env)
    assert "uses python_docs" in printed(notebook)
    assert not any(folder.iterdir())
