"""Hopper's mainloop: one thread feeds a pipeline with TMA while warpgroups multiply."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from numba import int32

from cutlass_edu import arch
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Accumulators, Part, device_function, rolled
from cutlass_edu.threadblock.pipeline import Pipeline, Position
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.threadblock.work import Work
from cutlass_edu.warp.warpgroup import WARP, WarpgroupMma


class TmaOperands(NamedTuple):
    """The tensor maps of A and B, and their block scales if they have any."""

    a: Any
    b: Any
    a_scales: Any = None
    b_scales: Any = None


@dataclass(frozen=True)
class WarpSpecializedMainloop(Part):
    """The two halves of the loop over K, which meet only at the pipeline's barriers.

    Attributes:
        mma: The warpgroup tile.
        stages: The depth of the pipeline.
        cluster: The blocks along M, which share B's tile, and along N, which share A's.
        a_rows: How many rows of a K-major A to fetch, if M is far less than a strip: TMA takes
            longer to fill a row with zeros than to fetch one. wgmma then reads on into B's tile,
            and the rows of D that come of that are never stored.
    """

    mma: WarpgroupMma
    stages: int
    cluster: tuple[int, int] = (1, 1)
    a_rows: int | None = None

    @cached_property
    def tile(self) -> tuple[int, int, int]:
        """The block's tile: (m, n, k)."""
        return self.mma.a.extent, self.mma.b.extent, self.mma.a.depth

    @cached_property
    def accumulators(self) -> Accumulators:
        """Who holds which sum."""
        return self.mma.accumulators

    @cached_property
    def registers(self) -> int:
        """The registers that a consumer's sums take."""
        return self.accumulators.count

    @cached_property
    def pipeline(self) -> Pipeline:
        """Each stage holds A's tile, then B's."""
        stage_bytes, blocks = (
            self.b_copy.offset + self.mma.b.nbytes,
            self.cluster[0] * self.cluster[1],
        )
        return Pipeline(self.stages, stage_bytes, self.accumulators.threads // WARP, blocks)

    @cached_property
    def a_copy(self) -> TmaCopy:
        """How A's tile is fetched."""
        tile = replace(self.mma.a, extent=self.a_rows or self.mma.a.extent)
        return TmaCopy(tile, 0, sharers=self.cluster[1], rank_step=self.cluster[0])

    @cached_property
    def b_copy(self) -> TmaCopy:
        """How B's tile is fetched."""
        return TmaCopy(self.mma.b, self.a_copy.tile.nbytes, sharers=self.cluster[0])

    def operands(
        self, a: View, b: View, block_scales: tuple[View, ...] | None = None
    ) -> TmaOperands:
        """Describe A, of shape (batch, M, K), and B, of shape (batch, N, K), to the kernel."""
        return TmaOperands(
            self.a_copy.tensor_map(a), self.b_copy.tensor_map(b), *block_scales or ()
        )

    @device_function
    def produce(self, position: Position, operands: TmaOperands, work: Work) -> Position:
        """Fetch each K tile as soon as there is a stage for it. One thread does this."""
        for k_tile in rolled(work.first_k, int32(work.first_k + work.k_count)):
            k = k_tile * self.tile[2]
            self.pipeline.acquire(position)
            self.a_copy.start(self.pipeline, position.stage, operands.a, work.batch, work.row, k)
            self.b_copy.start(self.pipeline, position.stage, operands.b, work.batch, work.column, k)
            position = self.pipeline.next(position)
        return position

    @device_function
    def next_tiles(self, position: Position, warpgroup: int) -> tuple[Any, Any]:
        """Wait for a stage, and give the descriptors of its two tiles."""
        stage = self.pipeline.wait(position)
        return self.mma.descriptors(stage, stage + self.b_copy.offset, warpgroup)

    @device_function
    def consume(
        self, acc: Any, position: Position, operands: TmaOperands, work: Work, warpgroup: int
    ) -> Position:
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
    def drain(self, acc: Any, last: Position) -> None:
        """Wait for the last product, after which `acc` may be read."""
        arch.wgmma_wait(0, acc)
        self.pipeline.release(last)
