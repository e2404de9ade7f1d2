"""Run the benchmarks, and write their tables and plots into the docs. Run nothing else meanwhile."""

import argparse
import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import corpus, generation, overhead, parallel, presets, rule, switch, tables, training
from lit_moe.cli.allocator import keep_freed_memory

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def sections(device: str) -> dict[str, Callable[[], Any]]:
    """Return the benchmarks that `make bench` runs on this device, by name."""
    anywhere = {
        "rule": lambda: list(rule.rows(device)),
        "steps": lambda: list(training.steps(device)),
        "switch": lambda: list(switch.rows(device)),
        "generation": lambda: list(generation.rows(device)),
    }
    dtype = switch.DTYPES[training.default_precision("cpu")]
    on_cpu = {
        "sprint": lambda: list(training.sprint()),
        "parallel": lambda: list(parallel.rows()),
        "expert_memory": parallel.memory,
        "options": lambda: list(switch.options(dtype)),
        "length": lambda: list(rule.growth()),
        "experts": lambda: list(switch.growth(dtype)),
        "callbacks": overhead.callbacks,
        "start_up": overhead.start_up,
        "corpus": lambda: corpus.measure(1000),
    }
    return anywhere | (on_cpu if device == "cpu" else {})


def hardware(device: str) -> str:
    """Describe the machine."""
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    features = f"{torch.backends.cpu.get_cpu_capability()}, native {training.default_precision('cpu')}"
    return f"{torch.get_num_threads()} cores of {name} ({features}), {platform.system()}, torch {torch.__version__}"


def main() -> None:
    """Measure the named sections, keep the saved results of the others, and redraw the docs."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Some of {', '.join(sections('cpu'))}; or presets, or record.")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    available = sections(args.device) | {
        "presets": lambda: list(presets.compare()),
        "record": lambda: list(presets.record()),
    }
    if unknown := set(args.names) - set(available):
        parser.error(f"no benchmark is called {', '.join(unknown)}")

    keep_freed_memory()  # As `lit-moe` does. Peers in this process gain from it too.
    path = RESULTS / f"{args.device}.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if results.get("hardware") != hardware(args.device):  # Figures from two machines must not share a table.
        results = {"hardware": hardware(args.device)}
    for name in args.names or sections(args.device):
        print(f"{name} ...", flush=True)
        torch.manual_seed(0)
        results[name] = available[name]()
        path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(tables.publish(results, path.with_suffix(".md")))


if __name__ == "__main__":
    main()
