"""For each broken set-up, `doctor` says what to type, and the library says the same."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from cutlass_edu.cli import app
from cutlass_edu.course.syllabus import SYLLABUS
from cutlass_edu.runtime import (
    GpuTooOldError,
    SetupError,
    SimulatorNotice,
    backend,
    resolve_backend,
)
from cutlass_edu.runtime.gpu import advice, driver, toolchain

HEALTHY = {"numba-cuda": "0.30.4", "cuda-bindings": "12.9.0", "ptxas": "12.9.86"}


class FakeDriver:
    def __init__(self, version=12080, status=0):
        self.version, self.status = version, status

    def cuInit(self, flags):
        return self.status

    def cuDriverGetVersion(self, found):
        found._obj.value = self.version
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = 1
        return 0


@pytest.fixture
def machine(monkeypatch):
    """Pretend to have a T4, this driver and these versions."""

    def forget():
        for remembered in driver.device_count, driver.api, backend._gpu, backend._default:
            remembered.cache_clear()

    def pretend(library, versions=()):
        versions = HEALTHY | dict(versions)
        t4 = backend.replace(backend.SIMULATED[75], device=0)
        monkeypatch.delenv("CUTLASS_EDU_BACKEND", raising=False)
        monkeypatch.setattr(driver, "_library", lambda: library)
        if library is not None:
            monkeypatch.setattr(driver, "current_device", lambda: 0)
        monkeypatch.setattr(backend, "describe_gpu", lambda device: t4)
        monkeypatch.setattr(toolchain, "package_version", versions.get)
        monkeypatch.setattr(toolchain, "ptxas_version", lambda: versions["ptxas"])
        monkeypatch.setattr(toolchain, "find_tool", str)
        monkeypatch.setattr(toolchain, "_nvvm_identity", str)
        monkeypatch.setattr(toolchain, "_load_library", str)
        forget()

    yield pretend
    forget()


def doctor():
    result = CliRunner().invoke(app, ["doctor"], catch_exceptions=False)
    return result.exit_code, result.output


def test_a_healthy_t4(machine):
    machine(FakeDriver())
    status, report = doctor()
    assert status == 0
    newer = ", ".join(lesson.name[:2] for lesson in SYLLABUS if lesson.needs > 75)
    for fact in "CUDA 12.8", "T4 (sm_75)", "ptxas 12.9.86", f" {newer} run on the simulator":
        assert fact in report


def test_no_driver_is_no_fault_until_a_gpu_is_asked_for(machine, monkeypatch):
    machine(None)
    status, report = doctor()
    assert status == 0 and "nvidia-smi" in report and "all run on the simulator" in report
    with pytest.raises(SetupError, match="nvidia-smi"):
        resolve_backend("gpu")
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "gpu")
    assert doctor()[0] == 1


@pytest.mark.parametrize(
    ("library", "versions", "words"),
    [
        (FakeDriver(status=803), {}, ["CUDA error 803", "reboot"]),
        (FakeDriver(status=3), {}, ["forked", "spawn"]),
        (FakeDriver(), {"ptxas": "13.0.88"}, ["13.0.88", "CUDA 12.8", "cutlass-edu[cu12]"]),
        (FakeDriver(), {"numba-cuda": "0.22.2"}, ["0.22.2", "0.30.4", "cutlass-edu[cu12]"]),
        (FakeDriver(13000), {"numba-cuda": None}, ["needs numba-cuda", "cutlass-edu[cu13]"]),
    ],
    ids=["broken driver", "forked", "toolkit newer than driver", "old numba-cuda", "no numba-cuda"],
)
def test_a_broken_set_up_is_never_hidden_by_the_simulator(machine, library, versions, words):
    machine(library, versions)
    with pytest.raises(SetupError) as raised:
        resolve_backend()
    assert all(word in str(raised.value) for word in words)
    status, report = doctor()
    assert status == 1 and report.count(str(raised.value)) == 1


def test_a_gpu_that_is_too_old_is_named_before_any_missing_wheel(machine, monkeypatch):
    machine(FakeDriver(), {"numba-cuda": None})
    v100 = backend.replace(backend.SIMULATED[75], name="V100", sm=70, device=0)
    monkeypatch.setattr(backend, "describe_gpu", lambda device: v100)
    with pytest.raises(GpuTooOldError, match=r"V100 \(sm_70\) is older"):
        resolve_backend()


@pytest.mark.parametrize(
    ("platform", "in_notebook", "setting", "removing"),
    [
        ("linux", False, "export CUTLASS_EDU_BACKEND=sim", "unset "),
        ("win32", False, '$env:CUTLASS_EDU_BACKEND = "sim"', "Remove-Item Env:"),
        ("linux", True, "%env CUTLASS_EDU_BACKEND=sim", "unset "),
    ],
)
def test_advice_can_be_typed_where_it_is_read(
    monkeypatch, platform, in_notebook, setting, removing
):
    names = {"get_ipython": object} if in_notebook else {}
    monkeypatch.setattr(advice, "builtins", SimpleNamespace(**names))
    monkeypatch.setattr(advice, "sys", SimpleNamespace(platform=platform))
    assert advice.old_gpu("V100").endswith(setting) and advice.no_gpu().endswith(setting)
    assert advice.numba_simulator().endswith(f"{removing}NUMBA_ENABLE_CUDASIM")


@pytest.mark.parametrize("error", [ImportError, KeyError, OSError, AttributeError])
def test_any_exception_is_a_problem_and_not_a_traceback(machine, monkeypatch, error):
    def fail():
        raise error("cuda.core requires another cuda-bindings")

    machine(FakeDriver())
    monkeypatch.setattr(toolchain, "ptxas_version", fail)
    status, report = doctor()
    assert status == 1 and "safe to delete" in report
    assert "requires another cuda-bindings" in report and 'pip install "cutlass-edu[cu' in report


def test_packages_that_cannot_be_imported_are_a_problem_even_with_no_gpu(machine, monkeypatch):
    machine(None)
    monkeypatch.setitem(sys.modules, "numba.cuda", None)
    status, report = doctor()
    assert status == 1 and "imports   see problem 1" in report


def test_a_pathfinder_that_does_not_know_ptxas_asks_for_the_wheels(monkeypatch):
    def find(name):
        raise LookupError(f"Binary {name!r} is not supported")

    monkeypatch.setattr(pytest.importorskip("cuda.pathfinder"), "find_nvidia_binary_utility", find)
    with pytest.raises(SetupError, match=r"needs ptxas\. Type: pip install"):
        toolchain.find_tool.__wrapped__("ptxas")


def test_the_disassembler_s_warnings_are_not_shown(monkeypatch, tmp_path, capfd):
    tool = tmp_path / "nvdisasm"
    tool.write_text("#!/bin/sh\necho 'nvdisasm warning : old cubin' >&2\necho HMMA\n")
    tool.chmod(0o755)
    monkeypatch.setattr(toolchain, "find_tool", lambda name: str(tool))
    assert toolchain.disassemble(b"") == "HMMA\n" and capfd.readouterr().err == ""


def test_the_fallback_gives_one_notice_at_the_callers_line(machine):
    machine(None)
    with pytest.warns(SimulatorNotice) as notices:
        assert resolve_backend().is_simulated and resolve_backend().is_simulated
    assert [notice.filename for notice in notices] == [__file__]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", [("-m", "cutlass_edu", "doctor"), ("-c", "from cutlass_edu import gemm")]
)
def test_numbas_own_simulator(monkeypatch, command):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert (done.stdout + done.stderr).endswith("unset NUMBA_ENABLE_CUDASIM\n")


def test_an_unwritable_cache(machine, monkeypatch, tmp_path):
    machine(None)
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTLASS_EDU_CACHE", str(tmp_path / "file" / "cache"))
    status, report = doctor()
    assert status == 1 and "export CUTLASS_EDU_CACHE=" in report


def test_importing_the_package_loads_nothing_heavy():
    script = (
        "import sys; before = set(sys.modules)\n"  # CUDA 12's wheels import `cuda` at start-up.
        "import cutlass_edu; print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "cutlass_edu" in loaded
    assert not {"torch", "cupy", "jax", "matplotlib", "numba", "cuda"} & set(loaded)


@pytest.mark.skipif(not toolchain.is_installed(), reason="needs the CUDA compiler")
@pytest.mark.parametrize("missing", ["nvvm", "nvrtc"])
def test_a_toolkit_that_lacks_a_library_is_no_compiler(monkeypatch, missing):
    from cuda import pathfinder

    def load(name, real=pathfinder.load_nvidia_dynamic_lib):
        if name == missing:
            raise pathfinder.DynamicLibNotFoundError(name)
        return real(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    toolchain._load_library.cache_clear()
    with pytest.raises(SetupError, match=f"needs {missing.upper()}"):
        toolchain.require()
    assert not toolchain.is_installed()
