"""``cutlass-edu ladder``."""

import dataclasses
import inspect
import json

import pytest
from typer.testing import CliRunner

from cutlass_edu.cli import app, ladder_table
from cutlass_edu.ladder import RUNGS, coalesced, naive


def ladder(*args):
    return CliRunner().invoke(app, ["ladder", *map(str, args)], catch_exceptions=False)


def rows(output):
    lines = output.splitlines()
    return {r.name: x[len(r.name) :].split() for r in RUNGS for x in lines if x.startswith(r.name)}


@pytest.mark.slow
def test_the_simulator_verifies_every_rung_and_counts_its_traffic(tmp_path):
    done = ladder("--backend", "sim", "--chart", tmp_path / "ladder.svg")
    table = rows(done.output)
    assert done.exit_code == 0
    assert [table[rung.name][2] for rung in RUNGS] == ["exact"] * len(RUNGS)
    assert [float(table[name][3]) for name in ("naive", "coalesced", "tiled")] == [33, 5, 0.25]
    assert "Recorded on NVIDIA H100" in done.output
    assert "<svg" in (tmp_path / "ladder.svg").read_text()


def test_a_wrong_rung_fails_the_command_and_says_where(monkeypatch):
    broken = dataclasses.replace(naive, gemm=lambda a, b, d, backend: None)
    monkeypatch.setattr(ladder_table, "RUNGS", [broken])
    done = ladder("--backend", "sim")
    assert done.exit_code == 1
    assert "WRONG" in done.output and "d[0, 0] is NaN" in done.output


@pytest.mark.slow
def test_the_readers_rungs_run_under_ours(tmp_path, monkeypatch):
    folder = tmp_path / "cutlass-edu-course" / "my_kernels"
    folder.mkdir(parents=True)
    source = inspect.getsource(inspect.getmodule(coalesced.gemm))
    (folder / "naive_2.py").write_text("raise SystemError('an older answer')")
    (folder / "naive_10.py").write_text(f"{source}\ngemm = coalesced.gemm", encoding="utf-8-sig")
    (folder / "coalesced_1.py").write_text("def gemm(a, b, d): pass")
    monkeypatch.delenv("CUTLASS_EDU_KERNELS")
    monkeypatch.chdir(tmp_path)
    done = ladder("naive", "coalesced", "--backend", "sim", "--chart", "ladder.svg")
    yours = [line.split()[1:] for line in done.output.splitlines() if line.startswith("  yours")]
    assert yours == [["exact", "5.00", "-", "-"], ["WRONG"]]
    assert done.exit_code == 1 and "coalesced_1.py: WrongResultError" in done.output
    assert "yours: built" in (tmp_path / "ladder.svg").read_text()
    with pytest.raises(ValueError, match="holds no kept rung"):
        ladder("--mine", tmp_path)


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["fast"], "no rung 'fast'"),
        (["--record", "x.json"], "needs a GPU"),
        (["--chart", "x.txt"], "x.txt"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(args, says):
    with pytest.raises(ValueError, match=says):
        ladder("--backend", "sim", *args)


@pytest.mark.gpu
def test_a_gpu_records_its_speeds_with_the_method(tmp_path):
    done = ladder(
        "tiled", "--backend", "gpu", "--shape", 300, 200, 100, "--record", tmp_path / "r.json"
    )
    stored = json.loads((tmp_path / "r.json").read_text())
    assert done.exit_code == 0 and rows(done.output)["tiled"][2] == "exact"
    assert stored["values"]["shape"] == [300, 200, 100] and stored["values"]["method"]
    assert {"gpu", "driver", "numba-cuda"} <= set(stored["machine"])
