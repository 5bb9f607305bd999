"""Hopper's mainloop: one thread feeds a pipeline with TMA while warpgroups multiply."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numba import int32

from cutlass_edu import arch
from cutlass_edu.arch.memory import allow_unwritten_operands
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Accumulators, Part, device_function, rolled
from cutlass_edu.threadblock.clipped_copy import ClippedCopy
from cutlass_edu.threadblock.operands import Operands
from cutlass_edu.threadblock.pipeline import Pipeline, PipelineState
from cutlass_edu.threadblock.protocols import Loader
from cutlass_edu.threadblock.storage import SWIZZLE_ALIGNMENT
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.threadblock.two_products import HalvedOperand, PairCopy
from cutlass_edu.threadblock.work import Work
from cutlass_edu.warp.shared_operand import ATOM_ROWS, SharedOperand
from cutlass_edu.warp.warpgroup import WarpgroupMma


def fetched_extent(tile: SharedOperand, sharers: int) -> int:
    """The rows that some blocks fetch between them for a tile that they share.

    Each takes an equal number of whole swizzle atoms. So two blocks fetch 112 rows for a tile of
    104, and wgmma ignores the last 8.
    """
    if tile.mn_major or tile.extent == ATOM_ROWS:  # Shared along K; or too small to share at all.
        return tile.extent
    return tile.extent + -tile.extent % (ATOM_ROWS * sharers)


@dataclass(frozen=True)
class WarpSpecializedMainloop(Part):
    """The two halves of the loop over K, which meet only at the pipeline's barriers.

    Attributes:
        mma: The warpgroup tile.
        stages: The depth of the pipeline.
        cluster: The blocks along M, which share B's tile, and along N, which share A's.
        a_rows: How many rows of a K-major A to fetch, if M is far less than 64: TMA takes
            longer to fill a row with zeros than to fetch one. wgmma then reads on into B's tile,
            and the rows of D that come of that are never stored.
        offset: Where in shared memory its pipeline starts.
        clipped: Whether tiles at an edge of A or B are fetched only as far as that edge.
    """

    mma: WarpgroupMma
    stages: int
    cluster: tuple[int, int] = (1, 1)
    a_rows: int | None = None
    offset: int = 0
    clipped: bool = False

    shared_alignment = SWIZZLE_ALIGNMENT

    @cached_property
    def tile(self) -> tuple[int, int, int]:
        """The block's tile of D, and the depth of a K tile: (m, n, k)."""
        return self.mma.a.extent, self._b_tile.extent, self.mma.a.depth

    @cached_property
    def accumulators(self) -> Accumulators:
        """Which thread holds which accumulator."""
        return self.mma.accumulators

    @cached_property
    def registers(self) -> int:
        """The registers that a consumer's accumulators take."""
        return self.accumulators.count

    @cached_property
    def pipeline(self) -> Pipeline:
        """Each stage holds A's tile, then B's."""
        return self._pipeline(self.a_copy.nbytes + self.b_copy.nbytes)

    def _pipeline(self, stage_bytes: int) -> Pipeline:
        readers = self.accumulators.threads // WARP_SIZE
        return Pipeline(self.stages, stage_bytes, readers, math.prod(self.cluster), self.offset)

    @cached_property
    def stage_bytes(self) -> int:
        """The shared memory that each stage takes, without its barriers."""
        return self.pipeline.stage_bytes

    @property
    def shared_bytes(self) -> int:
        """The shared memory that its pipeline takes."""
        return self.pipeline.shared_bytes

    @cached_property
    def a_copy(self) -> Loader:
        """How A's tile is fetched. A subclass may give any other loader."""
        tile = replace(self.mma.a, extent=self.a_rows or self.mma.a.extent)
        return self._copy(tile, 0, sharers=self.cluster[1], rank_step=self.cluster[0])

    @cached_property
    def b_copy(self) -> Loader:
        """How B's tile is fetched, likewise."""
        copy = self._copy(self._b_tile, self.a_copy.nbytes, sharers=self.cluster[0])
        if not isinstance(self.mma.b, HalvedOperand):
            return copy
        if copy.tile != self._b_tile:  # wgmma reads the halves as one tile, with no gap.
            raise ValueError(
                f"{copy.sharers} blocks cannot share two Bs' tiles of {self._b_tile.extent}: each "
                f"must copy a multiple of {ATOM_ROWS} rows"
            )
        return PairCopy(copy)

    def _copy(self, tile: SharedOperand, offset: int, sharers: int, rank_step: int = 1) -> TmaCopy:
        padded = replace(tile, extent=fetched_extent(tile, sharers))
        if self.clipped:
            return ClippedCopy(padded, offset, sharers, rank_step, step=tile.extent)
        return TmaCopy(padded, offset, sharers, rank_step)

    @cached_property
    def _b_tile(self) -> SharedOperand:
        """The tile that one B fills."""
        return self.mma.b.half if isinstance(self.mma.b, HalvedOperand) else self.mma.b

    def operands(self, a: Any, b: Any, block_scales: tuple[View, ...] | None = None) -> Operands:
        """Describe A, of shape (batch, M, K), and B, of shape (batch, N, K), to the kernel."""
        return Operands(self.a_copy.bind(a), self.b_copy.bind(b), *block_scales or ())

    @device_function
    def prefetch(self, operands: Operands) -> None:
        """Fetch the tensor maps, which are kernel arguments, ahead of their first use."""
        self.a_copy.prefetch(operands.a)
        self.b_copy.prefetch(operands.b)

    @device_function
    def acquire(self, operands: Operands) -> None:
        """Make TMA read afresh the tensor maps, which lie in a table in global memory."""
        self.a_copy.acquire(operands.a)
        self.b_copy.acquire(operands.b)

    @device_function
    def produce(self, position: PipelineState, operands: Operands, work: Work) -> PipelineState:
        """Fetch each K tile as soon as there is a stage for it. One thread does this."""
        unfilled_bytes = self.unfilled_bytes(operands, work)
        for k_tile in rolled(work.first_k, int32(work.first_k + work.k_count)):
            k = k_tile * self.tile[2]
            self.pipeline.acquire(position, unfilled_bytes)
            self.a_copy.start(self.pipeline, position.stage, operands.a, work.batch, work.row, k)
            self.b_copy.start(self.pipeline, position.stage, operands.b, work.batch, work.column, k)
            position = self.pipeline.next(position)
        return position

    @device_function
    def unfilled_bytes(self, operands: Operands, work: Work) -> int:
        """How much of each stage the copies for `work` leave as it was."""
        if not self.clipped:
            return 0
        allow_unwritten_operands()
        rows = self.a_copy.unfilled_bytes(operands.a, work.row)  # type: ignore[attr-defined]
        return rows + self.b_copy.unfilled_bytes(operands.b, work.column)  # type: ignore[attr-defined]

    @device_function
    def next_tiles(self, position: PipelineState, warpgroup: int) -> tuple[Any, Any]:
        """Wait for a stage, and give the descriptors of its two tiles."""
        stage = self.pipeline.wait(position)
        return self.mma.descriptors(stage, stage + self.a_copy.nbytes, warpgroup)

    @device_function
    def consume(
        self, acc: Any, position: PipelineState, operands: Operands, work: Work, warpgroup: int
    ) -> PipelineState:
        """Start every product of `work`, and give the last stage's position for `drain`."""
        a, b = self.next_tiles(position, warpgroup)
        self.mma.multiply(acc, a, b, False)
        for _ in rolled(1, work.k_count):
            previous, position = position, self.pipeline.next(position)
            a, b = self.next_tiles(position, warpgroup)
            self.mma.multiply(acc, a, b, True)
            # Wait only for the tile before, so that the tensor cores always have one queued.
            arch.wgmma_wait(1)
            self.pipeline.release(previous)
        return position

    @device_function
    def drain(self, acc: Any, last: PipelineState) -> None:
        """Wait for the last product, after which `acc` may be read."""
        arch.wgmma_wait(0, acc)
        self.pipeline.release(last)
