"""Not waiting for the compiler: a compiled kernel that gives the same bits runs meanwhile.

An element of D is a sum along K, in an order that the tile's M and N have no part in. So two
kernels agree in every bit if they use the same instruction and cut K into the same slices.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass_edu.device.options import Options
from cutlass_edu.device.planner import Planner
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling import background
from cutlass_edu.runtime.compiling.compiler import NotCompiledError, without_compiling

MakePlanner = Callable[[Options, Backend], Planner]

_WHOLE = ("data_parallel", "persistent")
_SLICED = ("split_k_serial", "split_k_parallel")  # Both add a tile's slices up in order.
_GENERAL_TILE = 128, 128
_USED: set[GemmConfig] = set()  # Those that have been planned here, and so may be compiled.


class _Thread(threading.local):
    is_rehearsing = False


_thread = _Thread()


class StandIn(NamedTuple):
    """A plan to run, and the kernels that the best plan is waiting for: none if it is the best."""

    planner: Planner
    awaited: list[str]


def may_stand_in(options: Options, backend: Backend) -> bool:
    """Whether a call leaves the kernel to us. The order of a reduction's sum follows the tile."""
    is_free = options.config is None and not options.is_grouped and options.formula.is_elementwise
    return is_free and not backend.is_simulated and background.is_enabled()


def note_use(config: GemmConfig | None) -> None:
    """Let a configuration stand in for others."""
    if config is not None:
        _USED.add(replace(config, split_k=1) if config.split_k > 1 else config)


def equivalents(best: GemmConfig) -> list[GemmConfig]:
    """The configurations that give the same bits as this one: the general one, then any in use.

    The count of slices is a kernel's argument, so the *general* kernel serves for any count, and
    for whole tiles too. Stream-K has no equivalent, since its tiles decide where K is cut.
    """
    if best.family != "hopper" or best.schedule not in (*_WHOLE, *_SLICED):
        return []
    general = GemmConfig(best.family, (*_GENERAL_TILE, best.tile[2]), schedule="split_k_serial")
    schedules = _WHOLE if best.schedule in _WHOLE else _SLICED
    used = [
        config
        for config in _USED.copy() - {general}
        if (config.family, config.tile[2]) == (best.family, best.tile[2])
        and config.schedule in schedules
    ]
    used.sort(key=lambda x: abs(math.log(math.prod(x.tile) / math.prod(best.tile))))
    return [replace(config, split_k=best.split_k) for config in (general, *used)]


def without_waiting(make: MakePlanner, options: Options, backend: Backend) -> StandIn | None:
    """The best plan if it is compiled, or else an equivalent one. None if the best must do."""
    with contextlib.suppress(NotCompiledError), without_compiling():
        return StandIn(_compiled(make(options, backend)), [])
    best = make(options, _offline(backend))
    others = equivalents(best.config) if best.config else []
    if not others or not (awaited := best.program.order(backend)):
        return None
    # If none is compiled, wait for the general one, so that no later shape has to wait at all.
    attempts: list[tuple[GemmConfig, Any]] = [(x, without_compiling()) for x in others]
    for config, rule in (*attempts, (others[0], contextlib.nullcontext())):
        with contextlib.suppress(NotCompiledError, ValueError), rule:  # It may not suit the types.
            return StandIn(_compiled(_standing_in(config, make, options, backend)), awaited)
    return None


def _offline(backend: Backend) -> Backend:
    """Planning for a real GPU compiles, to ask it how many blocks fit. For this one it does not."""
    return replace(backend, device=None)


def _standing_in(
    config: GemmConfig, make: MakePlanner, options: Options, backend: Backend
) -> Planner:
    """Plan as if L2 had no limit, since a D that exceeds it is stored by another kernel."""
    return make(options._replace(config=config, split_k=None), replace(backend, l2_bytes=2**62))


def _compiled(planner: Planner) -> Planner:
    for launch in planner.program.launches:
        launch.compile(planner.program.backend)
    return planner


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Within this block, this thread's calls only order their kernels: they compute nothing."""
    _thread.is_rehearsing = True
    try:
        yield
    finally:
        _thread.is_rehearsing = False


def is_rehearsing() -> bool:
    """Whether this thread is inside `rehearsal`."""
    return _thread.is_rehearsing


def rehearse(make: MakePlanner, options: Options, backend: Backend) -> None:
    """Have a call's kernel compiled, and the general one that would serve its other shapes."""
    planners = [best := make(options, _offline(backend))]
    if may_stand_in(options, backend) and best.config and (others := equivalents(best.config)):
        with contextlib.suppress(ValueError):  # It does not suit every epilogue.
            planners.append(_standing_in(others[0], make, options, _offline(backend)))
    for planner in planners:
        if planner.program.order(backend) is None:
            for launch in planner.program.launches:
                launch.compile(backend)
    note_use(best.config)
