"""The pages, most of them in a real browser."""

import re
import shutil

import pytest

from lit_moe import analysis
from lit_moe.analysis.view import load_map
from lit_moe.cli import main

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, "--disable-sync", "--no-first-run"])


@pytest.fixture
def page(browser):
    """A tab that must see no error and ask the network for nothing."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture(scope="module")
def report(hybrid_run, dense_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new folder" / "report.html"
    main(["report", str(hybrid_run), str(dense_run), "--output", str(path)])
    return path


def test_a_report_has_the_analyses_that_fit_each_model(report):
    parts = report.read_text(encoding="utf-8").split("<h2 id=")
    curves, hybrid, dense = (re.findall(r'<img alt="(.*?)"', part) for part in parts)
    assert curves == [f"{stage}/loss by {axis}" for stage in ("val", "train") for axis in ("step", "second")]
    assert dense == ["Loss past the training window", "Parameters and FLOPs"]
    assert len(hybrid) == 15
    assert {"Router saturation", "Loss without each expert", "Write strength"} <= set(hybrid)


@pytest.mark.browser
def test_a_report_draws_everything_offline(page, report):
    page.goto(report.as_uri())
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.frame_locator("iframe").locator("section").count() == 2


@pytest.mark.browser
@pytest.mark.parametrize("n_experts", [2, 64])
def test_the_controls_show_which_tokens_drop_or_move(page, make_model, text, n_experts):
    model, words = make_model(n_experts=n_experts), text[:90]
    page.set_content(analysis.RouterView(model, words).html())
    for factor, policy in [(0.5, "drop"), (0.75, "reroute")]:
        page.select_option("#policy", policy)
        page.fill("#factor", str(analysis.view.FACTORS.index(factor)))
        table = analysis.RouterView(model, words, factor, policy).table
        assert page.locator("section .token b").all_inner_texts() == [
            str(e).replace("-1", "×") for e in table["expert"]
        ]
        assert page.locator("section .dropped").count() == (table["expert"] < 0).sum()
    moved = table.query("expert >= 0 and overflow").iloc[0]
    page.locator("section .moved").first.hover()
    assert f"moved to expert {moved['expert']}, slot {moved['slot']}" in page.inner_text("#detail")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.browser
def test_markup_in_the_text_stays_text(page, hybrid_run, nasty, tmp_path):
    checkpoint, path = hybrid_run / "checkpoints" / "best.ckpt", tmp_path / "view.html"
    main(["route", "--ckpt_path", str(checkpoint), "--text", nasty, "--html", str(path)])
    page.goto(path.as_uri())
    shown = page.locator("section").first.locator(".token > span").all_inner_texts()
    assert "".join(shown) == '</script><img·src=x·onerror="window.owned=1">\\x1b[2J\\u202e$x^$·&·中文¶'


@pytest.mark.browser
def test_markup_in_a_single_token_stays_text(page, make_model):
    view = analysis.RouterView(make_model(), "a")
    view.labels = ['<!--<script></script><img src=x onerror="alert(1)">']
    page.set_content(view._repr_html_())
    assert page.frame_locator("iframe").locator("section .token > span").first.inner_text() == view.labels[0]


@pytest.mark.browser
def test_the_load_map_has_a_cell_for_each_expert(page):
    page.set_content(load_map([1, 3], [[0.25, 0.75], [1.0, 0.0]]))
    assert page.locator("td").all_inner_texts() == ["25.0%", "75.0%", "100.0%", "0.0%"]
    assert page.locator("td").last.get_attribute("title") == "layer 3, expert 1: 0.0%"
