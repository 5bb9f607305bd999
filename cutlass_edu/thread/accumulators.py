"""Who holds which sum of a tile: all that an epilogue needs to know of a mainloop."""

from dataclasses import dataclass
from functools import cached_property

from cutlass_edu.dtypes import ElementType
from cutlass_edu.layout import Layout
from cutlass_edu.layout.nested import flatten, unflatten
from cutlass_edu.runtime.parts import Part

_LONGEST_RUN = 4


@dataclass(frozen=True)
class Accumulators(Part):
    """How an m x n tile of sums is spread over the registers of some threads.

    Attributes:
        m: The tile's rows.
        n: Its columns.
        layout: Maps (thread, register) to ``row + m * column``.
        element: The type of a sum.

    Example:
        >>> from cutlass_edu.dtypes import F32
        >>> sums = Accumulators(2, 8, Layout(((2, 2), 4), ((1, 8), 2)), F32)
        >>> sums.threads, sums.count, sums.run, (sums.row(3, 1), sums.column(3, 1))
        (4, 4, 4, (1, 5))
    """

    m: int
    n: int
    layout: Layout
    element: ElementType

    def __post_init__(self) -> None:
        if (
            len(self.layout.modes) != 2
            or not self.layout.size == self.layout.cosize == self.m * self.n
        ):
            raise ValueError(f"{self.layout} does not deal out a {self.m} x {self.n} tile")

    @cached_property
    def threads(self) -> int:
        """How many threads share the tile."""
        return self.layout.modes[0].size

    @cached_property
    def count(self) -> int:
        """How many sums each holds."""
        return self.layout.modes[1].size

    @cached_property
    def run(self) -> int:
        """How many consecutive registers hold consecutive columns: 1, 2 or 4."""
        extent, stride = self.layout.modes[1].flat_modes[0]
        return min(extent & -extent, _LONGEST_RUN) if stride == self.m else 1

    @cached_property
    def row(self) -> Layout:
        """Maps (thread, register) to the row."""
        return self._with_strides([stride % self.m for stride in flatten(self.layout.stride)])

    @cached_property
    def column(self) -> Layout:
        """Maps (thread, register) to the column."""
        return self._with_strides([stride // self.m for stride in flatten(self.layout.stride)])

    def _with_strides(self, strides: list[int]) -> Layout:
        return Layout(self.layout.shape, unflatten(iter(strides), self.layout.shape))
