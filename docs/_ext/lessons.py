"""Put the notebooks on the site, as the chapters of a book in several parts.

Sphinx reads only below docs/, so each notebook is copied there, with its cells dressed for someone
who reads it and does not run it.
"""

import ast
import html
import itertools
import json
import re
from pathlib import Path
from typing import Any

import address
from docutils import nodes
from generated import write_folder
from sphinx.application import Sphinx

from cutlass_edu.course.classroom import originals
from cutlass_edu.course.exercises import exercises_of
from cutlass_edu.course.running import SAVED
from cutlass_edu.course.syllabus import MODELS, SYLLABUS, Entry, entry

# Links are written to work in the repository. These are the same places, seen from the site.
FROM_A_LESSON = {"](../cutlass_edu/": "](../../cutlass_edu/", "](../docs/": "](../"}
PARTS = list(dict.fromkeys(x.part for x in SYLLABUS))
OLDEST_GPU = {75: "a T4 or later", 80: "an A100 or later", 90: "an H100"}
MOST_IMPORT_LINES = 4  # that are left in sight at the top of a cell

Cell = dict[str, Any]


def printed(cell: Cell) -> str:
    """The plain text of a cell's saved outputs."""
    texts = (x.get("text") or x.get("data", {}).get("text/plain", "") for x in cell["outputs"])
    return "".join(map("".join, texts))


def builds(lesson: Entry) -> list[str]:
    """What the reader builds: the first line of the docstring of each build's checker."""
    found = (x.checker.__doc__ for x in exercises_of(lesson.key).values() if x.is_build)
    return [text.splitlines()[0] for text in found if text]


def download_link(lesson: Entry, text: str) -> str:
    """A link that saves the lesson's notebook."""
    return f'<a class="notebook" href="{lesson.name}.ipynb" download>{text}</a>'


def page_of(part: str) -> str:
    """The name of a part's page, by which the front page files it under Part I or Part II."""
    return f"part_{1 + (part == MODELS)}_{PARTS.index(part) + 1}"


def origin(set_up: Cell) -> str:
    """Where a notebook's outputs are from. A run on a GPU leaves its name in the first cell."""
    if gpu := re.match(rf"{SAVED}: ([^(,]+)", printed(set_up)):
        return f"an {gpu[1].strip()}"
    return "the simulator, which times nothing"


def opening(lesson: Entry, set_up: Cell, repository: str) -> str:
    """The facts under a chapter's title, as one block of HTML."""
    part = f'<a href="{page_of(lesson.part)}.html">{lesson.part}</a>'
    part = part if lesson.part == MODELS else f"Part I · {part}"
    colab = f' <a href="{address.colab(repository, lesson.name)}">Open in Colab</a>.'
    road = "a branch, which you may skip" if lesson.is_branch else "on the main road"
    road = "after the capstone" if lesson.part == MODELS else road
    items = "".join(f"<li>{html.escape(text)}</li>" for text in builds(lesson))
    items = re.sub(r"`+([^`]+)`+", r"<code>\1</code>", items)
    return (
        f'<div class="opening"><p>{part} · about {lesson.minutes} minutes · {road}</p>'
        + (f"<p><strong>You will build</strong></p><ul>{items}</ul>" if items else "")
        + f"<p>The outputs on this page were saved from a run on {origin(set_up)}. "
        f"{download_link(lesson, 'Download the notebook')} to run it yourself, on "
        f"{OLDEST_GPU[lesson.needs]}, or with no GPU.{colab if repository else ''}</p></div>"
    )


def lines_of_imports(code: str) -> int:
    """How many lines at the top of a cell do nothing but import names."""
    try:
        statements = ast.parse(code).body
    except SyntaxError:  # one of IPython's magics
        return 0
    imports = itertools.takewhile(lambda x: isinstance(x, ast.Import | ast.ImportFrom), statements)
    return max((x.end_lineno for x in imports), default=0)


def only_imports(code: str) -> bool:
    """Whether a cell does nothing but import names."""
    return lines_of_imports(code) == len(code.splitlines())


def with_imports_apart(cell: Cell) -> list[Cell]:
    """Cut a long run of imports off the top of a cell, so that it can be folded."""
    lines = "".join(cell["source"]).splitlines(keepends=True)
    count = lines_of_imports("".join(lines)) if cell["cell_type"] == "code" else 0
    if not MOST_IMPORT_LINES < count < len(lines):
        return [cell]
    imports = {"id": f"{cell['id']}-imports", "metadata": {}, "outputs": []}
    return [
        cell | imports | {"source": "".join(lines[:count]).rstrip()},
        cell | {"source": "".join(lines[count:]).lstrip("\n")},
    ]


def dress(cell: Cell, *, is_set_up: bool) -> None:
    """Fold what a reader can pass over, and pick out the device code."""
    code, tags = "".join(cell["source"]), cell["metadata"].setdefault("tags", [])
    if is_set_up or only_imports(code):
        name = "the set-up cell" if is_set_up else "the imports"
        tags += ["hide-input", "remove-output"]
        prompts = {"code_prompt_show": f"Show {name}", "code_prompt_hide": f"Hide {name}"}
        cell["metadata"]["mystnb"] = prompts
    if re.search(r"@(cuda\.jit|device_function)", code):
        tags.append("device-code")
    if printed(cell).startswith("○ To do"):
        tags.append("remove-output")


def chapter(path: Path, repository: str) -> str:
    """A notebook's JSON, as the site shows it."""
    notebook = json.loads(path.read_text(encoding="utf-8"))
    notebook["cells"] = [x for cell in notebook["cells"] for x in with_imports_apart(cell)]
    code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    title, *rest = notebook["cells"][0]["source"]
    facts = opening(entry(path.stem), code[0], repository)
    notebook["cells"][0]["source"] = [title, f"\n{facts}\n", *rest]
    for cell in code:
        dress(cell, is_set_up=cell is code[0])
    return json.dumps(notebook)


def part_page(part: str, lessons: list[Entry]) -> str:
    """A part's table of contents, which is also its folding entry in the sidebar."""
    table = ["| lesson | you build | minutes |", "|---|---|--:|"]
    for lesson in lessons:
        title = f"[]({lesson.name}.ipynb){' (a branch)' * lesson.is_branch}"
        table.append(f"| {title} | {' '.join(builds(lesson))} | {lesson.minutes} |")
    tree = ["```{toctree}", ":hidden:", "", *(x.name for x in lessons), "```"]
    title = part.removeprefix("Part II: ")
    return "\n".join([f"# {title[0].upper()}{title[1:]}", "", *table, "", *tree, ""])


def write_chapters(app: Sphinx) -> None:
    """Write docs/notebooks/."""
    files = {path.name: chapter(path, app.config.repository) for path in originals()}
    for part in PARTS:
        lessons = [x for x in SYLLABUS if x.part == part and f"{x.name}.ipynb" in files]
        files[f"{page_of(part)}.md"] = part_page(part, lessons)
    write_folder(app.srcdir / "notebooks", files)


def move_links(app: Sphinx, docname: str, source: list[str]) -> None:
    """Point links between the lessons and the pages at the copies."""
    if docname.startswith("notebooks/"):
        links = dict(FROM_A_LESSON)
        if app.config.repository:
            links["](../cutlass_edu/"] = f"]({address.file(app.config.repository, 'cutlass_edu/')}"
        for old, new in links.items():
            source[0] = source[0].replace(old, new)
    else:
        source[0] = source[0].replace("../notebooks/", "notebooks/")


def end_of_folds(section: nodes.Element, start: int) -> int:
    """The index after the folded hints and solution that begin at a section's child `start`."""
    end, depth = start, 0
    for node in section.children[start:]:
        text = node.astext() if isinstance(node, nodes.raw) else ""
        if not depth and not text.startswith("<details"):
            break
        end, depth = end + 1, depth + text.count("<details") - text.count("</details")
    return end


def box_exercises(app: Sphinx, doctree: nodes.document) -> None:
    """Put a box around each exercise's task, cell, hints and solution."""
    for cell in list(doctree.findall(nodes.container)):
        if "tag_exercise" not in cell["classes"]:
            continue
        section, place = cell.parent, cell.parent.index(cell)
        is_first = "exercise-section" not in section["classes"]
        owns_section = is_first and section[0].astext().startswith(("Exercise", "Build"))
        start, end = 1 if owns_section else place, end_of_folds(section, place + 1)
        section["classes"] += ["exercise-section"] * owns_section
        link = download_link(entry(Path(app.env.docname).name), "the notebook")
        note = f'<p class="try-it">To have your answer checked, write it in {link}.</p>'
        box = nodes.container(classes=["exercise"])
        box += [*section[start : place + 1], nodes.raw("", note, format="html")]
        box += section[place + 1 : end]
        section[start:end] = [box]


def setup(app: Sphinx) -> None:
    """Hook into the build."""
    app.connect("builder-inited", write_chapters)
    app.connect("source-read", move_links)
    app.connect("doctree-read", box_exercises)
