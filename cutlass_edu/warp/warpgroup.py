"""The warpgroup tile: 128 threads multiply strips of 64 rows with wgmma."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_edu import arch
from cutlass_edu.arch.warpgroup_mma import WGMMA_K_BYTES, WGMMA_M, WGMMA_MOST_N
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.warp.shared_operand import TILE_K_BYTES, SharedOperand
from cutlass_edu.warp.tiled_mma import TiledMma

# ptxas wants each wgmma to fit in the registers that a thread starts with, before `setmaxnreg`
# gives it more. Three warpgroups and a producer start with 128, which is enough for this N.
_MOST_N_FOR_THREE = 200
_HALF_N = WGMMA_MOST_N // 2


@dataclass(frozen=True)
class WarpgroupMma(Part):
    """Multiplies a tile of A by a tile of B, straight from shared memory.

    The product is cut into strips of 64 rows, each as wide as the tile, and every warpgroup takes
    an equal number of consecutive strips. A wide strip takes two instructions: see `width`.

    A wgmma has exactly 64 rows, but its columns go in steps of 8. To give those steps to D's rows,
    it computes the transpose, ``B.T @ A.T``. Each strip is then 64 columns of D.

    Attributes:
        a: A's tile.
        b: B's tile.
        warpgroups: How many warpgroups share the product.
        transposed: Whether B's tile is wgmma's first operand, and A's its second.
    """

    a: SharedOperand
    b: SharedOperand
    warpgroups: int = 1
    transposed: bool = False

    def __post_init__(self) -> None:
        length, step = self.second.extent, 16 if self.a.element.is_integer else 8
        if (
            self.first.extent % (WGMMA_M * self.warpgroups)
            or length > 2 * WGMMA_MOST_N
            or length % (step * self.second.pieces)
        ):
            lines = "columns" if self.transposed else "rows"
            raise ValueError(
                f"{self.warpgroups} warpgroups cannot share a {self.a.extent} x {self.b.extent} "
                f"tile of {self.a.element}: each needs whole strips of {WGMMA_M} {lines}, whose "
                f"length is a multiple of {step} up to {WGMMA_MOST_N}, or twice such a length"
            )

    @cached_property
    def first(self) -> SharedOperand:
        """The tile that is cut into strips: wgmma's own A."""
        return self.b if self.transposed else self.a

    @cached_property
    def second(self) -> SharedOperand:
        """The tile that every strip is multiplied by: wgmma's own B."""
        return self.a if self.transposed else self.b

    @cached_property
    def tiled_mma(self) -> TiledMma:
        """The instruction's layouts, repeated over strips and warpgroups, before any transpose."""
        first, second = self.first, self.second
        atom = arch.Wgmma(second.piece_extent, first.element, second.element)
        return TiledMma(atom, first.extent, second.extent, (self.warpgroups, 1))

    @cached_property
    def width(self) -> int:
        """The N of a strip's first instruction. A second one makes whatever that leaves."""
        length = self.second.piece_extent
        return _HALF_N if self.warpgroups > 2 and length > _MOST_N_FOR_THREE else length

    @cached_property
    def strips(self) -> int:
        """How many strips each warpgroup has."""
        return self.tiled_mma.repeats[0]

    @cached_property
    def strip_registers(self) -> int:
        """The accumulators that a thread holds of one strip."""
        return self.accumulators.count // self.strips

    @cached_property
    def accumulators(self) -> Accumulators:
        """Which thread of the warpgroups holds which element of D's tile."""
        product = self.tiled_mma.accumulators
        return product.transposed if self.transposed else product

    @device_function
    def multiply_strip(self, sums: Any, a: Any, b: Any, row: int, accumulate: bool) -> None:
        """Start the instructions for the strip at `row`, given the two `descriptors`."""
        left = sums[: self.width // 2]  # A thread has an accumulator for each two columns.
        for step in unrolled(TILE_K_BYTES // WGMMA_K_BYTES):
            adds = accumulate or step > 0
            self._wgmma(left, a, b, row, 0, step, adds)
            if self.width < self.second.extent:
                self._wgmma(sums[self.width // 2 :], a, b, row, self.width, step, adds)

    @device_function
    def _wgmma(
        self, sums: Any, a: Any, b: Any, row: int, column: int, step: int, accumulate: bool
    ) -> None:
        first, second = self.first, self.second
        arch.wgmma(
            sums, first.advance(a, row, step), second.advance(b, column, step), accumulate,
            first.element, second.element, first.mn_major, second.mn_major,
        )  # fmt: skip

    @device_function
    def descriptors(self, a_address: int, b_address: int, warpgroup: int) -> tuple[Any, Any]:
        """Describe this warpgroup's strips of the `first` tile, and the whole of the `second`."""
        first, second = (b_address, a_address) if self.transposed else (a_address, b_address)
        own_strips = first + warpgroup * (self.first.nbytes // self.warpgroups)
        return self.first.descriptor(own_strips), self.second.descriptor(second)

    @device_function
    def multiply(self, acc: Any, a: Any, b: Any, accumulate: bool) -> None:
        """Start ``acc += A @ B``, or ``acc = A @ B``, as one group for `wgmma_wait`."""
        strips = acc.reshape(self.strips, self.strip_registers)
        arch.wgmma_fence()
        for strip in unrolled(self.strips):
            self.multiply_strip(strips[strip], a, b, strip * WGMMA_M, accumulate)
        arch.wgmma_commit()
