"""Ports: the arrays and numbers that an epilogue reads or writes, and the rules for each."""

import math
from typing import Any, NamedTuple

from cutlass_edu.dtypes import ELEMENT_TYPES, F32, ElementType
from cutlass_edu.runtime.arrays import Shape, View
from cutlass_edu.threadblock.operands import block_scale_shapes


class Geometry(NamedTuple):
    """The shape of one product.

    Attributes:
        batch: Its batch axes.
        m: The rows of D.
        n: The columns of D.
        k: The depth.
        matrix_axes: "mn", without the letter of an operand that was given as a vector.
    """

    batch: Shape
    m: int
    n: int
    k: int
    matrix_axes: str = "mn"

    @property
    def full_shape(self) -> Shape:
        """(..., M, N)."""
        return (*self.batch, self.m, self.n)

    def shape(self, axes: str = "mn") -> Shape:
        """The shape, as the caller sees it, of a result that keeps these axes of D."""
        return (*self.batch, *(getattr(self, axis) for axis in axes if axis in self.matrix_axes))

    def as_matrices(self, array: View, axes: str = "mn") -> View:
        """Give an array of `shape` two matrix axes. One that it lacks gets an extent of 1."""
        if axes == self.matrix_axes == "mn":
            return array.restride(array.shape, array.strides)
        is_present = [axis in axes and axis in self.matrix_axes for axis in "mn"]
        return array[(..., *(slice(None) if present else None for present in is_present))]


class Port(NamedTuple):
    """One argument of an epilogue. `gemm` checks it, moves it and hands it over by this alone.

    Attributes:
        name: What the caller and the messages call it.
        axes: The axes of D along which it varies. An input of "mn" broadcasts to D by NumPy's
            rules, one of "m" or "n" has a value for each row or column, and one of "" has a single
            value. Those reach the epilogue as views of shape (batch, M, N). An input of None has
            any shape, and arrives as it is. A result has the batch axes and these.
        types: The element types that an input may have, beside D's and the accumulator's. A kernel
            sees bf16 and fp8 as raw bits, so a node reads them through a `Converter`.
        takes_number: Whether a host number will do in place of an array.
        is_result: Whether the kernel writes it.
        may_be_result: Whether each element of it is read only to compute the same element of D,
            so that a result may be written over it.
    """

    name: str
    axes: str | None = "mn"
    types: tuple[ElementType, ...] = ELEMENT_TYPES
    takes_number: bool = False
    is_result: bool = False
    may_be_result: bool = False

    def check_type(self, array: View, own_types: tuple[ElementType, ...]) -> None:
        """Refuse an input whose type is neither one of `types` nor one of these."""
        allowed = dict.fromkeys(kind.numpy for kind in (*own_types, *self.types))
        if array.dtype not in allowed:
            choices = " or ".join(dtype.name for dtype in allowed)
            raise TypeError(f"{self.name} has type {array.dtype}; cast it to {choices}")

    def spread(self, array: View, geometry: Geometry) -> View:
        """Repeat an input over (..., M, N), or say why its shape does not fit."""
        if self.axes is None:
            return array
        if self.axes == "mn":
            try:
                return geometry.as_matrices(array.broadcast_to(geometry.shape()))
            except ValueError:
                raise ValueError(
                    f"{self.name} has shape {array.shape}, which does not broadcast to the "
                    f"result's, {geometry.shape()}"
                ) from None
        if array.size == 1 and self.takes_number:
            return array.restride((), ()).broadcast_to(geometry.full_shape)
        if not self.axes:
            raise ValueError(f"{self.name} must be one number, not an array of {array.shape}")
        if (line := self._line(array, geometry)) is None:
            raise ValueError(self._why_no_line(array, geometry))
        return line.broadcast_to(geometry.full_shape)

    def is_block_scale(self, array: Any, geometry: Geometry, element: ElementType) -> bool:
        """Whether it is an fp8 operand's scale for each 128 of K, which the mainloop applies."""
        if self not in SCALES or not isinstance(array, View) or not element.is_fp8:
            return False
        is_simpler = array.size == 1 or self._line(array, geometry) is not None
        return array.shape[-2:] in self._block_shapes(geometry) and not is_simpler

    def spread_blocks(self, array: View, geometry: Geometry) -> View:
        """Give block scales every batch axis, if they have any, or say why theirs do not fit."""
        if array.ndim == 2:
            return array
        try:
            return array.broadcast_to((*geometry.batch, *array.shape[-2:]))
        except ValueError:
            raise ValueError(
                f"{self.name} has shape {array.shape}, whose batch axes do not broadcast to the "
                f"result's, {geometry.batch}"
            ) from None

    def _line(self, array: View, geometry: Geometry) -> View | None:
        shape = (geometry.m, 1) if self.axes == "m" else (1, geometry.n)
        if array.ndim == 1:
            array = array[:, None] if self.axes == "m" else array[None]
        if array.shape[-2:] != shape or array.size != math.prod(shape):
            return None
        return array.restride(shape, array.strides[-2:])

    def _block_shapes(self, geometry: Geometry) -> list[Shape]:
        of_a, of_b = block_scale_shapes(geometry.m, geometry.n, geometry.k)
        return [of_a] if self.axes == "m" else [of_b, (of_b[0], geometry.n)]

    def _why_no_line(self, array: View, geometry: Geometry) -> str:
        line, count = ("row", geometry.m) if self.axes == "m" else ("column", geometry.n)
        wanted = f"have one value per {line}, shape ({count},)"
        if self not in SCALES:
            return f"{self.name} must {wanted}, not {array.shape}"
        return (
            f"{self.name} has shape {array.shape}; it must be a scalar, or {wanted}; or, for fp8 "
            f"only, one per block, {' or '.join(map(str, self._block_shapes(geometry)))}"
        )


SCALES = Port("scale_a", "m", (F32,), True), Port("scale_b", "n", (F32,), True)
"""The factors of A and of B, which every epilogue takes."""
