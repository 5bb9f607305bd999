"""How long each of `fitted_tiles` takes, in about cycles. It only has to rank them.

It is finer than ``device/cost.py``, which must serve every family, type and group. Most of what it
adds comes of one observation: the two multiprocessors of a *TPC* share their path from L2. So a
block that has its TPC to itself fetches faster, and one that does not gains most from multicast.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from cutlass_edu import recorded
from cutlass_edu.arch.warpgroup_mma import WGMMA_M, WGMMA_MOST_N
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.fitted_tiles import stages_and_chunks
from cutlass_edu.kernel.workload import Estimate, KernelTable, Workload

_BOX = 64
"""The elements in 128 bytes: a line of L2, a K tile, and the widest box that TMA swizzles."""

_SECTOR_BYTES = 32

_WIDE_CLUSTER_REACH = 120 / 132
"""A cluster lies within one group of multiprocessors, so those of 4 or 8 leave some idle."""

_MOST_REREADS = 4


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The model's constants. These are where ``scripts/fit_cost_model.py`` starts from."""

    # Cycles for a launch.
    start: float = 4600
    cluster_start: float = 300
    wide_cluster_start: float = 300  # More, for over two blocks.
    second_kernel: float = 2300
    per_slice: float = 70
    filling: float = 1.6  # Filling the pipeline takes as long as fetching so many K tiles.

    # Cycles for a work tile.
    between_tiles: float = 260
    between_turns: float = 270  # In ping-pong, instead.
    per_zero_row: float = 0.4  # Of an MN-major box, past the end of K.
    per_chunk: float = 160  # Of a transposed tile, for which a warpgroup waits for its warps.

    # Cycles for a K tile. A *row* is 128 bytes of it.
    copy_start: float = 190
    per_fetched_row: float = 2.8  # From L2, in a TPC that has two blocks.
    per_received_row: float = 0.26  # Whichever block of the cluster fetched it.
    latency: float = 1300  # Of a fetch. The stages that are in flight share it.
    queueing: float = 0.6  # That latency grows by so much of the time to fetch.
    interference: float = 0.36  # The share of receiving that delays wgmma's own reads.

    # Bytes a cycle, for one multiprocessor.
    from_memory: float = 14
    storing: float = 21
    adding_slices: float = 10

    # Factors on the cost of a fetched row.
    alone: float = 0.7  # If there is a TPC for each block.
    lone_b: float = 0.85  # B's without a cluster, where a neighbour may ask for the same row.

    # Fractions that are added to the cost of fetching a row, and then to the cost of receiving it.
    slim_box: float = 0.5  # For each further box that it takes, if it is MN-major.
    straddling: float = 0.4  # If it ends in another line of L2 than it starts in.
    half_sector: float = 0.36  # If it starts halfway through a sector, unless it is multicast.
    received_slim_box: float = 0.85
    received_straddling: float = 0.5
    received_half_sector: float = 1.7
    received_multicast: float = 0.6

    # Neighbours' requests for the same row of A are merged. That halves its cost if D has so many
    # rows of tiles, and matters less if it has more. Likewise for B, and columns of tiles.
    merging_rows: float = 1.7
    cluster_merging_rows: float = 0.35
    merging_columns: float = 0.4

    # Factors on the epilogue.
    narrow_chunk: float = 0.15  # More, for each further store that 64 columns take.
    transposed_store: float = 0.8
    last_epilogue: float = 0.9  # Ping-pong's, which one warpgroup does alone.
    exposed_epilogue: float = 0.45  # Otherwise each but the last, whose stores run on behind it.
    heavy_element: float = 0.06  # And cycles for each element of a costly activation.

    # Factors on the bytes from device memory.
    reread: float = 0.07  # The share of B that each further row of tiles reads again.
    part_lines: float = 0.05  # More on D's, if a tile's rows end in the middle of a line of L2.
    batch_overhang: float = 0.05  # More on all, times the share of a batch's tiles that is past D.
    imbalance: float = 0.3  # More, for each idle multiprocessor, if only some TPCs have two blocks.

    shared_memory: float = 1.2  # On the time in which wgmma reads its operands.
    idle_relief: float = 0.15  # What idle multiprocessors give back, in clock and bandwidth.
    step_sharpness: float = 10  # Limits hide each other imperfectly: they add by a norm.
    kernel_sharpness: float = 5.5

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
        busy = np.where(table.pingpong, overlapped, mainloops + epilogues)
        busy += costs.last_epilogue + turns * costs.between_turns

        a_bytes, b_bytes = (batch * depth * work.element.bytes * 1.0 * x for x in (rows, columns))
        elements = batch * rows * columns * 1.0
        rereads = np.minimum(tile_rows - 1, _MOST_REREADS) * (self.reread * b_bytes)
        traffic = rereads + (a_bytes + b_bytes) + elements * costs.written
        if np.any(batch > 1):
            overhang = 1 - rows * columns / (tile_rows * table.height * tile_columns * table.width)
            traffic *= 1 + self.batch_overhang * (batch > 1) * overhang
        traffic *= 1 + self.imbalance * shares_tpcs * (1 - waves / turns * costs.reach)
        memory = traffic / (self.from_memory * table.sm_count)

        adding = split_k * (costs.per_slice + costs.per_partial_sum * elements)
        starting = costs.fixed + self.filling * fetching
        cycles = starting + _norm(busy, memory, self.kernel_sharpness) + adding
        return Estimate(cycles * table.pace, work_tiles, work_tiles * costs.slot_bytes)


@cache
def fitted_model() -> FittedModel:
    """The constants that were fitted together with the list of kernels."""
    return FittedModel(**recorded.load("cost_model").values["constants"])


def fastest_first(table: KernelTable, work: Workload) -> list[GemmConfig]:
    """The rows of a table that are of use for one problem, in the order of their estimates."""
    slices = table.useful_slices(work.shapes)
    cycles = fitted_model().estimate(table, slices.clip(1), work).cycles
    return [table.config(row, slices[row]) for row in cycles.argsort(kind="stable") if slices[row]]


def _norm(first: np.ndarray, second: np.ndarray, order: float) -> np.ndarray:
    """A little more than the larger of two limits."""
    return (first**order + second**order) ** (1 / order)


class _Costs:
    """What a table's kernels take for one of each thing that they do, whatever the shape."""

    def __init__(self, model: FittedModel, table: KernelTable, kind: Workload) -> None:
        stages, chunks = stages_and_chunks(table)
        self._set_launch(model, table, kind)
        self._set_mainloop(model, table, kind, stages)
        self._set_epilogue(model, table, kind, chunks)

    def _set_launch(self, model: FittedModel, table: KernelTable, kind: Workload) -> None:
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

    def _set_mainloop(
        self, model: FittedModel, table: KernelTable, kind: Workload, stages: np.ndarray
    ) -> None:
        in_cluster = table.blocks > 1
        a = _rows(model, table.m, table.across, kind.mn_major[0], kind.alignments[0])
        b = _rows(model, table.n, table.down, kind.mn_major[1], kind.alignments[1])
        self.a_row = a.fetching
        self.b_tile = table.n * b.fetching * np.where(in_cluster, 1, model.lone_b)
        merging = np.where(in_cluster, model.cluster_merging_rows, model.merging_rows)
        self.merging_rows = merging * (table.across == 1)  # A multicast is never merged.
        self.merging_columns = model.merging_columns * (table.down == 1)
        self.zero_row = model.per_zero_row * (a.boxes + b.boxes) * kind.mn_major[0]

        receiving = table.m * a.receiving + table.n * b.receiving
        copying = model.copy_start + receiving
        queueing = model.queueing * (table.m * self.a_row + self.b_tile)
        waiting = (model.latency + copying + queueing) / (stages - 1)
        wgmma_m, wgmma_n = np.where(table.transposed, (table.n, table.m), (table.m, table.n))
        pieces = np.ceil(wgmma_n / WGMMA_MOST_N)
        reading = model.shared_memory * (table.area / WGMMA_M + wgmma_m * pieces)
        multiplying = np.maximum(table.area / 32, reading) + model.interference * receiving
        loading = _norm(copying, waiting, model.step_sharpness)
        self.least_step = _norm(multiplying, loading, model.step_sharpness)

    def _set_epilogue(
        self, model: FittedModel, table: KernelTable, kind: Workload, chunks: np.ndarray
    ) -> None:
        is_split = table.parallel_split
        stores = _BOX / np.gcd(table.n.astype(int), _BOX)  # A transposed tile's n is whole boxes.
        self.written = kind.output_bytes * (1 + model.part_lines * (stores > 1))
        narrow = kind.output_bytes * (1 + model.narrow_chunk * (stores - 1))
        stored = np.where(is_split, kind.element.accumulator.bytes, narrow)
        stored = stored * np.where(table.transposed, model.transposed_store, 1)
        epilogue = table.area * stored / model.storing + model.per_chunk * chunks
        activation = table.area * kind.is_heavy * model.heavy_element * ~is_split
        each = epilogue * model.exposed_epilogue + activation + model.between_tiles
        self.exposed_epilogue = np.where(table.pingpong, epilogue + activation, each)
        self.between_turns = model.between_turns * table.pingpong
        # What the last tile adds to that, since nothing runs beside its stores.
        alone = (epilogue + activation) * model.last_epilogue
        self.last_epilogue = np.where(table.pingpong, alone, epilogue + activation - each)


_costs = lru_cache(maxsize=256)(_Costs)


class _Rows(NamedTuple):
    """One block's share of an operand's tile: its boxes, and the cycles for each of its rows."""

    boxes: np.ndarray
    fetching: np.ndarray
    receiving: np.ndarray


def _rows(
    model: FittedModel, extent: np.ndarray, sharers: np.ndarray, is_mn_major: bool, alignment: int
) -> _Rows:
    """The costs of an operand's tile that is `extent` long, and that `sharers` blocks multicast."""
    piece = extent // np.ceil(extent / WGMMA_MOST_N)
    box = np.gcd(piece.astype(int), _BOX) if is_mn_major else np.full_like(extent, _BOX)
    further_boxes, straddling = _BOX / box - 1, np.maximum(1 - alignment / (2 * box), 0)
    half_sectors = (alignment < _SECTOR_BYTES) * _BOX / box

    fetching = 1 + model.slim_box * further_boxes + model.straddling * straddling
    fetching += model.half_sector * half_sectors * (sharers == 1)
    receiving = 1 + model.received_slim_box * further_boxes + model.received_straddling * straddling
    receiving += model.received_half_sector * half_sectors
    receiving += model.received_multicast * (sharers > 1)
    return _Rows(
        (extent / box if is_mn_major else 1) / sharers,
        model.per_fetched_row * fetching / sharers,
        model.per_received_row * receiving,
    )
