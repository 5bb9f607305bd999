"""A call that differs from an earlier one only in A's rows, as a layer's does at each new length.

The checks and the epilogue of the earlier call still hold, so planning starts at the choice of
kernel.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from cutlass_edu.device.options import Options
from cutlass_edu.device.planner import Planner
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.epilogue.formulas import Keywords
from cutlass_edu.kernel.problem import MAX_EXTENT
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT, View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.program import Program


def without_rows(a: View) -> Hashable:
    """All of A but the number of its rows. None unless it has several, evenly spaced."""
    rows = a.merge_leading(a.ndim - 1) if a.ndim > 1 and a.size else None
    if rows is None or not 1 < rows.shape[0] <= MAX_EXTENT:
        return None
    return a.dtype, a.device, rows.shape[1], rows.strides, a.pointer % ALLOCATION_ALIGNMENT


def suits_any_rows(views: dict[int, View], options: Options) -> bool:
    """Whether a checked call, with these arrays by slot, would be right with any number of rows."""
    formula = options.formula
    # A user's function may change, and a user's node may bind anything that it finds in a shape.
    if options.is_grouped or not (isinstance(formula, Keywords) and formula.is_fixed()):
        return False
    inputs = [(formula.ports[slot], view) for slot, view in views.items() if slot > 1]
    return views[1].ndim == 2 and all(
        view.ndim < 2 and (port.axes != "m" or view.size == 1) for port, view in inputs
    )


class Resized(PreparedCall):
    """A call like `first`, which has a `problem`, but whose A has another `shape`."""

    def __init__(self, first: PreparedCall, shape: Sequence[int], options: Options) -> None:
        assert first.problem is not None
        (self._product,), (slot,) = first.products, first.result_slots
        self._geometry = self._product.geometry._replace(batch=tuple(shape[:-2]), m=shape[-2])
        self._resized = first.problem.with_rows(math.prod(shape[:-1]))
        self.backend, self._library, self._slots = first.backend, first._library, first._slots
        result = self._geometry.full_shape, self._product.result_types[0].numpy
        self._allocators = {slot: self._library.results(*result, self.backend.device)}
        self._spans = None
        self._begin(options)

    def _plan(self, overlapping: bool, options: Options, backend: Backend) -> Planner:
        return Planner((), (), options, Program(backend, self._slots), False, [self._resized])

    def _multiply_adds(self) -> int:
        return replace(self._product, geometry=self._geometry).multiply_adds
