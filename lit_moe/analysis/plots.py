"""What an analysis returns, and the three kinds of plot. Figures are made without pyplot, so they need no display."""

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which stay apart under every common colour blindness.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999"]
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.labelsize": 9,
    "figure.titlesize": 11,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A dollar sign in a token or a run's name is text.
}
AXES = {
    "step": "optimizer step",
    "seconds": "seconds of training",
    "share": "share of tokens",
    "loss": "loss (nats per token)",
    "probability": "probability of the first choice",
    "dropped": "share dropped",
    "loss_increase": "rise in loss (nats)",
    "agreement": "share routed as at the end",
    "source": "from device",
    "target": "to device",
    "beta": "write strength β",
    "norm": "norm of the fast weights",
    "query": "token that reads",
    "key": "token that was written",
}


@dataclass(repr=False)
class Analysis:
    """A `table`, and a plot over it. A notebook shows the plot."""

    title: str
    caption: str
    table: pd.DataFrame
    draw: Callable[[Figure, pd.DataFrame], object]

    def plot(self) -> Figure:
        """Return a new figure."""
        with _styled():
            figure = Figure(figsize=(6.4, 3.2), layout="constrained")
            self.draw(figure, self.table)
            figure.suptitle(self.title, x=0.01, ha="left", weight="bold")
        return figure

    def image(self, format: str = "png") -> bytes:
        """Return the plot as the contents of a file."""
        with _styled():
            self.plot().savefig(file := io.BytesIO(), format=format, dpi=100)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.image()

    def __repr__(self) -> str:
        return f"{self.title}. {self.caption}"


@contextmanager
def _styled() -> Iterator[None]:
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # Browsers have the font.
        yield


def tidy(index: Mapping[str, Iterable[Any]], **columns: Any) -> pd.DataFrame:
    """Return a table with a row for each entry of `columns`, arrays whose axes `index` names and labels."""
    rows = pd.MultiIndex.from_product([list(values) for values in index.values()], names=list(index))
    return pd.DataFrame({name: np.asarray(values).ravel() for name, values in columns.items()}, rows).reset_index()


def _label(column: str) -> str:
    return AXES.get(column, column.replace("_", " "))


def _panels(figure: Figure, table: pd.DataFrame, x: str, y: str, panel: str | None, wide: bool = False) -> list[Any]:
    """Return an axes and its rows for each value of `panel`, and label the figure."""
    groups = list(table.groupby(panel, sort=False)) if panel else [(None, table)]
    columns = 1 if wide else min(len(groups), 2 if len(groups) <= 4 or y == "query" else 3)
    rows = -(-len(groups) // columns)
    height = 2.5 if y == "query" else 0.9 if wide and table[y].nunique() <= 8 else 1.3
    figure.set_figheight(max(3.2, 1 + height * rows))
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for index in range(len(groups), len(grid)):
        grid[index].remove()
        grid[index - columns].tick_params(labelbottom=True)
    for axes, (name, _) in zip(grid, groups, strict=False):
        axes.set(title=f"{panel} {name}") if panel else axes.set(xlabel=_label(x), ylabel=_label(y))
    if panel:
        figure.supxlabel(_label(x))
        figure.supylabel(_label(y))
    return [(axes, part) for axes, (_, part) in zip(grid, groups, strict=False)]


def lines(
    x: str, y: str, by: str, panel: str | None = None, level: Any = None, drawstyle: str = "default", **settings: Any
) -> Callable[..., None]:
    """Plot `y` against `x`, a line for each value of `by`. `level` is a reference line's name and height."""

    def draw(figure: Figure, table: pd.DataFrame) -> None:
        names = list(table[by].unique())
        colours = COLOURS if len(names) <= 8 else mpl.colormaps["viridis"](np.linspace(0, 0.95, len(names)))
        legend = {}
        for axes, part in _panels(figure, table, x, y, panel):
            for name, rows in part.groupby(by, sort=False):
                style = {"color": colours[names.index(name)], "marker": "o" if len(rows) < 20 else "", "ms": 3}
                label = name if isinstance(name, str) else f"{by} {name}"
                (legend[label],) = axes.plot(rows[x], rows[y], linewidth=1.3, drawstyle=drawstyle, **style)
            if level:
                legend[level[0]] = axes.axhline(level[1], color="0.4", linestyle=":", linewidth=1)
            axes.grid(alpha=0.2)
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=table[x].dtype.kind == "i", steps=[1, 2, 5, 10]))
        axes.set(**settings)
        if panel or max(map(len, legend)) < 16:
            figure.legend(legend.values(), legend, loc="outside right center", ncols=1 + len(legend) // 15)
        else:
            axes.legend(legend.values(), legend)

    return draw


def heat(
    x: str, y: str, value: str, panel: str | None = None, tokens: list[str] | None = None, **scale: Any
) -> Callable[..., None]:
    """Plot `value` over a grid. `tokens` label the positions along `x`, and `scale` goes to `imshow`."""

    def draw(figure: Figure, table: pd.DataFrame) -> None:
        low, high = min(0, table[value].min()), table[value].abs().max()
        # Values of both signs get two hues, with white at zero.
        signed = {"cmap": "RdBu_r", "vmin": -high} if low < 0 else {"cmap": "Blues", "vmin": 0}
        panels = _panels(figure, table, x, y, panel, wide=bool(tokens) and y != "query")
        for axes, part in panels:
            grid = part.pivot(index=y, columns=x, values=value)
            image = axes.imshow(grid, aspect="auto", interpolation="none", **signed | {"vmax": high or 1} | scale)
            _ticks(axes.xaxis, grid.columns, 3 if panel else 16, tokens)
            _ticks(axes.yaxis, grid.index, 4 if panel else 16, tokens if y == "query" else None)
            axes.spines[:].set(visible=True, color="0.8")
            if not panel and grid.shape[0] <= 12 and grid.shape[1] <= 8:
                for (row, column), number in np.ndenumerate(grid):
                    dark = sum(image.to_rgba(number)[:3]) < 1.5
                    axes.text(column, row, f"{number:.3f}", ha="center", va="center", color="w" if dark else "k")
        shrink = min(1, 3.6 / figure.get_figheight())
        figure.colorbar(image, ax=[axes for axes, _ in panels], label=_label(value), aspect=30, shrink=shrink)

    return draw


def _ticks(axis: Any, values: pd.Index, most: int, tokens: list[str] | None) -> None:
    """Label every token, if they fit; otherwise at most about `most` of the values."""
    if tokens and len(tokens) <= 48:
        upright = axis.axis_name == "x" and max(map(len, tokens)) > 2
        axis.set_ticks(range(len(tokens)), tokens)
        axis.set_tick_params(labelsize=7, labelrotation=90 * upright, label1On=True)
    else:
        step = 2 ** max(0, round(np.log2(len(values) / most)))
        axis.set_ticks(range(0, len(values), step), map(str, values[::step]))
    axis.set_tick_params(length=0)


def bars(x: str, columns: list[str], label: str) -> Callable[..., None]:
    """Plot `columns` side by side for each row."""

    def draw(figure: Figure, table: pd.DataFrame) -> None:
        axes, places, width = figure.subplots(), np.arange(len(table)), 0.8 / len(columns)
        for index, column in enumerate(columns):
            axes.bar(places - 0.4 + (index + 0.5) * width, table[column], width, color=COLOURS[index], label=column)
        axes.set(xticks=places, xticklabels=table[x], xlabel=_label(x), ylabel=label)
        figure.legend(loc="outside right center")

    return draw
