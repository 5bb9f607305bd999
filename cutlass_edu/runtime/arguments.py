"""A kernel's arguments: what they are to the compiler, and where their fields lie.

An argument is a tree of (named) tuples. Its leaves are arrays, numbers, None, Parts, tensor maps
and argument tables. Numba flattens the tree into *fields*, one kernel parameter each.
"""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.runtime.arrays import View, kernel_dtype
from cutlass_edu.runtime.gpu.driver import TENSOR_MAP_BYTES
from cutlass_edu.runtime.interop import is_array, view_of
from cutlass_edu.runtime.tensor_map import TensorMap

WORD_BYTES = 8

# Most leaves are a scheduler's counts, so each walk over an argument asks for these first.
COUNT_TYPES = {kind: np.dtype(kind) for kind in (np.int32, np.uint32)}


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
        return number_of_bits(pointers[self.slot], self.element)


def float_bits(number: float) -> int:
    """A number's bits as a float64. Unlike floats, these tell -0 from 0 when compared."""
    return int.from_bytes(struct.pack("<d", float(number)), "little")


def kernel_number(number: float, element: ElementType) -> np.generic:
    """A number as a kernel holds it. One that is too large for a float type becomes infinite."""
    with np.errstate(over="ignore"):
        return element.numpy.type(number).view(element.storage)


def number_of_bits(bits: int, element: ElementType) -> np.generic:
    """`kernel_number`, from `float_bits`."""
    return kernel_number(struct.unpack("<d", bits.to_bytes(8, "little"))[0], element)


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
    if type(argument) in COUNT_TYPES:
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
    leaves: list[Any] = []
    _flatten(members, leaves, [])
    return leaves


def _flatten(members: tuple[Any, ...], leaves: list[Any], tuples: list[Any]) -> None:
    """Append the leaves, and for each tuple its class, its length and where its leaves start."""
    tuples += type(members), len(members), len(leaves)
    for member in members:
        if type(member) in COUNT_TYPES or not isinstance(member, tuple):
            leaves.append(member)
        else:
            _flatten(member, leaves, tuples)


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
            COUNT_TYPES[type(x)] if type(x) in COUNT_TYPES else signature_of(x) for x in argument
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


_KNOWN_BY_TYPE = frozenset({*COUNT_TYPES, TensorMap, type(None)})


def outline_of(args: tuple[Any, ...]) -> tuple[list[Any], Hashable]:
    """The leaves, and a key that is equal only for arguments of one signature.

    It is several times quicker than the signature to make and to look up, since it is flat and
    knows a part by its ``id``. So whoever keeps it must keep the parts too.
    """
    leaves: list[Any] = []
    tuples: list[Any] = []
    _flatten(args, leaves, tuples)
    details = [
        id(leaf) if _is_part(leaf.__class__) else signature_of(leaf)
        for leaf in leaves
        if type(leaf) not in _KNOWN_BY_TYPE
    ]
    return leaves, (tuple(tuples), tuple(map(type, leaves)), tuple(details))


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
    """The layout of a row of arguments that has this signature."""
    return lay_out_fields(tuple(field_sizes(signature)))


@lru_cache(maxsize=256)
def lay_out_fields(sizes: tuple[int, ...]) -> RowLayout:
    """Place fields in order, each on a multiple of its own size."""
    offsets, end, widest = [], 0, WORD_BYTES
    for size in sizes:
        offsets.append(end + -end % size)
        end, widest = offsets[-1] + size, max(widest, size)
    return RowLayout(tuple(offsets), end + -end % widest)
