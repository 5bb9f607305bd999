"""Lay the wheel and the notebooks beside the pages, so that the site is all a reader needs."""

import json
import shutil
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from sphinx.application import Sphinx

from cutlass_edu.course.classroom import originals


def name_the_wheel(app: Sphinx, docname: str, source: list[str]) -> None:
    """Put the release's number in the wheel's name, wherever a page gives it."""
    source[0] = source[0].replace("cutlass_edu-VERSION-", f"cutlass_edu-{app.config.release}-")


def publish(app: Sphinx, error: Exception | None) -> None:
    """Write the wheel, zips of the examples and the notebooks, and each notebook by its page."""
    if error:
        return
    list(
        WheelBuilder(str(app.srcdir.parent)).build(directory=str(app.outdir), versions=["standard"])
    )
    with zipfile.ZipFile(app.outdir / "examples.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for example in sorted(app.srcdir.parent.glob("examples/*.py")):
            archive.write(example, f"examples/{example.name}")
    with zipfile.ZipFile(app.outdir / "notebooks.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for notebook in originals():
            archive.write(notebook, f"cutlass-edu-course/{notebook.name}")
            copy = Path(shutil.copy(notebook, app.outdir / "notebooks"))
            # A page that was opened as a file may load a script, but may not save another file.
            script = f"saveNotebook({json.dumps(copy.name)}, {json.dumps(copy.read_text('utf-8'))})"
            copy.with_suffix(".js").write_text(script, encoding="utf-8")


def setup(app: Sphinx) -> None:
    """Hook into the build."""
    app.connect("source-read", name_the_wheel)
    app.connect("build-finished", publish)
