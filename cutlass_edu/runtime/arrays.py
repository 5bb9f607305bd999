"""A strided window on host or device memory: the one kind of array that the host code handles."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cutlass_edu.dtypes import BF16, E4M3, E5M2

Shape = tuple[int, ...]

ALLOCATION_ALIGNMENT = 256
"""Every device allocation starts on a multiple of this many bytes."""

_BIT_PATTERNS = {t.numpy: t.storage for t in (BF16, E4M3, E5M2)}


def kernel_dtype(dtype: np.dtype) -> np.dtype:
    """The type that a kernel sees: bf16 and fp8 elements are unsigned bit patterns there."""
    return _BIT_PATTERNS.get(dtype, dtype)


def row_major_strides(shape: Sequence[int], itemsize: int) -> Shape:
    """The byte strides of a dense array whose last axis is contiguous."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(reversed(strides))


@dataclass(slots=True, eq=False)  # Never changed; but a frozen one is five times slower to make.
class View:
    """Where an array's elements are. Making or reshaping one touches no memory.

    Attributes:
        pointer: The address of the first element.
        shape: The extent of each axis.
        strides: The bytes between neighbours along each axis; any may be negative or zero.
        dtype: The NumPy or ml_dtypes element type.
        device: The GPU's ordinal, or None for host memory.
        owner: Whatever keeps the memory alive.
        readonly: Whether writing is forbidden.
        layout: What a kernel may assume, in Numba's letters: "A" is any strides, so one compiled
            kernel serves them all; "C" and "F" are dense.

    >>> View.placeholder((4, 6), np.float32)[1:, ::2].T.strides
    (8, 24)
    """

    pointer: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    device: int | None = None
    owner: Any = field(default=None, repr=False)
    readonly: bool = False
    layout: str = "A"

    @staticmethod
    def of_numpy(array: np.ndarray) -> "View":
        """Look at a NumPy array's own memory."""
        pointer, readonly = array.ctypes.data, not array.flags.writeable
        return View(pointer, array.shape, array.strides, array.dtype, None, array, readonly)

    @staticmethod
    def dense(
        pointer: int, shape: Shape, dtype: DTypeLike, device: int | None, owner: Any = None
    ) -> "View":
        """A row-major array without gaps."""
        kind = np.dtype(dtype)
        return View(pointer, shape, row_major_strides(shape, kind.itemsize), kind, device, owner)

    @staticmethod
    def placeholder(shape: Shape, dtype: DTypeLike) -> "View":
        """A row-major array at a made-up device address, for compiling a kernel with no GPU."""
        return View.dense(ALLOCATION_ALIGNMENT, tuple(shape), dtype, device=0)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def place(self) -> str:
        """Where it is, in words."""
        return "the host" if self.device is None else f"cuda:{self.device}"

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address of any element, and the address just past the highest."""
        if self.size == 0:
            return self.pointer, self.pointer
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.pointer + below, self.pointer + above + self.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it is row-major without gaps."""
        dense = row_major_strides(self.shape, self.itemsize)
        return all(
            n == 1 or s == d for n, s, d in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def is_aligned(self) -> bool:
        """Whether every element starts on a multiple of its size, as a GPU's loads require."""
        if math.gcd(self.pointer, *self.strides) % self.dtype.itemsize == 0:
            return True
        steps = [s for n, s in zip(self.shape, self.strides, strict=True) if n > 1]
        return math.gcd(self.pointer, *steps) % self.itemsize == 0

    @property
    def overlaps_itself(self) -> bool:
        """Whether two of its elements share a byte."""
        if self.size == 0:
            return False
        # Any two elements first differ along some axis. NumPy decides from addresses alone.
        rest = replace(self, device=None)
        while rest.ndim:
            if np.shares_memory(rest[:1].numpy(), rest[1:].numpy()):
                return True
            rest = rest[0]
        return False

    def has_aligned_rows(self, alignment: int) -> bool:
        """Whether the last axis is contiguous and every row starts on a multiple of `alignment`."""
        shape, strides = self.shape, self.strides
        if self.pointer % alignment or (shape[-1] > 1 and strides[-1] != self.dtype.itemsize):
            return False
        for axis in range(len(shape) - 1):
            if shape[axis] > 1 and (strides[axis] < 0 or strides[axis] % alignment):
                return False
        return True

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> "View":
        """Other elements of the same memory, starting `offset` bytes further on."""
        return View(
            self.pointer + offset, tuple(shape), tuple(strides),
            self.dtype, self.device, self.owner, self.readonly,
        )  # fmt: skip

    def transpose(self, *axes: int) -> "View":
        """Reorder the axes."""
        return self.restride([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    @property
    def T(self) -> "View":
        """The last two axes swapped: the transpose of each matrix in a batch."""
        shape, strides = self.shape, self.strides
        return self.restride(
            (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2])
        )

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        """Repeat it by NumPy's rules. Every axis that had one element gets a stride of zero."""
        new_axes = len(shape) - len(self.shape)
        kept = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        last = tuple(shape[new_axes:])
        if new_axes < 0 or (
            last != self.shape
            and any(n not in (1, x) for n, x in zip(self.shape, last, strict=True))
        ):
            raise ValueError(f"shape {self.shape} does not broadcast to {tuple(shape)}")
        return self.restride(shape, [0] * new_axes + kept)

    def without_repeats(self) -> "View":
        """Undo broadcasting: each axis of stride zero shrinks to one element."""
        shape = [n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, self.strides)

    def merge_leading(self, count: int) -> "View | None":
        """Its first `count` axes as one, or None if no single stride walks through them."""
        if count == 0:
            return self.restride((1, *self.shape), (0, *self.strides))
        axes = [(n, s) for n, s in zip(self.shape[:count], self.strides, strict=False) if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
            return None
        extent, stride = math.prod(self.shape[:count]), axes[-1][1] if axes else 0
        return self.restride((extent, *self.shape[count:]), (stride, *self.strides[count:]))

    def __getitem__(self, index: Any) -> "View":
        """Index with integers, slices, None and an ellipsis, as NumPy does."""
        items = list(index) if isinstance(index, tuple) else [index]
        unnamed = self.ndim - sum(item is not None and item is not ... for item in items)
        if unnamed < 0:
            raise IndexError(f"too many indices, {index}, for shape {self.shape}")
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * unnamed
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset = [], [], 0
        for item in items:
            extent, stride = (1, 0) if item is None else next(axes)
            chosen = range(extent)[slice(None) if item is None else item]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
                offset += stride * chosen.start if chosen else 0
            else:
                offset += stride * chosen
        return self.restride(shape, strides, offset)

    def view(self, dtype: DTypeLike) -> "View":
        """The same bytes as another type. A change of size rescales the contiguous last axis."""
        kind = np.dtype(dtype)
        if kind == self.dtype:
            return self
        if kind.itemsize == self.itemsize:
            return View(
                self.pointer, self.shape, self.strides, kind,
                self.device, self.owner, self.readonly, self.layout,
            )  # fmt: skip
        row_bytes = self.shape[-1] * self.itemsize
        if not self.has_aligned_rows(1) or row_bytes % kind.itemsize:
            raise ValueError(f"the rows of {self} cannot be read as {kind}")
        shape = (*self.shape[:-1], row_bytes // kind.itemsize)
        return replace(self, shape=shape, strides=(*self.strides[:-1], kind.itemsize), dtype=kind)

    def specialized(self) -> "View":
        """Let a kernel assume that it is dense if it is, as Numba's own launcher does."""
        backwards = self.transpose(*reversed(range(self.ndim)))
        return replace(self, layout="C" if self.is_dense else "F" if backwards.is_dense else "A")

    def numpy(self) -> np.ndarray:
        """A NumPy array on the same host memory."""
        if self.device is not None:
            raise ValueError(f"NumPy cannot read this array, which is on {self.place}")
        if self.size == 0:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.pointer, self.readonly),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        window = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(window).view(self.dtype)


def host_buffer(size: int) -> View:
    """Uninitialised bytes on the host, aligned as a device allocation is."""
    memory = np.empty(size + ALLOCATION_ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # `.ctypes` is slower.
    start = -address % ALLOCATION_ALIGNMENT
    return View(address + start, (size,), (1,), memory.dtype, None, memory[start : start + size])
