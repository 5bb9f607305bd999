"""A call that differs from an earlier one only in A's rows, as a layer's does at each new length.

The checks and the epilogue of the earlier call still hold, so planning starts at the choice of
kernel. A list of products, as experts have at each new routing, likewise keeps its checks.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from cutlass_edu.device.options import Options
from cutlass_edu.device.planner import Planner
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.epilogue import Port
from cutlass_edu.epilogue.formulas import Keywords
from cutlass_edu.kernel.problem import MAX_EXTENT
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT, View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.program import Program, in_slot


def without_rows(a: View) -> Hashable:
    """All of A but the number of its rows. None unless it has several, evenly spaced."""
    rows = a.merge_leading(a.ndim - 1) if a.ndim > 1 and a.size else None
    if rows is None or not 1 < rows.shape[0] <= MAX_EXTENT:
        return None
    return a.dtype, a.device, rows.shape[1], rows.strides, a.pointer % ALLOCATION_ALIGNMENT


def each_without_rows(lefts: Sequence[View]) -> Hashable:
    """All that the checks ask of a list's As, but their rows. None unless each is a matrix."""
    if any(a.ndim != 2 or a.shape[0] > MAX_EXTENT for a in lefts):
        return None
    return tuple((a.dtype, a.device, a.shape[1]) for a in lefts)


def suits_any_rows(views: dict[int, View], options: Options) -> bool:
    """Whether a checked call, with these arrays by slot, would be right with any number of rows."""
    formula = options.formula
    # A user's function may change, and a user's node may bind anything that it finds in a shape.
    if not (isinstance(formula, Keywords) and formula.is_fixed()):
        return False
    arrays = [(formula.ports[slot % len(formula.ports)], view) for slot, view in views.items()]
    return all(
        view.ndim == 2 if port.name == "b" else _is_same_for_each_row(port, view)
        for port, view in arrays
        if port.name != "a"
    )


def _is_same_for_each_row(port: Port, view: View) -> bool:
    return view.ndim < 2 and (port.axes != "m" or view.size == 1)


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


class Regrouped(PreparedCall):
    """A list of products like `first`'s, but with other As, each of any number of rows."""

    def __init__(self, first: PreparedCall, lefts: Sequence[View], options: Options) -> None:
        self.backend, self._library, self._slots = first.backend, first._library, first._slots
        self.products, self._outs, self._allocators, self._spans = [], [], {}, None
        a_slots, device = range(0, self._slots, len(options.formula.ports)), self.backend.device
        for old, a, a_slot, slot in zip(
            first.products, lefts, a_slots, first.result_slots, strict=True
        ):
            self.products.append(product := old.with_a(in_slot(a, a_slot)))
            result = product.geometry.full_shape, product.result_types[0].numpy
            self._outs.append([in_slot(View.dense(0, *result, device), slot)])
            self._allocators[slot] = self._library.results(*result, device)
        self._begin(options)
