"""The warp tile for tensor cores: a grid of ``mma.sync`` instructions, fed by ``ldmatrix``."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda

from cutlass_edu import arch
from cutlass_edu.arch.mma import GROUP_LANES, GROUPS, LANES, Mma
from cutlass_edu.layout import Layout, composition, concatenate
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.warp.shared_tile import Partition, SharedTile
from cutlass_edu.warp.warp_tile import WarpTile

STRIP_ROWS = 16
MATRIX_ROWS, MOST_MATRICES = 8, 4
"""One `ldmatrix` loads up to four matrices of eight rows."""


@dataclass(frozen=True)
class FragmentLoader(Part):
    """Loads a warp's fragments of A, or of B, from shared memory.

    Attributes:
        tile: What they are loaded from.
        wanted: Maps ((lane, warp), (value, step)) to ``mn + extent * k`` of the tile.
    """

    tile: SharedTile
    wanted: Layout

    @cached_property
    def width(self) -> int:
        """How many of a lane's values one load brings."""
        if not self.tile.suits_ldmatrix:
            return 1
        values = self.wanted.modes[1].modes[0].size
        return min(values, MOST_MATRICES * 4 // self.tile.element.bytes)

    @cached_property
    def addresses(self) -> Partition:
        """Maps (thread, (load, step)) to the offset that the thread names."""
        (lanes, warps), (values, steps) = (mode.modes for mode in self.wanted.modes)
        if self.tile.suits_ldmatrix:
            # Each register is a matrix, whose corner is what lane 0 wants in that register.
            # A lane names a row of one of the matrices, and not the elements that it will get.
            per_register = 4 // self.tile.element.bytes
            corners = composition(values, Layout(self.width // per_register, per_register))
            rows = Layout(MATRIX_ROWS, self.tile.extent if self.tile.mn_major else 1)
            spare_lanes = Layout(MOST_MATRICES // corners.size, 0)
            lanes = concatenate(rows, corners, spare_lanes)
        loads = composition(values, Layout(values.size // self.width, self.width))
        return self.tile.partition(
            concatenate(concatenate(lanes, warps), concatenate(loads, steps))
        )

    @device_function
    def load(self, fragment: Any, stages: Any, stage: int, step: int) -> None:
        """Fill a fragment for one step along K."""
        pieces = fragment.reshape(-1, self.width)
        for i in unrolled(len(pieces)):
            index = stage, self.addresses(cuda.threadIdx.x, (i, step))
            if self.tile.suits_ldmatrix:
                arch.ldmatrix(pieces[i], stages, index, self.tile.mn_major)
            else:
                arch.shared_load(pieces[i], stages, index)


@dataclass(frozen=True)
class TensorCoreWarpTile(WarpTile):
    """Each step multiplies every fragment of A that the warp holds by every fragment of B.

    Attributes:
        mma: The instruction.

    Example:
        >>> from cutlass_edu.dtypes import F16
        >>> tile = SharedTile.swizzled(F16, 128, 64)
        >>> warp = TensorCoreWarpTile(tile, tile, (2, 2), Mma((16, 8, 16), F16, F16))
        >>> warp.repeats, warp.steps, warp.accumulators.count
        ((4, 8), 4, 128)
    """

    mma: Mma

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.a.element, self.b.element) != (self.mma.a_type, self.mma.b_type):
            raise TypeError(f"{self.mma.name} cannot multiply {self.a.element} by {self.b.element}")
        if self.a.flip or self.b.flip:
            raise ValueError("a tile with a flip is for outer products, not for tensor cores")
        if self.a.element.bytes == 1 and (self.a.mn_major or self.b.mn_major):
            raise ValueError(f"tiles of {self.a.element} must be K-major: nothing transposes bytes")

    @cached_property
    def least(self) -> tuple[int, int, int]:
        """One instruction, or two if it has only 8 rows."""
        return STRIP_ROWS, self.mma.shape[1], self.mma.shape[2]

    @cached_property
    def repeats(self) -> tuple[int, int]:
        """How many instructions cover the warp's rows, and its columns."""
        return self.m // self.mma.shape[0], self.n // self.mma.shape[1]

    @cached_property
    def values(self) -> tuple[int, int]:
        """A lane's share of a slice that is one instruction deep."""
        return self.m * self.mma.shape[2] // LANES, self.n * self.mma.shape[2] // LANES

    @cached_property
    def accumulators(self) -> Accumulators:
        """The instruction's own layout, repeated over the warp's tile and over the warps."""
        m = self.a.extent
        threads = Layout(((GROUP_LANES, GROUPS), self.warps), ((2 * m, 1), (self.m, self.n * m)))
        registers = Layout(
            # column, row, 8 columns, strip
            (2, 2, self.repeats[1], self.m // STRIP_ROWS),
            (m, GROUPS, self.mma.shape[1] * m, STRIP_ROWS),
        )
        return Accumulators(m, self.b.extent, concatenate(threads, registers), self.mma.accumulator)

    @cached_property
    def a_loader(self) -> FragmentLoader:
        """Warps side by side along N load the same fragments of A."""
        return self._loader(self.a, self.mma.a_layout, 0, Layout(self.warps, (self.m, 0)))

    @cached_property
    def b_loader(self) -> FragmentLoader:
        """Warps one above the other along M load the same fragments of B."""
        return self._loader(self.b, self.mma.b_layout, 1, Layout(self.warps, (0, self.n)))

    def _loader(self, tile: SharedTile, dealt: Layout, axis: int, warps: Layout) -> FragmentLoader:
        rows, depth = self.mma.shape[axis], self.mma.shape[2]
        corner = Layout((rows, depth), (1, tile.extent))  # The tile's first instruction.
        lanes, values = composition(corner, dealt).modes
        values = concatenate(values, Layout(self.repeats[axis], rows))
        steps = Layout(self.steps, depth * tile.extent)
        wanted = concatenate(concatenate(lanes, warps), concatenate(values, steps))
        return FragmentLoader(tile, wanted)

    @device_function
    def load(self, a: Any, b: Any, a_stages: Any, b_stages: Any, stage: int, step: int) -> None:
        """Load the fragments for one instruction's depth of K."""
        self.a_loader.load(a, a_stages, stage, step)
        self.b_loader.load(b, b_stages, stage, step)

    @device_function
    def multiply(self, acc: Any, a: Any, b: Any) -> None:
        """Issue one instruction for each pair of fragments."""
        down, across = self.repeats
        per_strip = STRIP_ROWS // self.mma.shape[0]
        sums = acc.reshape(down // per_strip, across, per_strip, -1)
        a_parts, b_parts = a.reshape(down, -1), b.reshape(across, -1)
        for j in unrolled(across):
            for turn in unrolled(down):
                i = down - 1 - turn if j % 2 else turn  # To and fro: the turn reuses A's registers.
                self.mma(sums[i // per_strip, j, i % per_strip], a_parts[i], b_parts[j])
