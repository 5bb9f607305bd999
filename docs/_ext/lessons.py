"""Put the notebooks on the site. Sphinx reads only below docs/, so they are copied there."""

import shutil
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

# Links are written to work in the repository. These are the same places, seen from the site.
FROM_A_LESSON = {"](../cutlass_edu/": "](../../cutlass_edu/", "](../docs/": "](../"}


def copy_notebooks(app: Sphinx) -> None:
    """Mirror notebooks/*.ipynb as docs/notebooks/."""
    copies = app.srcdir / "notebooks"
    shutil.rmtree(copies, ignore_errors=True)
    copies.mkdir()
    for notebook in (app.srcdir.parent / "notebooks").glob("*.ipynb"):
        shutil.copy2(notebook, copies)


def move_links(app: Sphinx, docname: str, source: list[str]) -> None:
    """Point links between the lessons and the pages at the copies."""
    if docname.startswith("notebooks/"):
        for old, new in FROM_A_LESSON.items():
            source[0] = source[0].replace(old, new)
    else:
        source[0] = source[0].replace("../notebooks/", "notebooks/")


def offer_download(app: Sphinx, doctree: nodes.document) -> None:
    """Put a link to the notebook's file under each lesson's title."""
    if app.env.docname.startswith("notebooks/"):
        name = f"{Path(app.env.docname).name}.ipynb"
        link = f'<p class="lesson-download"><a href="{name}" download>Download {name}</a></p>'
        next(doctree.findall(nodes.section)).insert(1, nodes.raw("", link, format="html"))


def publish_notebooks(app: Sphinx, error: Exception | None) -> None:
    """Lay each notebook beside its page."""
    shutil.copytree(app.srcdir / "notebooks", app.outdir / "notebooks", dirs_exist_ok=True)


def setup(app: Sphinx) -> None:
    """Hook into the build."""
    app.connect("builder-inited", copy_notebooks)
    app.connect("source-read", move_links)
    app.connect("doctree-read", offer_download)
    app.connect("build-finished", publish_notebooks)
