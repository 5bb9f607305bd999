"""Choosing Hopper's kernel for one product with block scales.

Its mainloop stops to promote after every wgmma group, so the cost model's bf16 constants do not
describe it. This rule counts the cycles of the busiest multiprocessor, with constants from an H100.
"""

from collections.abc import Sequence

from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.kernel.family import best_family
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.threadblock.operands import SCALE_BLOCK

# Each tile and cluster, and the cycles that it takes for a K tile when its copies keep up.
_TILES = {
    ((256, 128), (1, 2)): 1100,
    ((192, 128), (1, 2)): 790,
    ((128, 128), (2, 1)): 590,
    ((128, 64), (1, 1)): 470,
    ((64, 128), (1, 1)): 420,
    ((64, 64), (1, 1)): 255,
    ((64, 64), (2, 1)): 260,
    ((64, 32), (1, 1)): 230,
}
_PER_LINE = 2.9  # Cycles to fetch a row of a K tile from L2, while every multiprocessor does so.
_PER_OUTPUT = 0.075  # Cycles to store an element of a tile.
_SECOND_KERNEL, _PER_PARTIAL = 5000, 0.45  # Cycles to add slices up: once, and for each element.
_FROM_MEMORY = 13.5  # Bytes a cycle, for each multiprocessor.

_LEAST_K_TILES = 4  # A shorter slice never repays its share of the adding up.


def has_scaled_rule(problems: Sequence[Problem], backend: Backend) -> bool:
    """Whether `choose_scaled` is for this launch. A list's scales may lie in different orders."""
    first = problems[0]
    if len(problems) > 1 or first.block_scales is None:
        return False
    return best_family(first, backend) is HOPPER


def choose_scaled(
    problem: Problem, backend: Backend, split_k: int | str | None = None
) -> tuple[GemmConfig, str]:
    """Choose the tile and the slices of K, and say why. `split_k` is as for `gemm`."""
    batch, rows, columns, depth = problem.shape
    columns, k_tiles = columns * len(problem.bs), ceil_div(depth, SCALE_BLOCK)
    possible = {config.tile[:2] for config in HOPPER.candidates(problem, backend)}
    reading = batch * (rows + columns) * depth / (_FROM_MEMORY * backend.sm_count)
    options = []
    for ((m, n), (down, across)), multiplying in _TILES.items():
        if (m, n) not in possible or not (workers := backend.sm_count // (down * across)):
            continue
        tiles = batch * ceil_div(rows, m * down) * ceil_div(columns, n * across)
        counts = [1, max(min(workers // tiles, k_tiles // _LEAST_K_TILES), 1)]
        for slices in counts if split_k is None else [1 if split_k == "stream" else int(split_k)]:
            copying = (m / across + n / down) * _PER_LINE * min(tiles * slices / workers, 1)
            work_tile = ceil_div(k_tiles, slices) * max(multiplying, copying) + m * n * _PER_OUTPUT
            busy = ceil_div(tiles * slices, workers) * work_tile
            cycles = max(busy, reading) + (_SECOND_KERNEL + m * n * _PER_PARTIAL) * (slices > 1)
            options.append((cycles, busy, (m, n, SCALE_BLOCK), (down, across), slices))
    *_, tile, cluster, slices = min(options, key=lambda option: option[:2])
    schedule = "split_k_parallel" if slices > 1 else HOPPER.schedule
    config = GemmConfig(
        HOPPER.name, tile, cluster=cluster, split_k=slices, tma_scales=True,
        schedule="stream_k" if split_k == "stream" else schedule,
    )  # fmt: skip
    return config, f"{HOPPER.reason.format(problem.a_type)}; this is estimated fastest with scales"
