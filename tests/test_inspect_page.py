"""The page of `foveate inspect`, in Chromium. `.ci/run` sets FOVEATE_REQUIRE_BROWSER, so these cannot skip there."""

import math
import os
import shutil

import pytest
from hf_models import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from foveate import analysis

MARKUP = ["<script>", "</script>", "<!--", "<img src=x>", "$x$", "$data", "[bold]", "&amp;", '"']
PROMPT = "".join(MARKUP) + "中文\n"


def lacking(what):
    (pytest.fail if os.environ.get("FOVEATE_REQUIRE_BROWSER") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        lacking("chromium on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ModuleNotFoundError:
        lacking("playwright")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    # No name resolves, so the browser's own services reach nothing.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, chromium_sandbox=not is_root, args=flags)


@pytest.fixture
def page(browser):
    """It must raise no error, and ask for nothing but the file that it is sent to."""
    page, faults, requests = browser.new_page(viewport={"width": 1280, "height": 960}), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert (faults, requests) == ([], [page.url])
    page.close()


def inspected(text, model=None):
    """One token for each byte, so a Chinese character takes three."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(MARKUP)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    return analysis.inspect(model or build("llama", vocab_size=300), text, tokenizer=tokenizer)


def show(page, found, folder):
    found.save(folder / "page.html")
    page.goto((folder / "page.html").as_uri())
    page.wait_for_selector("#overview .chosen")


def readout(page, row, column, cells):
    side = page.locator("#map").bounding_box()["width"] / cells
    page.hover("#map", position={"x": (column + 0.5) * side, "y": (row + 0.5) * side})
    return page.inner_text("#readout")


def test_one_picks_a_layer_and_a_head(page, tmp_path):
    found, pictures = inspected(PROMPT), set()
    show(page, found, tmp_path)
    assert "not explanations" in page.inner_text("header") and page.is_hidden("#alarm")
    for pick, layer, head in [
        (lambda: page.select_option("#layer", "0"), 0, 0),
        (lambda: page.select_option("#head", "3"), 0, 3),
        (lambda: page.locator("#overview button").nth(6).click(), 1, 2),
        (lambda: page.keyboard.press("ArrowLeft"), 1, 1),
        (lambda: page.locator("#siblings button").nth(3).click(), 1, 3),
    ]:
        pick()
        weight = float(readout(page, 5, 2, 16).split()[0])
        # A byte holds the cube root, and the page prints two digits.
        assert weight == pytest.approx(float(found.maps[layer, head, 5, 2]), rel=0.05, abs=0.002)
        assert page.locator("dd").last.inner_text() == f"{found.measures['sink'][layer, head]:.1%}"
        pictures.add(page.locator("#map").evaluate("map => map.toDataURL()"))
    assert len(pictures) == 5
    page.select_option("#measure", "distance")
    assert page.locator("#range span").last.inner_text() == f"{found.measures['distance'].max():.1f}"


def test_tokens_stay_text(page, tmp_path):
    show(page, inspected(PROMPT), tmp_path)
    for place in ("#text", "#queries", "#keys"):
        assert page.locator(f"{place} span").all_text_contents() == [*MARKUP, *"中中中文文文↵"]
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_chinese_is_drawn_with_a_font_that_has_it(page, tmp_path):
    show(page, inspected(PROMPT), tmp_path)
    drawn = """(word, letter) => {
        const context = document.createElement("canvas").getContext("2d");
        context.font = getComputedStyle(word).font;
        context.fillText(letter ?? word.textContent, 10, 30);
        return context.canvas.toDataURL();
    }"""
    first, second = (page.locator("#text span").nth(index) for index in (-5, -2))
    box = first.evaluate(drawn, "\U0010fffd")  # no font has this one
    if first.evaluate(drawn, "一") == box:
        lacking("a Chinese font, such as fonts-wqy-microhei")
    assert len({first.evaluate(drawn), second.evaluate(drawn), box}) == 3


def test_a_pooled_page_with_a_layer_that_is_not_finite(page, tmp_path):
    model = build("llama", vocab_size=300)
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = math.inf
    show(page, inspected("中文 and words. " * 10, model), tmp_path)
    assert "Layer 0 (model.layers.0)" in page.inner_text("#alarm")
    assert readout(page, 1, 0, 60).endswith("from 3–5 “文…” to 0–2 “中…”")
    page.select_option("#layer", "1")
    assert readout(page, 1, 0, 60).startswith("Not finite") and page.locator("dd").all_inner_texts() == ["n/a"] * 4


def test_a_notebook_and_its_outputs_keep_apart(page, tmp_path):
    output = inspected(PROMPT)._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8><h1>Notes</h1>{output}{output}", encoding="utf-8")
    page.goto((tmp_path / "notebook.html").as_uri())
    first, second = (page.locator("iframe").nth(index).content_frame for index in range(2))
    first.locator("#head").select_option("2")
    assert [frame.locator("#siblings .chosen").inner_text() for frame in (first, second)] == ["head 2", "head 0"]
    assert first.locator("#text span").first.inner_text() == "<script>"
    assert page.evaluate("getComputedStyle(document.body).margin") == "8px"
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None
