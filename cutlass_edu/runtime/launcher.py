"""Starting a kernel, on a GPU or on the simulator."""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.hardware import Extents, Geometry
from cutlass_edu.runtime import relaunch
from cutlass_edu.runtime.arguments import (
    ArgumentTable,
    Slot,
    arrays_in,
    map_arrays,
    outline_of,
    place_tables,
    signature_of,
    with_views,
)
from cutlass_edu.runtime.arrays import View, host_buffer, kernel_dtype
from cutlass_edu.runtime.backend import Backend, backend_in_force, resolve_backend, wants_simulator
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.compiling.compiler import (
    CompiledKernel,
    Request,
    compile_request,
    is_settled,
)
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop import (
    OURS,
    Library,
    is_simulated_array,
    library_of,
    stream_handle,
    streams_for,
    view_of,
)
from cutlass_edu.runtime.interop.staging import Staging
from cutlass_edu.runtime.parameters import PackedRows

Observer = Callable[["Launch", Backend], contextlib.AbstractContextManager[Any]]
_observers: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Within this block, run each launch inside ``with observer(launch, backend)``."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextlib.contextmanager
def not_observing(observer: Observer) -> Iterator[None]:
    """Within this block, do without an observer, if it is in use."""
    before = _observers.copy()
    _observers[:] = [each for each in before if each is not observer]
    try:
        yield
    finally:
        _observers[:] = before


@contextlib.contextmanager
def _observed(launch: "Launch", backend: Backend) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for observer in _observers:
            stack.enter_context(observer(launch, backend))
        yield


# Each new shape needs the same kernel again. The request keeps the outline's parts alive.
_BY_OUTLINE: BoundedCache[tuple[Request, CompiledKernel]] = BoundedCache(1024)
_remembered_geometry = lru_cache(maxsize=1024)(Geometry.checked)


@dataclass(frozen=True, eq=False)
class Launch:
    """A launch that has not happened yet. The attributes are the arguments of `launch`."""

    kernel: Any
    grid: Extents
    block: Extents
    args: tuple[Any, ...]
    shared_bytes: int = 0
    cluster: Extents = 1
    blocks_per_sm: int | None = 1
    dependent: bool = False

    def geometry(self, backend: Backend) -> tuple[tuple[int, ...], ...]:
        """The grid, block and cluster along x, y and z, checked against the backend's limits."""
        checked = self._checked(backend)
        return checked.grid, checked.block, checked.cluster

    def _checked(self, backend: Backend) -> Geometry:
        extents = self.grid, self.block, self.cluster, self.shared_bytes
        is_plain = {int}.issuperset(map(type, extents))
        return (_remembered_geometry if is_plain else Geometry.checked)(backend, *extents)

    @cached_property
    def _outline(self) -> tuple[list[Any], Hashable]:
        return outline_of(tuple(self.args))

    def compile(self, backend: Backend) -> CompiledKernel:
        """The machine code that it runs. No GPU is needed for a simulated backend's."""
        return self._compiled(backend, self._checked(backend))

    def _compiled(self, backend: Backend, geometry: Geometry) -> CompiledKernel:
        bounds = (geometry.block.size, int(self.blocks_per_sm)) if self.blocks_per_sm else None
        target = backend.arch, bounds, backend.hardware_arch
        key = self.kernel, self._outline[1], target
        with contextlib.suppress(TypeError):  # A table may hold a part that is not hashable.
            if known := _BY_OUTLINE.get(key):
                return known[1]
        request = Request(self.kernel, signature_of(tuple(self.args)), *target)
        compiled = compile_request(request)
        if is_settled(request):
            _BY_OUTLINE.put(key, (request, compiled))
        return compiled

    def resident_clusters(self, backend: Backend) -> int:
        """How many of its clusters (or lone blocks) can be running at once, whatever the grid.

        A GPU's driver is asked, because a cluster must fit inside one group of multiprocessors
        and the groups differ in size from chip to chip.
        """
        geometry = replace(self, grid=self.cluster)._checked(backend)
        if backend.device is None:
            return geometry.resident_clusters(0, self.blocks_per_sm or 1)
        block, cluster = geometry.block, geometry.cluster
        cu, compiled = driver.api(), replace(self, grid=cluster).compile(backend)
        function = driver.load_function(compiled.cubin, compiled.name, backend.device)
        with driver.using(backend.device):
            if math.prod(cluster) > 1:
                config = driver.launch_config(cluster, block, self.shared_bytes, cluster)
                return int(driver.check(cu.cuOccupancyMaxActiveClusters(function, config)))
            per_sm = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, math.prod(block), self.shared_bytes
            )
        return backend.sm_count * int(driver.check(per_sm))

    def bind(self, backend: str | Backend | None = None) -> Callable[..., None]:
        """Compile and pack once, for launching many times.

        Returns:
            A function of an optional integer stream handle, which costs a few microseconds on a
            GPU. There the arrays must be on the device already.
        """
        backend = resolve_backend(backend)
        if backend.is_simulated:
            return lambda stream=0: self.simulate(backend)
        return BoundLaunch(replace(self, args=with_views(self.args)), backend)

    def simulate(self, backend: Backend) -> None:
        """Run it on the CPU."""
        from cutlass_edu import sim

        self.geometry(backend)
        with _observed(self, backend):
            sim.run(
                self.kernel, self.grid, self.block, *map_arrays(self.args, _as_numpy),
                shared_bytes=self.shared_bytes, cluster=self.cluster, arch=f"sm_{backend.sm}",
                dependent=self.dependent and backend.sm >= 90,
                keep_alignment=any(isinstance(array, View) for array in arrays_in(self.args)),
            )  # fmt: skip


def _as_numpy(array: Any) -> Any:
    if is_simulated_array(array):
        return array
    if not isinstance(array, np.ndarray):
        view = view_of(array, "a kernel argument")
        if view.device is not None:
            raise ValueError(f"the simulator needs host arrays, but one is on cuda:{view.device}")
        array = view.numpy()
    seen_as = kernel_dtype(array.dtype)
    return array if seen_as == array.dtype else array.view(seen_as)


class BoundLaunch:
    """A launch on a GPU with all but the last driver call done. Threads may share one.

    Args:
        launch: One whose arrays are all views.
        backend: The GPU.
        stream: What orders the memory of any tables that have none.
        pointers: Where each `Slot` is to begin with, if not where its views say.

    Attributes:
        parameters: The kernel's arguments, as the driver will read them.
    """

    def __init__(
        self,
        launch: Launch,
        backend: Backend,
        stream: int = 0,
        pointers: Sequence[int] | None = None,
    ) -> None:
        assert backend.device is not None
        self._launch, self._backend, self._device = launch, backend, backend.device
        geometry = launch._checked(backend)
        compiled = launch._compiled(backend, geometry)
        geometry.check_shared(compiled.static_shared_bytes)
        grid, block, cluster = geometry.grid, geometry.block, geometry.cluster
        function = driver.load_function(compiled.cubin, compiled.name, self._device)
        self._config = driver.launch_config(
            grid, block, launch.shared_bytes, cluster if cluster.size > 1 else None,
            launch.dependent and backend.sm >= 90,
        )  # fmt: skip
        self._leaves = leaves = tuple(launch._outline[0])  # Held, to keep arrays alive.
        tables = []
        if ArgumentTable in map(type, leaves):
            allocate = partial(driver.allocate, device=self._device, stream=stream)
            self._leaves = leaves = place_tables(leaves, allocate)
            tables = [leaf for leaf in leaves if type(leaf) is ArgumentTable]
        is_current = driver.is_using(self._device)
        with contextlib.nullcontext() if is_current else driver.using(self._device):
            self._tables = [(PackedRows(x.rows, pointers), x.memory) for x in tables]
            self.parameters = packed = PackedRows([leaves], pointers)
        for rows in packed, *(rows for rows, _ in self._tables):
            for view in rows.views:
                if view.device != self._device:
                    raise ValueError(
                        f"an array is on {view.place}, the kernel on cuda:{self._device}"
                    )
        offsets, base = packed.layout.offsets, packed.memory.pointer
        addresses = (ctypes.c_uint64 * len(offsets))()
        addresses[:] = [base + offset for offset in offsets]
        self._launch_kernel = driver.launcher(self._config, function, addresses)
        self._stream = 0
        self._lock = threading.Lock()

    def __call__(self, stream: int = 0) -> None:
        """Launch on a stream."""
        if driver.is_using(self._device) and not _observers:
            return self.start(stream)
        with driver.using(self._device), _observed(self._launch, self._backend):
            return self.start(stream)

    def start(self, stream: int, pointers: Sequence[int] | None = None) -> None:
        """Launch on the GPU in use; arrays that are owned by `Slot` i are now at `pointers[i]`."""
        with self._lock:
            if pointers is not None:
                self.parameters.move(pointers)
            for rows, memory in self._tables:
                _upload(rows, memory, stream, pointers)
            if stream != self._stream:
                self._config.hStream = driver.api().CUstream(stream)
                self._stream = stream
            status = self._launch_kernel()
        if status:
            driver.fail(status)


def _upload(rows: PackedRows, memory: Any, stream: int, pointers: Sequence[int] | None) -> None:
    """Copy a table's rows to its memory. Both may be in slots."""
    pointer, slot = memory.pointer, memory.owner
    if pointers is not None:
        rows.move(pointers)
        if isinstance(slot, Slot):
            pointer += pointers[slot.number] - slot.pointer
    snapshot = host_buffer(rows.memory.size)  # A CUDA graph goes on reading what it is given.
    snapshot.numpy()[:] = rows.memory.numpy()
    driver.upload(pointer, snapshot, stream)


class _Remembered(NamedTuple):
    """A packed launch, and the library whose current stream it goes to."""

    bound: BoundLaunch
    device: int
    library: Library


_REMEMBERED: BoundedCache[_Remembered] = BoundedCache(1024)


def launch(
    kernel: Any,
    grid: Extents,
    block: Extents,
    *args: Any,
    shared_bytes: int = 0,
    cluster: Extents = 1,
    blocks_per_sm: int | None = 1,
    dependent: bool = False,
    stream: Any = None,
    backend: str | Backend | None = None,
) -> None:
    """Run a ``@cuda.jit`` kernel on the GPU or the simulator.

    Args:
        kernel: The kernel, which may call `cutlass_edu.arch` and the levels above it.
        grid: The number of blocks, along one to three axes.
        block: The number of threads in a block, likewise.
        *args: Arrays, numbers, None, Parts, tensor maps and (named) tuples of those. Host arrays
            are updated in place before this returns. Device arrays are used where they are.
        shared_bytes: Dynamic shared memory for each block, up to the GPU's whole limit.
        cluster: The number of blocks that run together and can reach each other's shared memory.
        blocks_per_sm: How many blocks the compiler must leave registers for on a multiprocessor.
            None tells it nothing of the launch, like Numba's own launcher; it is then frugal.
        dependent: Let it start before the stream's last kernel has finished (programmatic
            dependent launch). It must then execute ``griddepcontrol.wait`` before touching memory.
        stream: A stream or its handle; by default that of the first array that has one.
        backend: "gpu" or "sim", as for `gemm`.

    A launch like an earlier one, with other addresses or numbers, costs the host a few
    microseconds. A kernel whose globals have changed is compiled again.

    >>> from numba import cuda
    >>> @cuda.jit
    ... def count(out):
    ...     out[cuda.grid(1)] = cuda.grid(1)
    >>> out = np.zeros(4, np.int32)
    >>> launch(count, 2, 2, out, backend="sim")
    >>> out.tolist()
    [0, 1, 2, 3]
    """
    backend = backend_in_force(backend)
    settings = grid, block, shared_bytes, cluster, blocks_per_sm, dependent, backend
    key, values = _key_of(kernel, args, settings) if len(_REMEMBERED) else (None, [])
    if remembered := _REMEMBERED.get(key):
        bound, device, library = remembered
        handle = library.current_stream(device) if stream is None else stream_handle(stream)
        if driver.is_using(device):
            return bound.start(handle, values)
        with driver.using(device):
            return bound.start(handle, values)

    wanted = Launch(kernel, grid, block, args, shared_bytes, cluster, blocks_per_sm, dependent)
    if wants_simulator(backend):
        return wanted.simulate(resolve_backend(backend))
    return _launch_on_gpu(wanted, settings, stream, backend)


def _key_of(kernel: Any, args: tuple[Any, ...], settings: Any) -> tuple[Hashable, list[int]]:
    """What a launch is remembered by, or None if it cannot be; and the values to fill in."""
    if _observers:
        return None, []
    try:
        key, addresses, numbers = relaunch.split(kernel, args)
        hash(settings)
    except (relaunch.UnrepeatableError, TypeError, RuntimeError):  # The full checks will say why.
        return None, []
    return (key, settings), addresses + numbers


def _launch_on_gpu(wanted: Launch, settings: Any, stream: Any, backend: Any) -> None:
    """Look closely at the arrays, lend the GPU any that are on the host, and remember the rest."""
    arrays = arrays_in(wanted.args)
    handle, others = streams_for(arrays, stream)
    args = with_views(wanted.args, handle)
    views = arrays_in(args)
    device = next((view.device for view in views if view.device is not None), None)
    gpu = resolve_backend(backend, device)
    assert gpu.device is not None
    with driver.using(gpu.device):
        staging = Staging(views, gpu.device, handle)
        placed = replace(wanted, args=map_arrays(args, staging.on_device))
        key, values = _key_of(wanted.kernel, placed.args, settings) if views else (None, [])
        if key is None:
            start = BoundLaunch(placed, gpu, handle).__call__
        else:
            remembered = _REMEMBERED.get(key) or _REMEMBERED.put(key, _pack(placed, gpu))
            start = partial(remembered.bound.start, pointers=values)
        with driver.between(others, handle):
            start(handle)
        staging.copy_back()

    # Arrays that are all of one library, and on the GPU, need none of that next time.
    libraries = {library_of(array) for array in arrays if not isinstance(array, View)}
    if key and len(libraries) == 1 and all(view.device is not None for view in views):
        if given_key := _key_of(wanted.kernel, wanted.args, settings)[0]:
            _REMEMBERED.put(given_key, remembered._replace(library=libraries.pop()))


def _pack(launch: Launch, gpu: Backend) -> _Remembered:
    """Bind a launch so that its addresses, and then its numbers, can be given at each start."""
    assert gpu.device is not None
    bound = BoundLaunch(replace(launch, args=relaunch.in_slots(launch.args)), gpu)
    first_number = len(arrays_in(launch.args))
    for slot, field in enumerate(relaunch.number_fields(launch.args), start=first_number):
        bound.parameters.vary(field, slot)
    return _Remembered(bound, gpu.device, OURS)
