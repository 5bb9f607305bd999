"""Softmax and RMSNorm that read each element once and write it once.

A CTA keeps one row in its registers. It reduces the row with shuffles, and then scales it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda, float32

from cutlass_edu import arch
from cutlass_edu.dtypes import BF16, F16, F32, ElementType, element_type
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime import View, launch
from cutlass_edu.runtime.interop import view_of
from cutlass_edu.thread import Fragment, Part, device_function, unrolled

THREADS, WARPS = 128, 4
WIDTH = 8  # the elements in a 16-byte vector
MOST_COLUMNS = 16384  # 128 values a thread; twice that would spill
LOG2_E = np.float32(math.log2(math.e))


@device_function
def add(x: float, y: float) -> float:
    """Reducing with this gives the sum."""
    return x + y


@device_function
def larger(x: float, y: float) -> float:
    """Reducing with this gives the maximum."""
    return max(x, y)


@device_function
def block_reduce(value: float, combine: Callable[[float, float], float], partials: Any) -> float:
    """Combine all the threads' values, and give every thread the result."""
    warp, lane = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
    for step in unrolled(5):
        value = combine(value, cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << step))
    if lane == 0:
        partials[warp] = value
    cuda.syncthreads()  # every warp has written its partial result
    value = partials[0]
    for other in unrolled(WARPS - 1):  # in the same order in every thread, so all get the same bits
        value = combine(value, partials[other + 1])
    cuda.syncthreads()  # every warp has read them, so the next reduction may overwrite them
    return value


@dataclass(frozen=True)
class RowTile(Part):
    """A row in the registers of a CTA, as FP32. Thread t has vectors t, t + THREADS, and so on."""

    element: ElementType
    vectors: int  # for each thread

    @property
    def count(self) -> int:
        """How many values a thread holds."""
        return self.vectors * WIDTH

    @property
    def converters(self) -> tuple[Converter, Converter]:
        """To FP32, and back."""
        return Converter(self.element, F32), Converter(F32, self.element)

    @device_function
    def load(self, values: Any, row: Any, padding: float) -> None:
        """Fill the fragment `values` from a row. Those past its end become `padding`."""
        loaded = Fragment((self.vectors, WIDTH), self.element)
        values.fill(padding)
        self.converters[1].fragment(loaded.reshape(-1), values)  # stays where no load replaces it
        for v in unrolled(self.vectors):  # all the loads start before any is waited for
            column = WIDTH * (THREADS * v + cuda.threadIdx.x)
            arch.global_load(loaded[v], row, column, guard=column < len(row))
        self.converters[0].fragment(values, loaded.reshape(-1))

    @device_function
    def store(self, row: Any, values: Any) -> None:
        """Round `values`, and write those that are inside the row."""
        rounded = Fragment((self.vectors, WIDTH), self.element)
        self.converters[1].fragment(rounded.reshape(-1), values)
        for v in unrolled(self.vectors):
            column = WIDTH * (THREADS * v + cuda.threadIdx.x)
            arch.global_store(row, column, rounded[v], guard=column < len(row))


@cuda.jit
def softmax_kernel(tile: RowTile, x: np.ndarray, y: np.ndarray) -> None:
    """Each CTA computes one row of ``y = exp(x) / sum(exp(x))``."""
    row, partials = cuda.blockIdx.x, cuda.shared.array(WARPS, float32)
    values = Fragment(tile.count, F32)
    tile.load(values, x[row], float32(-math.inf))  # changes neither the maximum nor the sum

    largest = float32(-math.inf)
    for i in unrolled(tile.count):
        largest = max(largest, values[i])
    largest = block_reduce(largest, larger, partials)

    total = float32(0)
    for i in unrolled(tile.count):
        values[i] = arch.ex2_approx((values[i] - largest) * LOG2_E)
        total += values[i]
    scale = float32(1) / block_reduce(total, add, partials)

    for i in unrolled(tile.count):
        values[i] *= scale
    tile.store(y[row], values)


@cuda.jit
def rms_norm_kernel(
    tile: RowTile, x: np.ndarray, weight: np.ndarray, y: np.ndarray, epsilon: float
) -> None:
    """Each CTA computes one row of ``y = x / sqrt(mean(x * x) + epsilon) * weight``."""
    row, partials = cuda.blockIdx.x, cuda.shared.array(WARPS, float32)
    values, weights = Fragment(tile.count, F32), Fragment(tile.count, F32)
    tile.load(values, x[row], float32(0))

    squares = float32(0)
    for i in unrolled(tile.count):
        squares += values[i] * values[i]
    mean = block_reduce(squares, add, partials) / float32(x.shape[1])
    scale = float32(1) / math.sqrt(mean + epsilon)

    tile.load(weights, weight, float32(0))  # every CTA reads these, so they come from a cache
    for i in unrolled(tile.count):
        values[i] *= scale * weights[i]
    tile.store(y[row], values)


def row_tile(x: Any) -> RowTile:
    """The smallest tile that holds a row of `x`."""
    return RowTile(element_type(x.dtype), math.ceil(x.shape[1] / (THREADS * WIDTH)))


def softmax(x: Any, y: Any, **options: Any) -> None:
    """Write the softmax of each row of `x` to `y`. The options are those of `launch`."""
    if checked(x=x, y=y).size:
        launch(softmax_kernel, x.shape[0], THREADS, row_tile(x), x, y, **options)


def rms_norm(x: Any, weight: Any, y: Any, epsilon: float = 1e-6, **options: Any) -> None:
    """Write the RMSNorm of each row of `x` to `y`. `weight` has a value for each column."""
    if checked(x=x, weight=weight, y=y).size:
        args = row_tile(x), x, weight, y, np.float32(epsilon)
        launch(rms_norm_kernel, x.shape[0], THREADS, *args, **options)


def checked(**arrays: Any) -> View:
    """Refuse arrays that the kernels' vector accesses cannot reach, and describe `x`."""
    views = {name: view_of(array, name) for name, array in arrays.items()}
    x = views["x"]
    if x.ndim != 2 or x.shape[1] % WIDTH or x.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"x has shape {x.shape}, but must be a matrix whose columns number a multiple of "
            f"{WIDTH}, and at most {MOST_COLUMNS:,}"
        )
    for name, view in views.items():
        if view.dtype != x.dtype or x.dtype not in (F16.numpy, BF16.numpy):
            raise TypeError(f"{name} is {view.dtype}; all must be float16, or all bfloat16")
        if view.shape != (shape := x.shape[1:] if name == "weight" else x.shape):
            raise ValueError(f"{name} has shape {view.shape}, and must have {shape}")
        if view.size and not view.broadcast_to(x.shape).has_aligned_rows(16):
            raise ValueError(f"{name}'s rows must be contiguous, and start on 16-byte boundaries")
    return x
