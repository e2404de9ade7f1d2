"""One page about one run or several, which needs no network."""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import jinja2

from lit_moe.analysis import losses, memory, routing
from lit_moe.analysis.plots import Analysis
from lit_moe.analysis.probe import Probe
from lit_moe.analysis.runs import Run, compare, curves, load_history, names_of, saturation
from lit_moe.analysis.view import RouterView, template
from lit_moe.errors import UserError
from lit_moe.models import LanguageModel, load
from lit_moe.terminal import printable

# Removing each expert takes a pass of the probe. The passes share this many tokens, and this many is the most.
ABLATION_TOKENS, MAX_ABLATIONS = 2**16, 256


@dataclass
class Section:
    """What the page says of one run. `notes` say what is left out, and why."""

    name: str
    run: Run
    analyses: list[Analysis] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    view: str = ""

    @contextmanager
    def attempt(self, advice: str = "") -> Iterator[None]:
        """Turn a refusal into a note."""
        try:
            yield
        except UserError as error:
            self.notes.append(str(error).partition("\n")[0] + advice)

    def add(self, *analyses: Callable[[], Analysis]) -> None:
        """Add each analysis that can be made."""
        for analysis in analyses:
            with self.attempt():
                self.analyses.append(analysis())

    def fill(self, corpus: str | None) -> None:
        """Add all that fits the run's model."""
        model = probe = None
        if any(column.startswith("router/") for column in self.run.metrics):
            self.add(partial(load_history, self.run), partial(saturation, self.run))
        with self.attempt(" The samples and the analyses of its model are left out."):
            model = load(self.run.checkpoint)
        if not isinstance(model, LanguageModel) or model.tokenizer is None:
            return
        self.samples = model.generate(max_new_tokens=240, seed=0, n_samples=2)
        if corpus:
            probe = self.run.probe(corpus=corpus)
        else:
            with self.attempt(" So the analyses of text are left out, or use a sample. Name other text with --corpus."):
                probe = self.run.probe()
        text = probe.tokens if probe else self.samples[0]
        if model.arch.n_experts:
            with self.attempt():
                self.view = RouterView(model, text[:160]).html()
            if probe:
                self._add_routing(probe)
        if model.arch.mixer == "fast_weights":
            self.add(
                partial(memory.write_strength, model, text[:48]),
                partial(memory.state_norm, model, text[:256]),
                partial(memory.implicit_attention, model, text[:24], model.arch.n_layers - 1),
            )
        self.add(*[partial(losses.loss_by_position, probe)] if probe else [], partial(losses.cost, model))

    def _add_routing(self, probe: Probe) -> None:
        def smaller(n_tokens: int) -> Probe:
            return Probe(probe.model, probe.tokens, min(n_tokens, probe.inputs.numel()), probe.batch_size)

        usage: list[Any] = [routing.dead_experts, routing.route_probabilities, routing.specialisation]
        usage += [routing.repetition, routing.traffic, losses.drops_by_position]
        self.add(*(partial(analysis, probe) for analysis in usage), partial(losses.capacity_loss, smaller(4096)))
        passes = len(probe.model.arch.expert_layers) * probe.model.arch.n_experts
        if passes > MAX_ABLATIONS:
            self.notes.append(f"Removing each of {passes:,} experts is left to lit_moe.analysis.ablation: it is slow.")
        else:
            self.add(partial(losses.ablation, smaller(max(ABLATION_TOKENS // passes, 512))))


def report(runs: Sequence[Run], corpus: str | None = None, brief: bool = False) -> str:
    """Return the page. `corpus` stands in for each run's validation text, and `brief` leaves the models unopened."""
    sections, plots = [Section(name, run) for name, run in zip(names_of(runs), runs, strict=True)], []
    for section in () if brief else sections:
        section.fill(corpus)
    for metric, against in product(("val/loss", "train/loss"), ("step", "seconds")):
        with suppress(UserError):
            plots.append(curves(runs, metric, against))
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"svg": lambda plot: base64.b64encode(plot.image("svg")).decode(), "cell": _cell}
    return pages.from_string(template("report.html")).render(sections=sections, curves=plots, summary=compare(runs))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.5g}"
    return printable(str(value))
