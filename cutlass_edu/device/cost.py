"""A rough model of how long a kernel takes, in cycles. It only has to rank the candidates.

A block's pace is set by its multiplier or by what one multiprocessor can pull from L2, whichever
is slower; a kernel's by its busiest multiprocessor or by device memory. The constants were fitted
to an H100, and serve for other GPUs because only their ratios matter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cutlass_edu.dtypes import F64, ElementType
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.runtime.backend import Backend

# Bytes a cycle, for one multiprocessor.
_FROM_L2 = 40
_TO_L2 = 32
_FROM_MEMORY = 12.5  # Its share, when all are reading.

# Cycles.
_START = 3000
_SECOND_KERNEL = 2500
_ZEROING = 3000
_PER_PIECE = 400
_PER_CLUSTER = 600

_POWER_PER_BYTE = 0.002
"""Large products run at the power limit, where each byte fetched from L2 slows the clock."""


class Workload(NamedTuple):
    """What the model needs to know of one problem, or of a group.

    Attributes:
        shapes: Each one's (batch, M, N, K).
        element: The type of A and B.
        output_bytes: The size of an element of D.
        is_heavy: Whether the epilogue has a costly activation.
    """

    shapes: Sequence[tuple[int, int, int, int]]
    element: ElementType
    output_bytes: int
    is_heavy: bool


class Estimate(NamedTuple):
    """How a kernel would fare: its cycles, its pieces of work, and its workspace in bytes."""

    cycles: float
    pieces: int
    workspace: int


def estimate(config: GemmConfig, work: Workload, backend: Backend) -> Estimate:
    """Estimate a configuration's time."""
    (m, n, k), (down, across) = config.tile, config.cluster
    workers = backend.sm_count // (down * across)
    tiles = pieces = steps = longest = traffic = 0
    for batch, rows, columns, depth in work.shapes:
        count = batch * ceil_div(rows, m * down) * ceil_div(columns, n * across)
        k_tiles = max(ceil_div(depth, k), 1)
        slices = min(config.split_k, k_tiles)
        tiles, pieces, steps = tiles + count, pieces + count * slices, steps + count * k_tiles
        longest = max(longest, ceil_div(k_tiles, slices))
        traffic += batch * (rows + columns) * depth * work.element.bytes
        traffic += batch * rows * columns * work.output_bytes

    sums_bytes = m * n * work.element.accumulator.bytes
    step, turns = _step(config, work), ceil_div(pieces, workers)
    busy = max(turns * steps / pieces, longest) * step
    extra, slots = _START + _PER_CLUSTER * (down * across > 1), pieces if pieces > tiles else 0
    if config.schedule == "stream_k":
        meeting = ceil_div(workers, min(tiles, workers)) + 1
        busy, slots = 1.03 * ceil_div(steps, workers) * step, min(tiles, 2 * workers) + workers
        slots *= len(work.shapes)
        extra += _ZEROING + (2 + meeting) * sums_bytes / _FROM_L2
    elif config.schedule == "split_k_serial":
        extra += _ZEROING + turns * (1 + pieces / tiles) * sums_bytes / _FROM_L2
    elif config.schedule == "split_k_parallel":
        extra += _SECOND_KERNEL + sums_bytes * (turns / _TO_L2 + pieces / workers / _FROM_L2)

    epilogue = _PER_PIECE + m * n * (work.output_bytes / 64 + work.is_heavy / 8)
    if config.pingpong:  # All but the last hide behind the other warpgroup's mainloop.
        busy = max(busy, turns * (epilogue + busy / turns) / 2) + 1.5 * epilogue
    else:
        busy += turns * epilogue
    memory = traffic / (_FROM_MEMORY * backend.sm_count)
    # Neither hides the other completely.
    cycles = (busy**4 + memory**4) ** 0.25 + extra
    return Estimate(cycles, pieces, slots * down * across * sums_bytes)


def _step(config: GemmConfig, work: Workload) -> float:
    """The cycles that a block takes for one K tile."""
    (m, n, k), (down, across), size = config.tile, config.cluster, work.element.bytes
    rows = min(m, max(shape[1] for shape in work.shapes))  # What is past the edge is not fetched.
    columns = min(n, max(shape[2] for shape in work.shapes))
    fetched = (rows / across + columns / down) * k * size
    if config.family == "hopper":
        # Shared memory feeds each strip's A and B at 128 bytes a cycle.
        multiply = max(m * n / 64, m / 64 * (64 + n), 100)
    else:
        is_simt = config.family == "simt"
        per_cycle = 128 if work.element is F64 or is_simt else 4096 / size
        reuse = math.sqrt(m * n) / (16 if is_simt or work.element is F64 else 48)
        multiply = m * n * k / per_cycle * (1 + 1 / reuse)
    return max(multiply, fetched / _FROM_L2) + _POWER_PER_BYTE * fetched
