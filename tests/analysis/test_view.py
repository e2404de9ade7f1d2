import json
import re
import subprocess
import sys

import pytest

from lit_moe import analysis
from lit_moe.cli import main
from lit_moe.errors import UserError
from lit_moe.ops import route

WORDS = "the quick brown fox jumps"


@pytest.fixture
def command(hybrid_run):
    return ["route", "--ckpt_path", str(hybrid_run / "checkpoints" / "best.ckpt")]


@pytest.mark.parametrize("overflow", ["drop", "reroute"])
def test_the_first_layer_is_routed_as_a_model_with_that_capacity_would(make_model, overflow):
    settings = {"top_k": 2, "bias_rate": 0.1}
    model, capped = make_model(**settings), make_model(**settings, eval_capacity_factor=0.6, overflow=overflow)
    model.net.switches[0].bias[1] = 0.2
    capped.load_state_dict(model.state_dict())
    table = analysis.RouterView(model, WORDS, 0.6, overflow).table.query("layer == 0")
    routing = capped(model.tokenizer.encode(WORDS)[None]).routings[0]
    for name in ("choice", "expert", "slot", "overflow"):
        assert table[name].tolist() == getattr(routing, name).flatten().tolist()
    assert table["overflow"].any()


def test_every_routing_in_the_page_is_the_routers(make_model):
    model = make_model()
    page = analysis.RouterView(model, WORDS, capacity_factor=1.1).html()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    probs = model(model.tokenizer.encode(WORDS)[None]).routings[1].probs
    assert (data["factors"][data["factor"]], [*data["grid"]]) == (1.1, ["none", "drop", "reroute", "pad"])
    for policy, by_factor in data["grid"].items():
        for factor, layers in zip(data["factors"], by_factor, strict=True):
            assert layers[1]["slot"] == route(probs, factor, policy).slot.flatten().tolist()


def test_the_terminal_marks_what_became_of_each_token(make_model):
    model = make_model(n_experts=2, bias_rate=0.1)
    model.net.switches[0].bias[1] = 5
    for overflow, experts, slots in [
        ("none", "1 1 1! 1!", "0 1 2 3"),
        ("drop", "1 1 1x 1x", "0 1 - -"),
        ("reroute", "1 1 1>0 1>0", "0 1 0 1"),
    ]:
        lines = {
            " ".join(line.split()) for line in analysis.RouterView(model, "a do", 1, overflow).text(layer=0).split("\n")
        }
        assert {"token a · d o", f"expert {experts}", f"slot {slots}"} <= lines


def test_a_view_leaves_a_training_model_in_training(make_model):
    analysis.RouterView(model := make_model().train(), WORDS)
    assert model.net.training


@pytest.mark.parametrize(("tty", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)])
def test_only_a_terminal_gets_colour_and_none_gets_the_texts_escapes(
    command, nasty, capsys, monkeypatch, tty, no_color, coloured
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: tty)
    for name, value in {"NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    main([*command, "--text", nasty])
    plain, colours = re.subn(r"\x1b\[[0-9;]+m", "", capsys.readouterr().out)
    assert bool(colours) == coloured
    assert "\\x1b" in plain
    assert not {"\x1b", "\u202e"} & set(plain)
    assert max(map(len, plain.split("\n"))) <= 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", ""], "empty"),
        (["--text", "a" * 2001], "up to 2,000"),
        (["--text", "é"], "U+00E9"),
        (["--text", "a", "--capacity_factor", "0"], "capacity_factor"),
        (["--text", "a", "--overflow", "spill"], "--overflow"),
        (["--text", "a", "--layer", "2"], "layer must be one of 0, 1"),
        (["--text", "a", "--html", "best.ckpt"], "ends in .html"),
    ],
)
def test_a_mistake_is_named(command, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main([*command, *flags])
    assert message in capsys.readouterr().err


def test_a_dense_model_has_no_view(make_model):
    with pytest.raises(UserError, match="no experts"):
        analysis.RouterView(make_model(n_experts=0), WORDS)


def test_the_callbacks_and_the_view_import_neither_pandas_nor_the_plots():
    code = "import sys, lit_moe.callbacks, lit_moe.analysis.view; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lit_moe.analysis.view" in modules
    assert not {"pandas", "lit_moe.analysis.plots"} & set(modules)
