"""``cutlass-edu lab`` and ``cutlass-edu check``."""

import importlib.util
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer


def _require(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"this needs {' and '.join(missing)}: install the lab extra, with "
            "`pip install '.[lab]'` in the project's folder"
        )


def lab(
    folder: Annotated[
        Path, typer.Argument(help="Where your copies live. Nothing in it is ever overwritten.")
    ] = Path("cutlass-edu-course"),
    student: Annotated[
        bool, typer.Option("--student", help="Leave out the solutions and the saved outputs.")
    ] = False,
    copy_only: Annotated[
        bool, typer.Option("--copy-only", help="Copy the notebooks, and do not open them.")
    ] = False,
    jupyter: Annotated[
        str, typer.Option(help='Flags for JupyterLab, such as "--no-browser --allow-root".')
    ] = "",
) -> None:
    """Copy the course to a working folder, and open it in JupyterLab."""
    from cutlass_edu.course import classroom

    if not copy_only:
        _require("jupyterlab")
    copied, kept = classroom.hand_out(folder, student=student)
    typer.echo(f"Copied {len(copied)} notebooks to {folder}.")
    if kept:
        typer.echo(f"Left {len(kept)} as they were. Delete one to get a fresh copy of it.")
    if not copy_only:
        classroom.trust(copied)
        command = [
            sys.executable,
            "-m",
            "jupyterlab",
            *shlex.split(jupyter),
            min(copied + kept).name,
        ]
        raise typer.Exit(subprocess.call(command, cwd=folder))


def check(
    notebooks: Annotated[
        list[Path], typer.Argument(help="Lessons to score.", exists=True, dir_okay=False)
    ],
) -> None:
    """Score the exercises of notebooks. This runs their code, so it must be code that you trust.

    The exit status is 0 only if every exercise is solved.
    """
    from cutlass_edu.course import classroom

    _require("nbclient", "ipykernel")
    all_solved = True
    for path in notebooks:
        results = classroom.score(path)
        solved = sum(status == "solved" for status, _ in results.values())
        all_solved &= solved == len(results)
        typer.echo(f"{path}: {solved} of {len(results)} solved")
        for name, (status, message) in results.items():
            typer.echo(f"  {status:8} {name}")
            if status in ("wrong", "missing"):
                typer.echo(textwrap.indent(textwrap.dedent(f"  {message}"), " " * 11))
    raise typer.Exit(0 if all_solved else 1)
