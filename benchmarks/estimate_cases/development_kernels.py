"""The kernels of `development`. All but the last are plain Numba."""

import math
from typing import Any

import numpy as np
from numba import cuda, float32, int32

from cutlass_edu import arch
from cutlass_edu.dtypes import F32
from cutlass_edu.thread import Fragment, rolled, unrolled

THREADS = 256


@cuda.jit
def strided_copy(out: np.ndarray, x: np.ndarray, stride: int) -> None:
    """Copy every `stride`-th element."""
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i * stride]


@cuda.jit
def triad(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """``x + 3 y``, in a loop that strides over the grid."""
    for i in range(cuda.grid(1), out.size, cuda.gridsize(1)):
        out[i] = x[i] + float32(3) * y[i]


@cuda.jit
def gather(out: np.ndarray, x: np.ndarray, indexes: np.ndarray) -> None:
    """Look each element up."""
    out[cuda.grid(1)] = x[indexes[cuda.grid(1)]]


@cuda.jit
def direct_transpose(out: np.ndarray, x: np.ndarray) -> None:
    """Its stores are not coalesced."""
    column, row = cuda.grid(2)
    out[column, row] = x[row, column]


def tiled_transpose(pitch: int) -> Any:
    """With a `pitch` of 32, the loads from shared memory are all in one bank."""

    @cuda.jit
    def kernel(out: np.ndarray, x: np.ndarray) -> None:
        tile = cuda.shared.array((32, pitch), float32)
        lane, left, top = cuda.threadIdx.x, 32 * cuda.blockIdx.x, 32 * cuda.blockIdx.y
        for i in range(cuda.threadIdx.y, 32, 4):
            tile[i, lane] = x[top + i, left + lane]
        cuda.syncthreads()
        for i in range(cuda.threadIdx.y, 32, 4):
            out[left + i, top + lane] = tile[lane, i]

    return kernel


@cuda.jit
def tree_sum(out: np.ndarray, x: np.ndarray) -> None:
    """Each block adds its elements up through shared memory."""
    sums, t = cuda.shared.array(THREADS, float32), cuda.threadIdx.x
    sums[t] = x[cuda.grid(1)]
    half = THREADS // 2
    while half:
        cuda.syncthreads()
        if t < half:
            sums[t] += sums[t + half]
        half //= 2
    if t == 0:
        out[cuda.blockIdx.x] = sums[0]


@cuda.jit
def row_sums(out: np.ndarray, x: np.ndarray) -> None:
    """A warp adds a row up, and finishes with shuffles."""
    row, total = cuda.grid(1) // 32, float32(0)
    for column in range(cuda.laneid, x.shape[1], 32):
        total += x[row, column]
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(-1, total, distance)
    if cuda.laneid == 0:
        out[row] = total


@cuda.jit
def box_filter(out: np.ndarray, x: np.ndarray, width: int) -> None:
    """A stencil: the sum of a square of neighbours."""
    column, row = cuda.grid(2)
    total = float32(0)
    for i in range(width):
        for j in range(width):
            total += x[row + i, column + j]
    out[row, column] = total


@cuda.jit
def global_histogram(bins: np.ndarray, keys: np.ndarray) -> None:
    """An atomic in global memory for each key."""
    cuda.atomic.add(bins, keys[cuda.grid(1)], 1)


@cuda.jit
def shared_histogram(bins: np.ndarray, keys: np.ndarray) -> None:
    """Each block counts in shared memory first. There are `THREADS` bins."""
    counts, t = cuda.shared.array(THREADS, int32), cuda.threadIdx.x
    counts[t] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), keys.size, cuda.gridsize(1)):
        cuda.atomic.add(counts, keys[i], 1)
    cuda.syncthreads()
    cuda.atomic.add(bins, t, counts[t])


@cuda.jit
def softmax(out: np.ndarray, x: np.ndarray) -> None:
    """A warp makes three passes over a row."""
    row, columns = cuda.grid(1) // 32, x.shape[1]
    largest, total = float32(-math.inf), float32(0)
    for column in range(cuda.laneid, columns, 32):
        largest = max(largest, x[row, column])
    for distance in (16, 8, 4, 2, 1):
        largest = max(largest, cuda.shfl_xor_sync(-1, largest, distance))
    for column in range(cuda.laneid, columns, 32):
        total += math.exp(x[row, column] - largest)
    for distance in (16, 8, 4, 2, 1):
        total += cuda.shfl_xor_sync(-1, total, distance)
    for column in range(cuda.laneid, columns, 32):
        out[row, column] = math.exp(x[row, column] - largest) / total


@cuda.jit
def polynomial(out: np.ndarray, x: np.ndarray, degree: int) -> None:
    """Horner's rule for ``x + x**2 + ...``, in the type of `x`."""
    value = total = x[cuda.grid(1)]
    for _ in range(degree - 1):
        total = total * value + value
    out[cuda.grid(1)] = total


@cuda.jit
def potentials(out: np.ndarray, x: np.ndarray) -> None:
    """All pairs of points on a line, with a square root and a division for each."""
    own, total = x[cuda.grid(1)], float32(0)
    for other in range(x.size):
        distance = x[other] - own
        total += float32(1) / math.sqrt(distance * distance + float32(1))
    out[cuda.grid(1)] = total


@cuda.jit
def small_tiles_gemm(d: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    """Tiles of 16 x 16 in shared memory, and a thread for each element."""
    a_smem, b_smem = cuda.shared.array((16, 16), float32), cuda.shared.array((16, 16), float32)
    (column, row), x, y = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y
    acc = float32(0)
    for start in range(0, a.shape[1], 16):
        a_smem[y, x], b_smem[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(16):
            acc += a_smem[y, k] * b_smem[k, x]
        cuda.syncthreads()
    d[row, column] = acc


STAGE_BYTES = 2 * 16 * 64 * F32.bytes


def staged_gemm(stages: int) -> Any:
    """``D = A.T @ B`` in FP32 tiles of 64 x 64 x 16, through so many stages of ``cp.async``."""

    @cuda.jit
    def kernel(d: np.ndarray, at: np.ndarray, b: np.ndarray) -> None:
        smem = arch.shared_buffer((stages, 2, 16, 64), F32)  # (stage, A or B, K, M or N)
        y, x = cuda.threadIdx.x // 16, 4 * (cuda.threadIdx.x % 16)
        top, left, k_tiles = 64 * cuda.blockIdx.y, 64 * cuda.blockIdx.x, int32(b.shape[0] // 16)
        acc, a_frag, b_frag = Fragment((4, 4), F32), Fragment(4, F32), Fragment(4, F32)
        acc.fill(0)
        for ahead in rolled(0, k_tiles + stages - 1):
            if ahead < k_tiles:
                arch.cp_async(smem, (ahead % stages, 0, y, x), at, (16 * ahead + y, top + x))
                arch.cp_async(smem, (ahead % stages, 1, y, x), b, (16 * ahead + y, left + x))
            arch.cp_async_commit()
            if ahead >= stages - 1:
                arch.cp_async_wait(stages - 1)  # this thread's share of the oldest has landed
                cuda.syncthreads()  # so has everyone's
                for k in unrolled(16):
                    arch.shared_load(a_frag, smem, ((ahead + 1) % stages, 0, k, 4 * y))
                    arch.shared_load(b_frag, smem, ((ahead + 1) % stages, 1, k, x))
                    arch.outer_product(acc, a_frag, b_frag)
                cuda.syncthreads()  # nobody refills the stage until everyone has read it
        for i in unrolled(4):
            arch.global_store(d, (top + 4 * y + i, left + x), acc[i])

    return kernel
