"""What the site's own extensions put on its pages. `make check-site` tries them in a browser."""

import json
import re
from types import SimpleNamespace

import pytest

pytest.importorskip("myst_nb")
import address
import charts
import lessons
from public import ROOT
from sphinx.errors import ConfigError

from cutlass_edu import recorded
from cutlass_edu.course.classroom import originals
from cutlass_edu.ladder import RUNGS

EXAMPLE = "https://example.org/someone/course"


def site(repository):
    config = SimpleNamespace(repository=repository)
    address.check(None, config)
    return SimpleNamespace(config=config, env=SimpleNamespace(found_docs={"notebooks/12_tma"}))


def opening_of(path, repository=""):
    return "".join(json.loads(lessons.chapter(path, repository))["cells"][0]["source"])


def test_a_chapter_names_a_gpu_only_if_its_notebook_ran_on_one(tmp_path):
    original = originals()[0]
    assert "saved from a run on an NVIDIA H100" in opening_of(original)
    notebook = json.loads(original.read_text(encoding="utf-8"))
    first = next(cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    first["outputs"][0]["text"] = ["No GPU: kernels run on a simulated H100 (sm_90).\n"]
    (tmp_path / original.name).write_text(json.dumps(notebook), encoding="utf-8")
    assert "saved from a run on the simulator" in opening_of(tmp_path / original.name)


def test_long_imports_are_folded_and_no_code_is_lost():
    def code_of(notebook):
        return [x for x in json.loads(notebook)["cells"] if x["cell_type"] == "code"]

    def words(cells):
        return " ".join("".join(cell["source"]) for cell in cells).split()

    for path in originals():
        shown = code_of(lessons.chapter(path, ""))
        assert words(shown) == words(code_of(path.read_text(encoding="utf-8")))
        for cell in shown:
            if lessons.lines_of_imports("".join(cell["source"])) > lessons.MOST_IMPORT_LINES:
                assert "hide-input" in cell["metadata"]["tags"], path.name


@pytest.mark.parametrize("repository", ["", EXAMPLE, f"{EXAMPLE}.git"])
def test_the_public_address_turns_on_the_source_and_colab(repository):
    app, is_public = site(repository), bool(repository)
    colab = (
        "colab.research.google.com/github/someone/course/blob/main/notebooks/00_start_here.ipynb"
    )
    assert (colab in opening_of(originals()[0], app.config.repository)) == is_public

    context = {"page_source_suffix": ".ipynb"}
    address.link_source(app, "notebooks/12_tma", "page.html", context, None)
    source = f"{EXAMPLE}/blob/main/notebooks/text/12_tma.md" if is_public else None
    assert context.get("theme_source_view_link") == source

    guide = [(ROOT / "docs/guides/setup.md").read_text(encoding="utf-8")]
    address.shorten_recipe(app, "guides/setup", guide)
    recipe = guide[0].partition("## Colab")[2].partition("\n## ")[0]
    assert (f'%pip install "cutlass-edu[cu12] @ git+{EXAMPLE}"' in recipe) == is_public
    assert ("upload" in recipe.lower()) != is_public


def test_an_address_that_is_no_repository_is_refused():
    with pytest.raises(ConfigError, match=r"'example\.org'"):
        site("example.org")


def test_every_random_shape_is_a_point_and_a_faster_one_is_higher():
    everything = charts.random_shapes().split('class="ce-frame"')[1]
    points = re.findall(r'<rect x="\S+" y="(\S+)" rx[^>]*× (\d+): ([\d.]+) of', everything)
    assert len(points) == len(recorded.load("benchmark").values["random"])
    ratios = [float(ratio) for _, _, ratio in sorted(points, key=lambda x: (-float(x[0]), x[2]))]
    assert ratios == sorted(ratios)


def test_each_bar_of_the_front_page_leads_to_its_lesson():
    links = re.findall(r'href="notebooks/(\w+)\.html"', charts.ladder())
    assert [int(name[:2]) for name in links] == [rung.lesson for rung in RUNGS]
    assert all((ROOT / "notebooks" / f"{name}.ipynb").exists() for name in links)
