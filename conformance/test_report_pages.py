"""The HTML reports, in a browser: on a desk and on a phone, in light and in dark."""

import contextlib
import shutil

import pytest

from programs import PROSE

LEAST_TEXT_PIXELS = 11
# The size at which each visible text of a plot is drawn, and whether it is within the plot.
PLOT_TEXTS = """[...document.querySelectorAll("svg text")].filter(t => t.getBoundingClientRect().width).map(t => {
    const own = t.getBoundingClientRect(), plot = t.ownerSVGElement.getBoundingClientRect();
    const scale = plot.width / t.ownerSVGElement.viewBox.baseVal.width;
    return [parseFloat(getComputedStyle(t).fontSize) * scale, own.left >= plot.left - 1 && own.right <= plot.right + 1];
})"""
OVERFLOWS = """[document.documentElement, ...document.querySelectorAll(".scrolls:not(:has(.map))")]
    .filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText.slice(0, 80))"""


@pytest.fixture(scope="module")
def pages(browser, zq, tiny, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("pages"), tiny("llama")
    files = [folder / "old/model.gguf", folder / "new/model.gguf"]
    for path, mix in zip(files, ("Q4_0", "Q8_0"), strict=True):
        path.parent.mkdir()
        zq.quantize(model, mix, path)
    text = ["-f", PROSE, "--ctx", 32]
    detail = ["--chunks", 4, "--by-layer", "--by-position", "--worst", 3]
    zq("eval", *files, model, "--base", model, *text, *detail, "--report", folder / "eval.html")
    zq("bench", files[0], "-p", 8, "-n", 4, "-r", 2, "--report", folder / "bench.html")
    measured = zq("eval", files[1], "--base", model, *text, "--chunks", 4)
    ladder = ["--types", "Q8_0,Q4_0", "--method", "rtn", "--chunks", 1, "--eval-chunks", 4, *text]
    gate = ["--max-kld", 5 * measured["kld_mean"], "--rival", shutil.copy(files[0], folder / "theirs.gguf")]
    with contextlib.suppress(RuntimeError):  # Q4_0 fails the gate
        zq("release", model, "-o", folder / "out", *ladder, *gate, "--report", folder / "release.html")
    return folder


@pytest.mark.parametrize("name", ["eval", "release", "bench"])
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_a_page_fits_and_is_legible(browser, pages, name, width, scheme):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.goto((pages / f"{name}.html").as_uri())
    assert page.evaluate(OVERFLOWS) == []
    assert all(size >= LEAST_TEXT_PIXELS and inside for size, inside in page.evaluate(PLOT_TEXTS))
    is_white = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert is_white == (scheme == "light")


def test_the_pages_say_what_a_reader_came_for(browser, pages):
    page = browser.new_page()
    page.goto((pages / "release.html").as_uri())
    ship, verdict = page.locator(".headline").all_inner_texts()
    assert ship.startswith("Ship Q8_0: ")
    assert f"{next((pages / 'out').glob('*Q8_0.gguf')).stat().st_size / 1e6:.1f} MB" in ship
    assert verdict == "Verdict: fail"
    assert page.locator('[data-name="verdict"]').all_inner_texts() == ["pass", "fail"]

    page.goto((pages / "eval.html").as_uri())
    labels = page.locator("svg.wide .label").all_text_contents()
    assert labels[:2] == ["old/model", "new/model"]
    assert len(labels) == 3, "the base itself has a KLD of 0"
    assert page.locator("tr.bad", has_text="(worst)").count() == 2
    assert len(set(page.locator(".legend").all_inner_texts())) == 1
