"""Hopper's mainloop for rows that are cut into groups, whose last tiles are partly empty."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from cutlass_edu import arch
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.thread import device_function, rolled, unrolled
from cutlass_edu.threadblock.block_scaled import BlockScaledMainloop
from cutlass_edu.threadblock.operands import Operands
from cutlass_edu.threadblock.pipeline import PipelineState
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.threadblock.warp_specialized import WarpSpecializedMainloop
from cutlass_edu.threadblock.work import GroupWork


@dataclass(frozen=True)
class SkippingMainloop(WarpSpecializedMainloop):
    """For tiles of two strips: skips the second if it lies wholly past its group's end.

    A group then wastes 32 rows on average, where it would waste 64. Either two warpgroups have a
    strip each, or one has both.
    """

    @cached_property
    def strip_copy(self) -> TmaCopy:
        """How the first strip of A's tile is fetched, when it is fetched alone."""
        strip = replace(self.mma.a, extent=WGMMA_M)
        return TmaCopy(strip, sharers=self.cluster[1], rank_step=self.cluster[0])

    def operands(self, a: Any, b: Any, block_scales: Any = None) -> Operands:
        """Describe A twice, for whole tiles and for strips; and B."""
        return Operands((self.a_copy.bind(a), self.strip_copy.bind(a)), self.b_copy.bind(b))

    @device_function
    def prefetch(self, operands: Operands) -> None:
        """Fetch the tensor maps, which are kernel arguments, ahead of their first use."""
        self.a_copy.prefetch(operands.a[0])
        self.strip_copy.prefetch(operands.a[1])
        self.b_copy.prefetch(operands.b)

    @device_function
    def produce(  # type: ignore[override]
        self, position: PipelineState, operands: Operands, work: GroupWork
    ) -> PipelineState:
        """Fetch each K tile as soon as there is a stage for it. One thread does this."""
        pipeline, (whole, strip) = self.pipeline, operands.a
        is_short = work.end - work.row <= WGMMA_M
        for k_tile in rolled(0, work.k_count):
            k, stage = k_tile * self.tile[2], position.stage
            pipeline.acquire(position, self.strip_copy.nbytes if is_short else 0)
            self.b_copy.start(pipeline, stage, operands.b, work.batch, work.column, k)
            if is_short:
                self.strip_copy.start(pipeline, stage, strip, work.batch, work.row, k)
            else:
                self.a_copy.start(pipeline, stage, whole, work.batch, work.row, k)
            position = pipeline.next(position)
        return position

    @device_function
    def consume(  # type: ignore[override]
        self, acc: Any, position: PipelineState, operands: Operands, work: GroupWork, warpgroup: int
    ) -> PipelineState:
        """Start every product that has a row of the group, and give the last stage's position."""
        if work.end - work.row > (warpgroup + self.mma.strips - 1) * WGMMA_M:
            return self.consume_strips(acc, position, work, warpgroup, self.mma.strips)
        acc.fill(0)
        return self.consume_strips(acc, position, work, warpgroup, self.mma.strips - 1)

    @device_function
    def consume_strips(
        self, acc: Any, position: PipelineState, work: GroupWork, warpgroup: int, strips: int
    ) -> PipelineState:
        """`consume`, for only so many of this warpgroup's strips. With none, it frees stages."""
        self.multiply_stage(acc, position, warpgroup, strips, False)
        for _ in rolled(1, work.k_count):
            previous, position = position, self.pipeline.next(position)
            self.multiply_stage(acc, position, warpgroup, strips, True)
            # Wait only for the tile before, so that the tensor cores always have one queued.
            arch.wgmma_wait(1)
            self.pipeline.release(previous)
        # ptxas would serialise every wgmma if one were in flight where the two branches meet.
        arch.wgmma_wait(0, acc)
        return position

    @device_function
    def multiply_stage(
        self, acc: Any, position: PipelineState, warpgroup: int, strips: int, accumulate: bool
    ) -> None:
        """Wait for a stage, and start the products of so many strips, as one group."""
        a, b = self.next_tiles(position, warpgroup)
        each = acc.reshape(self.mma.strips, -1)
        arch.wgmma_fence()
        for strip in unrolled(strips):
            self.mma.multiply_strip(each[strip], a, b, strip * WGMMA_M, accumulate)
        arch.wgmma_commit()


def for_ragged_m(mainloop: Any) -> Any:
    """The mainloop that does what this one does, for tiles that may start and end at any row."""
    if isinstance(mainloop, BlockScaledMainloop) and mainloop.a_order == "mn":
        return replace(mainloop, a_order=None)  # A box must start on a multiple of 16 bytes.
    if type(mainloop) is not WarpSpecializedMainloop:
        return mainloop
    mma = mainloop.mma
    if mma.transposed or mma.a.mn_major or mma.a.extent != 2 * WGMMA_M:
        return mainloop
    return SkippingMainloop(**{x.name: getattr(mainloop, x.name) for x in fields(mainloop)})
