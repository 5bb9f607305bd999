"""Finding the library that an array belongs to, and through it the array's memory and stream."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np

from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop.cupy_arrays import CuPy
from cutlass_edu.runtime.interop.jax_arrays import Jax
from cutlass_edu.runtime.interop.library import OURS, Library, is_instance, stream_handle
from cutlass_edu.runtime.interop.numba_arrays import Numba
from cutlass_edu.runtime.interop.numpy_arrays import NumPy, Simulated
from cutlass_edu.runtime.interop.torch_tensors import PyTorch

# The module and the name of each library's class of arrays.
_LIBRARIES: dict[tuple[str, str], Callable[[], Library]] = {
    ("numpy", "ndarray"): NumPy,
    ("cutlass_edu.sim.host.device_arrays", "DeviceArray"): Simulated,
    ("torch", "Tensor"): PyTorch,
    ("cupy", "ndarray"): CuPy,
    ("jax", "Array"): Jax,
    ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase"): Numba,
}
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__")
_NOT_ARRAYS = frozenset({int, float, type(None)})

_BY_TYPE: dict[type, Library] = {}
GLANCES: dict[type, Callable[[Any], tuple[int, Hashable]]] = {}
"""`Library.glance`, for each type of array that has been seen and has one."""


def library_of(array: Any) -> Library:
    """The library that an array belongs to; `OURS` for anything else."""
    if type(array) not in _BY_TYPE:
        known = (_instance(cls) for name, cls in _LIBRARIES.items() if is_instance(array, *name))
        library = _BY_TYPE[type(array)] = next(known, OURS)
        if library.glance:
            GLANCES[type(array)] = library.glance
    return _BY_TYPE[type(array)]


@cache
def _instance(cls: Callable[[], Library]) -> Library:
    return cls()


def is_array(value: Any) -> bool:
    """Whether `view_of` can look at it. NumPy's scalars are numbers, not arrays."""
    if _BY_TYPE.get(type(value), OURS) is not OURS:
        return True
    if type(value) in _NOT_ARRAYS or isinstance(value, np.generic):
        return False
    return isinstance(value, View) or any(hasattr(value, name) for name in _PROTOCOLS)


def is_simulated_array(array: Any) -> bool:
    """Whether it is what ``cuda.to_device`` gives under `sim.enable`."""
    return isinstance(library_of(array), Simulated)


def view_of(array: Any, name: str, stream: int = 0) -> View:
    """Describe any array.

    Args:
        array: A NumPy, PyTorch, DLPack or ``__cuda_array_interface__`` array.
        name: What errors call it.
        stream: The stream that will use it, which a DLPack producer is told.
    """
    return array if isinstance(array, View) else library_of(array).view(array, name, stream)


def stream_of(array: Any) -> int | None:
    """The stream on which an array's library is working on it, if it has one and says so."""
    return library_of(array).stream(array)


def streams_for(arrays: Sequence[Any], stream: Any) -> tuple[int, set[int]]:
    """The stream to work on, and the others that it must be ordered with, before and after.

    A stream that the caller names takes the place of PyTorch's and CuPy's current ones, but not of
    one that an array names as its own.
    """
    if stream is None:
        streams = [found for found in map(stream_of, arrays) if found is not None] or [0]
        return streams[0], set(streams) - {streams[0]}
    handle = stream_handle(stream)
    named = [library_of(array).own_stream(array) for array in arrays]
    others = {other for other in named if other is not None and other != handle}
    return handle, set() if others and driver.is_capturing(handle) else others
