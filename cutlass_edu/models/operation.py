"""Running a kernel that is not `gemm`, by `gemm`'s rules on arrays, streams and backends.

An `Operation` checks shapes and lists launches. `run` does the rest, and keeps the launches, so
that a call like an earlier one only fills in its addresses and numbers.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from cutlass_edu.kernel.repack import copy_launches
from cutlass_edu.runtime.arguments import float_bits
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT, Shape, View, row_major_strides
from cutlass_edu.runtime.backend import Backend, backend_setting, resolve_backend
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.interop import (
    GLANCES,
    OURS,
    Allocator,
    Library,
    library_of,
    stream_handle,
    streams_for,
    view_of,
)
from cutlass_edu.runtime.interop.rules import (
    check_writable,
    common_device,
    needs_gradient,
    working_on,
)
from cutlass_edu.runtime.interop.transfer import Transfer
from cutlass_edu.runtime.program import Program, in_slot

_RESULT_ALIGNMENT = 16


class Operation(Hashable, Protocol):
    """A function of some arrays, with its options. It is hashable: a named tuple will do.

    A call's slots are its arrays, then its numbers, then its results. So a kernel gets number i
    as ``Blank(len(arrays) + i, element)``.
    """

    @property
    def names(self) -> tuple[str, ...]:
        """What errors call each array."""

    def results(self, arrays: Sequence[View]) -> Sequence[tuple[Shape, np.dtype]]:
        """Check the arrays' shapes and types, and give those of each result."""

    def multiply_adds(self, arrays: Sequence[View]) -> int:
        """How much work it is, so that the simulator can refuse what would take too long."""

    def plan(self, program: Program, arrays: Sequence[View], results: Sequence[View]) -> None:
        """Add its launches to a program. Results are dense and aligned, and overlap nothing."""


class _Prepared:
    """A checked call with its launches. It holds no array, and threads may share it."""

    def __init__(
        self,
        operation: Operation,
        views: Sequence[View],
        numbers: int,
        out: View | None,
        backend: Backend,
        library: Library,
    ) -> None:
        self.library, self.device = library, backend.device
        self._operation, self._backend, self._first = operation, backend, len(views) + numbers
        self._arrays = [in_slot(view, slot) for slot, view in enumerate(views)]
        kinds = operation.results(self._arrays)
        results = [View.dense(0, shape, dtype, self.device) for shape, dtype in kinds]
        self._allocators = [library.results(shape, dtype, self.device) for shape, dtype in kinds]
        self._clashes: list[tuple[int, int, int]] = []
        if out is not None:
            _check_out(out, *kinds[0])
            results, self._allocators = [out], []
            self._clashes = [(slot, *_clash(out, x)) for slot, x in enumerate(views) if x.size]
        self._results = [in_slot(view, slot) for slot, view in enumerate(results, self._first)]
        self._multiply_adds = operation.multiply_adds(self._arrays)
        self._routes = {False: self._plan(overlapping=False)}

    def _plan(self, overlapping: bool) -> tuple[Program, Allocator | None]:
        """The launches, and what allocates their workspace."""
        program = Program(self._backend, workspace_slot=self._first + len(self._results))
        out = self._results[0]
        if out.size and (overlapping or not out.is_dense or out.pointer % _RESULT_ALIGNMENT):
            result = program.allocate(out.size * out.itemsize).view(out.dtype)
            result = result.restride(out.shape, row_major_strides(out.shape, out.itemsize))
            self._operation.plan(program, self._arrays, [result])
            program.add(copy_launches(out, result))
        else:
            self._operation.plan(program, self._arrays, self._results)
        size = program.workspace_bytes
        return program, self.library.scratch(size, self.device) if size else None

    def check_size(self) -> None:
        """Refuse work that would keep the simulator busy for too long."""
        if self.device is None:
            from cutlass_edu import sim

            sim.check_work(self._multiply_adds)

    def __call__(self, pointers: list[int], stream: int) -> list[Any]:
        """Run it on these addresses of arrays and bits of numbers, and give any new results."""
        self.check_size()
        overlapping = False
        for slot, low, high in self._clashes:
            overlapping |= low < pointers[-1] - pointers[slot] < high
        if overlapping not in self._routes:
            self._routes[overlapping] = self._plan(overlapping)
        (program, scratch), results = self._routes[overlapping], []
        for allocator in self._allocators:
            result, address = allocator(stream)
            results.append(result)
            pointers.append(address)
        if scratch is not None:
            _workspace, address = scratch(stream)  # Held until the launches are on the stream.
            pointers.append(address)
        program.run(pointers, stream)
        return results


def _check_out(out: View, shape: Shape, dtype: np.dtype) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, and the result {shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out has type {out.dtype}, and the result {dtype}")


def _clash(out: View, array: View) -> tuple[int, int]:
    """The distances from the array's address to `out`'s between which their bytes may overlap."""
    out_low, out_high = (address - out.pointer for address in out.span)
    low, high = (address - array.pointer for address in array.span)
    return low - out_high, high - out_low


_BY_ARRAYS: BoundedCache[_Prepared] = BoundedCache(1024)
_BY_VIEWS: BoundedCache[_Prepared] = BoundedCache(1024)


def run(
    operation: Operation,
    arrays: Sequence[Any],
    numbers: Sequence[float] = (),
    stream: Any = None,
    backend: str | Backend | None = None,
    out: Any = None,
) -> list[Any]:
    """Compute an operation's results, as new arrays of the first array's library and device.

    An operation with one result may be given an `out` for it, with any strides or overlaps.
    """
    bits, pointers = [float_bits(number) for number in numbers], []
    key: list[Hashable] = [type(operation), operation, backend, backend_setting()]
    try:
        for array in arrays if out is None else (*arrays, out):
            pointer, description = GLANCES[type(array)](array)
            # A tensor with no memory has address 0, and must not pass for an aligned one.
            key.append((description, pointer % ALLOCATION_ALIGNMENT if pointer else None))
            pointers.append(pointer)
        prepared = _BY_ARRAYS.get(tuple(key))
    except (KeyError, TypeError, RuntimeError):  # An array that only a full look can describe.
        return _check_and_run(operation, arrays, bits, stream, backend, out, None)
    if prepared is None:
        return _check_and_run(operation, arrays, bits, stream, backend, out, tuple(key))
    pointers[len(arrays) : len(arrays)] = bits
    if stream is None:
        results = prepared(pointers, prepared.library.current_stream(prepared.device))
    else:
        with prepared.library.on_stream(handle := stream_handle(stream), prepared.device):
            results = prepared(pointers, handle)
    if out is None:
        return results
    prepared.library.note_write(out)
    return [out]


def _check_and_run(
    operation: Operation,
    arrays: Sequence[Any],
    bits: list[int],
    stream: Any,
    backend: str | Backend | None,
    out: Any,
    quick_key: Hashable,
) -> list[Any]:
    given = dict(zip(operation.names, arrays, strict=True)) | ({} if out is None else {"out": out})
    library, (handle, other_streams) = library_of(arrays[0]), streams_for([*given.values()], stream)
    views = [_checked_view(array, name, handle) for name, array in given.items()]
    inputs, out_view = views[: len(arrays)], None if out is None else views[-1]
    device = common_device(dict(enumerate(views)), list(given).__getitem__)
    target = resolve_backend(backend, device)

    transfer, seen, allocating = None, views, library
    if target.device != device or not all(view.dtype.isnative for view in views):
        transfer = Transfer(dict(enumerate(inputs)), target.device, handle)
        seen, allocating = list(transfer.stand_ins.values()), OURS
        if out_view is not None:
            _check_out(out_view, *operation.results(seen)[0])
    layouts = [(x.dtype, x.shape, x.strides, x.pointer % ALLOCATION_ALIGNMENT) for x in seen]
    key = type(operation), operation, target, allocating, *layouts
    if (prepared := _BY_VIEWS.get(key)) is None:
        written = None if transfer else out_view
        prepared = _Prepared(operation, seen[: len(arrays)], len(bits), written, target, allocating)
        _BY_VIEWS.put(key, prepared)

    def compute() -> list[Any]:
        if transfer is None:
            pointers = [view.pointer for view in views]
            return prepared(pointers[: len(arrays)] + bits + pointers[len(arrays) :], handle)
        prepared.check_size()
        copies = transfer.copy_in(skip=())
        computed = prepared([copy.pointer for copy in copies.values()] + bits, handle)
        return [transfer.copy_out(array, out_view, library) for array in computed]

    with working_on(dict(enumerate(views)), library, handle, other_streams):
        results = compute()
    if quick_key and transfer is None and all(library_of(x) is library for x in given.values()):
        _BY_ARRAYS.put(quick_key, prepared)
    if out is None:
        return [library.deliver(result, arrays[0]) for result in results]
    library_of(out).note_write(out)
    return [out]


def _checked_view(array: Any, name: str, stream: int) -> View:
    if needs_gradient(array):
        raise ValueError(
            f"{name} requires gradients, which this call does not record; pass "
            f"{name}.detach(), or call it under torch.no_grad()"
        )
    view = view_of(array, name, stream)
    if name == "out":
        check_writable(view, name)
    return view
