"""`lit-moe generate` and `lit-moe download`."""

import sys

from lit_moe import data
from lit_moe.cli.parser import Parser
from lit_moe.errors import UserError
from lit_moe.models import LanguageModel, load
from lit_moe.terminal import printable


def load_language_model(path: str) -> LanguageModel:
    """Load a checkpoint that can read and write text."""
    model = load(path)
    if not isinstance(model, LanguageModel):
        raise UserError(f"{path} holds a {model.kind}, which is not a language model.")
    return model


def generate(args: list[str]) -> None:
    """Print one sample as it is made, or several when they are done."""
    parser = Parser("generate")
    parser.add_argument("--ckpt_path", required=True, help="The checkpoint.")
    parser.add_argument("--prompt", default="", help="The text to continue.")
    parser.add_argument("--max_new_tokens", type=int, default=300, help="Tokens to add (default: 300).")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8).")
    parser.add_argument("--top_k", type=int, help="Choose among this many likeliest tokens.")
    parser.add_argument("--top_p", type=float, help="Choose among the likeliest tokens that add up to this.")
    parser.add_argument("--seed", type=int, help="Makes the output repeatable.")
    parser.add_argument("--n_samples", type=int, default=1, help="Samples to make at once (default: 1).")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"], help="Where to run (default: cpu).")
    options = vars(parser.parse_args(args))
    model = load_language_model(options.pop("ckpt_path"))
    device, n_samples = options.pop("device"), options.pop("n_samples")
    options["compiled"] = options["max_new_tokens"] >= 500  # Below that, loading the loops costs more than they save.
    try:
        model.to(device)
    except (AssertionError, RuntimeError) as error:
        raise UserError(f"This machine has no {device} device: use --device cpu.") from error

    if n_samples != 1:
        print(printable("\n\n---\n\n".join(model.generate(**options, n_samples=n_samples))))
        return
    pieces = model.stream(**options)
    sys.stdout.write(printable(options["prompt"]))
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


def download(args: list[str]) -> None:
    """Fetch the corpus and say where it is."""
    Parser("download").parse_args(args)
    print(data.download())
