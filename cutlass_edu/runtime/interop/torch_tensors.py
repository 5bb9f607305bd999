"""PyTorch's tensors."""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from cutlass_edu.dtypes import element_type
from cutlass_edu.runtime.arrays import Shape, View, row_major_strides
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop.library import BYTE, Allocator, Library


class PyTorch(Library):
    """Dense tensors on the CPU or a CUDA GPU."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        # The public way builds a Stream object, which takes longer than a launch.
        self._raw_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )
        # What torch.compile's code allocates with. It skips the dispatcher, and half of the time.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._empty_on_current_gpu = getattr(guards, "_empty_strided_cuda", None)
        self._captures: BoundedCache[bool] = BoundedCache(16)
        self.note_write = torch.autograd.graph.increment_version  # type: ignore[method-assign]

        def glance(tensor: Any) -> tuple[int, Hashable]:
            needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.device
            return tensor.data_ptr(), (layout, tensor.is_neg(), needs_gradient)

        self.glance = glance

    def view(self, array: Any, name: str, stream: int) -> View:
        """Describe a tensor, unless its values are not simply what its memory holds."""
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(
                f"{name} is on {array.device}, which is neither the CPU nor a CUDA GPU"
            )
        if array.layout != self._torch.strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        try:
            pointer = array.data_ptr()
        except RuntimeError:
            pointer = 0
        if array.numel() and not pointer:
            raise TypeError(
                f"{name} is a {type(array).__name__} with no memory of its own; under PyTorch's "
                "transforms, use the operators in cutlass_edu.torch"
            )
        try:
            dtype = _numpy_dtype(array.dtype)
        except TypeError:
            message = f"{name} has unsupported type {array.dtype}; cast it to float32"
            raise TypeError(message) from None
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        device = array.get_device() if array.is_cuda else None
        return View(pointer, tuple(array.shape), strides, dtype, device, array)

    def stream(self, array: Any) -> int | None:
        """The current stream of the tensor's GPU."""
        return self.current_stream(array.get_device()) if array.is_cuda else None

    def current_stream(self, device: int | None) -> int:
        """The stream that this thread's work goes to."""
        return 0 if device is None else self._raw_stream(device)

    def on_stream(self, stream: int, device: int | None) -> AbstractContextManager[Any]:
        """Make a stream the current one, which is how the caching allocator learns of it."""
        if device is None or stream == self.current_stream(device):
            return nullcontext()
        cuda = self._torch.cuda
        return cuda.stream(
            cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        )

    def results(self, shape: Shape, dtype: np.dtype, device: int | None) -> Allocator:
        """An allocator of tensors."""
        shape = tuple(map(int, shape))
        strides, kind = row_major_strides(shape, 1), _torch_dtype(dtype)
        anywhere = partial(
            self._torch.empty_strided, shape, strides, dtype=kind, device=_torch_device(device)
        )
        if device is None or self._empty_on_current_gpu is None:
            return lambda stream: (tensor := anywhere(), tensor.data_ptr())
        empty, current_gpu = self._empty_on_current_gpu, self._torch._C._cuda_getDevice

        def allocate(stream: int) -> tuple[Any, int]:
            tensor = empty(shape, strides, kind) if current_gpu() == device else anywhere()
            return tensor, tensor.data_ptr()

        return allocate

    def _pooled_bytes(self, size: int, device: int) -> Allocator:
        return self.results((size,), BYTE, device)

    def _pool_knows_of(self, stream: int, device: Any) -> bool:
        """It does if PyTorch began the capture, for then it allocates from a private pool."""
        capture, cuda = driver.capture_id(stream), self._torch.cuda
        if (known := self._captures.get(capture)) is not None:
            return known
        if cuda.get_allocator_backend() != "native":  # No other has pools, or snapshots of them.
            return False
        _probe, address = self._pooled_bytes(1, device)(stream)
        is_private = any(
            0 <= address - segment["address"] < segment["total_size"]
            for segment in cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )
        return self._captures.put(capture, is_private)


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@cache
def _torch_device(device: int | None) -> Any:
    return sys.modules["torch"].device("cpu" if device is None else f"cuda:{device}")


@cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype:
    try:
        return element_type(torch_dtype).numpy
    except TypeError:
        return np.dtype(str(torch_dtype).removeprefix("torch."))
