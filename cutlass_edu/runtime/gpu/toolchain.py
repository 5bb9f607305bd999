"""NVIDIA's command-line tools, and whether the installed compiler suits the driver."""

import os
import re
import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from cutlass_edu.runtime.gpu import advice, driver
from cutlass_edu.runtime.gpu.advice import SetupError


class AssemblyError(RuntimeError):
    """ptxas refused a kernel's PTX."""


@cache
def package_version(name: str) -> str | None:
    """An installed distribution's version, found without importing it."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def find_tool(name: str) -> str:
    """The path of a CUDA program, from a wheel or a toolkit."""
    try:
        from cuda.pathfinder import find_nvidia_binary_utility

        path = find_nvidia_binary_utility(name)
    except Exception as error:  # It is missing, or is too old to know this program's name.
        raise SetupError(advice.missing_tool(name, driver.major_version())) from error
    if path is None:
        raise SetupError(advice.missing_tool(name, driver.major_version()))
    return str(path)


@cache
def ptxas_version() -> str:
    """Such as "13.0.88"."""
    banner = subprocess.check_output([find_tool("ptxas"), "--version"], text=True)
    return str(re.findall(r"V(\d+\.\d+\.\d+)", banner)[0])


@cache
def _load_library(name: str) -> str | None:
    """Load a CUDA library from a wheel or a toolkit, and give its path if that is known."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return load_nvidia_dynamic_lib(name).abs_path
    except DynamicLibNotFoundError as error:
        raise SetupError(advice.missing_tool(name.upper(), driver.major_version())) from error


def _nvvm_identity() -> str:
    """Tell one build of NVVM, which turns Numba's output into PTX, from another."""
    path = _load_library("nvvm")
    return f"{Path(path).name} of {Path(path).stat().st_size} bytes" if path else "unknown"


@cache
def versions() -> dict[str, str | None]:
    """Every tool that has a hand in a cubin."""
    packages = {name: package_version(name) for name in ("numba", "numba-cuda", "llvmlite")}
    return packages | {"ptxas": ptxas_version(), "nvvm": _nvvm_identity()}


def refuse_numba_simulator() -> None:
    """Raise a `SetupError` if Numba's own simulator has replaced ``cuda.jit``."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        raise SetupError(advice.numba_simulator())


def has_numba_cuda() -> bool:
    """Whether a numba-cuda is installed that is new enough."""
    numbers = re.findall(r"\d+", package_version("numba-cuda") or "0")
    return tuple(map(int, numbers[:3])) >= advice.OLDEST_NUMBA_CUDA


def require() -> None:
    """Raise a `SetupError`, with the cure, unless kernels can be compiled for this machine."""
    major = driver.major_version()
    refuse_numba_simulator()
    found = package_version("numba-cuda")
    if found is None:
        raise SetupError(advice.missing_tool("numba-cuda", major))
    if not has_numba_cuda():
        raise SetupError(advice.old_numba_cuda(found, major))
    # A cubin runs on any driver of its own major version or later.
    for tool, version in (
        ("ptxas", ptxas_version()),
        ("cuda-bindings", package_version("cuda-bindings")),
    ):
        if major and version and int(version.split(".")[0]) > major:
            raise SetupError(advice.wrong_wheels(tool, version, driver.version_text()))
    _load_library("nvvm")
    _load_library("nvrtc")  # numba-cuda asks it which architectures there are.


def is_installed() -> bool:
    """Whether `require` is content."""
    try:
        require()
    except SetupError:
        return False
    return True


def assemble(ptx: str, arch: str, options: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """Turn PTX into a cubin, and give ptxas's report.

    The driver could do this, but only for PTX no newer than itself; and nvJitLink, which Numba
    uses, ignores ``setmaxnreg`` and serialises wgmma.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [find_tool("ptxas"), "-v", f"-arch={arch}", *options, "kernel.ptx", "-o", "out"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            lines = ptx.splitlines()
            numbers = dict.fromkeys(int(n) for n in re.findall(r"line (\d+);", done.stderr))
            quoted = "".join(f"\n{n}: {lines[n - 1].strip()}" for n in list(numbers)[:5])
            raise AssemblyError(
                f"ptxas refused the kernel for {arch}:\n{done.stderr[:2000]}{quoted}"
            )
        return Path(folder, "out").read_bytes(), done.stderr


def disassemble(cubin: bytes) -> str:
    """The machine code (SASS) in a cubin, as text."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        # It warns of a CUDA 12 cubin, which it reads correctly; so its errors are kept back.
        command = [find_tool("nvdisasm"), "-c", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"nvdisasm could not read the kernel:\n{done.stderr}")
    return done.stdout
