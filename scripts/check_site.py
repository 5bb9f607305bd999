"""Open every page of the built site in Chromium, at two widths and in both themes.

It fails on a broken link or anchor, a missing figure, a console error, a request to another host,
a page that scrolls sideways, or code that is cut off on a laptop. It also searches, taps, tabs and
downloads, as a reader would. Screenshots go to a folder beside the site.
"""

import argparse
import itertools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from playwright.sync_api import Page, Request, Route, sync_playwright

WIDTHS = {"desktop": 1280, "phone": 390}
FOLD = 640  # pixels: what a phone or a small laptop shows without scrolling
THEMES = ("light", "dark")
SURVEY = """async () => {
    const images = [...document.images];
    images.forEach(image => image.loading = "eager");
    await Promise.allSettled(images.map(image => image.decode()));
    return {
        links: [...document.querySelectorAll("a[href]")].map(link => link.href),
        anchors: [...document.querySelectorAll("[id]")].map(element => element.id),
        missing: images.filter(image => !image.naturalWidth).map(image => image.src.slice(0, 200)),
        overflow: document.documentElement.scrollWidth - innerWidth,
        cut: [...document.querySelectorAll("article .highlight pre")]
            .filter(code => code.scrollWidth > code.clientWidth + 1)
            .map(code => code.textContent.slice(0, 60)),
    };
}"""


def local_path(url: str) -> Path:
    """Find the file that a file: URL names."""
    return Path(url2pathname(urlsplit(url).path))


def watch(page: Page, problems: set[str]) -> None:
    """Note what goes wrong as pages load. Requests for other hosts are noted and never sent."""

    def note(problem: str) -> None:
        problems.add(f"{local_path(page.url)}: {problem}")

    def refuse(route: Route) -> None:
        note(f"request to another host: {route.request.url}")
        route.abort()

    def failed(request: Request) -> None:
        if request.failure != "net::ERR_ABORTED":  # Leaving a page gives up on its icon.
            note(f"cannot load {request.url}: {request.failure}")

    page.route(lambda url: url.startswith("http"), refuse)
    page.on("pageerror", lambda error: note(f"script error: {error}"))
    page.on("requestfailed", failed)
    page.on("console", lambda line: note(f"console: {line.text}") if line.type == "error" else None)


def broken_links(surveys: dict[Path, dict]) -> Iterator[str]:
    """Follow every link that stays on the site."""
    for source, survey in surveys.items():
        for link in {link for link in survey["links"] if str(link).startswith("file:")}:
            target, anchor = local_path(link), unquote(urlsplit(link).fragment)
            if not target.exists():
                yield f"{source}: broken link to {target}"
            elif anchor and target in surveys and anchor not in surveys[target]["anchors"]:
                yield f"{source}: no anchor #{anchor} in {target}"


def errands(page: Page, site: Path) -> Iterator[str]:
    """See the result, find a lesson by a search, use one of its figures, and save its notebook."""
    page.goto((site / "index.html").as_uri())
    if (end := page.locator(".climb").evaluate("x => x.getBoundingClientRect().bottom")) > FOLD:
        yield f"the front page's chart ends {end:.0f} pixels down, past the first screen"

    page.goto(f"{(site / 'search.html').as_uri()}?q=split-K")
    lessons = page.locator("ul.search a[href*='notebooks/']")
    if "split_k.html" not in (first := str(lessons.first.get_attribute("href"))):
        yield f"the first lesson that a search for split-K finds is {first}"
    page.locator("ul.search a[href*='split_k.html']").first.click()
    page.wait_for_function("globalThis.CSS.highlights.has('search')")
    marked = page.evaluate("[...CSS.highlights.get('search')].map(String)")
    if {text.lower() for text in marked} != {"split-k"} or page.locator(".highlighted").count():
        yield f"a search for split-K marks {sorted(set(marked))}"

    figure = page.locator(".ce-figure").first
    shapes, note = figure.locator("rect[data-note]:visible"), figure.locator(".ce-note")
    shapes.last.tap()
    if note.text_content() != shapes.last.get_attribute("data-note"):
        yield "a tap on a figure shows no note"
    figure.locator("input").press("Tab")
    page.keyboard.press("Home")
    if note.text_content() != shapes.first.get_attribute("data-note"):
        yield "the keyboard does not reach a figure's shapes"

    page.locator("article img:visible").first.press("Enter")
    page.locator("dialog.enlarged").press("Escape")
    if page.locator("dialog[open]").count():
        yield "Escape does not close an enlarged picture"
        page.locator("dialog.enlarged").click()

    with page.expect_download() as download:
        page.locator("a.notebook").first.click()
    original = site / "notebooks" / download.value.suggested_filename
    if download.value.path().read_bytes() != original.read_bytes():
        yield f"the download of {original.name} differs from the notebook"


def check(site: Path, browser_path: str, pages: list[str]) -> set[str]:
    """Visit the site as files, the way it is read offline, and return its problems."""
    files = sorted(
        file for pattern in pages for file in site.glob(pattern) if "_static" not in file.parts
    )
    problems = set() if files else {f"{site} holds no pages"}
    surveys = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path)
        for (device, width), theme in itertools.product(WIDTHS.items(), THEMES):
            size = {"width": width, "height": 1000}
            page = browser.new_page(viewport=size, color_scheme=theme, has_touch=True)
            watch(page, problems)
            problems.update(f"{device}, {theme}: {fault}" for fault in errands(page, site))
            # Listings of the source all look alike, so one visit to each is enough.
            for file in [x for x in files if x not in surveys or "_modules" not in x.parts]:
                page.goto(file.as_uri())
                survey = surveys[file] = page.evaluate(SURVEY)
                problems.update(f"{file}: missing figure {name}" for name in survey["missing"])
                if survey["overflow"] > 1:
                    problems.add(f"{file}: scrolls sideways at {device} width")
                if "_modules" not in file.parts:
                    if device == "desktop":
                        problems.update(f"{file}: code is cut off: {x!r}" for x in survey["cut"])
                    name = "-".join([*file.relative_to(site).with_suffix("").parts, device, theme])
                    page.screenshot(path=site.parent / "screenshots" / f"{name}.png")
            page.close()
    print(f"Opened {len(files)} pages; screenshots are in {site.parent / 'screenshots'}")
    return problems | set(broken_links(surveys))


def main() -> None:
    """Read the command line, and exit with the problems found."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    installed = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    parser.add_argument("--browser", default=next(installed, None), help="Chromium's path")
    parser.add_argument("--pages", nargs="+", default=["**/*.html"], help="such as 'api/*.html'")
    options = parser.parse_args()
    if not options.browser:
        sys.exit("Found no Chromium on PATH. Install it, or name it with --browser.")
    sys.exit("\n".join(sorted(check(options.site.resolve(), options.browser, options.pages))) or 0)


if __name__ == "__main__":
    main()
