"""A tile of A or B in shared memory, in the arrangement that TMA writes and wgmma reads."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_edu import arch
from cutlass_edu.arch.warpgroup_mma import WGMMA_K_BYTES, WGMMA_MOST_N
from cutlass_edu.dtypes import ElementType
from cutlass_edu.layout import Layout
from cutlass_edu.thread import Part, device_function

TILE_K_BYTES = 128
"""A tile's depth: one row of the widest swizzle."""

ATOM_ROWS = 8
"""The rows after which a swizzle's pattern repeats."""


class ExtentError(ValueError):
    """A tile's extent does not suit its operand's memory order."""


@dataclass(frozen=True)
class SharedOperand(Part):
    """A tile that is `extent` long in M or N, and 128 bytes deep in K.

    K-major, it is one box of `extent` rows. MN-major, each row runs along M or N and may be no
    wider than the swizzle, so it is several boxes side by side, each with a row for every k.

    Attributes:
        element: The type of its elements.
        extent: Its rows if it is A, its columns if it is B.
        mn_major: Whether M or N is the contiguous axis, and not K.

    Example:
        >>> from cutlass_edu.dtypes import BF16
        >>> print(SharedOperand(BF16, 128).layout, SharedOperand(BF16, 128, mn_major=True).layout)
        (128,64):(128,2) ((64,2),64):((2,8192),128)
    """

    element: ElementType
    extent: int
    mn_major: bool = False

    def __post_init__(self) -> None:
        step = (16 if self.mn_major else ATOM_ROWS) * self.pieces
        if self.extent % step:
            order = "an MN-major" if self.mn_major else "a K-major"
            raise ExtentError(f"{order} tile's extent is a multiple of {step}, not {self.extent}")

    @cached_property
    def pieces(self) -> int:
        """How many wgmmas it takes side by side, as their B: two if it is longer than 256."""
        return 1 if self.extent <= WGMMA_MOST_N else 2

    @cached_property
    def piece_extent(self) -> int:
        """The length of each of those."""
        return self.extent // self.pieces

    @cached_property
    def depth(self) -> int:
        """The elements along K."""
        return TILE_K_BYTES // self.element.bytes

    @cached_property
    def nbytes(self) -> int:
        """Its size."""
        return self.extent * TILE_K_BYTES

    @cached_property
    def swizzle(self) -> int:
        """The bytes in a row of a box, and so the swizzle's width. Each piece has whole boxes."""
        if not self.mn_major:
            return TILE_K_BYTES
        return math.gcd(self.piece_extent * self.element.bytes, 128)

    @cached_property
    def row_length(self) -> int:
        """The elements in a row of a box."""
        return self.swizzle // self.element.bytes

    @cached_property
    def layout(self) -> Layout:
        """Maps (m or n, k) to a byte offset, before the swizzle."""
        size, row = self.element.bytes, self.swizzle
        if not self.mn_major:
            return Layout((self.extent, self.depth), (row, size))
        boxes = self.extent // self.row_length
        return Layout(((self.row_length, boxes), self.depth), ((size, self.depth * row), row))

    @device_function
    def descriptor(self, address: int) -> Any:
        """Describe the tile at a `shared_address` to wgmma."""
        box_bytes = self.depth * self.swizzle
        return arch.matrix_descriptor(address, box_bytes, ATOM_ROWS * self.swizzle, self.swizzle)

    @device_function
    def advance(self, descriptor: Any, mn: int, step: int) -> Any:
        """Move a descriptor to row or column `mn`, and on by `step` instructions along K."""
        k = step * (WGMMA_K_BYTES // self.element.bytes)
        return descriptor + self.layout(mn, k) // 16  # The address is its lowest field.
