"""Hopper's kernels for one 16-bit product, among which some tile fills the waves of any shape.

`gemm` does not make up a tile for each shape: a kernel that was never timed may be slow for a
reason that the model does not know. ``benchmarks/sweep_tiles.py`` times many on random shapes, and
``scripts/fit_cost_model.py`` keeps those that gain most, in ``recorded/cost_model.json``.
"""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from cutlass_edu import recorded
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.epilogue.nodes import Load
from cutlass_edu.epilogue.store import vector_length
from cutlass_edu.hardware import GPUS
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.fitting import is_mn_major
from cutlass_edu.kernel.hopper import consumers, ring_and_staging, rows_to_fetch
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.workload import KernelTable
from cutlass_edu.runtime.tensor_map import MAX_BOX_EXTENT
from cutlass_edu.warp.shared_operand import TILE_K_BYTES


def suit(problem: Problem) -> bool:
    """Whether a problem is of the kind that they were timed on: 16-bit, with one B and one D."""
    return problem.a_type.bits == 16 and problem.is_simple


def product_of(problem: Problem) -> str:
    """Its memory orders, as a product of row-major arrays. Each product has its own kernels."""
    if is_mn_major(problem.a):
        return "A.T @ B"  # Its kernels also read any other order.
    return "A @ B" if is_mn_major(problem.b) else "A @ B.T"


def may_transpose(problem: Problem) -> bool:
    """Whether a thread's accumulators may run down D's columns at no cost.

    They may if `stmatrix` can transpose the outputs, TMA can store them, and the epilogue reads no
    matrix, which each thread would have to do one element at a time.
    """
    if problem.d.itemsize != 2 or vector_length(problem.d) < 8:
        return False
    fusion = problem.fusion
    return fusion.is_bare or not any(
        isinstance(node, Load) and "mn" in node.axes for node in fusion.root.nodes()
    )


def unclipped_if_whole(config: GemmConfig, problem: Problem) -> GemmConfig:
    """Clipping costs about 0.1 µs a launch, so leave it out where there is nothing to clip."""
    (m, n, _), (down, across), (_, rows, columns, _) = config.tile, config.cluster, problem.shape
    if config.transposed or columns % (n * across):
        return config
    unclipped = _unclipped(config)
    fetches_few_rows = down == 1 and rows_to_fetch(unclipped, rows) < m
    is_whole = rows % (m * down) == 0 or (fetches_few_rows and not is_mn_major(problem.a))
    return unclipped if is_whole else config


@lru_cache(maxsize=1024)
def _unclipped(config: GemmConfig) -> GemmConfig:
    return replace(config, clipped=False)


@cache
def paces(product: str) -> dict[GemmConfig, float]:
    """A product's kernels, each with its *pace*: a factor on the time that the model estimates."""
    entries = recorded.load("cost_model").values.get("kernels", {}).get(product, [])
    return {GemmConfig(**entry["config"]): entry["pace"] for entry in entries}


@lru_cache(maxsize=256)
def stages_and_chunks(table: KernelTable) -> np.ndarray:
    """For each row: its stages, and the chunks that a warpgroup stores if it is transposed."""
    return np.array([_stages_and_chunks(config) for config in table.configs]).T


def _stages_and_chunks(config: GemmConfig) -> tuple[int, int]:
    stages, room = ring_and_staging(config, GPUS["sm_90"].shared_bytes_per_block)
    if not config.transposed:
        return stages, 0
    # A chunk is 64 columns of the most rows that divide the tile and leave room for two buffers.
    m, n, _ = config.tile
    most = min(room // (2 * TILE_K_BYTES), MAX_BOX_EXTENT)
    rows = max(rows for rows in range(8, max(most, 8) + 1, 8) if m % rows == 0)
    strips = n // WGMMA_M // (1 if config.pingpong else consumers(config))
    return stages, strips * m // rows
