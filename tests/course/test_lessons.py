"""What must hold of every lesson. nbval runs the notebooks; these tests try their exercises."""

import ast
import functools
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import nbformat
import pytest

import cutlass_edu as ce
from cutlass_edu import recorded
from cutlass_edu.course import authoring, classroom, my_kernels
from cutlass_edu.course.exercises import exercises_of
from cutlass_edu.course.launching import launching_on
from cutlass_edu.course.syllabus import SYLLABUS
from cutlass_edu.course.transcript import needed_by, statements_of
from cutlass_edu.ladder import climbing

pytest.importorskip("jupytext")

LESSONS = [lesson for lesson in SYLLABUS if authoring.text_path(lesson).exists()]
MISTAKES = Path(__file__).parent / "mistakes"
CHECK = re.compile(r'lesson\.check\(\s*"(\w+)"')
MEASURING = r"lesson\.(benchmark|sweep|time|measure)\(|\(lesson\b"
FOLDED = r"<details>\s*<summary>{}</summary>\n\n(.*?)\n\n</details>"
LONGEST_CELL, LONGEST_EXERCISE = 45, 75

each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)


class Task(NamedTuple):
    earlier: list[str]
    cell: str
    folded: str

    @property
    def solution(self):
        block = re.search(FOLDED.format("Solution"), self.folded, re.DOTALL)
        return re.search(r"```python\n(.*?)\n```", block[1], re.DOTALL)[1]


def text(lesson):
    return authoring.text_path(lesson).read_text(encoding="utf-8")


@functools.cache
def tasks(lesson):
    cells = authoring.notebook_from(lesson, text(lesson)).cells
    found, earlier = {}, []
    for cell, following in zip(cells, [*cells[1:], None], strict=True):
        if cell.cell_type == "code":
            if name := CHECK.search(cell.source):
                found[name[1]] = Task(earlier[1:], cell.source, following.source)
            earlier = [*earlier, cell.source]
    return found


def mistakes(lesson):
    path = MISTAKES / f"{lesson.key}.toml"
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def verdict(lesson, name, answer, folder, backend="sim"):
    """Run what an exercise's cell needs, the cell, an answer, and then the cell's check."""
    if lesson.key == "into_pytorch":
        pytest.importorskip("torch")
    task = tasks(lesson)[name]
    start = CHECK.search(task.cell).start()
    code = f"{task.cell[:start]}\n{answer}\nverdict = {task.cell[start:]}"
    needed = [statement.text for statement in needed_by(code, statements_of(task.earlier))]
    path = folder / "answer.py"
    path.write_text("\n".join([*needed, code, ""]), encoding="utf-8")
    backend = ce.runtime.resolve_backend(backend)
    scope = {"__name__": __name__, "ce": ce, "lesson": ce.course.Lesson(lesson.key, backend)}
    with launching_on(backend):
        exec(compile(path.read_text(encoding="utf-8"), path, "exec"), scope)
    return scope["verdict"]


def exercise(lesson, name):
    return exercises_of(lesson.key)[name]


def device_lines(code):
    """The lines of code in device functions and kernels, less their headings and comments."""
    source = code.splitlines()
    return Counter(
        text
        for function in ast.walk(ast.parse(code))
        if isinstance(function, ast.FunctionDef) and function.decorator_list
        for body in [function.body[bool(ast.get_docstring(function)) :]]
        for line in source[body[0].lineno - 1 : function.end_lineno]
        if (text := line.partition("#")[0].strip())
    )


def lines_to_write(task):
    return (device_lines(task.solution) - device_lines(task.cell)).total()


def some_exercises(wanted):
    chosen = [(x, name) for x in LESSONS for name in tasks(x) if wanted(x, name)]
    names = [f"{lesson.name}-{name}" for lesson, name in chosen]
    return pytest.mark.parametrize(("lesson", "name"), chosen, ids=names)


def declared(lesson, name):
    """An exercise's checker; None if it has none, which another test reports."""
    try:
        return exercises_of(lesson.key).get(name)
    except ModuleNotFoundError:
        return None


each_exercise = some_exercises(lambda lesson, name: True)
each_build = some_exercises(lambda *x: declared(*x) and declared(*x).is_build)
each_rung = some_exercises(lambda *x: declared(*x) and declared(*x).rung)


@pytest.mark.slow
@each_lesson
def test_source_cells_are_the_packages_own(lesson):
    """If not: python -m cutlass_edu.course run NUMBER."""
    assert authoring.refreshed(lesson, text(lesson)) == text(lesson)


@each_lesson
def test_the_notebook_is_its_text(lesson):
    def contents(notebook):
        return [(c.cell_type, c.source, c.metadata.get("tags", [])) for c in notebook.cells]

    saved = nbformat.read(authoring.notebook_path(lesson), as_version=4)
    assert contents(saved) == contents(authoring.notebook_from(lesson, text(lesson)))
    assert all(cell.execution_count for cell in authoring.code_cells(saved)), "not run since"


@each_lesson
def test_its_timings_were_recorded_from_its_present_code(lesson):
    """If not, every reader with no GPU is told that they have changed it. Record it again."""
    digests = recorded.load(f"{lesson.key}/timings").values["code"]
    cells = authoring.code_cells(authoring.notebook_from(lesson, text(lesson)))
    timed = [i for i, x in enumerate(cells) if re.search(MEASURING, x.source)]
    for i in timed:
        used = needed_by(cells[i].source, statements_of(cell.source for cell in cells[:i]))
        used += statements_of([cells[i].source])
        assert [x.text for x in used if x.digest not in digests and not x.is_import] == []
    assert timed


@each_lesson
def test_cells_are_short_and_check_themselves(lesson):
    cells = authoring.code_cells(authoring.notebook_from(lesson, text(lesson)))
    own = [cell.source for cell in cells if not cell.source.startswith("# Source:")]
    for code in own:
        assert len(code.splitlines()) <= (LONGEST_EXERCISE if CHECK.search(code) else LONGEST_CELL)
    assert any("assert" in code for code in own)
    assert [authoring.COMPARED] in [cell.metadata.get("tags") for cell in cells]
    assert not re.search("nbval.skip|skip-execution", text(lesson), re.IGNORECASE)


@each_lesson
def test_links_lead_somewhere(lesson):
    targets = set(re.findall(r"\]\(((?:\.\./|\d\d_)[^)#]*)", text(lesson)))
    targets -= {f"{each.name}.ipynb" for each in SYLLABUS}
    assert [x for x in targets if not (authoring.NOTEBOOKS / x).exists()] == []


@each_lesson
def test_every_exercise_has_a_checker_a_hint_and_a_mistake(lesson):
    assert tasks(lesson)
    assert set(tasks(lesson)) == set(exercises_of(lesson.key)) == set(mistakes(lesson))
    for name, task in tasks(lesson).items():
        assert re.search(FOLDED.format("Hint"), task.folded, re.DOTALL), name


@each_build
def test_a_build_is_sizeable_and_has_its_mistakes(lesson, name):
    assert lines_to_write(tasks(lesson)[name]) >= 5
    assert len(mistakes(lesson)[name]) >= 2


def test_the_reader_writes_every_rung_and_hundreds_of_lines():
    builds = [(x, name) for x in LESSONS for name in tasks(x) if exercise(x, name).is_build]
    lines = [lines_to_write(tasks(lesson)[name]) for lesson, name in builds]
    assert {exercise(*each).rung for each in builds} == {None, *ce.ladder.RUNGS, ce.ladder.capstone}
    assert sum(count >= 15 for count in lines) >= 14
    assert sum(lines) >= 400


@each_lesson
def test_students_copies_do_not_speak_of_solutions(lesson):
    notebook = classroom.for_students(authoring.notebook_from(lesson, text(lesson)))
    prose = ["".join(cell["source"]) for cell in notebook["cells"]]
    assert re.findall(r".*\bsolutions?\b.*", "\n".join(prose), re.IGNORECASE) == []


@pytest.mark.slow
@each_exercise
def test_the_solution_passes(lesson, name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_KERNELS", str(tmp_path))
    found = verdict(lesson, name, tasks(lesson)[name].solution, tmp_path)
    assert found.status == "solved", found
    assert list(my_kernels.latest(tmp_path)) == list(filter(None, [exercise(lesson, name).rung]))


@pytest.mark.gpu
@each_rung
def test_the_solution_passes_on_a_gpu_and_so_does_its_file(lesson, name, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_KERNELS", str(tmp_path))
    gpu, rung = ce.runtime.resolve_backend("gpu"), exercise(lesson, name).rung
    if not rung.runs_on(gpu):
        pytest.skip("this GPU lacks the rung's instructions")
    found = verdict(lesson, name, tasks(lesson)[name].solution, tmp_path, "gpu")
    assert found.status == "solved", found
    climbing.verify(my_kernels.load(rung, my_kernels.latest(tmp_path)[rung]), rung.sample, gpu)


@pytest.mark.slow
@each_exercise
def test_the_cell_as_given_does_not(lesson, name, tmp_path):
    """It has blanks, or else a fault to find."""
    found = verdict(lesson, name, "", tmp_path)
    has_blanks = re.search(r"(?m)^[^#\"]*\.\.\.", tasks(lesson)[name].cell)
    is_bug_hunt = exercise(lesson, name).kind == "find the bug"
    assert found.status == ("blank" if has_blanks and not is_bug_hunt else "wrong"), found


@pytest.mark.slow
@each_rung
def test_the_librarys_gemm_is_no_answer(lesson, name):
    def librarys(a, b, d):
        ce.gemm(a, b, out=d)

    for answer in (librarys, exercise(lesson, name).rung.gemm):
        found = exercise(lesson, name).judge(answer)
        assert found.status == "wrong" and "write your own" in found.message, found


@pytest.mark.slow
@each_exercise
def test_plausible_mistakes_are_explained(lesson, name, tmp_path_factory):
    solution = tasks(lesson)[name].solution
    for mistake in mistakes(lesson)[name]:
        assert "answer" in mistake or mistake["right"] in solution
        answer = mistake.get("answer") or solution.replace(mistake["right"], mistake["wrong"])
        found = verdict(lesson, name, answer, tmp_path_factory.mktemp("mistake"))
        assert found.status == "wrong", found
        assert mistake["says"] in found.message, found
        if mistake.get("slow"):
            assert "✓ correct" in found.message, found
