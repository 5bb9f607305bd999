"""One product, as the kernels want it described."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue import Tree
from cutlass_edu.runtime.arguments import map_arrays
from cutlass_edu.runtime.arrays import View
from cutlass_edu.threadblock.operands import has_column_scales

MAX_EXTENT = 2**31 - 2**12
"""The most rows, columns, depth or matrices: they are counted in 32 bits, to the end of a tile."""


@dataclass(frozen=True, eq=False)
class Problem:
    """``d = fusion(a @ b.T)`` for a batch of matrices, whose arrays hold their storage types.

    Attributes:
        a: Of shape (batch, M, K). K may be 0, and the others not.
        b: Of shape (batch, N, K).
        d: The first result: of shape (batch, M, N), with any strides. A reduction has an extent of
            1 along each axis that it reduces.
        a_type: What A's elements are.
        b_type: What B's are.
        fusion: The fitted `Tree` that turns accumulators into results.
        arguments: Its run-time values.
        promote: Whether fp8 accumulators are added into float32 every 128 of K.
        block_scales: For fp8: float32 arrays of shapes (M, K / 128) and (K / 128, N / 128), or
            (K / 128, N). Either may have a batch axis before those.
        second_b: Another array like `b`, if the tree reads two accumulators.
        more_results: The tree's results after the first.
    """

    a: View
    b: View
    d: View
    a_type: ElementType
    b_type: ElementType
    fusion: Any
    arguments: Any
    promote: bool = False
    block_scales: tuple[View, View] | None = None
    second_b: View | None = None
    more_results: tuple[View, ...] = ()

    def __post_init__(self) -> None:
        if max(self.shape) > MAX_EXTENT:
            raise ValueError(f"batch, M, N and K must be at most {MAX_EXTENT:,}, not {self.shape}")

    @cached_property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, M, N, K)."""
        batch, m, k = self.a.shape
        return batch, m, self.b.shape[1], k

    @property
    def bs(self) -> tuple[View, ...]:
        """B, or both of them."""
        return (self.b,) if self.second_b is None else (self.b, self.second_b)

    @property
    def has_column_scales(self) -> bool:
        """Whether each column of B has block scales of its own."""
        return has_column_scales(self.block_scales, self.shape[2])

    @property
    def results(self) -> tuple[View, ...]:
        """Every result."""
        return self.d, *self.more_results

    @property
    def is_simple(self) -> bool:
        """Whether it has one B, one output and no reduction."""
        return not isinstance(self.fusion, Tree) or self.fusion.is_simple

    @property
    def output_bytes(self) -> int:
        """The bytes that all its outputs take for one element of D."""
        if self.is_simple:
            return self.d.itemsize
        return sum(result.type.bytes for result in self.fusion.results if result.axes == "mn")

    def with_rows(self, m: int) -> "Problem":
        """The same with `m` rows. It must have several rows, one result and no block scales."""

        def resized(view: View) -> View:
            if view.ndim != 3 or view.shape[1] == 1:  # An input that was not spread over D.
                return view
            return view.restride((view.shape[0], m, view.shape[2]), view.strides)

        a, d, arguments = resized(self.a), resized(self.d), map_arrays(self.arguments, resized)
        return Problem(a, self.b, d, self.a_type, self.b_type, self.fusion, arguments, self.promote)

    def with_operands(self, a: View, b: View, second_b: View | None = None) -> Self:
        """The same with other arrays for A and its Bs."""
        if (a, b, second_b) == (self.a, self.b, self.second_b):
            return self
        return replace(self, a=a, b=b, second_b=second_b)
