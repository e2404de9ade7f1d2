"""`lit-moe route` and `lit-moe report`."""

import os
import shutil
import sys
from pathlib import Path

from lit_moe import analysis
from lit_moe.analysis.view import MAX_CHARACTERS
from lit_moe.cli.parser import Parser
from lit_moe.cli.run_folder import replace_text
from lit_moe.cli.tools import load_language_model
from lit_moe.errors import UserError
from lit_moe.ops.routing import OVERFLOW_POLICIES
from lit_moe.terminal import printable


def route(args: list[str]) -> None:
    """Print the router view of a text, or write it as a page."""
    parser = Parser("route")
    parser.add_argument("--ckpt_path", required=True, help="The checkpoint of a model with experts.")
    parser.add_argument("--text", required=True, help=f"The text, of up to {MAX_CHARACTERS:,} characters.")
    parser.add_argument("--capacity_factor", type=float, help="By default, the model's in training.")
    parser.add_argument("--overflow", choices=OVERFLOW_POLICIES, help="By default, the model's in training.")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--layer", type=int, help="Print this layer alone.")
    output.add_argument("--html", help="Write an interactive page to this .html file.")
    options = parser.parse_args(args)
    path = None if options.html is None else _page_path(options.html)
    model = load_language_model(options.ckpt_path)
    view = analysis.RouterView(model, options.text, options.capacity_factor, options.overflow)
    if path:
        _write(path, view.html(), "router view")
    else:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(view.text(shutil.get_terminal_size().columns, colour, options.layer))


def report(args: list[str]) -> None:
    """Write the report."""
    parser = Parser("report")
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="Run folders, finished or not.")
    parser.add_argument("--output", default="report.html", help="The .html file to write (default: report.html).")
    parser.add_argument("--corpus", help="Analyse the models on this text, in place of their validation text.")
    parser.add_argument("--brief", action="store_true", help="Curves and settings alone: quick for many runs.")
    options = parser.parse_args(args)
    path, runs = _page_path(options.output), [analysis.Run.read(folder) for folder in options.runs]
    _write(path, analysis.report(runs, options.corpus, options.brief), "report")


def _page_path(name: str) -> Path:
    path = Path(name).expanduser()
    # A slip of the shell's completion must not overwrite a checkpoint or a corpus.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"The page needs a file name that ends in .html; got {name!r}.")
    return path


def _write(path: Path, page: str, what: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, page)
    print(printable(f"The {what} is in {path}"))
