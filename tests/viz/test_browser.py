"""Every interactive figure in the notebooks answers to a real pointer and keyboard."""

import json
import shutil

import pytest

from cutlass_edu.course.classroom import originals
from cutlass_edu.viz import Canvas, Interactive

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
]


def saved_figures():
    for path in originals():
        for i, cell in enumerate(json.loads(path.read_text(encoding="utf-8"))["cells"]):
            for output in cell.get("outputs", []):
                html = "".join(output.get("data", {}).get("text/html", ""))
                if "ce-figure" in html:
                    yield pytest.param(html, id=f"{path.stem}-{i}")


@pytest.fixture(scope="module")
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page(viewport={"width": 1000, "height": 900})
        browser.close()


def test_hovering_lights_a_group_in_its_own_figure_only(page):
    canvas = Canvas(120, 40, "Point at a box.")
    for i, key in enumerate(["odd", "even", "odd"]):
        canvas.box(40 * i, 0, 40, 40, keys=[key], note=f"box <{i}>")
    page.set_content(2 * Interactive(canvas, "Three boxes.")._repr_html_())
    page.locator("rect").first.hover()
    assert [box.get_attribute("x") for box in page.locator(".ce-lit").all()] == ["0", "80"]
    assert page.locator(".ce-note").all_inner_texts() == ["box <0>", "Point at a box."]
    page.mouse.move(900, 800)
    assert page.locator(".ce-lit").count() == 0


@pytest.mark.parametrize("html", list(saved_figures()))
def test_a_lessons_figure_responds(page, html):
    page.set_content(html)
    slider, shown = page.locator("input"), page.locator(".ce-frame:visible")
    noted = shown.locator("rect[data-note]")
    assert slider.count() or noted.count()
    if slider.count():
        slider.press("Home")
        for frame in page.locator(".ce-frame").all():
            assert shown.count() == 1 and frame.is_visible()
            assert page.locator("output").text_content() == frame.get_attribute("data-label")
            slider.press("ArrowRight")
    if noted.count():
        noted.last.hover()
        assert shown.locator(".ce-note").text_content() == noted.last.get_attribute("data-note")
