"""Rung 8: TMA fills a ring of stages, and ``wgmma`` multiplies the tiles where they lie."""

from math import ceil
from typing import Any

import numpy as np
from numba import cuda

from cutlass_edu import arch
from cutlass_edu.arch import TensorMap
from cutlass_edu.dtypes import F16, F32
from cutlass_edu.ladder.rung import Rung
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime import launch
from cutlass_edu.thread import Fragment, device_function, unrolled
from cutlass_edu.threadblock.pipeline import Pipeline, Position

TILE, DEPTH, STAGES = 128, 64, 2
TILE_BYTES = TILE * DEPTH * F16.bytes
TO_F16 = Converter(F32, F16)


@device_function
def fill_stage(pipeline: Pipeline, position: Position, maps: Any, corner: Any, k: int) -> None:
    """One thread waits for a free stage, and starts a tile of A and one of B on their way to it."""
    (stages, full, _), stage = pipeline.ring(), position.stage
    pipeline.acquire(position)
    arch.tma_load(stages, (stage, 0), maps[0], (corner[0], k), full, stage)
    arch.tma_load(stages, (stage, TILE_BYTES), maps[1], (corner[1], k), full, stage)


@device_function
def multiply_stage(acc: Any, address: int, accumulate: bool) -> None:
    """Start multiplying this warpgroup's 64 rows of A's tile by all of B's, as one group."""
    warpgroup = arch.warp_uniform(cuda.threadIdx.x // 128)
    a = arch.matrix_descriptor(address + warpgroup * (TILE_BYTES // 2), 0, 1024, 128)
    b = arch.matrix_descriptor(address + TILE_BYTES, 0, 1024, 128)
    arch.wgmma_fence()
    for step in unrolled(DEPTH // 16):  # 16 of K are 32 bytes, and a descriptor counts in 16s
        arch.wgmma(acc, a + 2 * step, b + 2 * step, accumulate or step > 0, F16, F16)
    arch.wgmma_commit()


@device_function
def store_strips(d: Any, acc: Any, corner: Any) -> None:
    """Round the sums to halves and store them in pairs. Each warp has a strip of 16 rows."""
    warp, lane = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
    pairs, pair = acc.reshape(-1, 2), Fragment(2, F16)
    for i in unrolled(len(pairs)):
        row = corner[0] + 16 * warp + 8 * (i % 2) + lane // 4
        column = corner[1] + 8 * (i // 2) + 2 * (lane % 4)
        TO_F16.fragment(pair, pairs[i])
        exists = (row < d.shape[0]) & (column < d.shape[1])
        arch.global_store(d, (row, column), pair, guard=exists)


@cuda.jit
def wgmma_kernel(pipeline: Pipeline, maps: Any, d: np.ndarray, k_tiles: int) -> None:
    """Two warpgroups compute a tile of D. Thread 0 also keeps the ring filled."""
    corner, is_loader = (TILE * cuda.blockIdx.y, TILE * cuda.blockIdx.x), cuda.threadIdx.x == 0
    if is_loader:
        pipeline.set_up()
        arch.mbarrier_init_fence()
    cuda.syncthreads()  # nobody uses the mbarriers until they are set up

    filling, reading, ahead = pipeline.start(), pipeline.start(), pipeline.stages - 1
    for k_tile in range(min(ahead, k_tiles)):
        if is_loader:
            fill_stage(pipeline, filling, maps, corner, DEPTH * k_tile)
        filling = pipeline.next(filling)

    acc = Fragment(TILE // 2, F32)
    for k_tile in range(k_tiles):
        if is_loader and k_tile + ahead < k_tiles:
            fill_stage(pipeline, filling, maps, corner, DEPTH * (k_tile + ahead))
        multiply_stage(acc, pipeline.wait(reading), k_tile > 0)
        arch.wgmma_wait(0, acc)  # the tensor cores have finished reading the stage
        pipeline.release(reading)
        filling, reading = pipeline.next(filling), pipeline.next(reading)
    store_strips(d, acc, corner)


def wgmma_gemm(a: Any, b: Any, d: Any, backend: Any = None, stages: int = STAGES) -> None:
    """Describe the operands to TMA, and launch. B's columns must be contiguous."""
    pipeline = Pipeline(stages, stage_bytes=2 * TILE_BYTES, readers=8)
    maps = TensorMap(a, (TILE, DEPTH)), TensorMap(b.T, (TILE, DEPTH))
    grid, k_tiles = (ceil(d.shape[1] / TILE), ceil(d.shape[0] / TILE)), ceil(a.shape[1] / DEPTH)
    launch(
        wgmma_kernel, grid, 256, pipeline, maps, d, k_tiles,
        shared_bytes=pipeline.shared_bytes, blocks_per_sm=2, backend=backend,
    )  # fmt: skip


wgmma = Rung(
    "TMA + wgmma", 14, "tiles copied and read by hardware", wgmma_gemm, (128, 128, 256), F16,
    b_order="column", needs=90, multiples=(1, 2, 8),
)  # fmt: skip
