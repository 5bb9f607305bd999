"""Every example in a docstring, a page or the README runs: on the simulator, and some on a GPU."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cutlass_edu as ce

ROOT = Path(__file__).parents[2]
# A block is left out by the comment `<!-- not run -->` on the line before it.
PYTHON_BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXAMPLE = re.compile(r"^ *>>> ", re.MULTILINE)


def text(path):
    return (ROOT / path).read_text(encoding="utf-8")


def files(*patterns):
    return sorted(p.relative_to(ROOT).as_posix() for glob in patterns for p in ROOT.glob(glob))


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim")


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [p for p in files("cutlass_edu/**/*.py") if EXAMPLE.search(text(p))]
)
def test_docstrings(path):
    if re.search(r"^\s*(>>> )?import torch", text(path), re.MULTILINE):
        pytest.importorskip("torch")
    name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(
        importlib.import_module(name),
        extraglobs={"np": np, "ce": ce, "__name__": "__main__"},
        optionflags=flags,
    )
    assert result.attempted and not result.failed


PAGES = files("*.md", "docs/*.md", "docs/guides/*.md", "docs/reference/*.md")


@pytest.mark.slow
@pytest.mark.parametrize("path", [page for page in PAGES if PYTHON_BLOCK.search(text(page))])
def test_page(path, tmp_path):
    run_page(path, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("guide", ["compose", "attention", "experts", "quantized"])
def test_a_guide_runs_on_the_gpu(guide, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "gpu")
    run_page(f"docs/guides/{guide}.md", tmp_path)


def run_page(path, tmp_path):
    """A page's blocks run in order as one script, in a process of their own."""
    code = "\n".join(PYTHON_BLOCK.findall(text(path)))
    if re.search(r"^(import|from) (cutlass_edu\.)?torch", code, re.MULTILINE):
        pytest.importorskip("torch")
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
