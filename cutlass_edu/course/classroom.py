"""Hand the notebooks out, and score them when they come back."""

import json
import re
from pathlib import Path
from typing import Any

from cutlass_edu.course.exercises import exercises_of
from cutlass_edu.course.syllabus import entry

SOLUTION = re.compile(r"<details>\s*<summary>Solution</summary>.*?</details>\n*", re.DOTALL)


def originals() -> list[Path]:
    """The course's notebooks: inside an installed package, or at the top of a checkout."""
    here = Path(__file__).parent
    for folder in (here / "notebooks", here.parents[1] / "notebooks"):
        if notebooks := sorted(folder.glob("[0-9][0-9]_*.ipynb")):
            return notebooks
    raise FileNotFoundError(f"the course's notebooks are missing from {here}; reinstall it")


def for_students(notebook: dict[str, Any]) -> dict[str, Any]:
    """A notebook's JSON with the solutions and the outputs left out. The hints stay."""
    cells: list[dict[str, Any]] = []
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cells.append({**cell, "outputs": [], "execution_count": None})
        elif text := SOLUTION.sub("", "".join(cell["source"])).strip():
            cells.append({**cell, "source": text.splitlines(keepends=True)})
    return {**notebook, "cells": cells}


def hand_out(folder: Path, *, student: bool = False) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks to a folder, never over a file. Return those copied and those kept."""
    folder.mkdir(parents=True, exist_ok=True)
    copied, kept = [], []
    for original in originals():
        text = original.read_text(encoding="utf-8")
        if student:
            text = json.dumps(for_students(json.loads(text)), indent=1, ensure_ascii=False) + "\n"
        copy = folder / original.name
        try:
            with copy.open("x", encoding="utf-8") as file:
                file.write(text)
            copied.append(copy)
        except FileExistsError:
            kept.append(copy)
    return copied, kept


def trust(notebooks: list[Path]) -> None:
    """Sign fresh copies, or JupyterLab would strip their interactive figures until they are run."""
    import nbformat
    from nbformat.sign import NotebookNotary

    notary = NotebookNotary()
    Path(notary.data_dir).mkdir(parents=True, exist_ok=True)  # nbformat 5.10 expects it.
    for path in notebooks:
        notary.sign(nbformat.read(path, as_version=4))


def score(path: Path) -> dict[str, tuple[str, str]]:
    """Run a notebook on the simulator, and give each exercise's status and message.

    Saved outputs count for nothing, and the file is not changed.
    """
    import nbformat

    from cutlass_edu.course.running import execute

    try:
        notebook = nbformat.read(path, as_version=4)
        code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path} is not a notebook: {error}") from None
    # Colab drops metadata that it does not know, so the code says which lesson this is.
    started = re.search(r"course\.start\((\d+)\)", code)
    if started is None:
        raise ValueError(f"{path} is not a lesson: no cell calls ce.course.start(NUMBER)")
    names = exercises_of(entry(int(started[1])).number)
    results = dict.fromkeys(names, ("missing", "Its cell is gone, or showed no verdict."))
    execute(notebook, path.parent, {"CUTLASS_EDU_BACKEND": "sim", "CUTLASS_EDU_RECORD": ""})
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            verdict = output.get("metadata", {}).get("cutlass_edu", {})
            if verdict.get("exercise") in names:
                message = output.data["text/plain"].partition("\n")[2]
                results[verdict["exercise"]] = (verdict["status"], message.strip())
            elif output.output_type == "error":
                for name in set(re.findall(r'check\(\s*"(\w+)"', cell.source)) & set(names):
                    results[name] = ("wrong", f"{output.ename}: {output.evalue}")
    return results
