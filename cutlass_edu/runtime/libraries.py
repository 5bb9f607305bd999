"""Making arrays in the caller's library, from its allocator and on its stream."""

import math
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cutlass_edu.runtime import driver
from cutlass_edu.runtime.arrays import Shape, View, host_buffer, kernel_dtype, row_major_strides
from cutlass_edu.runtime.exchange import is_instance, is_numba_array, is_simulated_array, view_of
from cutlass_edu.runtime.own_array import Array

Allocator = Callable[[int], tuple[Any, int]]
"""From a stream to a new uninitialised array and its address."""

BYTE = np.dtype(np.uint8)


class Library:
    """An array library. This base stands for those that we know only through a protocol.

    Attributes:
        glance: Where it can be done in a microsecond: from an array to its address and a key
            that covers all else that a call depends on.
    """

    glance: Callable[[Any], tuple[int, Hashable]] | None = None

    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        """An allocator of row-major arrays that the caller keeps."""
        size = math.prod(shape) * dtype.itemsize

        def allocate(stream: int) -> tuple[Any, int]:
            owner, pointer = self._lasting_bytes(size, device, stream)
            return Array(View.dense(pointer, shape, dtype, device, owner), stream), pointer

        return allocate

    def _lasting_bytes(self, size: int, device: int | None, stream: int) -> tuple[Any, int]:
        memory = host_buffer(size) if device is None else driver.allocate(size, device, None)
        return memory, memory.pointer

    def scratch(self, size: int, device: int | None) -> Allocator:
        """An allocator of bytes that may be dropped while the stream's kernels still use them."""

        def allocate(stream: int) -> tuple[Any, int]:
            memory = host_buffer(size) if device is None else driver.allocate(size, device, stream)
            return memory, memory.pointer

        return allocate

    def current_stream(self, device: int | None) -> int:
        """The stream that this thread's work goes to."""
        return 0

    def on_stream(self, stream: int, device: int | None) -> AbstractContextManager[Any]:
        """Tell the allocator which stream will use what it gives out."""
        return nullcontext()

    def deliver(self, result: Any, like: Any) -> Any:
        """Turn what `results` allocated, once it is written, into what the caller gets."""
        return result

    def note_write(self, array: Any) -> None:
        """Hear that one of its arrays was changed in place."""


class _NumPy(Library):
    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        def allocate(stream: int) -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array, array.ctypes.data

        return allocate


class _Simulated(_NumPy):
    def deliver(self, result: Any, like: Any) -> Any:
        return type(like)(result)


class _PyTorch(Library):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        # The public way builds a Stream object, which takes longer than a launch.
        self._raw_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )
        self.note_write = torch.autograd.graph.increment_version  # type: ignore[method-assign]

        def glance(tensor: Any) -> tuple[int, Hashable]:
            needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.device
            return tensor.data_ptr(), (layout, tensor.is_neg(), needs_gradient)

        self.glance = glance

    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        empty = self._torch.empty_strided  # A microsecond quicker than torch.empty.
        strides, kind = row_major_strides(shape, 1), getattr(self._torch, dtype.name)
        place = self._torch.device("cpu" if device is None else f"cuda:{device}")

        def allocate(stream: int) -> tuple[Any, int]:
            tensor = empty(shape, strides, dtype=kind, device=place)
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, size: int, device: int | None) -> Allocator:
        if device is None:
            return super().scratch(size, device)
        return self.results((size,), BYTE, device)

    def current_stream(self, device: int | None) -> int:
        return 0 if device is None else self._raw_stream(device)

    def on_stream(self, stream: int, device: int | None) -> AbstractContextManager[Any]:
        if device is None or stream == self.current_stream(device):
            return nullcontext()
        cuda = self._torch.cuda
        return cuda.stream(
            cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        )


class _CuPy(Library):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self.glance = lambda x: (x.data.ptr, (x.dtype, x.shape, x.strides, x.data.device_id))

    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        if not self._has(dtype):
            return super().results(shape, dtype, device)
        empty, place = self._cupy.ndarray, self._cupy.cuda.Device
        current_device = self._cupy.cuda.runtime.getDevice

        def allocate(stream: int) -> tuple[Any, int]:
            if current_device() != device:
                with place(device):
                    return allocate(stream)
            array = empty(shape, dtype)
            return array, array.data.ptr

        return allocate

    def _has(self, dtype: np.dtype) -> bool:
        if dtype.name == "bfloat16":
            return int(self._cupy.__version__.partition(".")[0]) >= 14
        return kernel_dtype(dtype) == dtype

    def _lasting_bytes(self, size: int, device: int | None, stream: int) -> tuple[Any, int]:
        memory, pointer = self.scratch(size, device)(stream)
        return (memory, self._cupy.cuda.get_current_stream(device)), pointer  # Both must last.

    def scratch(self, size: int, device: int | None) -> Allocator:
        return self.results((size,), BYTE, device)

    def current_stream(self, device: int | None) -> int:
        return self._cupy.cuda.get_current_stream(device).ptr

    def on_stream(self, stream: int, device: int | None) -> AbstractContextManager[Any]:
        cuda, stack = self._cupy.cuda, ExitStack()
        stack.enter_context(cuda.Device(device))
        if hasattr(cuda.Stream, "from_external"):
            handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
            stack.enter_context(cuda.Stream.from_external(handle))
        else:
            stack.enter_context(cuda.ExternalStream(stream))
        return stack


class _Numba(Library):
    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        if kernel_dtype(dtype) != dtype:
            return super().results(shape, dtype, device)
        cuda = sys.modules["numba.cuda"]

        def allocate(stream: int) -> tuple[Any, int]:
            with cuda.gpus[device]:
                queue = cuda.external_stream(stream) if stream else 0
                array = cuda.device_array(shape, dtype, stream=queue)
            return array, view_of(array, "the result").pointer

        return allocate


class _Jax(Library):
    def deliver(self, result: Any, like: Any) -> Any:
        jax = sys.modules["jax"]
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:  # float64, unless enabled
            return result
        if result.view.device is None or not result.view.size:
            return jax.device_put(result.numpy(), like.sharding)
        return jax.numpy.from_dlpack(result)


OURS = Library()
"""Gives `Array`s, in memory from the driver."""

_BY_TYPE: dict[type, Library] = {}
GLANCES: dict[type, Callable[[Any], tuple[int, Hashable]]] = {}
"""`Library.glance`, for each type of array that has been seen and has one."""


def library_of(array: Any) -> Library:
    """The library that an array belongs to."""
    if type(array) not in _BY_TYPE:
        library = _BY_TYPE[type(array)] = _instance(_library_class(array))
        if library.glance:
            GLANCES[type(array)] = library.glance
    return _BY_TYPE[type(array)]


@cache
def _instance(cls: Any) -> Library:
    return OURS if cls is Library else cls()


def _library_class(array: Any) -> type:
    if isinstance(array, np.ndarray):
        return _NumPy
    if is_simulated_array(array):
        return _Simulated
    if is_instance(array, "torch", "Tensor"):
        return _PyTorch
    if is_instance(array, "cupy", "ndarray"):
        return _CuPy
    if is_instance(array, "jax", "Array"):
        return _Jax
    return _Numba if is_numba_array(array) else Library
