"""A layout: a shape, a stride, and the function from coordinates to offsets that they define."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from cutlass_edu.layout.nested import Nested, as_nested, congruent, flatten, unflatten


class IndexFunction:
    """What layouts and swizzles share: device code can call them."""

    @property
    def _numba_type_(self) -> Any:
        # Numba asks for this when it meets the object in a kernel; only then is it imported.
        from cutlass_edu.runtime.lowering.layouts import layout_type

        return layout_type(self)


@dataclass(frozen=True, init=False, repr=False)
class Layout(IndexFunction):
    """A function from coordinates to offsets: multiply by the strides, and add.

    Each entry of the shape is a *mode*. A mode may itself be a tuple of modes, which is how one
    layout describes tiles within tiles.

    Args:
        shape: How many steps each mode has: a positive integer, or nested tuples of them.
        stride: How far each step moves, nested like `shape`. Left out, the layout is compact
            and column-major: the leftmost mode moves fastest.

    Example:
        >>> row_major = Layout((4, 8), (8, 1))
        >>> row_major(2, 3)
        19
        >>> [row_major(index) for index in range(6)]  # an index walks down the columns
        [0, 8, 16, 24, 1, 9]
        >>> print(Layout((4, (2, 3))))
        (4,(2,3)):(1,(4,8))
    """

    shape: Nested
    stride: Nested

    def __init__(self, shape: Nested, stride: "Nested | None" = None) -> None:
        shape = as_nested(shape, "shape")
        if min(flatten(shape)) < 1:
            raise ValueError(f"every entry of a shape must be positive, but the shape is {shape}")
        if stride is None:
            stride = unflatten(accumulate(flatten(shape), operator.mul, initial=1), shape)
        stride = as_nested(stride, "stride")
        if not congruent(shape, stride):
            raise ValueError(f"stride {stride} is not nested like shape {shape}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @cached_property
    def modes(self) -> tuple["Layout", ...]:
        """The outermost modes, each as a layout of its own."""
        if isinstance(self.shape, int) or isinstance(self.stride, int):
            return (self,)
        return tuple(map(Layout, self.shape, self.stride))

    @cached_property
    def flat_modes(self) -> tuple[tuple[int, int], ...]:
        """The ``(extent, stride)`` of every innermost mode, left to right."""
        return tuple(zip(flatten(self.shape), flatten(self.stride), strict=True))

    @cached_property
    def size(self) -> int:
        """The number of coordinates."""
        return math.prod(flatten(self.shape))

    @cached_property
    def cosize(self) -> int:
        """The length of memory that the offsets span, gaps included."""
        return 1 + sum((extent - 1) * abs(stride) for extent, stride in self.flat_modes)

    def __call__(self, *coordinate: Any) -> Any:
        """Find the offset of ``layout(index)``, ``layout(i, j)`` or ``layout((i, j))``.

        An integer may stand for a whole nested mode, and an index past the size runs on along
        the last mode. NumPy integer arrays are mapped element by element.
        """
        return self._offset(coordinate[0] if len(coordinate) == 1 else coordinate)

    @cached_property
    def _leading_modes(self) -> tuple[tuple[int, int], ...]:
        return self.flat_modes[:-1]

    def _offset(self, where: Any) -> Any:
        offset = 0
        if not isinstance(where, tuple):
            # Split the index into digits, as an odometer would, the leftmost mode fastest.
            for extent, stride in self._leading_modes:
                offset = offset + where % extent * stride
                where = where // extent
            return offset + where * self.flat_modes[-1][1]
        if len(where) != len(self.modes):
            raise ValueError(f"coordinate {where} does not have one entry per mode of {self}")
        for position, mode in enumerate(self.modes):
            offset = offset + mode._offset(where[position])
        return offset

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"

    def __str__(self) -> str:
        """CuTe's notation, ``shape:stride``."""
        return f"{self.shape}:{self.stride}".replace(" ", "").replace(",)", ")")
