"""Where a kernel runs: a GPU or the simulator, and the limits that it has there."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import takewhile
from traceback import walk_stack

from cutlass_edu.hardware import GPUS, Gpu
from cutlass_edu.runtime.gpu import advice, driver, toolchain
from cutlass_edu.runtime.gpu.advice import GpuTooOldError

BACKEND_VARIABLE = "CUTLASS_EDU_BACKEND"

backend_setting = partial(os.environ._data.get, os.environ.encodekey(BACKEND_VARIABLE))  # type: ignore[attr-defined]
"""The variable's value, undecoded, for a cache's key. ``os.environ.get`` takes a microsecond."""


class SimulatorNotice(UserWarning):
    """Given once, when the simulator is chosen because there is no GPU."""


@dataclass(frozen=True)
class Backend(Gpu):
    """A real or simulated GPU.

    Attributes:
        name: The product's name.
        sm: The architecture whose instructions kernels may use, such as 90.
        sm_count: Its number of multiprocessors.
        shared_bytes_per_block: The most shared memory that one block may have.
        shared_bytes_per_sm: The shared memory that resident blocks divide between them.
        l2_bytes: The size of the L2 cache.
        threads_per_sm: The most threads resident on one multiprocessor.
        blocks_per_sm: The most blocks resident on one multiprocessor.
        device: The GPU's ordinal, or None for the simulator.
        hardware_sm: The real GPU's architecture, which may be newer than `sm`.
    """

    device: int | None = None
    hardware_sm: int | None = None

    @property
    def is_simulated(self) -> bool:
        """Whether kernels run on the CPU."""
        return self.device is None

    @property
    def arch(self) -> str:
        """The target that kernels are compiled for. Only "sm_90a" has wgmma."""
        return "sm_90a" if self.sm == 90 else f"sm_{self.sm}"

    @property
    def hardware_arch(self) -> str:
        """The target that kernels are assembled for."""
        return self.arch if self.hardware_sm in (None, self.sm) else f"sm_{self.hardware_sm}"

    def __str__(self) -> str:
        return f"{'simulated ' if self.is_simulated else ''}{self.name} (sm_{self.sm})"


SIMULATED = {gpu.sm: Backend(**asdict(gpu)) for gpu in GPUS.values()}
_ARCHITECTURES = {f"sm_{sm}": sm for sm in SIMULATED} | {"sm_90a": 90}


_defaults: list[Backend] = []


@contextlib.contextmanager
def by_default(backend: Backend) -> Iterator[None]:
    """Within this block, what names no backend gets this one, which need not have a name."""
    _defaults.append(backend)
    try:
        yield
    finally:
        _defaults.pop()


def resolve_backend(backend: str | Backend | None = None, device: int | None = None) -> Backend:
    """Find the backend that a name stands for.

    Args:
        backend: "gpu" or "sim", either with an architecture ("sim:sm_75"). None means the
            ``CUTLASS_EDU_BACKEND`` variable, else the GPU if there is one, else the simulator.
        device: Which GPU; the current one by default.

    >>> print(resolve_backend("sim:sm_75"))
    simulated T4 (sm_75)
    """
    if isinstance(backend := backend_in_force(backend), Backend):
        return backend
    kind, colon, arch = str(backend).partition(":")
    if kind not in ("gpu", "sim") or (colon and arch not in _ARCHITECTURES):
        raise ValueError(
            f"backend must be 'gpu' or 'sim', alone or as in 'sim:sm_75' with one of "
            f"{', '.join(_ARCHITECTURES)}; not {backend!r}"
        )
    if kind == "sim":
        return SIMULATED[_ARCHITECTURES.get(arch, 90)]
    return _gpu(driver.current_device() if device is None else device, _ARCHITECTURES.get(arch))


def backend_in_force(backend: str | Backend | None) -> str | Backend:
    """The backend or name that was given, or else the one that applies by default."""
    if backend is not None:
        return backend
    return _defaults[-1] if _defaults else os.environ.get(BACKEND_VARIABLE) or _default()


def wants_simulator(backend: str | Backend) -> bool:
    """Whether `resolve_backend` would give the simulator, found without choosing among GPUs."""
    if isinstance(backend, Backend):
        return backend.is_simulated
    return str(backend).partition(":")[0] != "gpu"


def has_gpu() -> bool:
    """Whether an NVIDIA GPU is visible. It makes no CUDA context."""
    return driver.device_count() > 0


@cache
def _default() -> str:
    if has_gpu():
        return "gpu"
    warnings.warn(
        "No NVIDIA GPU was found, so kernels run on the simulator: the same results, far slower. "
        "Set CUTLASS_EDU_BACKEND=sim to choose that without this notice.",
        SimulatorNotice,
        stacklevel=_depth_inside_package(),
    )
    return "sim"


def _depth_inside_package() -> int:
    """The ``stacklevel`` at which a warning from the caller points at the user's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    return 1 + len(list(takewhile(lambda name: name.startswith("cutlass_edu."), modules)))


def describe_gpu(device: int) -> Backend:
    """Read a GPU's limits from the driver."""
    major, minor = (driver.attribute(device, f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
    return Backend(
        name=driver.device_name(device),
        sm=10 * major + minor,
        sm_count=driver.attribute(device, "MULTIPROCESSOR_COUNT"),
        shared_bytes_per_block=driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_bytes_per_sm=driver.attribute(device, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2_bytes=driver.attribute(device, "L2_CACHE_SIZE"),
        threads_per_sm=driver.attribute(device, "MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks_per_sm=driver.attribute(device, "MAX_BLOCKS_PER_MULTIPROCESSOR"),
        device=device,
        hardware_sm=10 * major + minor,
    )


@cache
def _gpu(device: int, held_to: int | None) -> Backend:
    gpu = describe_gpu(device)
    if gpu.sm < min(SIMULATED):  # First, since no wheel would cure it.
        raise GpuTooOldError(advice.old_gpu(str(gpu)))
    toolchain.require()
    if held_to in (None, gpu.sm):
        return gpu
    if held_to > gpu.sm or held_to == 90:  # No later GPU has Hopper's wgmma.
        raise ValueError(f"backend 'gpu:sm_{held_to}' needs instructions that the {gpu} lacks")
    older = SIMULATED[held_to]
    return replace(
        gpu,
        sm=held_to,
        shared_bytes_per_block=min(gpu.shared_bytes_per_block, older.shared_bytes_per_block),
        shared_bytes_per_sm=min(gpu.shared_bytes_per_sm, older.shared_bytes_per_sm),
    )
