"""The plain Numba kernels on which the estimate is judged. Never change the model to suit one."""

import math
from typing import Any

import numpy as np
from numba import cuda, float32, int32, uint8, uint32

THREADS = 256


@cuda.jit
def blend(out: np.ndarray, x: np.ndarray, y: np.ndarray, share: float) -> None:
    """A weighted mean of two arrays."""
    i = cuda.grid(1)
    if i < out.size:
        out[i] = share * x[i] + (1 - share) * y[i]


@cuda.jit
def speeds(out: np.ndarray, particles: np.ndarray) -> None:
    """Three fields of each particle's row. The loads coalesce only if columns are contiguous."""
    i = cuda.grid(1)
    x, y, z = particles[i, 0], particles[i, 1], particles[i, 2]
    out[i] = math.sqrt(x * x + y * y + z * z)


@cuda.jit
def matrix_vector(out: np.ndarray, a: np.ndarray, x: np.ndarray) -> None:
    """A thread for each row. Here too, the loads coalesce only if columns are contiguous."""
    row, total = cuda.grid(1), float32(0)
    for column in range(x.size):
        total += a[row, column] * x[column]
    out[row] = total


@cuda.jit
def prefix_sums(out: np.ndarray, x: np.ndarray) -> None:
    """Hillis and Steele's scan, within each block."""
    sums, t = cuda.shared.array(THREADS, float32), cuda.threadIdx.x
    total, distance = x[cuda.grid(1)], 1
    while distance < THREADS:
        sums[t] = total
        cuda.syncthreads()
        if t >= distance:
            total += sums[t - distance]
        cuda.syncthreads()
        distance *= 2
    out[cuda.grid(1)] = total


def gram_matrices(pitch: int) -> Any:
    """``X @ X.T`` for many X of 32 x 32. With a `pitch` of 32, a column is all in one bank."""

    @cuda.jit
    def kernel(out: np.ndarray, x: np.ndarray) -> None:
        tile, lane = cuda.shared.array((32, pitch), float32), cuda.threadIdx.x
        for row in range(cuda.threadIdx.y, 32, 8):
            tile[row, lane] = x[cuda.blockIdx.x, row, lane]
        cuda.syncthreads()
        for row in range(cuda.threadIdx.y, 32, 8):
            total = float32(0)
            for k in range(32):
                total += tile[row, k] * tile[lane, k]
            out[cuda.blockIdx.x, row, lane] = total

    return kernel


@cuda.jit
def convolve(out: np.ndarray, x: np.ndarray, taps: np.ndarray) -> None:
    """A filter of up to `THREADS` taps, on a window in shared memory."""
    window, t, i = cuda.shared.array(2 * THREADS, float32), cuda.threadIdx.x, cuda.grid(1)
    window[t] = x[i]
    if t < taps.size - 1:
        window[THREADS + t] = x[THREADS + i]
    cuda.syncthreads()
    total = float32(0)
    for k in range(taps.size):
        total += taps[k] * window[t + k]
    out[i] = total


@cuda.jit
def jacobi(out: np.ndarray, u: np.ndarray) -> None:
    """The mean of six neighbours, in three dimensions."""
    x, y, z = cuda.grid(3)
    total = u[z + 1, y + 1, x] + u[z + 1, y + 1, x + 2] + u[z + 1, y, x + 1]
    total += u[z + 1, y + 2, x + 1] + u[z, y + 1, x + 1] + u[z + 2, y + 1, x + 1]
    out[z, y, x] = total * float32(1 / 6)


@cuda.jit(device=True)
def warp_sum(value: float) -> float:
    """Every lane gets the sum."""
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(-1, value, distance)
    return value


@cuda.jit
def dot(out: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Each warp adds its part to the result with an atomic."""
    total = float32(0)
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        total += x[i] * y[i]
    total = warp_sum(total)
    if cuda.laneid == 0:
        cuda.atomic.add(out, 0, total)


@cuda.jit
def normalise(out: np.ndarray, x: np.ndarray) -> None:
    """A block divides a row by its length."""
    parts, row, t = cuda.shared.array(THREADS // 32, float32), cuda.blockIdx.x, cuda.threadIdx.x
    total = float32(0)
    for column in range(t, x.shape[1], THREADS):
        total += x[row, column] * x[row, column]
    total = warp_sum(total)
    if cuda.laneid == 0:
        parts[t // 32] = total
    cuda.syncthreads()
    total = float32(0)
    for warp in range(THREADS // 32):
        total += parts[warp]
    scale = float32(1) / math.sqrt(total)
    for column in range(t, x.shape[1], THREADS):
        out[row, column] = scale * x[row, column]


@cuda.jit
def sparse_product(out: np.ndarray, values: np.ndarray, columns: np.ndarray, x: np.ndarray) -> None:
    """A sparse matrix in the ELLPACK format, times a vector."""
    row, total = cuda.grid(1), float32(0)
    for k in range(values.shape[0]):
        total += values[k, row] * x[columns[k, row]]
    out[row] = total


@cuda.jit
def scatter(out: np.ndarray, x: np.ndarray, places: np.ndarray) -> None:
    """Apply a permutation."""
    out[places[cuda.grid(1)]] = x[cuda.grid(1)]


@cuda.jit
def embed(out: np.ndarray, table: np.ndarray, tokens: np.ndarray) -> None:
    """A block copies the table's row for its token."""
    token = tokens[cuda.blockIdx.x]
    for column in range(cuda.threadIdx.x, table.shape[1], cuda.blockDim.x):
        out[cuda.blockIdx.x, column] = table[token, column]


@cuda.jit
def grey(out: np.ndarray, image: np.ndarray) -> None:
    """Three bytes of colour become one."""
    x, y = cuda.grid(2)
    out[y, x] = uint8((77 * image[y, x, 0] + 150 * image[y, x, 1] + 29 * image[y, x, 2]) >> 8)


@cuda.jit
def max_pool(out: np.ndarray, x: np.ndarray) -> None:
    """The largest of each square of 2 x 2."""
    column, row = cuda.grid(2)
    upper = max(x[2 * row, 2 * column], x[2 * row, 2 * column + 1])
    out[row, column] = max(upper, max(x[2 * row + 1, 2 * column], x[2 * row + 1, 2 * column + 1]))


@cuda.jit
def softplus_tanh(out: np.ndarray, x: np.ndarray) -> None:
    """The Mish activation, which is three special functions."""
    value = x[cuda.grid(1)]
    out[cuda.grid(1)] = value * math.tanh(math.log(float32(1) + math.exp(value)))


@cuda.jit
def logistic_map(out: np.ndarray, x: np.ndarray, steps: int) -> None:
    """One long chain of float64 arithmetic."""
    value = x[cuda.grid(1)]
    for _ in range(steps):
        value = 2.5 * value * (1 - value)
    out[cuda.grid(1)] = value


@cuda.jit
def xorshift(out: np.ndarray, steps: int) -> None:
    """Marsaglia's generator, which is all integer arithmetic."""
    state = uint32(cuda.grid(1) + 1)
    for _ in range(steps):
        state = uint32(state ^ (state << 13))
        state = uint32(state ^ (state >> 17))
        state = uint32(state ^ (state << 5))
    out[cuda.grid(1)] = int32(state >> 1)


@cuda.jit
def nearest_centre(out: np.ndarray, points: np.ndarray, centres: np.ndarray) -> None:
    """The squared distance that k-means minimises."""
    i, least = cuda.grid(1), float32(math.inf)
    for centre in range(centres.shape[0]):
        total = float32(0)
        for axis in range(centres.shape[1]):
            difference = points[axis, i] - centres[centre, axis]
            total += difference * difference
        least = min(least, total)
    out[i] = least


@cuda.jit
def densities(out: np.ndarray, x: np.ndarray) -> None:
    """A Gaussian around every point, with the points passing through shared memory."""
    others, own, total = cuda.shared.array(THREADS, float32), x[cuda.grid(1)], float32(0)
    for first in range(0, x.size, THREADS):
        others[cuda.threadIdx.x] = x[first + cuda.threadIdx.x]
        cuda.syncthreads()
        for k in range(THREADS):
            distance = others[k] - own
            total += math.exp(-distance * distance)
        cuda.syncthreads()
    out[cuda.grid(1)] = total
