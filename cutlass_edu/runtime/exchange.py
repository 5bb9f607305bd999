"""Looking at other libraries' arrays without copying them, or importing those libraries."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from cutlass_edu.dtypes import element_type
from cutlass_edu.runtime import dlpack, driver
from cutlass_edu.runtime.arrays import View, row_major_strides
from cutlass_edu.runtime.own_array import Array

_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__")


def is_array(value: Any) -> bool:
    """Whether `view_of` can look at it. NumPy's scalars are numbers, not arrays."""
    if isinstance(value, np.generic):
        return False
    return isinstance(value, View) or any(hasattr(value, name) for name in _PROTOCOLS)


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, which has no instances until imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def view_of(array: Any, name: str, stream: int = 0) -> View:
    """Describe any array.

    Args:
        array: A NumPy, PyTorch, DLPack or ``__cuda_array_interface__`` array.
        name: What errors call it.
        stream: The stream that will use it, which a DLPack producer is told.
    """
    if isinstance(array, View):
        return array
    if isinstance(array, Array):
        return array.view
    if isinstance(array, np.ndarray):
        if is_instance(array, "numpy.ma", "MaskedArray"):
            raise TypeError(f"{name} is a masked array, which is not supported; use .filled()")
        return View.of_numpy(array)
    if is_simulated_array(array):
        return View.of_numpy(array.numpy())
    if is_instance(array, "torch", "Tensor"):
        return _view_of_tensor(array, name)
    if is_instance(array, "cupy", "ndarray"):
        return View(array.data.ptr, array.shape, array.strides, array.dtype, array.device.id, array)
    if is_instance(array, "jax", "Array"):
        return _view_of_jax(array, name, stream)
    if speaks_dlpack(array):
        return dlpack.borrow(array, name, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return _view_of_interface(array, name)
    if hasattr(array, "__array__"):
        return replace(View.of_numpy(np.asarray(array)), readonly=True)  # It may be a copy.
    raise TypeError(
        f"{name} must be a NumPy, PyTorch, CuPy, JAX, Numba or DLPack array, "
        f"not {type(array).__name__}"
    )


def stream_of(array: Any) -> int | None:
    """The stream on which an array's library is working on it, if it has one and says so."""
    if isinstance(array, View | np.ndarray):
        return None
    if isinstance(array, Array):
        return None if array.view.device is None else array.stream
    if is_instance(array, "torch", "Tensor"):
        torch = sys.modules["torch"]
        return stream_handle(torch.cuda.current_stream(array.device)) if array.is_cuda else None
    if is_instance(array, "cupy", "ndarray"):
        with array.device:
            return stream_handle(sys.modules["cupy"].cuda.get_current_stream())
    if speaks_dlpack(array):
        return None
    stream = getattr(array, "__cuda_array_interface__", {}).get("stream")
    return None if stream is None else stream_handle(stream)


def streams_for(arrays: Sequence[Any], stream: Any) -> tuple[int, set[int]]:
    """The stream to work on, and the others that it must be ordered with, before and after.

    A stream that the caller names takes the place of PyTorch's and CuPy's current ones, but not of
    one that an array names as its own.
    """
    if stream is None:
        streams = [found for found in map(stream_of, arrays) if found is not None] or [0]
        return streams[0], set(streams) - {streams[0]}
    handle = stream_handle(stream)
    named = [stream_of(x) for x in arrays if isinstance(x, Array) or not speaks_dlpack(x)]
    others = {other for other in named if other is not None and other != handle}
    return handle, set() if others and driver.is_capturing(handle) else others


def stream_handle(stream: Any) -> int:
    """The driver's handle for a PyTorch, CuPy, Numba or cuda.core stream, or an integer."""
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1] or 0
    elif isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        handle = stream
    else:
        raise TypeError(f"stream must be a CUDA stream or its integer handle, not {stream!r}")
    return 0 if handle == 1 else int(handle)  # Both name the default stream.


def is_numba_array(array: Any) -> bool:
    """Whether it is one of Numba's device arrays."""
    return is_instance(array, "numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase")


def is_simulated_array(array: Any) -> bool:
    """Whether it is what ``cuda.to_device`` gives under `sim.enable`."""
    return is_instance(array, "cutlass_edu.sim.device_arrays", "DeviceArray")


def speaks_dlpack(array: Any) -> bool:
    """Whether DLPack is the way to it. Numba's arrays name their stream only the other way."""
    return hasattr(array, "__dlpack__") and not is_numba_array(array)


@cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype:
    try:
        return element_type(torch_dtype).numpy
    except TypeError:
        return np.dtype(str(torch_dtype).removeprefix("torch."))


def _view_of_tensor(tensor: Any, name: str) -> View:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}, which is neither the CPU nor a CUDA GPU")
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if tensor.is_neg():
        raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:
        pointer = 0
    if tensor.numel() and not pointer:
        raise TypeError(
            f"{name} is a {type(tensor).__name__} with no memory of its own; under PyTorch's "
            "transforms, use the operators in cutlass_edu.torch"
        )
    try:
        dtype = _numpy_dtype(tensor.dtype)
    except TypeError:
        raise TypeError(f"{name} has unsupported type {tensor.dtype}; cast it to float32") from None
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    device = tensor.get_device() if tensor.is_cuda else None
    return View(pointer, tuple(tensor.shape), strides, dtype, device, tensor)


def _view_of_jax(array: Any, name: str, stream: int) -> View:
    if is_instance(array, "jax.core", "Tracer"):
        raise TypeError(f"{name} is being traced by JAX; call this outside jit, grad and vmap")
    if len(array.devices()) > 1:
        raise ValueError(f"{name} is spread over {len(array.devices())} devices, not on one")
    return replace(dlpack.borrow(array, name, stream), readonly=True)


def _view_of_interface(array: Any, name: str) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, which is not supported")
    dtype = array.dtype if is_numba_array(array) else np.dtype(interface["typestr"])
    if dtype.type is np.void and dtype.names is None:
        raise TypeError(
            f"{name} has the anonymous type {interface['typestr']!r}, which could be any format; "
            "pass an array that names its type, through DLPack"
        )
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or row_major_strides(shape, dtype.itemsize))
    pointer, readonly = interface["data"]
    device = driver.device_of(pointer, name) if pointer else driver.current_device()
    return View(pointer or 0, shape, strides, dtype, device, array, readonly)
