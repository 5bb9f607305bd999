"""Carrying arrays between the host and a GPU, when the kernels run where the arrays are not."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from cutlass_edu.runtime.arrays import View, host_buffer, row_major_strides
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop.library import Library
from cutlass_edu.runtime.interop.lookup import view_of
from cutlass_edu.runtime.interop.staging import on_host


class Transfer:
    """Copies of some arrays, on `device` or (for None) the host.

    Attributes:
        stand_ins: The geometry that each copy will have.
    """

    def __init__(self, views: dict[int, View], device: int | None, stream: int) -> None:
        self._views, self._device, self._stream = views, device, stream
        self.stand_ins = {slot: _compact(view, device) for slot, view in views.items()}

    def copy_in(self, skip: Container[int]) -> dict[int, View]:
        """Make the copies. Those in `skip` are only allocated."""
        copies = {}
        for slot, stand_in in self.stand_ins.items():
            size, source = stand_in.span[1], self._views[slot]
            if self._device is None:
                copies[slot] = _at(stand_in, host_buffer(size))
                if slot not in skip:
                    _assign(copies[slot], on_host(source, self._stream))
            else:
                copies[slot] = _at(stand_in, driver.allocate(size, self._device, self._stream))
                if slot not in skip:
                    self._upload(copies[slot], _laid_out_as(stand_in, source))
        return copies

    def copy_out(self, computed: Any, out: View | None, library: Library) -> Any:
        """Bring a result back: into `out`, or else into a new array of a library."""
        source, result = view_of(computed, "the result"), out
        if result is None:
            allocate = library.results(source.shape, source.dtype, self._views[0].device)
            result, _ = allocate(self._stream)
        destination = view_of(result, "the result")
        fetched = on_host(destination, self._stream)
        fetched.numpy()[...] = on_host(source, self._stream).numpy()
        if destination.device is not None:
            self._upload(destination, fetched)
        return result

    def _upload(self, destination: View, source: View) -> None:
        assert destination.device is not None
        with driver.using(destination.device):
            driver.upload(destination.span[0], source, self._stream)


def _compact(view: View, device: int | None) -> View:
    """The same elements at address 0, in the same order of axes, with no gaps and no repeats."""
    core = view.without_repeats()
    order = sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis]))
    dense = row_major_strides([core.shape[axis] for axis in order], view.itemsize)
    strides = tuple(dense[order.index(i)] if stride else 0 for i, stride in enumerate(view.strides))
    native = view.dtype if view.dtype.isnative else view.dtype.newbyteorder()
    return View(0, view.shape, strides, native, device)


def _laid_out_as(stand_in: View, view: View) -> View:
    """A host array with the stand-in's strides and byte order: itself, if it has them."""
    if (view.strides, view.dtype) == (stand_in.strides, stand_in.dtype):
        return view
    copy = _at(stand_in, host_buffer(stand_in.span[1]))
    _assign(copy, view)
    return copy


def _assign(destination: View, source: View) -> None:
    destination.without_repeats().numpy()[...] = source.without_repeats().numpy()


def _at(view: View, memory: View) -> View:
    return replace(view, pointer=memory.pointer, device=memory.device, owner=memory)
