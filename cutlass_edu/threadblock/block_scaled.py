"""Hopper's mainloop for any block scales, which may come through the pipeline with the tiles."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import float32, int32, uint32

from cutlass_edu import arch
from cutlass_edu.arch.arithmetic import fma
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Accumulators, Fragment, device_function, rolled, unrolled
from cutlass_edu.threadblock.operands import SCALE_BLOCK, Operands
from cutlass_edu.threadblock.pipeline import PipelineState
from cutlass_edu.threadblock.promoting import PromotingMainloop
from cutlass_edu.threadblock.scale_loaders import BOX_ALIGNMENT, GlobalScales, QuadScales, TmaScales
from cutlass_edu.threadblock.work import Work


@dataclass(frozen=True)
class BlockScaledMainloop(PromotingMainloop):
    """A `PromotingMainloop` with a loader for each operand's scales.

    A scale that a consumer loads from global memory takes about as long to come as a K tile takes
    to multiply. The producer runs several K tiles ahead, so one that it fetches is already there.

    Attributes:
        a_order: The contiguous axis of A's scales, "mn" or "k", if TMA is to fetch them.
        b_order: Likewise for B's.
        b_span: How many of B's columns share a scale: 1 or 128.
    """

    a_order: str | None = None
    b_order: str | None = None
    b_span: int = SCALE_BLOCK

    @cached_property
    def a_scales(self) -> GlobalScales:
        """How A's scales are fetched."""
        return self._loader(self.accumulators, self.tile[0], 1, self.a_order, self._ring_bytes)

    @cached_property
    def b_scales(self) -> GlobalScales:
        """How B's are."""
        columns = self.accumulators.transposed
        before = self._ring_bytes + self.stages * self.a_scales.pitch
        return self._loader(columns, self.tile[1], self.b_span, self.b_order, before)

    def _loader(
        self, lines: Accumulators, extent: int, span: int, order: str | None, before: int
    ) -> GlobalScales:
        if order is not None:
            return TmaScales(lines, extent, span, order, self.offset + before, self.stages)
        return (QuadScales if QuadScales.suits(lines, span) else GlobalScales)(lines, extent, span)

    @cached_property
    def _ring_bytes(self) -> int:
        return self.pipeline.shared_bytes + -self.pipeline.shared_bytes % BOX_ALIGNMENT

    @cached_property
    def stage_bytes(self) -> int:
        """The shared memory that each stage takes: its tiles, and its scales."""
        return self.pipeline.stage_bytes + self.a_scales.pitch + self.b_scales.pitch

    @property
    def shared_bytes(self) -> int:
        """The pipeline, and then the scales. Between the tiles they would need far more padding."""
        return self._ring_bytes + self.stages * (self.a_scales.pitch + self.b_scales.pitch)

    @cached_property
    def registers(self) -> int:
        """The accumulators, one strip's partial ones, and one K tile's scales."""
        scales = self.a_scales.count + self.b_scales.count
        return self.accumulators.count + self.mma.strip_registers + scales

    def operands(self, a: Any, b: Any, block_scales: tuple[View, ...] | None = None) -> Operands:
        """Describe A and B, and their `block_scales` as a `Problem` holds them."""
        if block_scales is None:
            raise ValueError("without block scales, use a PromotingMainloop")
        a_scales, b_scales = (x.broadcast_to((a.shape[0], *x.shape[-2:])) for x in block_scales)
        tiles = self.a_copy.bind(a), self.b_copy.bind(b)
        return Operands(*tiles, self.a_scales.bind(a_scales), self.b_scales.bind(b_scales.T))

    @device_function
    def prefetch(self, operands: Operands) -> None:
        """Fetch the tensor maps, which are kernel arguments, ahead of their first use."""
        self.a_copy.prefetch(operands.a)
        self.b_copy.prefetch(operands.b)
        self.a_scales.prefetch(operands.a_scales)
        self.b_scales.prefetch(operands.b_scales)

    @device_function
    def acquire(self, operands: Operands) -> None:
        """Make TMA read afresh the tensor maps, which lie in a table in global memory."""
        self.a_copy.acquire(operands.a)
        self.b_copy.acquire(operands.b)
        self.a_scales.acquire(operands.a_scales)
        self.b_scales.acquire(operands.b_scales)

    @device_function
    def produce(self, position: PipelineState, operands: Operands, work: Work) -> PipelineState:
        """Fetch each K tile, and its scales, as soon as there is a stage for them."""
        pipeline, batch = self.pipeline, work.batch
        scale_bytes = self.a_scales.nbytes + self.b_scales.nbytes  # The barrier counts these too.
        unfilled_bytes = self.unfilled_bytes(operands, work) - scale_bytes
        for k_tile in rolled(work.first_k, int32(work.first_k + work.k_count)):
            k, stage = k_tile * self.tile[2], position.stage
            pipeline.acquire(position, unfilled_bytes)
            self.a_copy.start(pipeline, stage, operands.a, batch, work.row, k)
            self.b_copy.start(pipeline, stage, operands.b, batch, work.column, k)
            self.a_scales.start(pipeline, stage, operands.a_scales, batch, work.row, k)
            self.b_scales.start(pipeline, stage, operands.b_scales, batch, work.column, k)
            position = pipeline.next(position)
        return position

    @device_function
    def consume(
        self, acc: Any, position: PipelineState, operands: Operands, work: Work, warpgroup: int
    ) -> PipelineState:
        """Compute the product over `work`, and give the last stage's position.

        This warpgroup has no wgmma queued while it promotes. So all else that it must do for a K
        tile is done earlier, between starting a strip's product and waiting for it.
        """
        pipeline, a_scales, b_scales = self.pipeline, self.a_scales, self.b_scales
        partial = Fragment(self.mma.strip_registers, float32)
        a_frag = Fragment(a_scales.registers, float32)
        b_frag = Fragment(b_scales.registers, float32)
        a_corner = work.batch, work.row, work.first_k
        b_corner = work.batch, work.column, work.first_k
        a_scales.begin(a_frag, operands.a_scales, a_corner)
        b_scales.begin(b_frag, operands.b_scales, b_corner)
        acc.fill(0)
        a, b = self.next_tiles(position, warpgroup)
        current = position
        # Told that the loop runs at least once, the compiler clears `acc` once and not twice.
        for step in rolled(0, int32(max(work.k_count, 1))):
            current = position
            for strip in unrolled(self.mma.strips):
                is_last = strip == self.mma.strips - 1
                self.start_from_zero(partial, a, b, strip)
                if strip == 0:
                    a_scales.read(a_frag, current.stage, operands.a_scales, a_corner, step)
                    b_scales.read(b_frag, current.stage, operands.b_scales, b_corner, step)
                if is_last:
                    position = pipeline.next(current) if step + 1 < work.k_count else current
                    a, b = self.next_tiles(position, warpgroup)
                arch.wgmma_wait(0, partial)
                if is_last:
                    pipeline.release(current)
                for i in unrolled(len(partial)):
                    register = strip * len(partial) + i
                    scale = a_frag[a_scales.slot(register)] * b_frag[b_scales.slot(register)]
                    acc[register] = fma(scale, partial[i], acc[register])
        return current

    @device_function
    def next_tiles(self, position: PipelineState, warpgroup: int) -> tuple[Any, Any]:
        """Wait for a stage, and give the descriptors of its two tiles.

        It moves those of stage 0, which takes fewer steps before a wgmma than making new ones.
        """
        self.pipeline.wait(position)
        first = arch.shared_address(self.pipeline.ring().stages, 0)
        a, b = self.mma.descriptors(first, first + self.a_copy.nbytes, warpgroup)
        step = uint32(position.stage * (self.pipeline.stage_bytes // 16))
        return a + step, b + step
