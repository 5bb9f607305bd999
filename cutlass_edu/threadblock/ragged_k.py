"""Mainloops that sum one group's range of K, which may start and end at any element.

A and B must both be MN-major. Each element of K is then a row in memory, so a range of K starts on
a multiple of 16 bytes wherever it starts. Both operands read zeros outside the range: one would not
do, since zero times another group's infinity is NaN.
"""

from dataclasses import dataclass, fields
from typing import Any

from numba import int32

from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Accumulators, device_function, rolled
from cutlass_edu.threadblock.operands import Operands
from cutlass_edu.threadblock.pipeline import PipelineState
from cutlass_edu.threadblock.warp_specialized import WarpSpecializedMainloop
from cutlass_edu.threadblock.work import GroupWork
from cutlass_edu.threadblock.wrapping import WrappingMainloop


@dataclass(frozen=True)
class SlicingMainloop(WrappingMainloop):
    """Gives a `Mainloop` only its group's rows. That loop's predicates then do the rest."""

    @property
    def accumulators(self) -> Accumulators:
        """Which thread holds which accumulator."""
        return self.mainloop.accumulators

    def operands(self, a: View, b: View, block_scales: None = None) -> Operands:
        """Describe A, of shape (groups, M, K), and B, of shape (groups, N, K), to the kernel."""
        return self.mainloop.operands(a, b)

    @device_function
    def run(self, acc: Any, operands: Operands, work: GroupWork) -> None:
        """Set `acc` to the product over the group's range of K."""
        a, b = operands.a[:, work.start : work.end], operands.b[:, work.start : work.end]
        self.mainloop.run(acc, operands._replace(a=a, b=b), work)


@dataclass(frozen=True)
class WindowedMainloop(WarpSpecializedMainloop):
    """Makes TMA read zeros outside a range that is not known when its tensor map is made.

    TMA fills with zeros only past the edges of a tensor map. So the map here is a batch of
    overlapping *windows*: window w is rows w to w + 63 of the operand. A whole K tile is one
    window. A last K tile of 10 rows is a box that starts at row 54 of the window that ends where
    the group ends: 10 of its rows are inside the window, and the other 54 arrive as zeros.

    K must be at least two K tiles, so that every window that is needed lies inside the operand.
    """

    def operands(self, a: Any, b: Any, block_scales: Any = None) -> Operands:
        """Describe A, of shape (groups, M, K), and each B, of shape (groups, N, K), as windows."""
        b = tuple(map(self._windows, b)) if isinstance(b, tuple) else self._windows(b)
        return super().operands(self._windows(a), b)

    def _windows(self, operand: View) -> View:
        (_, extent, k), (_, step, pitch), depth = operand.shape, operand.strides, self.tile[2]
        return operand.restride((k - depth + 1, extent, depth), (pitch, step, pitch))

    @device_function
    def produce(  # type: ignore[override]
        self, position: PipelineState, operands: Operands, work: GroupWork
    ) -> PipelineState:
        """Fetch each K tile as soon as there is a stage for it. One thread does this."""
        depth = self.tile[2]
        for k_tile in rolled(0, work.k_count):
            first = int32(work.start + k_tile * depth)
            if work.end >= depth:
                window = int32(min(first, work.end - depth))
                k = int32(first - window)
            else:  # No window ends so early. Start the box above the window that starts here.
                window, k = first, int32(work.end - first - depth)
            self.pipeline.acquire(position)
            self.a_copy.start(self.pipeline, position.stage, operands.a, window, work.row, k)
            self.b_copy.start(self.pipeline, position.stage, operands.b, window, work.column, k)
            position = self.pipeline.next(position)
        return position


def for_ragged_k(mainloop: Any) -> SlicingMainloop | WindowedMainloop:
    """The mainloop that does what this one does, over the range of K of a `GroupWork`."""
    if isinstance(mainloop, WarpSpecializedMainloop):
        return WindowedMainloop(**{x.name: getattr(mainloop, x.name) for x in fields(mainloop)})
    return SlicingMainloop(mainloop)
