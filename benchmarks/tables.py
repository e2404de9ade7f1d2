"""Turning the measured results into the page and the plots that the docs show."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

RACES = ("steps", "sprint", "rule", "switch", "generation", "parallel")
BLUE, ORANGE = "#0072b2", "#e69f00"


def table(title: str, header: str, rows: Iterable[Iterable[object]]) -> str:
    """Return a titled Markdown table; `header` has its columns between bars."""
    lines = [header, "|".join(["---"] * (header.count("|") + 1)), *(" | ".join(map(str, row)) for row in rows)]
    return f"## {title}\n\n" + "".join(f"| {line} |\n" for line in lines)


def duration(seconds: float) -> str:
    """Write a time with three figures."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.0f} {unit}" if seconds * scale >= 100 else f"{seconds * scale:.3g} {unit}"


def ratio(row: dict[str, Any]) -> float:
    """Return how many times faster than the peer we are."""
    return row["peer_seconds"] / row["our_seconds"]


def verdict(row: dict[str, Any]) -> str:
    """Return a row's target, marked if it was missed."""
    return "" if not row["target"] else f"{row['target']:g}×" + (" **missed**" if ratio(row) < row["target"] else "")


def parts(results: dict[str, Any]) -> Iterator[str]:
    """Yield a table for each thing that has been measured."""
    races = [row for name in RACES for row in results.get(name, [])]
    for precision in ("bfloat16", "float32"):
        rows = [
            (
                r["work"],
                r["peer"],
                duration(r["peer_seconds"]),
                duration(r["our_seconds"]),
                f"{ratio(r):.2f}×",
                verdict(r),
            )
            for r in races
            if r["precision"] == precision
        ]
        if rows:
            yield table(f"Speed in {precision}", "Work | Against | Theirs | Ours | Ratio | Target", rows)
    if rows := [r for r in races if "our_bytes" in r]:
        sizes = [
            (r["work"], r["precision"], f"{r['peer_bytes'] / 1e6:,.0f}", f"{r['our_bytes'] / 1e6:,.0f}") for r in rows
        ]
        yield table("Peak memory of the whole process", "Work | Our precision | labml, MB | Ours, MB", sizes)
    for r in (r for r in races if "our_losses" in r):
        losses = [
            ("nanoGPT's CPU recipe", f"{r['peer_loss']:.3f}"),
            ("`sprint`, seeds 0–4", ", ".join(f"{x:.3f}" for x in r["our_losses"])),
        ]
        yield table("The sprint's losses", "Run | Validation loss", losses)
    columns = "Steps | Training | Whole command | Parameters | Active | Loss"
    for name, title, key in [("presets", "The presets", "equal"), ("record", "The record", "seed")]:
        if name in results:
            yield table(title, f"{key.title()} | Preset | {columns}", (trained(r, key) for r in results[name]))
    if options := results.get("options"):
        cost = {(r["option"], r["tokens"]): r["seconds"] for r in options}
        rows = [
            (name, *(f"{duration(cost[name, n])} ({cost[name, n] / cost['drop', n]:.2f}×)" for n in (2_000, 100_000)))
            for name in dict.fromkeys(r["option"] for r in options)
        ]
        yield table(
            "Switch options: time per routed token, beside `drop`", "Option | 2,000 tokens | 100,000 tokens", rows
        )
    if start := results.get("start_up"):
        yield table("Start-up", "Command | Whole time", ((name, duration(seconds)) for name, seconds in start.items()))
    if others := list(other_figures(results)):
        yield table("Other figures", "What | Measured | Target", others)


def trained(run: dict[str, Any], key: str) -> tuple[object, ...]:
    """Return the cells for one training run."""
    times = (duration(run[name]) for name in ("perf/train_seconds", "whole_seconds"))
    sizes = (f"{run[name]:,.0f}" for name in ("params/total", "params/active"))
    return run[key], f"`{run['preset']}`", f"{run['step']:,.0f}", *times, *sizes, f"{run['val/loss']:.4f}"


def other_figures(results: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the results that are one number each."""
    if r := results.get("callbacks"):
        yield "Default callbacks and logging, added to a step", f"{r['with'] / r['without'] - 1:.1%}", "3% at most"
    if r := results.get("expert_memory"):
        yield (
            "Weights and optimizer state of one of two ranks, 64 wide experts",
            f"{r['ratio']:.3f} of all",
            "0.6 at most",
        )
        resident = f"{r['rank_start_bytes'] / 1e6:,.0f} MB, against {r['process_start_bytes'] / 1e6:,.0f} MB alone"
        yield "Its resident memory before the first step", resident, ""
    if r := results.get("corpus"):
        yield f"Tokenizing {r['megabytes']:,.0f} MB by character", f"{r['megabytes_per_second']:.0f} MB/s", "50 MB/s"
        yield "The memory that it adds", f"{r['extra_memory_megabytes']:.0f} MB", "500 MB at most"
        yield "The second start", duration(r["second_start_seconds"]), ""


def speed_plot(results: dict[str, Any]) -> Figure:
    """Draw the training rows at our default precision, and the first of the rule and of generation."""
    rows = (
        [r for r in results["steps"] if r["target"]]
        + results["sprint"]
        + [results[k][0] for k in ("rule", "generation")]
    )
    rows.sort(key=ratio)
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    for precision, colour in [("bfloat16", BLUE), ("float32", ORANGE)]:
        if not (places := [i for i, r in enumerate(rows) if r["precision"] == precision]):
            continue
        bars = axes.barh(places, [ratio(rows[i]) for i in places], color=colour, label=f"ours in {precision}")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.set_yticks(range(len(rows)), [f"{r['work'].replace('`', '')}\nagainst {r['peer']}" for r in rows], fontsize=8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xlabel="Times as fast as the peer", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(results["hardware"], fontsize=8)
    return figure


def growth_plot(results: dict[str, Any]) -> Figure:
    """Draw time and memory against length, and time against the number of experts."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = [
        ("length", "Fast weights, 8 heads of 64", "Time, ms", {"ours": "seconds"}, 1e3),
        ("length", "Fast weights, 8 heads of 64", "Peak memory, MB", {"ours": "bytes"}, 1e-6),
        ("experts", "Switch layer, 8,192 tokens", "Time, ms", {"ours": "seconds", "Hugging Face": "peer_seconds"}, 1e3),
    ]
    for axes, (name, title, unit, lines, scale) in zip(figure.subplots(1, 3), panels, strict=True):
        x = [row[name] for row in results[name]]
        for (label, key), colour in zip(lines.items(), (BLUE, ORANGE), strict=False):
            axes.loglog(x, y := [row[key] * scale for row in results[name]], "o-", color=colour, label=label)
        if name == "length":
            axes.loglog(x, [y[0] * length / x[0] for length in x], ":", color="grey", label="linear")
        axes.set(title=title, xlabel=name.title(), ylabel=unit, xticks=x)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
        axes.legend(frameon=False)
    return figure


def publish(results: dict[str, Any], page: Path) -> str:
    """Write the page, with its plots beside it, and return its text."""
    note = "`make bench` writes this page; [Performance](../performance.md) gives the method."
    blocks = [f"# Measured results\n\n{results['hardware']}.\n{note}\n", *parts(results)]
    for name, needs, draw in [
        ("speed", RACES[:3] + RACES[4:5], speed_plot),
        ("growth", ("length", "experts"), growth_plot),
    ]:
        if all(need in results for need in needs):
            draw(results).savefig(page.with_name(f"{name}.png"), dpi=110)
    if page.with_name("growth.png").exists() and "length" in results:
        blocks.append("## Growth\n\n![Time and memory against length, and time against experts](growth.png)\n")
    page.write_text(text := "\n".join(blocks), encoding="utf-8")
    return text
