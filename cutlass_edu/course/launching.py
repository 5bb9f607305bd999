"""Send ``kernel[grid, block](...)`` through `ce.launch`, for the length of a lesson.

Numba's own launcher would do for most lessons. Ours also keeps compiled kernels between sessions,
allows a block all of the GPU's shared memory, and holds a GPU to an older one's instructions.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from numba import cuda

from cutlass_edu import sim
from cutlass_edu.runtime import Backend, CompiledKernel, Launch, launch
from cutlass_edu.runtime.arguments import map_arrays
from cutlass_edu.runtime.interop import is_simulated_array
from cutlass_edu.runtime.launcher import not_observing, observing
from cutlass_edu.timing.racing import exclusive, has_turn

BACKEND_VARIABLE = "CUTLASS_EDU_BACKEND"
KERNEL_CLASS: Any = type(cuda.jit(lambda: None))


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
            stack.enter_context(observing(_in_turn))
        stack.enter_context(_square_brackets())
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


@contextlib.contextmanager
def _square_brackets() -> Iterator[None]:
    numbas_own, KERNEL_CLASS.__getitem__ = KERNEL_CLASS.__getitem__, _ready
    try:
        yield
    finally:
        KERNEL_CLASS.__getitem__ = numbas_own


@contextlib.contextmanager
def _in_turn(_: Launch, backend: Backend) -> Iterator[None]:
    """While lessons share a GPU, keep one's kernels from running during another's benchmark."""
    if backend.is_simulated or has_turn():
        yield
        return
    with exclusive():
        yield
        cuda.synchronize()


@contextlib.contextmanager
def whole_turn() -> Iterator[None]:
    """Keep the GPU for a measurement. An observed launch would cost the host ten times as much."""
    with exclusive(), not_observing(_in_turn):
        yield


@contextlib.contextmanager
def compiling_too(wanted: Launch, backend: Backend) -> Iterator[None]:
    """An observer that compiles what is simulated, which finds what only Python would accept."""
    yield
    if backend.is_simulated:
        compiled(wanted, backend)


def compiled(simulated: Launch, backend: Backend) -> CompiledKernel:
    """The machine code of a launch that was made on the simulator."""
    args = map_arrays(simulated.args, lambda x: x.copy_to_host() if is_simulated_array(x) else x)
    return replace(simulated, args=args).compile(backend)
