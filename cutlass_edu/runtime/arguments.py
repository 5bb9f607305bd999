"""A kernel's arguments: what they are to the compiler, and their bytes at a launch.

An argument is a tree of (named) tuples. Its leaves are arrays, numbers, None, Parts, tensor maps
and argument tables. Numba flattens the tree into *fields*, one kernel parameter each.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.runtime.arrays import View, host_buffer, kernel_dtype
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.gpu.driver import TENSOR_MAP_BYTES
from cutlass_edu.runtime.gpu.encoding import address_replacer, encode_tensor_map
from cutlass_edu.runtime.interop import is_array, view_of
from cutlass_edu.runtime.tensor_map import TensorMap

WORD_BYTES = 8

# Most leaves are a scheduler's counts, so each walk over an argument asks for these first.
_COUNT_TYPES = {kind: np.dtype(kind) for kind in (np.int32, np.uint32)}


@dataclass(frozen=True, eq=False)
class ArgumentTable:
    """Rows of arguments in device memory; a kernel reads ``table[i]`` and ``len(table)``.

    Attributes:
        rows: One or more named tuples whose members have the same types from row to row.
        memory: `nbytes` of device memory to hold them; by default the launch allocates it.
    """

    rows: Sequence[Any]
    memory: View | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(self.rows))
        if not self.rows:
            raise ValueError("an argument table needs at least one row")

    @property
    def nbytes(self) -> int:
        """The device memory that it needs."""
        return len(self.rows) * lay_out(signature_of(self.rows[0])).size


class Slot(NamedTuple):
    """As the owner of a `View`, marks memory that may be somewhere else at the next launch."""

    number: int
    pointer: int


class SlotNumber(float):
    """A host number that may have another value at the next launch, as a `Slot`'s memory may."""

    slot: int

    def __new__(cls, value: float, slot: int) -> "SlotNumber":
        """Mark a value as that of a slot."""
        number = super().__new__(cls, value)
        number.slot = slot
        return number


@dataclass(frozen=True)
class Blank:
    """A kernel argument that each launch fills in: a slot's number, as this element type.

    In a list of the slots' pointers, a number's slot holds its `float_bits`.
    """

    slot: int
    element: ElementType

    def value(self, pointers: Sequence[int]) -> np.generic:
        """The argument for one launch."""
        return _number_of_bits(pointers[self.slot], self.element)


def float_bits(number: float) -> int:
    """A number's bits as a float64. Unlike floats, these tell -0 from 0 when compared."""
    return int.from_bytes(struct.pack("<d", number), "little")


def kernel_number(number: float, element: ElementType) -> np.generic:
    """A number as a kernel holds it. One that is too large for a float type becomes infinite."""
    with np.errstate(over="ignore"):
        return element.numpy.type(number).view(element.storage)


def _number_of_bits(bits: int, element: ElementType) -> np.generic:
    return kernel_number(struct.unpack("<d", bits.to_bytes(8, "little"))[0], element)


@lru_cache(maxsize=256)
def _word_of_bits(bits: int, element: ElementType) -> int:
    return int.from_bytes(_number_of_bits(bits, element).tobytes(), "little")


def fill_blanks(argument: Any, pointers: Sequence[int]) -> Any:
    """Rebuild an argument with a number in place of every `Blank`."""
    if isinstance(argument, tuple):
        return rebuild(argument, [fill_blanks(member, pointers) for member in argument])
    if isinstance(argument, ArgumentTable):
        return replace(argument, rows=fill_blanks(argument.rows, pointers))
    return argument.value(pointers) if isinstance(argument, Blank) else argument


def rebuild(like: tuple[Any, ...], members: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of other members, with the same names if it has names."""
    return getattr(type(like), "_make", tuple)(members)


def map_arrays(argument: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild an argument with `change` applied to every array in it."""
    if type(argument) in _COUNT_TYPES:
        return argument
    if isinstance(argument, tuple):
        return rebuild(argument, [map_arrays(member, change) for member in argument])
    if isinstance(argument, TensorMap):
        array = change(argument.array)
        return argument if array is argument.array else replace(argument, array=array)
    if isinstance(argument, ArgumentTable):
        return ArgumentTable(*map_arrays((argument.rows, argument.memory), change))
    return change(argument) if is_array(argument) else argument


def place_tables(argument: Any, allocate: Callable[[int], View]) -> Any:
    """Rebuild an argument so that every table in it has memory."""
    if isinstance(argument, tuple):
        return rebuild(argument, [place_tables(member, allocate) for member in argument])
    if isinstance(argument, ArgumentTable) and argument.memory is None:
        return replace(argument, memory=allocate(argument.nbytes))
    return argument


def leaves_of(members: tuple[Any, ...]) -> list[Any]:
    """All that is in a tuple and in the tuples within it, in order."""
    leaves = []
    for member in members:
        if isinstance(member, tuple):
            leaves += leaves_of(member)
        else:
            leaves.append(member)
    return leaves


def arrays_in(argument: Any) -> list[Any]:
    """Every array in an argument, in order."""
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    map_arrays(argument, note)
    return found


def with_views(argument: Any, stream: int = 0) -> Any:
    """Replace other libraries' arrays with views, typed as Numba would type the arrays."""

    def look_at(array: Any) -> View:
        if isinstance(array, View):
            return array
        return view_of(array, "a kernel argument", stream).specialized()

    return map_arrays(argument, look_at)


# Signatures are plain data, so that finding a kernel in the cache needs nothing of Numba's.


@dataclass(frozen=True)
class ArraySignature:
    """What the compiler knows of an array."""

    dtype: np.dtype
    ndim: int
    layout: str
    readonly: bool


class TupleSignature(NamedTuple):
    """A tuple's class, which holds the names of a named one, and its members' signatures."""

    cls: type
    members: tuple[Any, ...]


@dataclass(frozen=True)
class TableSignature:
    """The signature of every row of an `ArgumentTable`."""

    row: Any


@lru_cache(maxsize=1024)
def _is_part(kind: type) -> bool:
    """Whether its values are known to the compiler. Numba's own arrays have a Numba type too."""
    return hasattr(kind, "_numba_type_") and not hasattr(kind, "__cuda_array_interface__")


def signature_of(argument: Any) -> Any:
    """What a compiled kernel depends on. A number gives its dtype; a Part or None, itself."""
    if isinstance(argument, tuple):
        members = [
            _COUNT_TYPES[type(x)] if type(x) in _COUNT_TYPES else signature_of(x) for x in argument
        ]
        return TupleSignature(type(argument), tuple(members))
    if argument is None or _is_part(argument.__class__):
        return argument
    if isinstance(argument, View):
        if not argument.dtype.isnative:
            raise TypeError(f"a kernel cannot read the byte-swapped type {argument.dtype}")
        dtype = kernel_dtype(argument.dtype)
        return ArraySignature(dtype, argument.ndim, argument.layout, argument.readonly)
    if isinstance(argument, TensorMap):
        return TensorMap
    if isinstance(argument, Blank):
        return argument.element.storage
    if isinstance(argument, ArgumentTable):
        first, *others = map(signature_of, argument.rows)
        for number, other in enumerate(others, start=1):
            if other != first:
                raise TypeError(f"row {number} of a table is {other}, but row 0 is {first}")
        return TableSignature(first)
    if isinstance(argument, int | float | complex | np.generic):
        dtype = kernel_dtype(np.asarray(argument).dtype)
        if dtype.kind in "biufc":
            return dtype
    elif is_array(argument):
        return signature_of(with_views(argument))
    raise TypeError(
        "a kernel takes arrays, numbers, None, Parts, tensor maps and tuples of those, "
        f"not the {type(argument).__name__} {argument!r}"
    )


def field_sizes(signature: Any) -> Iterator[int]:
    """The bytes that we set aside for each field: a word, or a whole tensor map."""
    if isinstance(signature, TupleSignature):
        for member in signature.members:
            yield from field_sizes(member)
    elif isinstance(signature, ArraySignature):
        yield from [WORD_BYTES] * (5 + 2 * signature.ndim)
    elif isinstance(signature, TableSignature):
        yield from [WORD_BYTES] * 2
    elif isinstance(signature, np.dtype):
        yield from [WORD_BYTES] * (2 if signature.kind == "c" else 1)
    elif signature is TensorMap:
        yield TENSOR_MAP_BYTES
    elif signature is None:
        yield WORD_BYTES


class RowLayout(NamedTuple):
    """Where each field of one row of arguments lies, and how long the row is."""

    offsets: tuple[int, ...]
    size: int


def lay_out(signature: Any) -> RowLayout:
    """Place the fields in order, each on a multiple of its own size."""
    return _lay_out(tuple(field_sizes(signature)))


@lru_cache(maxsize=256)
def _lay_out(sizes: tuple[int, ...]) -> RowLayout:
    offsets, end, widest = [], 0, WORD_BYTES
    for size in sizes:
        offsets.append(end + -end % size)
        end, widest = offsets[-1] + size, max(widest, size)
    return RowLayout(tuple(offsets), end + -end % widest)


def _fields(leaves: Iterable[Any]) -> list[Any]:
    """Each field's value: an integer's bits, a View for its address, a TensorMap or a Blank."""
    fields: list[Any] = []
    for leaf in leaves:
        if type(leaf) in _COUNT_TYPES:
            fields.append(int(leaf) % 2**32)
        elif leaf is None:
            fields.append(0)
        elif isinstance(leaf, (TensorMap, Blank)):
            fields.append(leaf)
        elif isinstance(leaf, View):  # Numba's array; the two zeros are for CPU arrays' owners.
            fields += 0, 0, leaf.size, leaf.itemsize, leaf, *leaf.shape, *leaf.strides
        elif isinstance(leaf, ArgumentTable):
            fields += leaf.memory, len(leaf.rows)
        elif isinstance(leaf, (complex, np.complexfloating)):
            fields += _fields((leaf.real, leaf.imag))
        elif isinstance(leaf, (int, float, np.generic)):
            fields.append(int.from_bytes(np.asarray(leaf).tobytes(), "little"))
    return fields  # A part has none.


class PackedRows:
    """Rows of arguments as bytes on the host: a launch's parameters, or a table's contents.

    Args:
        rows: Tuples of one signature.
        pointers: Where each slot is, if not where its views say.

    Attributes:
        views: Every array whose address is in them.
    """

    def __init__(self, rows: Sequence[Any], pointers: Sequence[int] | None = None) -> None:
        fields = [_fields(leaves_of((row,))) for row in rows]
        sizes = [TENSOR_MAP_BYTES if isinstance(x, TensorMap) else WORD_BYTES for x in fields[0]]
        self.layout = layout = _lay_out(tuple(sizes))
        self.memory = host_buffer(max(len(rows) * layout.size, WORD_BYTES))
        self.views: list[View] = []
        self._words = words = self.memory.owner.data.cast("Q")
        self._movable_words: list[tuple[int, int, int]] = []
        self._movable_maps: list[tuple[Any, int, int]] = []
        self._blanks: list[tuple[int, int, ElementType]] = []
        for number, row in enumerate(fields):
            for offset, field in zip(layout.offsets, row, strict=True):
                word = (number * layout.size + offset) // WORD_BYTES
                if type(field) is int:
                    words[word] = field % 2**64
                else:
                    self._write(word, field, pointers)
        if pointers is not None:
            self.move(pointers, before=pointers)

    def _write(self, word: int, field: Any, pointers: Sequence[int] | None) -> None:
        if isinstance(field, TensorMap):
            address, view = self.memory.pointer + word * WORD_BYTES, field.array
            self.views.append(view)
            if isinstance(slot := view.owner, Slot):
                point_at = address_replacer(address)
                self._movable_maps.append((point_at, slot.number, view.pointer - slot.pointer))
                if pointers is not None:
                    moved = pointers[slot.number] - slot.pointer
                    view = view.restride(view.shape, view.strides, moved)
            encode_tensor_map(address, view, field.box, field.swizzle, field.rounds_to_tf32)
        elif isinstance(field, View):
            self.views.append(field)
            self._words[word] = field.pointer
            if isinstance(slot := field.owner, Slot):
                self._movable_words.append((word, slot.number, field.pointer - slot.pointer))
        elif isinstance(field, Blank):
            self._blanks.append((word, field.slot, field.element))
        else:
            self._words[word] = int(field) % 2**64

    def move(self, pointers: Sequence[int], before: Sequence[int] | None) -> None:
        """Point every array in slot i at `pointers[i]`, and fill in the blanks."""
        words = self._words
        for word, slot, offset in self._movable_words:
            words[word] = pointers[slot] + offset
        for word, slot, element in self._blanks:
            words[word] = _word_of_bits(pointers[slot], element)
        for point_at, slot, offset in self._movable_maps:
            if before is None or pointers[slot] != before[slot]:
                if status := point_at(pointers[slot] + offset):
                    driver.fail(status)

    def vary(self, field: int, slot: int) -> None:
        """Let `move` also write the bits in `pointers[slot]` to a number's field."""
        self._movable_words.append((self.layout.offsets[field] // WORD_BYTES, slot, 0))
