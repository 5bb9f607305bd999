"""The set-up cell, and the instruments' live and recorded sides."""

import math
import os
import runpy
from dataclasses import replace

import numpy as np
import pytest
from numba import cuda, float32

import cutlass_edu as ce
from cutlass_edu import recorded
from cutlass_edu.course import launching, notebook, sources
from cutlass_edu.course import lesson as module
from cutlass_edu.course.transcript import statements_of
from cutlass_edu.ladder.rung01_naive import naive_kernel
from cutlass_edu.runtime import SetupError, launcher, relaunch, resolve_backend
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.timing.exact import WrongResultError
from cutlass_edu.timing.racing import has_turn


@pytest.fixture
def lesson(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim:sm_75")
    monkeypatch.setattr(recorded, "FOLDER", tmp_path)
    (tmp_path / "numbered").mkdir()
    yield ce.course.start(1)
    module._session.close()


@cuda.jit
def count(out):
    out[cuda.grid(1)] = cuda.grid(1)


def numpy_gemm(a, b, d):
    np.matmul(a, b, out=d)


def test_square_brackets_launch_on_the_lessons_backend(lesson):
    out = np.zeros(6, np.int32)
    count[2, 3](out)
    assert out.tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match=r"kernel\[grid, block\]"):
        count[6](out)


def test_a_lesson_that_needs_more_says_so_and_only_for_itself(lesson, capsys):
    assert ce.course.start(14).backend.sm == ce.runtime.resolve_backend().sm == 90
    assert "needs the instructions of sm_90" in capsys.readouterr().out
    assert ce.course.start(2).backend.sm == 75
    assert os.environ["CUTLASS_EDU_BACKEND"] == "sim:sm_75"


def test_starting_again_keeps_what_the_reader_has_set(lesson, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim:sm_80")
    monkeypatch.setenv("A_READERS_OWN", "kept")
    assert ce.course.start(1).backend.sm == 80
    assert os.environ["A_READERS_OWN"] == "kept"


def test_a_recorded_race_is_labelled_and_belongs_to_one_problem(lesson, tmp_path):
    times = {"r (f32 at M × N × K = 1000 × 1000 × 1000)": {"ours": 1e-3, "cuBLAS": 5e-4}}
    recorded.Recording({"gpu": "Test GPU"}, "2030-01-02", times).save(
        tmp_path / "numbered" / "lesson_01.json"
    )
    speeds = lesson.race("r", {"ours": numpy_gemm}, (1000, 1000, 1000), small=(2, 3, 4))
    assert (speeds["ours"], speeds.speedup("ours")) == pytest.approx((2, 0.5))
    for shown in (speeds, speeds.chart()):
        assert "Recorded on Test GPU (2030-01-02), not measured here" in repr(shown)

    other = lesson.sweep("r", {"ours": numpy_gemm}, {1: (1, 8, 8)}, over="M", small=(2, 3, 4))
    assert math.isnan(other[1]["ours"])
    assert "no recording" in repr(other) and "no recording" in repr(other.chart())


def test_a_gpu_that_is_too_old_gets_the_simulator(monkeypatch, capsys):
    def resolve(name=None):
        if name is None:
            raise ce.runtime.GpuTooOldError("a V100")
        return ce.runtime.resolve_backend(name)

    monkeypatch.setattr(module, "resolve_backend", resolve)
    assert not ce.course.start("naive_gemm").on_gpu
    module._session.close()
    assert "older than sm_75" in capsys.readouterr().out


@pytest.mark.slow
def test_a_recording_is_not_passed_off_as_an_edited_kernels(lesson, tmp_path, monkeypatch):
    kernel = sources.refreshed("# Source: cutlass_edu/ladder/rung03_tiled.py (TILE, tiled_kernel)")
    cells = [
        "import numpy as np\nfrom numba import cuda, float32",
        kernel.replace("TILE = 32", "TILE = 8"),
        "def tiled(a, b, d):\n    tiled_kernel[1, (TILE, TILE)](a, b, d)",
        'speeds = lesson.benchmark("r", {"tiled": tiled}, (8, 8, 8), small=(8, 8, 8))',
    ]
    code = " ".join(statement.digest for statement in statements_of(cells))
    values = {"r (f32 at M × N × K = 8 × 8 × 8)": {"tiled": 1.0}, "code": code}
    recorded.Recording({"gpu": "G"}, "2030-01-02", values).save(
        tmp_path / "numbered/lesson_01.json"
    )

    def origin(old, new):
        monkeypatch.setattr(notebook, "cells", [new.join(x.rsplit(old, 1)) for x in cells])
        (path := tmp_path / f"{abs(hash(new))}.py").write_text("\n".join(notebook.cells))
        return runpy.run_path(str(path), {"lesson": lesson})["speeds"].origin

    assert "changed" not in origin("TILE = 8", "TILE = 8  # a note\nunused = 1")
    assert "You have changed tiled_kernel" in origin("float32(0)", "float32(0.0)")
    with pytest.raises(ce.sim.RaceError):
        origin("cuda.syncthreads()", "pass")


def test_a_wrong_contender_is_never_given_a_time(lesson):
    with pytest.raises(WrongResultError, match="idle"):
        lesson.race("r", {"idle": lambda a, b, d: None}, small=(2, 3, 4))


def test_a_recording_of_another_format_is_refused(lesson, tmp_path):
    (tmp_path / "numbered" / "lesson_01.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        lesson.measure("anything", dict, missing=None)


def test_a_fault_that_does_not_come_is_an_error(lesson):
    with pytest.raises(AssertionError, match="RaceError"), lesson.expecting(ce.sim.RaceError):
        ce.sim.run(count, 1, 2, np.zeros(2, np.int32))


@pytest.mark.slow
def test_with_no_compiler_code_comes_from_its_recording(lesson, monkeypatch, tmp_path):
    def no_compiler():
        raise SetupError("no compiler")

    monkeypatch.setenv("CUTLASS_EDU_RECORD", str(tmp_path))
    live = lesson.compiled("count", count, np.zeros(2, np.int32))
    assert live.sass.opcodes()["STG"] == live.ptx.count(r"st\.global") == 1

    monkeypatch.setattr(toolchain, "require", no_compiler)
    again = lesson.compiled("count", count, np.zeros(2, np.int32))
    assert (again.sass.lines, again.registers) == (live.sass.lines, live.registers)
    assert "recorded" in repr(again.sass.grep("STG")) and "recorded" not in repr(live)
    with pytest.raises(SetupError):
        lesson.compiled("never_recorded", count, np.zeros(2, np.int32))


@pytest.mark.slow
def test_a_notebooks_copy_of_a_kernel_compiles_to_the_same_code(lesson):
    scope = {"__name__": "__main__", "np": np, "cuda": cuda, "float32": float32}
    exec(sources.refreshed("# Source: cutlass_edu/ladder/rung01_naive.py (naive_kernel)"), scope)
    arrays = [np.zeros((2, 2), np.float32)] * 3
    ours, theirs = (lesson.compiled("k", k, *arrays) for k in (naive_kernel, scope["naive_kernel"]))
    assert ours.sass.lines == theirs.sass.lines


def test_a_source_cell_is_replaced_by_the_packages_text():
    heading = "# Source: cutlass_edu/ladder/rung03_tiled.py (TILE)"
    assert sources.refreshed(f"{heading}\nTILE = 7") == f"{heading}\nTILE = 32"
    with pytest.raises(ValueError, match="does not define TYLE"):
        sources.refreshed(heading.replace("TILE", "TYLE"))


def test_a_measurement_on_a_shared_gpu_launches_as_a_reader_does(monkeypatch, tmp_path):
    """An observed launch is never remembered, so it would show ten times the host's true time."""
    monkeypatch.setenv("CUTLASS_EDU_GPU_LOCK", str(tmp_path / "lock"))
    arguments = count, (np.zeros(2, np.int32),), ()
    monkeypatch.setattr(relaunch, "split", lambda *_: ("key", [], []))
    with launching.launching_on(replace(resolve_backend("sim"), device=0)):
        with launching.whole_turn():
            assert has_turn() and launcher._key_of(*arguments)[0] is not None
        assert not has_turn() and launcher._key_of(*arguments)[0] is None
