"""The `lit-moe` command."""

import atexit
import gc
import sys
from importlib import import_module

from lit_moe import __version__
from lit_moe.cli.allocator import keep_freed_memory
from lit_moe.errors import UserError
from lit_moe.terminal import printable

# Each command's module and purpose. A module is imported only when its command runs.
COMMANDS = {
    "fit": ("training", "Train a model, or resume a run."),
    "validate": ("training", "Score a checkpoint on validation text."),
    "generate": ("tools", "Continue a prompt."),
    "route": ("inspect", "Show which expert takes each token of a text."),
    "report": ("inspect", "Write one HTML page about one run or several."),
    "download": ("tools", "Put tiny Shakespeare in the cache, for machines with no network."),
}


def main(args: list[str] | None = None) -> None:
    """Run a command line; by default, this process's. A mistake exits with a short message and a non-zero status."""
    own_process = args is None
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else usage())
        return
    try:
        if command not in COMMANDS:
            raise UserError(f"{command!r} is not a command. Start with one of {', '.join(COMMANDS)}.")
        if own_process:
            keep_freed_memory()
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
            gc.disable()  # Importing makes a million lasting objects, which the collector would scan over and over.
        module = import_module(f"lit_moe.cli.{COMMANDS[command][0]}")
        if own_process:
            gc.freeze()
            gc.enable()
            if "triton" in sys.modules:  # It would report frozen objects as leaks. Collecting them takes a second.
                atexit.register(gc.unfreeze)
        getattr(module, command)(rest)
    except BrokenPipeError:
        sys.exit(141)
    except (UserError, OSError) as error:
        print(f"lit-moe: error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def usage() -> str:
    """Return the list of commands."""
    lines = [f"  {name:<10}{purpose}" for name, (_, purpose) in COMMANDS.items()]
    return "\n".join(["usage: lit-moe COMMAND [OPTIONS]", "", *lines, "", "lit-moe COMMAND --help lists its options."])
