"""Schedulers: which tiles, and which range of K for each, a block works on.

A *worker* is a cluster of blocks, or a lone block. A *work tile* is a tile of D with a range of K:
all of K, or one slice of it. On the host, ``schedule`` does the arithmetic that all workers share.
In the kernel, each worker takes one work tile on each of its *turns*.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numba import cuda, int32, uint32

from cutlass_edu.kernel.division import ceil_div, counted, divide, divisor
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.thread import Part, device_function
from cutlass_edu.threadblock.work import Work


class TileCounts(NamedTuple):
    """A problem's size, in the tiles of a whole cluster. All but `n` are a `Divisor`."""

    n: Any
    k: Any
    in_matrix: Any
    in_band: Any
    last_band_height: Any
    total: Any


@dataclass(frozen=True)
class TileOrder(Part):
    """Numbers the tiles of D so that those in flight together share their A and B in L2.

    The numbers run down a column of a band of rows, then down the next column of that band.

    Attributes:
        tile: A block's tile: (m, n, k).
        cluster: The blocks of a worker along (M, N).
        band: The height of a band, in workers' tiles.

    Example:
        >>> order = TileOrder((1, 1, 1), band=2)
        >>> tiles = order.counts(1, 3, 2, 1)
        >>> [tuple(map(int, order.corner(tiles, number, 0)[1:])) for number in range(6)]
        [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), (2, 0)]
    """

    tile: tuple[int, int, int]
    cluster: tuple[int, int] = (1, 1)
    band: int = 8

    @cached_property
    def blocks(self) -> int:
        """The blocks in a worker."""
        return self.cluster[0] * self.cluster[1]

    def counts(self, batch: int, m: int, n: int, k: int) -> TileCounts:
        """Count a problem's tiles."""
        rows = ceil_div(m, self.tile[0] * self.cluster[0])
        columns = ceil_div(n, self.tile[1] * self.cluster[1])
        return TileCounts(
            counted(columns),
            k=divisor(ceil_div(k, self.tile[2])),
            in_matrix=divisor(rows * columns),
            in_band=divisor(min(self.band, rows) * columns),
            last_band_height=divisor(rows % self.band or self.band),
            total=divisor(batch * rows * columns),
        )

    @device_function
    def corner(self, tiles: TileCounts, number: int, rank: int) -> tuple[int, int, int]:
        """Find the (batch, row, column) at which one block's part of a tile starts."""
        batch, in_matrix = divide(number, tiles.in_matrix)
        band, in_band = divide(in_matrix, tiles.in_band)
        if (band + 1) * tiles.in_band.value < tiles.in_matrix.value:
            across, down = int32(in_band // self.band), int32(in_band % self.band)
        else:
            across, down = divide(in_band, tiles.last_band_height)
        if band % 2:  # Odd bands run right to left, so they start on columns that L2 holds.
            across = int32(tiles.n - 1 - across)
        row = (band * self.band + down) * self.cluster[0] + rank % self.cluster[0]
        column = across * self.cluster[1] + rank // self.cluster[0]
        return batch, int32(row * self.tile[0]), int32(column * self.tile[1])

    @device_function
    def place(self) -> tuple[int, int, int]:
        """Find this block's worker, its rank in that worker, and the number of workers."""
        block, blocks = cuda.blockIdx.x, cuda.gridDim.x
        return int32(block // self.blocks), int32(block % self.blocks), int32(blocks // self.blocks)


class Schedule(NamedTuple):
    """One problem's work, as the library's schedulers describe it.

    Attributes:
        tiles: Its size.
        pieces: How many work tiles go to the workers in turn: tiles, or slices of tiles.
        first_worker: Who gets the first, so that a group goes on where the last problem stopped.
        slices: Split-K: the slices of each tile, as a `Divisor`.
        streamed: Stream-K: how many more tiles there are, which the workers share by K tiles.
        share: Stream-K: how many of the streamed tiles' K tiles each worker gets, as a `Divisor`.
    """

    tiles: TileCounts
    pieces: Any
    first_worker: Any
    slices: Any
    streamed: Any
    share: Any

    @property
    def slots(self) -> int:
        """How many slices' accumulators a workspace must have room for."""
        if streamed := int(self.streamed):
            return streamed + ceil_div(streamed * int(self.tiles.k.value), int(self.share.value))
        return int(self.pieces) if self.slices.value > 1 else 0


@dataclass(frozen=True)
class Scheduler(Part, ABC):
    """Gives each block its work tiles. Subclass it, and `register_scheduler` it for `gemm`.

    A subclass steps through them in one of two ways. If it can find any turn's work directly, it
    has ``count(schedule)``, and its turns are numbered from 0. If it finds each from the one
    before, it has ``first(schedule)`` and ``next(schedule, place)``, which both give a `Turn`.

    Attributes:
        order: The tile, the cluster, and an order of tiles that suits L2.
    """

    order: TileOrder

    is_persistent = False
    """Whether a worker may get more than one work tile, so that the grid can be any size."""

    splits_tiles = False
    """Whether a work tile may be a slice of K. Its schedule then has workspace ``slots``."""

    @abstractmethod
    def schedule(
        self, shape: tuple[int, ...], workers: int = 1, slices: int = 1, first_worker: int = 0
    ) -> Any:
        """On the host: its run-time argument for a problem of shape (batch, M, N, K).

        That is any named tuple whose ``pieces`` is the number of work tiles.

        Args:
            shape: The problem's.
            workers: How many fit on the GPU at once.
            slices: The configuration's ``split_k``.
            first_worker: The one after the last that got work from a group's previous problem.
        """

    def workers(self, pieces: int, resident: int) -> int:
        """How many workers to launch for so many work tiles, if `resident` fit on the GPU."""
        return min(pieces, resident) if self.is_persistent else pieces

    @abstractmethod
    def work(self, schedule: Any, turn: Any) -> Work:
        """In the kernel: this block's work for a turn's number, or for its `Turn.place`."""


@dataclass(frozen=True)
class DataParallel(Scheduler):
    """One worker for each tile: the GPU starts the next whenever one ends."""

    @property
    def _is_arithmetic(self) -> bool:
        """Whether its work follows from its arguments alone. A user's subclass may read memory."""
        return type(self) in (DataParallel, Persistent, SplitK, StreamK)

    def schedule(
        self, shape: tuple[int, ...], workers: int = 1, slices: int = 1, first_worker: int = 0
    ) -> Schedule:
        """Plan a problem of shape (batch, M, N, K), given how many workers fit on the GPU."""
        tiles = self.order.counts(*shape)
        slices = min(slices, int(tiles.k.value))
        pieces = counted(int(tiles.total.value) * slices)
        return Schedule(
            tiles, pieces, counted(first_worker), divisor(slices), counted(0), divisor(1)
        )

    @device_function
    def count(self, schedule: Schedule) -> int:
        """How many work tiles this worker gets."""
        return 1

    @device_function
    def tile_index(self, schedule: Schedule, turn: int) -> int:
        """The number of the work tile that this worker gets on a turn."""
        return self.order.place()[0]

    @device_function
    def work(self, schedule: Schedule, turn: int) -> Work:
        """This block's part of that work tile."""
        return self.whole_tile(schedule, turn)

    @device_function
    def whole_tile(self, schedule: Schedule, turn: int) -> Work:
        """The work tile that is a whole tile, with all of K."""
        number, rank = self.tile_index(schedule, turn), self.order.place()[1]
        batch, row, column = self.order.corner(schedule.tiles, number, rank)
        zero, one = int32(0), int32(1)
        return Work(batch, row, column, zero, schedule.tiles.k.value, zero, one, zero)


@dataclass(frozen=True)
class Persistent(DataParallel):
    """Workers stay and take tiles in turn, so a tile's loads overlap the last tile's stores."""

    is_persistent = True

    @device_function
    def count(self, schedule: Schedule) -> int:
        """How many work tiles this worker gets."""
        return self.turns(schedule)

    @device_function
    def turns(self, schedule: Schedule) -> int:
        """How often the turn comes round to this worker."""
        first, workers = self.tile_index(schedule, int32(0)), self.order.place()[2]
        return int32(uint32(schedule.pieces - first + workers - 1) // uint32(workers))

    @device_function
    def tile_index(self, schedule: Schedule, turn: int) -> int:
        """The number of the work tile that this worker gets on a turn."""
        worker, _, workers = self.order.place()
        first = worker - schedule.first_worker
        return int32(first + (turn + (first < 0)) * workers)


@dataclass(frozen=True)
class SplitK(Persistent):
    """Cuts each tile into slices along K, for problems with too few tiles to fill the GPU."""

    splits_tiles = True

    @device_function
    def work(self, schedule: Schedule, turn: int) -> Work:
        """One slice. Neighbouring workers get the same slice, and so the same part of A or B."""
        tiles, slices, rank = schedule.tiles, schedule.slices.value, self.order.place()[1]
        index, number = divide(self.tile_index(schedule, turn), tiles.total)
        batch, row, column = self.order.corner(tiles, number, rank)
        length, longer = divide(tiles.k.value, schedule.slices)  # Some take 1 more K tile.
        first_k, k_count = (
            int32(index * length + min(index, longer)),
            int32(length + (index < longer)),
        )
        return Work(batch, row, column, first_k, k_count, index, slices, int32(number * slices))


@dataclass(frozen=True)
class StreamK(Persistent):
    """Ends every worker at the same time, by sharing the last tiles out K tile by K tile.

    Whole waves go to the workers in turn, as in `Persistent`. The tiles of the partial wave are
    laid end to end along K, and cut into equal shares.
    """

    splits_tiles = True

    def workers(self, pieces: int, resident: int) -> int:
        """Launch all that fit, since every one gets a share of the streamed tiles."""
        return resident

    def schedule(
        self, shape: tuple[int, ...], workers: int = 1, slices: int = 1, first_worker: int = 0
    ) -> Schedule:
        """Plan a problem of shape (batch, M, N, K), given how many workers fit on the GPU."""
        tiles = self.order.counts(*shape)
        total = int(tiles.total.value)
        streamed = total % workers
        steps = int(counted(streamed * int(tiles.k.value)))
        share = divisor(max(ceil_div(steps, workers), 1))
        whole = counted(total - streamed)
        return Schedule(tiles, whole, counted(0), divisor(1), counted(streamed), share)

    @device_function
    def k_range(self, schedule: Schedule) -> tuple[int, int]:
        """Where this worker's share starts and ends, among the streamed tiles' K tiles."""
        share, steps = schedule.share.value, schedule.streamed * schedule.tiles.k.value
        start = self.order.place()[0] * share
        return int32(min(start, steps)), int32(min(start + share, steps))

    @device_function
    def count(self, schedule: Schedule) -> int:
        """This worker's whole tiles, and the tiles that its share touches."""
        (start, end), depth = self.k_range(schedule), schedule.tiles.k
        touched = divide(int32(end - 1), depth)[0] - divide(start, depth)[0] + 1
        return int32(self.turns(schedule) + (touched if start < end else 0))

    @device_function
    def work(self, schedule: Schedule, turn: int) -> Work:
        """A whole tile or, after the last of those, the part of the share that is in one tile."""
        whole_turns = self.turns(schedule)
        if turn < whole_turns:
            return self.whole_tile(schedule, turn)
        (start, end), depth = self.k_range(schedule), schedule.tiles.k
        worker, rank, _ = self.order.place()
        # Last tile first: workers then move along K in step, and find each other's loads in L2.
        tile = divide(int32(end - 1), depth)[0] - (turn - whole_turns)
        tile_start, tile_end = int32(tile * depth.value), int32((tile + 1) * depth.value)
        start, end = max(start, tile_start), min(end, tile_end)
        first_worker = divide(tile_start, schedule.share)[0]
        last_worker = divide(int32(tile_end - 1), schedule.share)[0]
        batch, row, column = self.order.corner(schedule.tiles, int32(schedule.pieces + tile), rank)
        # A slice's slot is tile + worker. That is unique: each next slice raises one of the two.
        return Work(
            batch, row, column, int32(start - tile_start), int32(end - start),
            int32(worker - first_worker), int32(last_worker - first_worker + 1),
            int32(tile + first_worker),
        )  # fmt: skip


SCHEDULERS: dict[str, Callable[[TileOrder], Scheduler]] = {
    "data_parallel": DataParallel,
    "persistent": Persistent,
    "split_k_serial": SplitK,
    "split_k_parallel": SplitK,
    "stream_k": StreamK,
}
"""What each value of `GemmConfig.schedule` stands for."""

SCHEDULES = tuple(SCHEDULERS)
"""The library's own schedules."""


def register_scheduler(name: str, scheduler: Callable[[TileOrder], Scheduler]) -> None:
    """Let ``GemmConfig(schedule=name)`` stand for a `Scheduler`, in place of any of yours."""
    if name in SCHEDULES:
        raise ValueError(f"{name!r} is one of the library's own schedules; choose another name")
    SCHEDULERS[name] = scheduler
    forget_plans()
