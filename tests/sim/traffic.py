"""Kernels whose traffic Nsight Compute counted on an H100: see scripts/record_simulator.py.

Each is a function of the backend.
"""

from functools import cache

import numpy as np
from numba import cuda, float32, uint32

import cutlass_edu as ce
from cutlass_edu import arch, ladder
from cutlass_edu.thread import Fragment
from tests.sim.probes import launched, scrambled

KERNELS = {}


@cuda.jit
def strided_copy(out, source, start, step):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = source[start + i * step]


def transposer(padding):
    pitch = 32 + padding

    @cuda.jit
    def transpose(out, source):
        tile = cuda.shared.array((32, pitch), float32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        left, top = 32 * cuda.blockIdx.x, 32 * cuda.blockIdx.y
        for row in range(y, 32, 8):
            tile[row, x] = source[top + row, left + x]
        cuda.syncthreads()
        for row in range(y, 32, 8):
            out[left + row, top + x] = tile[x, row]

    matrix = np.ones((64, 64), np.float32)
    return launched(transpose, (32, 8), matrix, matrix, grid=(2, 2))


@cuda.jit
def interleaved_sum(out, source):
    partial, i = cuda.shared.array(256, float32), cuda.threadIdx.x
    partial[i] = source[cuda.grid(1)]
    step = 1
    while step < cuda.blockDim.x:
        cuda.syncthreads()
        at = 2 * step * i
        if at < cuda.blockDim.x:
            partial[at] += partial[at + step]
        step *= 2
    cuda.syncthreads()
    if i == 0:
        out[cuda.blockIdx.x] = partial[0]


ones = np.ones(4096, np.float32)
for name, start, step in [("contiguous", 0, 1), ("shifted", 3, 1), ("strided", 0, 5)]:
    KERNELS[f"copy, {name}"] = launched(strided_copy, 128, ones[:500], ones, start, step, grid=4)
KERNELS["transpose"] = transposer(0)
KERNELS["transpose, padded"] = transposer(1)
KERNELS["sum, interleaved"] = launched(interleaved_sum, 256, ones[:2], ones, grid=2)


def product(gemm, m, n, k, dtype, **options):
    a, b = np.ones((m, k), dtype), np.ones((k, n), dtype)
    return lambda backend: gemm(a, b, backend=backend, **options)


for rung in (ladder.naive, ladder.coalesced, ladder.tiled):
    KERNELS[f"ladder, {rung.name}"] = product(rung, 32, 64, 32, np.float32)
for dtype, shape, config in [
    (np.float32, (64, 64, 32), ce.GemmConfig("simt", (64, 64, 16))),
    (np.float16, (64, 64, 128), ce.GemmConfig("multistage", (64, 64, 32), stages=3)),
    (np.float16, (64, 64, 128), ce.GemmConfig("hopper", (64, 64, 64), stages=2)),
]:
    KERNELS[f"gemm, {config.family}"] = product(ce.gemm, *shape, dtype, config=config)


@cache
def scatter_and_gather(words):
    """One warp's accesses of one width, at the places in a table. -1 sits a lane out."""

    @cuda.jit
    def kernel(out, source, places):
        lane, vector = cuda.threadIdx.x, Fragment(words, uint32)
        tile, at = arch.shared_buffer((1024, words), uint32), places[cuda.threadIdx.x]
        vector.fill(lane)
        arch.global_load(vector, source, (at, 0), at >= 0)
        if at >= 0 and places[32 + lane]:
            arch.shared_store(tile, at, vector)
        cuda.syncthreads()
        if at >= 0:
            arch.shared_load(vector, tile, at)
            arch.global_store(out, (lane * 3, 0), vector)

    return kernel


def pattern(words, places):
    is_first = [place not in places[:lane] for lane, place in enumerate(places.tolist())]
    array, table = np.zeros((1024, words), np.uint32), np.concatenate([places, is_first])
    return launched(scatter_and_gather(words), 32, array, array, table, shared_bytes=array.nbytes)


lanes = np.arange(32)
PLACES = {
    "in a row": lanes,
    "every other": 2 * lanes,
    "all in one bank": 32 * lanes,
    "all the same": 0 * lanes,
    "pairs": lanes // 2,
    "pairs two apart": lanes % 2 + lanes // 4 * 2,
    "pairs in conflict": lanes // 2 * 4,
    "fours": lanes // 4,
    "a row of 4, repeated": lanes % 4,
    "a row of 8, repeated": lanes % 8,
    "a row of 16, repeated": lanes % 16,
    "pairs in one half only": np.where(lanes < 16, lanes // 2, lanes),
    "even lanes only": np.where(lanes % 2, -1, lanes // 2),
    "first 8 lanes only": np.where(lanes < 8, lanes, -1),
    "two lanes a quarter": np.where(lanes % 8 < 2, lanes // 8 * 2 + lanes % 2, -1),
    "scattered": scrambled(32),
}
for words in (1, 2, 4):
    for name, places in PLACES.items():
        KERNELS[f"{4 * words} bytes, {name}"] = pattern(words, places)


@cuda.jit
def through_matrices(out, source, pitch):
    lane, vector = cuda.threadIdx.x, Fragment(4, uint32)
    tile = arch.shared_buffer(2048, uint32)
    arch.cp_async(tile, lane * pitch, source, lane * pitch)
    arch.cp_async_commit()
    arch.cp_async_wait(0)
    cuda.syncwarp()
    arch.ldmatrix(vector, tile, lane * pitch)
    arch.stmatrix(tile, 1024 + lane * pitch, vector)
    cuda.syncwarp()
    out[lane] = tile[1024 + lane * pitch]


for pitch in (4, 16, 32):
    KERNELS[f"cp.async, ldmatrix, stmatrix; rows {4 * pitch} bytes apart"] = launched(
        through_matrices, 32, np.zeros(32, np.uint32), np.zeros(1024, np.uint32), pitch,
        shared_bytes=8192,
    )  # fmt: skip
