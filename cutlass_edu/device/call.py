"""Running a call: a repeated one from its cache key alone, and any other after checking it."""

import itertools
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from cutlass_edu.device.options import Options
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.device.resizing import (
    Regrouped,
    Resized,
    each_without_rows,
    suits_any_rows,
    without_rows,
)
from cutlass_edu.epilogue import Port
from cutlass_edu.kernel.remembered import BY_ALL_BUT_ROWS, BY_ARRAYS, BY_VIEWS
from cutlass_edu.runtime.arguments import SlotNumber, float_bits
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT, View, kernel_dtype
from cutlass_edu.runtime.backend import backend_in_force, backend_setting, resolve_backend
from cutlass_edu.runtime.interop import (
    GLANCES,
    OURS,
    is_array,
    library_of,
    stream_handle,
    streams_for,
    view_of,
)
from cutlass_edu.runtime.interop.rules import (
    check_writable,
    common_device,
    needs_gradient,
    working_on,
)
from cutlass_edu.runtime.interop.transfer import Transfer
from cutlass_edu.thread.packing import unwrap_packed

_NUMBERS = frozenset({int, float, np.float32, np.float64})


def run(values: Sequence[Any], options: Options, stream: Any) -> list[Any]:
    """Compute every result of a call. This is all the work that a repeated call does."""
    try:
        key, pointers = _quick_key(values, options)
        prepared = BY_ARRAYS.get(key)
    except (KeyError, TypeError, RuntimeError):  # An array that only a `Call` can describe.
        key = prepared = None
    if prepared is None:
        lefts, like = _all_but_rows(values, key, options)
        first = BY_ALL_BUT_ROWS.get(like)
        if first and options.is_grouped:
            prepared = Regrouped(first, lefts, options)
        elif first and first.problem:
            prepared = Resized(first, lefts[0].shape, options)
        else:
            call = Call(values, options, stream)
            if key is None or not call.is_plain:
                return call.run()
            prepared = call.prepared
            if like and suits_any_rows(call.views, options):
                BY_ALL_BUT_ROWS.put(like, prepared)
        BY_ARRAYS.put(key, prepared)
    if stream is None:
        return prepared(values, options, pointers, None)
    handle = stream_handle(stream)
    with library_of(values[0]).on_stream(handle, prepared.backend.device):
        return prepared(values, options, pointers, handle)


def prepared_before(values: Sequence[Any], options: Options) -> PreparedCall | None:
    """What `run` would find for a repeated call on these arrays."""
    try:
        return BY_ARRAYS.get(_quick_key(values, options)[0])
    except (KeyError, TypeError, RuntimeError):
        return None


def _quick_key(values: Sequence[Any], options: Options) -> tuple[Hashable, list[int]]:
    key, pointers = [_options_key(options)], [0] * len(values)
    for slot, value in enumerate(values):
        if value is None or (type(value) in _NUMBERS and options.formula.is_constant(value)):
            key.append(value)
        elif type(value) not in _NUMBERS:
            pointer, description = GLANCES[type(value)](value)
            # A tensor with no memory has address 0, and must not pass for an aligned one.
            key.append((description, pointer % ALLOCATION_ALIGNMENT if pointer else None))
            pointers[slot] = pointer
        else:
            key.append(SlotNumber)
            pointers[slot] = float_bits(value)
    return tuple(key), pointers


def _all_but_rows(values: Sequence[Any], key: Any, options: Options) -> tuple[list[View], Hashable]:
    """Each product's A, and the quick key without their rows: None if it cannot do without them."""
    ports = len(options.formula.ports)
    arrays = values[::ports]
    if key is None or any(map(needs_gradient, arrays)):
        return [], None
    try:
        lefts = [view_of(a, "a") for a in arrays]
    except (TypeError, ValueError):  # A `Call` will say what is wrong.
        return [], None
    if (rest := each_without_rows(lefts) if options.is_grouped else without_rows(lefts[0])) is None:
        return [], None
    others = list(key)
    others[1::ports] = map(library_of, arrays)
    return lefts, (rest, *others, backend_in_force(options.backend))


def _options_key(options: Options) -> Hashable:
    # As keys, True and 1.0 equal 1. But they are not valid values of split_k.
    return options.formula.key(), options[1:], type(options.split_k).__name__, backend_setting()


class Call:
    """A call whose arguments have been checked in full. Making one writes nothing.

    Attributes:
        prepared: What it has in common with other calls on arrays like these.
        views: Its arrays, by slot.
        is_plain: Whether its arrays are of one library and are used as they are.
    """

    def __init__(self, values: Sequence[Any], options: Options, stream: Any) -> None:
        options.check()
        self._given, self._options = values, options
        ports, operands = options.formula.ports, 1 + options.formula.products
        values, packed = unwrap_packed(values, [port.name for port in ports])
        arrays = [value for value in values if value is not None and is_array(value)]
        self._library = library_of(values[0])
        self._stream, self._other_streams = streams_for(arrays, stream)

        self._values: list[Any] = [
            None if x is None and slot % len(ports) >= operands else self._convert(x, port, slot)
            for slot, (x, port) in enumerate(zip(values, itertools.cycle(ports)))
        ]
        self.views = {slot: x for slot, x in enumerate(self._values) if isinstance(x, View)}
        device = common_device(self.views, options.name)
        backend = resolve_backend(options.backend, device)

        self._transfer = None
        if backend.device != device or not all(view.dtype.isnative for view in self.views.values()):
            self._transfer = Transfer(self.views, backend.device, self._stream)
        seen = self._transfer.stand_ins if self._transfer else self.views
        library = OURS if self._transfer else self._library
        placed = [seen.get(slot, value) for slot, value in enumerate(self._values)]
        for slot, matrix in packed.items():
            placed[slot] = matrix(placed[slot])
        key = _options_key(options), backend, library, *map(_description, placed)
        prepare = getattr(options.formula, "prepared_call", PreparedCall)  # As offsets have.
        self.prepared: PreparedCall = _recall(key) or BY_VIEWS.put(
            key, prepare(placed, options, backend, library)
        )
        self.is_plain = (
            not self._transfer
            and len(arrays) == len(self.views)
            and all(library_of(array) is library for array in arrays)
        )

    def _convert(self, value: Any, port: Port, slot: int) -> Any:
        """Turn an argument into a view or a Python number."""
        options, name = self._options, self._options.name(slot)
        if needs_gradient(value):
            raise ValueError(
                f"{name} requires gradients, which gemm does not record. Use matmul or linear "
                f"from cutlass_edu.torch, or pass {name}.detach()"
            )
        if port.name == "b" and isinstance(value, tuple):
            raise TypeError("a pair of Bs needs an epilogue from cutlass_edu.epilogue.custom")
        if is_array(value) or not port.takes_number:
            view = view_of(value, name, self._stream)
            if port.is_result:
                check_writable(view, name)
            if not port.takes_number or view.device is not None or view.ndim:
                return view
            value = view.numpy()[()]
        number = _number(value, name)
        return number if options.formula.is_constant(number) else SlotNumber(number, slot)

    @property
    def overlaps(self) -> bool:
        """Whether a result shares memory with another argument."""
        return not self._transfer and self.prepared.overlaps(self._pointers(self.views))

    def _pointers(self, views: dict[int, View]) -> list[int]:
        """Each slot's address, or its number's bits."""
        pointers = [float_bits(x) if isinstance(x, SlotNumber) else 0 for x in self._values]
        return [views[slot].pointer if slot in views else x for slot, x in enumerate(pointers)]

    def run(self) -> list[Any]:
        """Compute the results, as arrays of the first operand's library."""
        with working_on(self.views, self._library, self._stream, self._other_streams):
            results = self._compute()
        outs = [self._given[slot] for slot in self.prepared.result_slots]
        for out in outs:
            library_of(out).note_write(out)
        return [
            self._library.deliver(result, self._given[0]) if out is None else out
            for result, out in zip(results, outs, strict=True)
        ]

    def _compute(self) -> list[Any]:
        prepared, options = self.prepared, self._options
        if self._transfer is None:
            return prepared(self._given, options, self._pointers(self.views), self._stream)
        if prepared.backend.is_simulated:
            prepared.check_size()
        copies = self._transfer.copy_in(skip=prepared.result_slots)
        placed = [copies.get(slot) for slot in range(len(self._given))]
        computed = prepared(placed, options, self._pointers(copies), self._stream)
        return [
            self._transfer.copy_out(array, self.views.get(slot), self._library)
            for slot, array in zip(prepared.result_slots, computed, strict=True)
        ]


def _recall(key: Hashable) -> PreparedCall | None:
    try:
        return BY_VIEWS.get(key)
    except TypeError:  # An option that is a list, say. Preparing the call will name it.
        return None


def _description(value: Any) -> Hashable:
    if isinstance(value, View):
        return value.dtype, value.shape, value.strides, value.pointer % ALLOCATION_ALIGNMENT
    return SlotNumber if isinstance(value, SlotNumber) else value


def _number(value: Any, name: str) -> int | float:
    if isinstance(value, (int, numbers.Integral)):  # The first is quicker to ask about.
        return int(value)
    is_narrow_float = isinstance(value, np.generic) and kernel_dtype(value.dtype) != value.dtype
    if isinstance(value, numbers.Real) or is_narrow_float:
        return float(value)
    raise TypeError(f"{name} must be a real number or an array, not {value!r}")
