"""A rough model of how long a kernel takes, in cycles. It only has to rank the candidates.

A block's pace is set by the slowest of its multiplier, its copies and its share of L2; a kernel's
by its busiest multiprocessor or by device memory. The constants are a least-squares fit to an
H100's times for every candidate on about a hundred bf16 shapes, most of them drawn at random.
Other types, families and GPUs reuse them; each family gives its own `multiply_cycles`.
One 16-bit product on Hopper has a finer model, in ``kernel/fitted_cost.py``.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.workload import Estimate, KernelTable, Shape, Workload, kernel_table
from cutlass_edu.runtime.backend import Backend

_LINE = 128
"""The bytes in a line of L2."""


@dataclass(frozen=True, eq=False)
class CostModel:
    """The model's constants."""

    # Bytes a cycle, for one multiprocessor while all are busy.
    from_l2: float = 100
    from_memory: float = 12
    storing: float = 55
    adding_slices: float = 14
    meeting: float = 99

    # Cycles.
    start: float = 3600
    cluster_start: float = 1300
    second_kernel: float = 2600
    per_slice: float = 58
    zeroing: float = 15000  # The counters' memset, which also keeps launches from overlapping.
    copy_start: float = 130
    per_line: float = 0.0941
    per_missing_line: float = 0.754  # Past an edge.
    heavy_element: float = 0.06

    # Factors.
    straddling: float = 3.5  # On the cost of rows that do not start where lines do.
    last_epilogue: float = 1.6  # Ping-pong's, which one warpgroup does alone.
    drift: float = 1.05  # On the time of stream-K, whose blocks share less of L2.
    sharpness: float = 2.2  # Limits hide each other imperfectly: they add by a norm of this order.

    def slowest(self, *limits: Any) -> Any:
        """The time that several limits take together."""
        return reduce(operator.add, [x**self.sharpness for x in limits]) ** (1 / self.sharpness)


MODEL = CostModel()
"""What `gemm` chooses by, except among `kernel.fitted_tiles`."""


def estimate(
    config: GemmConfig, work: Workload, backend: Backend, model: CostModel = MODEL
) -> Estimate:
    """Estimate one configuration's time."""
    return Estimate(*(x.item() for x in estimate_each([config], work, backend, model)))


def estimate_each(
    configs: Iterable[GemmConfig], work: Workload, backend: Backend, model: CostModel = MODEL
) -> Estimate:
    """Estimate several at once, which takes little longer than one."""
    table = kernel_table(tuple(configs), work.element, work.promotes, backend.sm_count)
    return estimate_table(table, table.split_k, work, model)


def estimate_table(
    table: KernelTable, split_k: np.ndarray, work: Workload, model: CostModel = MODEL
) -> Estimate:
    """Estimate the time of every row of a table, when it cuts K into `split_k` slices."""
    costs = _costs(table, work._replace(shapes=()), model)
    each = [_Counts.of(table, split_k, shape, work) for shape in work.shapes]
    tiles, work_tiles, steps, longest, partial_sums, traffic = reduce(_Counts.joined, each)
    waves = work_tiles / table.workers
    turns = np.ceil(waves)
    edge_step, usual_step = _steps(table, costs, work, np.minimum(waves, 1), model)
    busy = longest * edge_step + (turns - 1) * steps / work_tiles * usual_step

    extra = costs.fixed + costs.slice * split_k + costs.partial_sum * partial_sums
    slots = work_tiles * (work_tiles > tiles)
    if table.has_last_arrivals:
        streamed = 2 + table.workers / np.maximum(np.fmod(tiles, table.workers), 1)
        extra += costs.meeting * np.where(
            table.stream_k, streamed, turns * (1 + work_tiles / tiles)
        )
        np.putmask(busy, table.stream_k, model.drift * steps / table.workers * usual_step)
        np.putmask(slots, table.stream_k, 2 * len(work.shapes) * table.workers)

    in_sequence = busy + turns * costs.epilogue
    # In ping-pong, each epilogue but the last runs beside the other warpgroup's mainloop.
    overlapped = np.maximum(busy, in_sequence / 2) + model.last_epilogue * costs.epilogue
    busy = np.where(table.pingpong, overlapped, in_sequence)
    cycles = model.slowest(busy, traffic / (model.from_memory * table.sm_count)) + extra
    return Estimate(cycles, work_tiles, slots * costs.slot_bytes)


class _Costs:
    """The cycles for one of each thing that a table's kernels do, whatever the shape."""

    def __init__(self, table: KernelTable, kind: Workload, model: CostModel) -> None:
        acc_bytes = kind.element.accumulator.bytes
        self.slot_bytes = table.blocks * table.area * acc_bytes

        has_counters = table.stream_k | table.serial_split
        self.fixed = model.start + model.cluster_start * (table.blocks > 1)
        self.fixed += model.second_kernel * table.parallel_split + model.zeroing * has_counters
        self.slice = table.parallel_split * model.per_slice
        self.partial_sum = table.parallel_split * acc_bytes / table.sm_count / model.adding_slices
        self.meeting = has_counters * table.area * acc_bytes / model.meeting

        stored = np.where(table.parallel_split, acc_bytes, kind.output_bytes)
        self.epilogue = table.area * (stored / model.storing + kind.is_heavy * model.heavy_element)

        lines = table.k * kind.element.bytes / _LINE  # In a row of A's tile or a column of B's.
        weight = model.straddling if min(kind.alignments) < _LINE else 1
        self.fetched_row = lines * weight * model.per_line
        self.missing_row = lines * model.per_missing_line * ~table.clipped
        self.row_from_l2 = lines * weight * _LINE / model.from_l2


_costs = lru_cache(maxsize=1024)(_Costs)


class _Counts(NamedTuple):
    """The size of a problem or a group, for each row of a table.

    Attributes:
        tiles: Its workers' tiles of D.
        work_tiles: Their slices.
        steps: Their K tiles.
        longest: The K tiles of the longest slice.
        partial_sums: The elements of D, times the slices of each.
        traffic: The least bytes to and from device memory.
    """

    tiles: Any
    work_tiles: Any
    steps: Any
    longest: Any
    partial_sums: Any
    traffic: Any

    @staticmethod
    def of(table: KernelTable, split_k: np.ndarray, shape: Shape, work: Workload) -> "_Counts":
        batch, rows, columns, depth = shape
        tiles, k_tiles = table.tiles(shape), np.ceil(max(depth, 1) / table.k)
        slices, elements = np.minimum(split_k, k_tiles), batch * rows * columns
        traffic = batch * (rows + columns) * depth * work.element.bytes
        return _Counts(
            tiles, tiles * slices, tiles * k_tiles, np.ceil(k_tiles / slices),
            slices * (1.0 * elements), traffic + elements * work.output_bytes,
        )  # fmt: skip

    def joined(self, other: "_Counts") -> "_Counts":
        sums = _Counts(*map(operator.add, self, other))
        return sums._replace(longest=np.maximum(self.longest, other.longest))


def _steps(
    table: KernelTable, costs: _Costs, work: Workload, share_busy: np.ndarray, model: CostModel
) -> np.ndarray:
    """The cycles for one K tile: in the block at the ragged corner of D, and on average."""
    _, rows, columns, _ = max(work.shapes, key=math.prod)
    m, n = table.m, table.n
    if rows <= 32:  # Only a short A's own rows are fetched.
        m = np.where((m == 64) & ~table.transposed, rows, m)
    height = m * table.down
    tiles_down, tiles_across = np.ceil(rows / height), np.ceil(columns / table.width)
    no_rows, no_columns = tiles_down * height - rows, tiles_across * table.width - columns
    corner = np.minimum(no_rows, m) / table.across + np.minimum(no_columns, n) / table.down
    usual = (no_rows / tiles_down + no_columns / tiles_across) / table.blocks
    missing = np.array([corner, usual])
    fetched = m / table.across + n / table.down - missing
    copying = model.copy_start + fetched * costs.fetched_row + missing * costs.missing_row
    return model.slowest(
        table.multiply_cycles, fetched[1] * share_busy * costs.row_from_l2, copying
    )
