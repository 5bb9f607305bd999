import csv
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from rich.console import Console

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, E4M3, F32, F64
from cutlass_edu.profiler import roofs, workbench
from cutlass_edu.profiler.results import CUTLASS_COLUMNS, FORMAT
from cutlass_edu.profiler.summary import print_profile
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.timing.case import Case

SMALL = {"m": 64, "n": 32, "k": 128, "backend": "sim"}


def profile(**flags):
    return ce.profiler.profile(**SMALL | flags)


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def wrong_kernels(monkeypatch):
    right = Case.gemm
    monkeypatch.setattr(Case, "gemm", lambda case, **rest: right(replace(case, alpha=1.1), **rest))


def test_the_simulator_verifies_and_counts_and_gives_no_times():
    (row,) = profile(kernels="hopper_64x32x64_data_parallel", beta=1).rows()
    assert (row["Disposition"], row["Status"]) == ("passed", "success")
    assert row["Bytes"] == 2 * (64 * 128 + 128 * 32 + 2 * 64 * 32)
    assert row["Flops"] == 2 * (64 * 32 * 128 + 64 * 32)
    assert row["GlobalBytesWritten"] == 2 * 64 * 32
    assert row["MatrixInstructions"] == 4 * 128 // 16
    assert [row[x] for x in ("Runtime", "GB/s", "GFLOPs", "Ratio", "Roofline")] == [None] * 5


def test_a_wrong_kernel_is_reported_and_never_timed(backend, wrong_kernels, monkeypatch):
    monkeypatch.setattr(workbench, "time_in_turns", None)
    (result,) = profile(backend=backend).faults
    assert result.disposition == "incorrect" and result.note.startswith("d[")
    assert result.seconds is None and result.error == pytest.approx(0.1, abs=0.01)


def test_without_verification_nothing_is_said_to_have_passed(wrong_kernels):
    (result,) = profile(verification_enabled="false")
    assert (result.disposition, result.error) == ("not_verified", None)


def test_a_problem_too_large_for_the_simulator_is_refused_and_the_rest_run():
    found = profile(m="64,16777216")
    assert [result.disposition for result in found] == ["passed", "not_supported"]
    assert "simulator's limit" in repr(found)


def test_the_seed_decides_the_inputs():
    assert profile(seed=1)[0].error == profile(seed=1)[0].error != profile(seed=2)[0].error


def test_the_csv_has_cutlass_columns_then_ours_and_the_json_agrees(tmp_path):
    profile(output=tmp_path / "report.csv", json=tmp_path / "x.json", tags="run:7", A="f16")
    (row,) = rows_of(tmp_path / "report.gemm.csv")
    ours = ["Ratio", "Error", "Spread", "Registers", "SpillBytes", "Roofline"]
    assert len(CUTLASS_COLUMNS) == 51
    assert list(row)[:58] == ["run", *CUTLASS_COLUMNS, *ours]
    assert [row[x] for x in ("run", "m", "B", "Runtime")] == ["7", "64", "f16:column", ""]
    stored = json.loads((tmp_path / "x.json").read_text())
    assert stored["format"] == int(row["Format"]) == FORMAT
    assert list(stored["results"][0]) == list(row)
    assert stored["results"][0]["Error"] == pytest.approx(float(row["Error"]))


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "-x", "@A1", "+1", "007", "3-4", "1e5", "Mar-1", "1.10"]
    lines = "".join(f"{name},8,8,8\n" for name in names)
    (tmp_path / "s.csv").write_text(f'name,m,n,k\n{lines}"naïve, ""x""",8,8,8\n', encoding="utf-8")
    flags = {"mode": "dry_run", "backend": "sim", "alpha": -1, "tags": {"=a": "=b"}}
    ce.profiler.profile(shapes=tmp_path / "s.csv", output=tmp_path / "r", **flags)
    rows = rows_of(tmp_path / "r.gemm.csv")
    assert [row["name"] for row in rows] == [*("'" + name for name in names), 'naïve, "x"']
    assert (rows[0]["'=a"], rows[0]["alpha"]) == ("'=b", "-1")


def test_append_adds_rows_or_refuses_and_loses_nothing(tmp_path):
    flags, path = (
        {"mode": "dry_run", "output": tmp_path / "r", "append": True},
        tmp_path / "r.gemm.csv",
    )
    profile(**flags, tags="run:é")
    path.write_bytes(path.read_bytes().rstrip())
    profile(**flags, tags="run:b", m=128)
    assert [(row["run"], row["m"]) for row in rows_of(path)] == [("é", "64"), ("b", "128")]
    with pytest.raises(ValueError, match="other columns"):
        profile(**flags)
    path.write_bytes(newer := path.read_bytes().replace(b",1\r\n", b",2\r\n"))
    with pytest.raises(ValueError, match="in format 2"):
        profile(**flags, tags="run:c")
    assert path.read_bytes() == newer


def test_an_interrupted_run_keeps_what_it_has(tmp_path):
    def interrupt(text, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        profile(m="8,16", output=tmp_path / "r", progress=interrupt)
    assert [row["m"] for row in rows_of(tmp_path / "r.gemm.csv")] == ["8"]


@pytest.mark.slow
@pytest.mark.parametrize("problems", [1, 3, 50])
def test_times_become_columns_and_pictures(problems, tmp_path):
    found = profile(m=range(1000, 1000 + problems), n=1000, k=1000, mode="dry_run")
    times = {"seconds": 1e-5, "cublas_seconds": 2e-5, "roof": roofs.Roof(1e15, 1e12)}
    found.results[:] = [replace(result, name="$a^$", **times) for result in found]
    row = found.rows()[0]
    assert (row["Runtime"], row["Ratio"], row["Roofline"]) == pytest.approx((0.01, 2, 0.6))
    assert (row["GFLOPs"], row["GB/s"]) == pytest.approx((200_200, 6e11 / 2**30))
    picture = found.plot()
    picture.save(tmp_path / "x.svg")
    assert " 200" in picture.alt


def test_a_narrow_terminal_breaks_no_name_and_obeys_no_escape():
    found = profile(m="4096,8192", kernels="2x1cluster_pingpong", mode="dry_run")
    found.results[0] = replace(found[0], name="\x1b[2J[red]")
    console = Console(width=80, force_terminal=True, color_system=None)
    with console.capture() as captured:
        print_profile(found, console)
    assert all(str(result.config) in captured.get() for result in found)
    assert "\x1b" not in captured.get() and "[red]" in captured.get()


def test_roofs_give_the_data_sheets_figures():
    def teraflops(element, arch, gigahertz):
        gpu = resolve_backend(f"sim:{arch}")
        return 2e-3 * roofs.multiply_adds_per_cycle(element, gpu) * gpu.sm_count * gigahertz

    found = [teraflops(x, "sm_90", 1.83) for x in (BF16, E4M3)]
    found += [teraflops(x, "sm_90", 1.98) for x in (F32, F64)]
    assert found == pytest.approx([989, 1979, 67, 67], rel=0.01)
    assert teraflops(BF16, "sm_80", 1.41) == pytest.approx(312, rel=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not toolchain.is_installed(), reason="needs the CUDA compiler")
def test_other_processes_compile_and_registers_are_reported(monkeypatch):
    monkeypatch.setattr(toolchain, "assemble", None)  # So this process cannot.
    found = profile(kernels="hopper_64x8x64_persistent,hopper_64x16x64_persistent", jobs=2)
    assert [row["SpillBytes"] for row in found.rows()] == [0, 0]
    assert all(16 < row["Registers"] < 256 for row in found.rows())


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_a_gpu_times_each_kernel_beside_cublas(graphs):
    flags = {"m": 512, "n": 512, "k": 512, "A": "f16", "beta": "0,1", "workspace_count": 2}
    found = profile(**flags, backend="gpu", profiling_iterations=20, use_cuda_graphs=graphs)
    assert [(result.disposition, result.iterations) for result in found] == [("passed", 20)] * 2
    assert all(result.seconds > 0 and 0 < result.roofline < 1 for result in found)
    assert (found[0].ratio is None) == (ce.timing.cublas_library() is None)


@pytest.mark.gpu
@pytest.mark.parametrize("missing", [["torch"], ["torch", "cupy"]], ids=" ".join)
def test_a_gpu_needs_no_array_library(missing):
    script = f"""
import sys
sys.modules.update(dict.fromkeys({missing}))
import cutlass_edu as ce
found = ce.profiler.profile(m=512, n=512, k=512, A="f16,bf16", backend="gpu", workspace_count=2)
assert all(x.disposition == "passed" and x.seconds for x in found), found
assert (found[0].ratio is None) == (ce.timing.cublas_library() is None), found
"""
    subprocess.run([sys.executable, "-c", script], check=True)
