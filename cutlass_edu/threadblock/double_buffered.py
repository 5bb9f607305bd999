"""The mainloop for any GPU: tiles travel to shared memory through registers."""

from dataclasses import dataclass
from typing import Any

from numba import cuda, int32

from cutlass_edu.thread import Fragment, device_function, unrolled
from cutlass_edu.threadblock.mainloop import Mainloop, Operands
from cutlass_edu.threadblock.work import Work


@dataclass(frozen=True)
class DoubleBufferedMainloop(Mainloop):
    """Hides two waits by keeping two of everything: CUTLASS's ``MmaPipelined``.

    Shared memory holds two tiles, so the next is fetched from global memory while this one is
    multiplied, and one barrier a tile is enough. Registers hold two sets of fragments, so the next
    step's are loaded from shared memory while this step's are multiplied.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stages != 2:
            raise ValueError(f"a double-buffered mainloop has 2 stages, not {self.stages}")

    @device_function
    def run(self, acc: Any, operands: Operands, work: Work) -> None:
        """Set `acc` to the product over `work`."""
        warp, a_copy, b_copy = self.warp, self.a_copy, self.b_copy
        a_stages, b_stages = self.shared_stages()
        a_held = Fragment((a_copy.accesses, a_copy.width), a_copy.element)
        b_held = Fragment((b_copy.accesses, b_copy.width), b_copy.element)
        a = Fragment((2, warp.values[0]), warp.a.element)
        b = Fragment((2, warp.values[1]), warp.b.element)
        sums = Fragment(len(acc), acc.dtype) if self.promotes else acc
        acc.fill(0)
        sums.fill(0)

        stage = int32(0)
        a_cursor, b_cursor = self.cursors(operands, work)
        for tile in unrolled(2):  # One tile into shared memory, and the next into registers.
            if tile == 1:
                a_copy.stash(a_stages, stage, a_held)
                b_copy.stash(b_stages, stage, b_held)
            a_copy.fetch(a_held, a_cursor)
            b_copy.fetch(b_held, b_cursor)
            a_cursor, b_cursor = a_copy.next(a_cursor), b_copy.next(b_cursor)
        cuda.syncthreads()  # The first tile is whole.
        warp.load(a[0], b[0], a_stages, b_stages, stage, 0)

        bounds = self.stretches(operands, work, 2)
        for guarded in unrolled(2):
            for k_tile in range(bounds[guarded], bounds[guarded + 1]):
                for step in unrolled(warp.steps):
                    ahead = (step + 1) % warp.steps
                    if ahead == 0:  # The rest of this tile is in registers, so move on.
                        stage = int32(1 - stage)
                        a_copy.stash(a_stages, stage, a_held)
                        b_copy.stash(b_stages, stage, b_held)
                        # After the barrier, the compiler would put these off until needed.
                        a_copy.fetch(a_held, a_cursor, guarded == 1)
                        b_copy.fetch(b_held, b_cursor, guarded == 1)
                        cuda.syncthreads()  # The next tile is whole; this one may be overwritten.
                    warp.load(a[ahead % 2], b[ahead % 2], a_stages, b_stages, stage, ahead)
                    warp.multiply(sums, a[step % 2], b[step % 2])
                a_cursor, b_cursor = a_copy.next(a_cursor), b_copy.next(b_cursor)
                if self.promotes:
                    self.promote(acc, sums, operands, work, k_tile)
        cuda.syncthreads()  # Nobody reads shared memory any more.
