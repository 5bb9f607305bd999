"""Send ``kernel[grid, block](...)`` through `ce.launch`, for the length of a lesson.

Numba's own launcher would do for most lessons. Ours also keeps compiled kernels between sessions,
allows a block all of the GPU's shared memory, and holds a GPU to an older one's instructions.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from numba import cuda

from cutlass_edu import sim
from cutlass_edu.runtime import Backend, Launch, launch
from cutlass_edu.runtime.arguments import map_arrays
from cutlass_edu.runtime.launcher import BoundLaunch
from cutlass_edu.timing.racing import exclusive, has_turn

BACKEND_VARIABLE = "CUTLASS_EDU_BACKEND"


@contextlib.contextmanager
def launching_on(backend: Backend) -> Iterator[None]:
    """Make one backend the default for every way of launching a kernel."""
    name = f"{'sim' if backend.is_simulated else 'gpu'}:sm_{backend.sm}"
    with contextlib.ExitStack() as stack:
        if backend.is_simulated or backend.sm != backend.hardware_sm:
            stack.enter_context(_default_backend(name))
        if backend.is_simulated:
            stack.enter_context(sim.enable(f"sm_{backend.sm}"))
        elif not has_turn():
            stack.enter_context(_taking_turns())
        stack.enter_context(mock.patch.object(type(cuda.jit(lambda: None)), "__getitem__", _ready))
        yield


@contextlib.contextmanager
def _default_backend(name: str) -> Iterator[None]:
    before = os.environ.get(BACKEND_VARIABLE)
    os.environ[BACKEND_VARIABLE] = name
    try:
        yield
    finally:
        if os.environ.get(BACKEND_VARIABLE) == name:  # or else the reader has chosen another
            del os.environ[BACKEND_VARIABLE]
            os.environ.update({} if before is None else {BACKEND_VARIABLE: before})


def _ready(kernel: Any, configuration: Any) -> Callable[..., None]:
    if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
        raise ValueError(f"launch with kernel[grid, block](...), not kernel[{configuration!r}]")
    grid, block, stream, shared_bytes = (*configuration, 0, 0)[:4]
    return functools.partial(
        launch,
        kernel,
        grid,
        block,
        stream=stream or None,
        shared_bytes=shared_bytes,
        blocks_per_sm=None,
    )


def _taking_turns() -> contextlib.AbstractContextManager[Any]:
    """While lessons share a GPU, keep one's kernels from running during another's race."""
    start = BoundLaunch.__call__

    def in_turn(*args: Any, **keywords: Any) -> None:
        if has_turn():
            return start(*args, **keywords)
        with exclusive():
            start(*args, **keywords)
            cuda.synchronize()

    return mock.patch.object(BoundLaunch, "__call__", in_turn)


def compiling_too() -> contextlib.AbstractContextManager[Any]:
    """Also compile each launch that is simulated, which finds what only Python would accept."""
    simulate = Launch.simulate

    def both(wanted: Launch, backend: Backend) -> Any:
        outcome = simulate(wanted, backend)
        args = map_arrays(wanted.args, lambda x: x.copy_to_host() if _is_simulated(x) else x)
        Launch(**vars(wanted) | {"args": args}).compile(backend)
        return outcome

    return mock.patch.object(Launch, "simulate", both)


def _is_simulated(array: Any) -> bool:
    return hasattr(array, "copy_to_host")
