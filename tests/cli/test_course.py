"""``cutlass-edu lab`` and ``check``, as a teacher and a student would use them."""

import json
import subprocess

import nbformat
import pytest
from typer.testing import CliRunner

from cutlass_edu.cli import app
from cutlass_edu.course import classroom


def command(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_lab_never_overwrites_and_restores_what_is_deleted(tmp_path):
    assert command("lab", tmp_path, "--copy-only").exit_code == 0
    first, second, *_ = copies = sorted(tmp_path.iterdir())
    assert [copy.name for copy in copies] == [path.name for path in classroom.originals()]
    first.write_text("my work")
    second.unlink()
    assert "Copied 1 " in command("lab", tmp_path, "--copy-only", "--student").output
    assert first.read_text() == "my work" and second.exists()


def test_students_get_hints_but_no_solutions_or_outputs(tmp_path):
    command("lab", tmp_path, "--copy-only", "--student")
    for original in classroom.originals():
        before, after = (p.read_text("utf-8") for p in (original, tmp_path / original.name))
        assert "Solution</summary>" in before and "Solution</summary>" not in after
        assert after.count("Hint</summary>") == before.count("Hint</summary>")
        assert not any(cell.get("outputs") for cell in json.loads(after)["cells"])
        nbformat.validate(nbformat.reads(after, as_version=4))


def test_lab_opens_the_first_lesson_among_the_copies(tmp_path, monkeypatch):
    started = []
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setattr("cutlass_edu.cli.course._require", lambda *modules: None)
    monkeypatch.setattr(subprocess, "call", lambda words, cwd: started.append((words, cwd)) or 0)
    assert command("lab", tmp_path / "work", "--jupyter", "--port 8899").exit_code == 0
    [(words, folder)] = started
    assert words[1:] == ["-m", "jupyterlab", "--port", "8899", "00_start_here.ipynb"]
    assert folder == tmp_path / "work"


@pytest.mark.slow
def test_check_runs_the_answers_and_ignores_saved_outputs(tmp_path):
    forged = nbformat.v4.new_output("display_data", {"text/plain": "✓ Solved"})
    forged.metadata.cutlass_edu = {"exercise": "outer_product", "status": "solved"}
    cells = [
        nbformat.v4.new_code_cell("import cutlass_edu as ce\nlesson = ce.course.start(0)"),
        nbformat.v4.new_code_cell('lesson.check("find_the_thread", 3, 1, 13)'),
        nbformat.v4.new_code_cell('lesson.check("reverse_an_array", never_defined)'),
        nbformat.v4.new_code_cell("pass", outputs=[forged]),
    ]
    path = tmp_path / "mine.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    before = path.read_bytes()
    done = command("check", path)
    lines = [" ".join(line.split()) for line in done.output.splitlines()]
    assert done.exit_code == 1 and lines[0].endswith("1 of 3 solved")
    assert {"solved find_the_thread", "wrong reverse_an_array", "missing outer_product"} < set(
        lines
    )
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "text",
    ["not JSON", "[]", nbformat.writes(nbformat.v4.new_notebook())],
    ids=["text", "list", "empty"],
)
def test_check_refuses_what_is_not_a_lesson(tmp_path, text):
    (tmp_path / "other.ipynb").write_text(text)
    with pytest.raises(ValueError, match=r"other\.ipynb is not a"):
        command("check", tmp_path / "other.ipynb")
