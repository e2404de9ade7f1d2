"""The router view and the load map. They are text and HTML alone, so that training can afford to log them."""

import html
import json
import textwrap
from collections.abc import Sequence
from importlib.resources import files
from typing import Any
from unicodedata import combining, east_asian_width

from lit_moe.analysis.probe import encode, infer, labels, require_experts
from lit_moe.errors import check_choice
from lit_moe.models import LanguageModel
from lit_moe.ops import Routing, route
from lit_moe.ops.routing import OVERFLOW_POLICIES
lazy from lit_moe.analysis.plots import tidy

MAX_CHARACTERS = 2000
FACTORS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0)
# Paul Tol's light scheme: safe for the colour-blind, and made to stand behind black text. It repeats past 8 experts.
COLOURS = ("#77AADD", "#EE8866", "#EEDD88", "#44BB99", "#FFAABB", "#99DDFF", "#BBCC33", "#DDDDDD")
NOTE = (
    "The text is one batch, and slots go by position. The scores are those of one evaluation pass: each layer is "
    "routed again from its own, so later layers do not see what an earlier one drops or moves here."
)


def template(name: str) -> str:
    """Return one of the package's pages."""
    return (files("lit_moe.analysis") / "templates" / name).read_text(encoding="utf-8")


def _page(name: str, **data: Any) -> str:
    # With no "<" in it, nothing in the data can end its script element.
    return template(name).replace("{{ data }}", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


class RouterView:
    """Where each token of a text goes in each layer. A notebook shows it inline.

    Args:
        model: A language model with experts.
        text: A string of up to 2,000 characters, or an array of as many token ids.
        capacity_factor: By default, the model's in training.
        overflow: none, drop, reroute or pad; by default, the model's in training.
    """

    def __init__(
        self, model: LanguageModel, text: Any, capacity_factor: float | None = None, overflow: str | None = None
    ) -> None:
        require_experts(model)
        tokens = encode(model, text, MAX_CHARACTERS)
        self.capacity_factor = model.arch.capacity_factor if capacity_factor is None else capacity_factor
        self.overflow, self.labels = overflow or model.arch.overflow, labels(model, tokens)
        self._switches = model.net.switches
        self._probs = {layer: routing.probs for layer, routing in infer(model, tokens[None]).routings.items()}
        self.routings = self._route(self.capacity_factor, self.overflow)

    def _route(self, factor: float, overflow: str) -> dict[int, Routing]:
        switches = self._switches.items()
        return {layer: route(self._probs[layer], factor, overflow, s.top_k, s.bias) for layer, s in switches}

    @property
    def table(self) -> Any:
        """A pandas row for each layer, token and rank of choice; `score` is the choice's probability."""
        routings = self.routings.values()
        columns = {"score": [routing.probs.gather(1, routing.choice).tolist() for routing in routings]}
        for name in ("choice", "expert", "slot", "overflow"):
            columns[name] = [getattr(routing, name).tolist() for routing in routings]
        ranks = range(len(columns["score"][0][0]))
        table = tidy({"layer": self.routings, "position": range(len(self.labels)), "rank": ranks}, **columns)
        return table.assign(text=[self.labels[position] for position in table["position"]])

    def html(self, policies: Sequence[str] = OVERFLOW_POLICIES) -> str:
        """Return a self-contained page that holds the routing under these policies at several capacities."""

        def outcome(routing: Routing) -> dict[str, Any]:
            fields = {name: getattr(routing, name).long().flatten().tolist() for name in ("expert", "slot", "overflow")}
            return fields | {"capacity": routing.capacity, "padding": int(routing.padding)}

        factors, policies = sorted({*FACTORS, self.capacity_factor}), [*dict.fromkeys([*policies, self.overflow])]
        layers = [
            {"index": layer, "choice": r.choice.tolist(), "scores": (r.probs * 1000).round().long().tolist()}
            for layer, r in self.routings.items()
        ]
        grid = {policy: [[*map(outcome, self._route(f, policy).values())] for f in factors] for policy in policies}
        start = {"factor": factors.index(self.capacity_factor), "policy": self.overflow, "factors": factors}
        return _page("router.html", tokens=self.labels, layers=layers, grid=grid, colours=COLOURS, note=NOTE, **start)

    def text(self, width: int = 100, colour: bool = False, layer: int | None = None) -> str:
        """Return the view of every layer, or of one, for a terminal of this width."""
        if layer is not None:
            check_choice("layer", layer, self.routings)
        lines = [f"Capacity factor {self.capacity_factor:g}, overflow {self.overflow}."]
        lines += ["If expert 2 is full: 2! is kept, 2>0 moves to expert 0, 2x is dropped."]
        for index, routing in self.routings.items():
            if layer in (None, index):
                counts = f"{routing.overflow.sum()} over capacity, {(routing.expert < 0).sum()} dropped"
                lines += ["", f"layer {index}: {routing.capacity} slots an expert, {counts}"]
                lines += _columns(self.labels, routing, width, colour)
        return "\n".join([*lines, "", textwrap.fill(NOTE, max(width, 20))])

    def _repr_html_(self) -> str:
        page = html.escape(self.html())
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:600px;border:0" srcdoc="{page}"></iframe>'

    __repr__ = text


def _columns(names: list[str], routing: Routing, width: int, colour: bool) -> list[str]:
    """Lay one layer out with a column for each token, wrapped to `width`."""
    heads = ["token", *["expert", "score", "slot"] * routing.choice.shape[1]]
    blocks, used = [], width
    fields = (routing.choice, routing.expert, routing.probs.gather(1, routing.choice), routing.slot, routing.overflow)
    for name, *token in zip(names, *(field.tolist() for field in fields), strict=True):
        cells = [name]
        for choice, expert, score, slot, full in zip(*token, strict=True):
            mark = "x" if expert < 0 else f">{expert}" if expert != choice else "!" * full
            cells += [f"{choice}{mark}", f"{score:.2f}".removeprefix("0")[:3], "-" if slot < 0 else str(slot)]
        size = max(map(_width, cells)) + 1
        cells = [" " * (size - _width(cell)) + cell for cell in cells]
        if colour and (expert := token[1][0]) >= 0:
            red, green, blue = (round(part / 51) for part in bytes.fromhex(COLOURS[expert % len(COLOURS)][1:]))
            cells[:2] = [f"\x1b[38;5;16;48;5;{16 + 36 * red + 6 * green + blue}m{cell}\x1b[0m" for cell in cells[:2]]
        if (used := used + size) > width:
            blocks.append([head.ljust(6) for head in heads])
            used = 6 + size
        blocks[-1] = [line + cell for line, cell in zip(blocks[-1], cells, strict=True)]
    return [line for block in blocks for line in ("", *block)][1:]


def _width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def load_map(layers: Sequence[int], shares: Sequence[Sequence[float]]) -> str:
    """Return a page with a heat map of each expert's share of first choices, `[layers, experts]`."""
    return _page("load_map.html", layers=list(layers), shares=[[round(share, 5) for share in row] for row in shares])
