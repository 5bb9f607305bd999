"""A GPU on the CPU: it runs any Numba-CUDA kernel, finds its bugs and counts its traffic."""

import importlib
from typing import TYPE_CHECKING, Any

from cutlass_edu.sim.checking.forgiving import KernelWarning
from cutlass_edu.sim.errors import (
    BarrierError,
    DeadlockError,
    DivergenceError,
    KernelError,
    MisalignedError,
    OutOfBoundsError,
    RaceError,
    TooLargeError,
    UninitializedError,
    UnsupportedError,
    Witness,
)
from cutlass_edu.sim.source import Site
from cutlass_edu.sim.timeline import Span

if TYPE_CHECKING:
    from cutlass_edu.sim.estimating.model import estimate
    from cutlass_edu.sim.estimating.result import Estimate
    from cutlass_edu.sim.host.patching import disable, enable, is_enabled
    from cutlass_edu.sim.launch import reports, run
    from cutlass_edu.sim.progress import Limits, check_work, limits
    from cutlass_edu.sim.report import Counts, LineCounts, Report

__all__ = [
    "BarrierError", "Counts", "DeadlockError", "DivergenceError", "Estimate", "KernelError",
    "KernelWarning", "Limits", "LineCounts", "MisalignedError", "OutOfBoundsError", "RaceError",
    "Report", "Site", "Span", "TooLargeError", "UninitializedError", "UnsupportedError", "Witness",
    "check_work", "disable", "enable", "estimate", "is_enabled", "limits", "reports", "run",
]  # fmt: skip

# Every instruction imports `machine`. The rest loads on first use, so a GPU's programs skip it.
_HOMES = {
    "estimating.model": ("estimate",),
    "estimating.result": ("Estimate",),
    "host.patching": ("disable", "enable", "is_enabled"),
    "launch": ("reports", "run"),
    "progress": ("Limits", "check_work", "limits"),
    "report": ("Counts", "LineCounts", "Report"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name == home or name in names:
            module = importlib.import_module(f"{__name__}.{home}")
            return module if name == home else globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
