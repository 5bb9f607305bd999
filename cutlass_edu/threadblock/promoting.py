"""Hopper's fp8 mainloop, which promotes the tensor core's narrow accumulator every K tile."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda, float32, int32

from cutlass_edu import arch
from cutlass_edu.arch.arithmetic import fma
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Fragment, device_function, rolled, unrolled
from cutlass_edu.threadblock.operands import SCALE_BLOCK, Operands, has_column_scales, scale_at
from cutlass_edu.threadblock.pipeline import PipelineState
from cutlass_edu.threadblock.warp_specialized import WarpSpecializedMainloop
from cutlass_edu.threadblock.work import Work


@dataclass(frozen=True)
class PromotingMainloop(WarpSpecializedMainloop):
    """Sums each K tile from zero, and adds the result into float32 with ordinary arithmetic.

    An fp8 wgmma keeps only 13 fraction bits of its accumulator. A K tile is 128 products, too few
    to lose much, and it is also where block scales change, so they are applied in the same step.
    While one warpgroup adds, another has the tensor cores.
    """

    @cached_property
    def registers(self) -> int:
        """The accumulators, and the partial ones of one wgmma's 64 rows."""
        return self.accumulators.count + self.mma.strip_registers

    def operands(self, a: Any, b: Any, block_scales: tuple[View, ...] | None = None) -> Operands:
        """Describe A, B and any `block_scales`: one for each row of A, and for 128 columns of B."""
        n = (b[0] if isinstance(b, tuple) else b).shape[1]
        if block_scales and (self.mma.transposed or has_column_scales(block_scales, n)):
            raise ValueError(
                "scales for each column, or in a transposed product, need a BlockScaledMainloop"
            )
        return super().operands(a, b, block_scales)

    @device_function
    def consume(
        self, acc: Any, position: PipelineState, operands: Operands, work: Work, warpgroup: int
    ) -> PipelineState:
        """Compute the product over `work`, and give the last stage's position."""
        strips = acc.reshape(self.mma.strips, self.mma.strip_registers)
        partial = Fragment(self.mma.strip_registers, float32)
        scales = Fragment((self.mma.strips, 2), float32)
        acc.fill(0)
        last = position
        for k_tile in rolled(work.first_k, int32(work.first_k + work.k_count)):
            if operands.a_scales is not None:
                self._load_scales(scales, operands, work, k_tile)
            a, b = self.next_tiles(position, warpgroup)
            for strip in unrolled(self.mma.strips):
                self.start_from_zero(partial, a, b, strip)
                arch.wgmma_wait(0, partial)
                if strip == self.mma.strips - 1:
                    self.pipeline.release(position)
                totals = strips[strip]
                for i in unrolled(self.mma.strip_registers):
                    if operands.a_scales is None:
                        totals[i] += partial[i]
                    else:  # Registers alternate, in pairs, between a thread's two rows.
                        totals[i] = fma(scales[strip, i // 2 % 2], partial[i], totals[i])
            last, position = position, self.pipeline.next(position)
        return last

    @device_function
    def start_from_zero(self, partial: Any, a: Any, b: Any, strip: int) -> None:
        """Start setting `partial` to one strip's product over one K tile, as one group."""
        arch.wgmma_fence(partial)
        self.mma.multiply_strip(partial, a, b, strip * WGMMA_M, False)
        arch.wgmma_commit()

    @device_function
    def drain(self, acc: Any, last: PipelineState) -> None:
        """Do nothing: no product is in flight."""

    @device_function
    def _load_scales(self, scales: Any, operands: Operands, work: Work, k_tile: int) -> None:
        """Find A's scale times B's for each of this thread's rows. The tile has one of B's."""
        a_scales, b_scales = operands.a_scales, operands.b_scales
        thread = cuda.threadIdx.x % self.accumulators.threads
        column = min(work.column // SCALE_BLOCK, b_scales.shape[-1] - 1)
        b_scale = scale_at(b_scales, work.batch, k_tile, column)
        for strip in unrolled(self.mma.strips):
            for half in unrolled(2):
                register = strip * self.mma.strip_registers + 2 * half
                row = work.row + self.accumulators.row(thread, register)
                a_scale = scale_at(a_scales, work.batch, min(row, a_scales.shape[-2] - 1), k_tile)
                scales[strip, half] = a_scale * b_scale
