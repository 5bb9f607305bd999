"""Tensor maps: what Hopper's copy engine (TMA) is told about an array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cutlass_edu.runtime.arrays import Shape
from cutlass_edu.runtime.interop import view_of

# The limits of cuTensorMapEncodeTiled, from the CUDA driver API's reference.
MAX_RANK = 5
MAX_EXTENT = 2**31
MAX_STRIDE = 2**40
MAX_BOX_EXTENT = 256
ALIGNMENT = 16
SWIZZLES = (0, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An array cut into boxes, each of which one instruction copies to or from shared memory.

    It is passed to a kernel like any other argument. Elements outside the array read as zero.

    Attributes:
        array: One to five axes, the last of them contiguous.
        box: The extent of one copy along each axis, in the array's own order.
        swizzle: The width in bytes of the pattern in which the rows of a box are permuted in
            shared memory: 0 (none), 32, 64 or 128.
        rounds_to_tf32: Whether loads round each float32 to the nearest tf32, ties to even.
            The tensor cores would only drop its last 13 bits.
    """

    array: Any
    box: Sequence[int]
    swizzle: int = 128
    rounds_to_tf32: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "box", box := tuple(map(int, self.box)))
        view = view_of(self.array, "a tensor map's array")
        _check_array(tuple(view.shape), tuple(view.strides), view.dtype)
        if self.rounds_to_tf32 and view.dtype != "float32":
            raise TypeError(f"only float32 can be rounded to tf32, not {view.dtype}")
        # A host array gets an aligned address when it is copied to the device.
        if view.device is not None and view.pointer % ALIGNMENT:
            raise ValueError(
                f"a tensor map's array must start on a multiple of {ALIGNMENT} bytes, "
                f"not at {view.pointer:#x}"
            )
        if self.swizzle not in SWIZZLES:
            raise ValueError(f"swizzle must be one of {SWIZZLES} bytes, not {self.swizzle!r}")
        _check_box(box, len(view.shape), view.dtype.itemsize, self.swizzle)


@lru_cache(maxsize=256)  # A call makes up to five maps, and most are like earlier ones.
def _check_array(shape: Shape, strides: Shape, dtype: np.dtype) -> None:
    if not 1 <= len(shape) <= MAX_RANK or min(shape) < 1 or max(shape) > MAX_EXTENT:
        raise ValueError(
            f"a tensor map needs 1 to {MAX_RANK} axes of 1 to 2**31 elements each, "
            f"not shape {shape}"
        )
    if dtype.itemsize not in (1, 2, 4, 8):
        raise TypeError(f"a tensor map needs elements of 1, 2, 4 or 8 bytes, not {dtype}")
    if shape[-1] > 1 and strides[-1] != dtype.itemsize:
        raise ValueError(
            f"a tensor map needs a contiguous last axis, but this array of {dtype} has "
            f"byte strides {strides}; describe its transpose, or copy it"
        )
    for extent, stride in zip(shape[:-1], strides[:-1], strict=True):
        if extent > 1 and (stride % ALIGNMENT or not 0 <= stride < MAX_STRIDE):
            raise ValueError(
                f"a tensor map needs byte strides that are multiples of {ALIGNMENT} from 0 to "
                f"2**40, not {strides}; pad the rows"
            )


@lru_cache(maxsize=1024)
def _check_box(box: tuple[int, ...], ndim: int, itemsize: int, swizzle: int) -> None:
    if len(box) != ndim or min(box) < 1 or max(box) > MAX_BOX_EXTENT:
        raise ValueError(
            f"box must give 1 to {MAX_BOX_EXTENT} elements for each of the array's "
            f"{ndim} axes, not {box}"
        )
    row_bytes = box[-1] * itemsize
    if row_bytes % ALIGNMENT or 0 < swizzle < row_bytes:
        raise ValueError(
            f"a row of box {box} is {row_bytes} bytes; it must be a multiple of "
            f"{ALIGNMENT}, and no wider than the swizzle ({swizzle}) if there is one"
        )
