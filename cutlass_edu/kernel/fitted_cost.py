"""How long each of `fitted_tiles` takes, in about cycles. It only has to rank them.

It is finer than ``device/cost.py``, which must serve every family, type and group. Most of what it
adds comes of one observation: the two multiprocessors of a *TPC* share their path from L2. So a
block that has its TPC to itself fetches faster, and one that does not gains most from multicast.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from cutlass_edu import recorded
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.kernel.workload import Estimate, KernelTable, Workload

_BOX = 64
"""The elements in 128 bytes: a line of L2, a K tile, and the widest box that TMA swizzles."""

_WIDE_CLUSTER_REACH = 120 / 132
"""A cluster lies within one group of multiprocessors, so clusters of 4 leave some of them idle."""

_MOST_REREADS = 4


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The model's constants. These are where ``scripts/fit_cost_model.py`` starts from."""

    # Cycles for a launch.
    start: float = 5500
    cluster_start: float = 300
    wide_cluster_start: float = 900  # More, for over two blocks.
    second_kernel: float = 2100
    per_slice: float = 130

    # Cycles for a work tile.
    between_tiles: float = 250  # Unless ping-pong hides them.
    per_zero_row: float = 1.2  # Of an MN-major box, past the end of K.

    # Cycles for a K tile.
    copy_start: float = 170
    cluster_copy_start: float = 20
    per_box: float = 20
    per_received_row: float = 0.3  # Whichever block of the cluster fetched it.
    per_fetched_row: float = 2.7  # From L2, in a TPC that has two blocks.

    # Bytes a cycle, for one multiprocessor.
    from_memory: float = 14
    storing: float = 19
    adding_slices: float = 9

    # Factors on the cost of a fetched row.
    alone: float = 0.7  # If there is a TPC for each block.
    straddling: float = 1.4  # If it does not start where a line of L2 does.
    slim_box: float = 1.4  # If it is MN-major, and shorter than a line.
    lone_b: float = 0.8  # B's without a cluster, where a neighbour may ask for the same row.

    # Neighbours' requests for the same row of A are merged. That halves its cost if D has so many
    # rows of tiles, and matters less if it has more. Likewise for B, and columns of tiles.
    merging_rows: float = 2.5
    cluster_merging_rows: float = 0.4
    merging_columns: float = 0.8

    # Factors on the epilogue.
    narrow_chunk: float = 0.2  # More, for each further store that 64 columns take.
    narrow_transposed: float = 1.15  # If its m is an odd multiple of 8, which gives short chunks.
    transposed_store: float = 1.25
    last_epilogue: float = 1.15  # Ping-pong's, which one warpgroup does alone.
    exposed_epilogue: float = 0.25  # Otherwise each but the last, whose stores run on behind it.
    heavy_element: float = 0.06  # And cycles for each element of a costly activation.

    # Factors on the bytes from device memory.
    reread: float = 0.1  # The share of B that each further row of tiles reads again.
    straddling_reread: float = 0.5
    part_lines: float = 0.2  # More on D's, if a tile's rows end in the middle of a line of L2.
    batch_overhang: float = 0.5  # More on all, times the share of a batch's tiles that is past D.
    imbalance: float = 0.3  # More, for each idle multiprocessor, if only some TPCs have two blocks.

    shared_memory: float = 1.15  # On the time in which wgmma reads its operands.
    large_tile: float = 0.04  # More on the multiplications, for each 128 x 256 of the tile.
    idle_relief: float = 0.15  # What idle multiprocessors give back, in clock and bandwidth.
    step_sharpness: float = 7  # Limits hide each other imperfectly: they add by a norm.
    kernel_sharpness: float = 6.5

    def estimate(self, table: KernelTable, split_k: np.ndarray, work: Workload) -> Estimate:
        """Estimate each row of a table on one problem, when it cuts K into `split_k` slices."""
        costs = _costs(self, table, work._replace(shapes=()))
        ((batch, rows, columns, depth),) = work.shapes
        tile_rows, tile_columns = np.ceil(rows / table.height), np.ceil(columns / table.width)
        work_tiles = tile_rows * tile_columns * split_k * batch
        waves = work_tiles / costs.workers
        turns, shares_tpcs = np.ceil(waves), waves > costs.half_a_wave

        a = np.minimum(rows, table.m) * costs.a_row * tile_rows / (tile_rows + costs.merging_rows)
        b = costs.b_tile * tile_columns / (tile_columns + costs.merging_columns)
        fetching = (a + b) * np.where(shares_tpcs, 1, self.alone)
        step = _norm(costs.least_step, fetching, self.step_sharpness)
        k_tiles = np.ceil(np.maximum(depth, 1) / _BOX / split_k)
        mainloop = k_tiles * step + -depth % _BOX * costs.zero_row / k_tiles
        mainloops = (turns - self.idle_relief * (turns - waves)) * mainloop

        # In ping-pong, each epilogue but the last runs beside the other warpgroup's mainloop.
        epilogues = turns * costs.exposed_epilogue
        overlapped = np.maximum(mainloops, (mainloops + epilogues) / 2)
        busy = np.where(table.pingpong, overlapped, mainloops + epilogues) + costs.last_epilogue

        a_bytes, b_bytes = (batch * depth * work.element.bytes * 1.0 * x for x in (rows, columns))
        elements = batch * rows * columns * 1.0
        rereads = np.minimum(tile_rows - 1, _MOST_REREADS) * (costs.reread * b_bytes)
        traffic = rereads + (a_bytes + b_bytes) + elements * costs.written
        if np.any(batch > 1):
            overhang = 1 - rows * columns / (tile_rows * table.height * tile_columns * table.width)
            traffic *= 1 + self.batch_overhang * (batch > 1) * overhang
        traffic *= 1 + self.imbalance * shares_tpcs * (1 - waves / turns * costs.reach)
        memory = traffic / (self.from_memory * table.sm_count)

        adding = split_k * (costs.per_slice + costs.per_partial_sum * elements)
        cycles = _norm(busy, memory, self.kernel_sharpness) + costs.fixed + adding
        return Estimate(cycles * table.pace, work_tiles, work_tiles * costs.slot_bytes)


@cache
def fitted_model() -> FittedModel:
    """The constants that were fitted together with the list of kernels."""
    return FittedModel(**recorded.load("cost_model").values["constants"])


def _norm(first: np.ndarray, second: np.ndarray, order: float) -> np.ndarray:
    """A little more than the larger of two limits."""
    return (first**order + second**order) ** (1 / order)


class _Costs:
    """What a table's kernels take for one of each thing that they do, whatever the shape."""

    def __init__(self, model: FittedModel, table: KernelTable, kind: Workload) -> None:
        in_cluster, is_wide, is_split = table.blocks > 1, table.blocks > 2, table.parallel_split
        self.reach = np.where(is_wide, _WIDE_CLUSTER_REACH, 1)
        self.workers = np.maximum(np.round(table.sm_count * self.reach) // table.blocks, 1)
        self.half_a_wave = table.sm_count / 2 / table.blocks / self.workers
        clusters = model.cluster_start * in_cluster + model.wide_cluster_start * is_wide
        self.fixed = model.start + clusters + model.second_kernel * is_split

        acc_bytes = kind.element.accumulator.bytes
        self.per_slice = is_split * model.per_slice
        self.per_partial_sum = is_split * acc_bytes / table.sm_count / model.adding_slices
        self.slot_bytes = is_split * table.blocks * table.area * acc_bytes

        (a_boxes, a_row), (b_boxes, b_row) = (
            _fetch(model, *operand)
            for operand in zip((table.m, table.n), kind.mn_major, kind.straddles, strict=True)
        )
        self.a_row = a_row / table.across
        self.b_tile = table.n * b_row / table.down * np.where(in_cluster, 1, model.lone_b)
        merging = np.where(in_cluster, model.cluster_merging_rows, model.merging_rows)
        self.merging_rows = merging * (table.across == 1)  # A multicast is never merged.
        self.merging_columns = model.merging_columns * (table.down == 1)
        own_boxes = a_boxes / table.across + b_boxes / table.down
        self.zero_row = model.per_zero_row * own_boxes * kind.mn_major[0]
        self.reread = model.straddling_reread if kind.straddles[1] else model.reread

        copying = (table.m + table.n) * model.per_received_row + (a_boxes + b_boxes) * model.per_box
        copying += model.copy_start + model.cluster_copy_start * in_cluster
        strips = np.choose(table.transposed, (table.m, table.n)) / WGMMA_M
        reading = model.shared_memory * (table.area / WGMMA_M + strips * WGMMA_M)
        multiplying = np.maximum(table.area / 32, reading)
        multiplying *= 1 + model.large_tile * table.area / (128 * 256)
        self.least_step = _norm(multiplying, copying, model.step_sharpness)

        stores = _BOX / np.gcd(table.n.astype(int), _BOX)  # A transposed tile's n is whole boxes.
        self.written = kind.output_bytes * (1 + model.part_lines * (stores > 1))
        stored = np.where(is_split, acc_bytes, kind.output_bytes)
        stored = stored * np.where(is_split, 1, 1 + model.narrow_chunk * (stores - 1))
        stored *= np.where(table.transposed, model.transposed_store, 1)
        stored *= np.where(table.m % 16, model.narrow_transposed, 1)
        epilogue = table.area * stored / model.storing
        activation = table.area * kind.is_heavy * model.heavy_element * ~is_split
        each = epilogue * model.exposed_epilogue + activation + model.between_tiles
        self.exposed_epilogue = np.where(table.pingpong, epilogue + activation, each)
        # What the last tile adds to that, since nothing runs beside its stores.
        alone = (epilogue + activation) * model.last_epilogue
        self.last_epilogue = np.where(table.pingpong, alone, epilogue + activation - each)


_costs = lru_cache(maxsize=256)(_Costs)


def _fetch(
    model: FittedModel, extent: np.ndarray, is_mn_major: bool, straddles: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in one operand's tile, and the cycles to fetch each of its rows."""
    box = np.gcd(extent.astype(int), _BOX) if is_mn_major else extent
    weight = np.where(is_mn_major & (box < _BOX), model.slim_box, 1)
    return extent / box, model.per_fetched_row * weight * (model.straddling if straddles else 1)
