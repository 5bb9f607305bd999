"""A kernel's arguments as the bytes that the driver reads, and changing those between launches."""

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.runtime.arguments import (
    COUNT_TYPES,
    WORD_BYTES,
    ArgumentTable,
    Blank,
    RowLayout,
    Slot,
    lay_out_fields,
    number_of_bits,
)
from cutlass_edu.runtime.arrays import View, host_buffer
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.gpu.encoding import address_replacer, encode_tensor_map, is_address_first
from cutlass_edu.runtime.tensor_map import TensorMap


class PackedRows:
    """Rows of arguments as bytes on the host: a launch's parameters, or a table's contents.

    Args:
        rows: Tuples of one signature.
        pointers: Where each slot is, if not where its views say.

    Attributes:
        views: Every array whose address is in them.
    """

    def __init__(self, rows: Sequence[Any], pointers: Sequence[int] | None = None) -> None:
        fields = [_Fields(row) for row in rows]
        layout, row_format = _format(len(fields[0].numbers), fields[0].tensor_maps)
        self.layout, self.memory = layout, host_buffer(max(len(rows) * layout.size, WORD_BYTES))
        self.views: list[View] = []
        self._words = self.memory.owner.data.cast("Q")
        self._movable_words: list[tuple[int, int, int]] = []
        self._movable_maps: list[tuple[Callable[[int], int], int, int]] = []
        self._blanks: list[tuple[int, int, ElementType]] = []
        self._maps_point_at = pointers
        for number, row in enumerate(fields):
            start = number * layout.size
            row_format.pack_into(self._words, start, *row.numbers)
            for field, value in row.others.items():
                self._write((start + layout.offsets[field]) // WORD_BYTES, value, pointers)
        if pointers is not None:
            self.move(pointers)

    def _write(self, word: int, value: Any, pointers: Sequence[int] | None) -> None:
        if isinstance(value, TensorMap):
            self._write_map(word, value, pointers)
        elif isinstance(value, Blank):
            self._blanks.append((word, value.slot, value.element))
        else:
            self.views.append(value)
            self._words[word] = value.pointer
            if isinstance(slot := value.owner, Slot):
                self._movable_words.append((word, slot.number, value.pointer - slot.pointer))

    def _write_map(self, word: int, value: TensorMap, pointers: Sequence[int] | None) -> None:
        address, view = self.memory.pointer + word * WORD_BYTES, value.array
        self.views.append(view)
        slot = view.owner if isinstance(view.owner, Slot) else None
        if slot and pointers is not None:
            view = view.restride(view.shape, view.strides, pointers[slot.number] - slot.pointer)
        encode_tensor_map(address, view, value.box, value.swizzle, value.rounds_to_tf32)
        if slot is None:
            return
        offset = value.array.pointer - slot.pointer
        if is_address_first(self._words[word], view):
            self._movable_words.append((word, slot.number, offset))
        else:
            self._movable_maps.append((address_replacer(address), slot.number, offset))

    def move(self, pointers: Sequence[int]) -> None:
        """Point every array in slot i at `pointers[i]`, and fill in the blanks."""
        words = self._words
        for word, slot, offset in self._movable_words:
            words[word] = pointers[slot] + offset
        for word, slot, element in self._blanks:
            words[word] = _word_of_bits(pointers[slot], element)
        if self._movable_maps:
            self._move_maps(pointers)

    def _move_maps(self, pointers: Sequence[int]) -> None:
        """Have the driver change the tensor maps' addresses, but only those that differ."""
        before, self._maps_point_at = self._maps_point_at, None  # In case it is interrupted.
        for point_at, slot, offset in self._movable_maps:
            if before is None or pointers[slot] != before[slot]:
                if status := point_at(pointers[slot] + offset):
                    driver.fail(status)
        self._maps_point_at = pointers

    def vary(self, field: int, slot: int) -> None:
        """Let `move` also write the bits in `pointers[slot]` to a number's field."""
        self._movable_words.append((self.layout.offsets[field] // WORD_BYTES, slot, 0))


class _Fields:
    """The fields of one row.

    Attributes:
        numbers: The bits of each, or 0 for one of the `others`.
        others: By field: a View for its address, a TensorMap or a Blank.
        tensor_maps: Which fields are tensor maps.
    """

    def __init__(self, row: Iterable[Any]) -> None:
        self.numbers: list[int] = []
        self.others: dict[int, Any] = {}
        self.tensor_maps: tuple[int, ...] = ()
        self._add(row)

    def _add(self, members: Iterable[Any]) -> None:
        numbers = self.numbers
        for member in members:
            if type(member) in COUNT_TYPES:
                numbers.append(int(member) % 2**32)
            elif member is None:
                numbers.append(0)
            elif isinstance(member, TensorMap):
                self.tensor_maps += (self._add_other(member),)
            elif isinstance(member, tuple):
                self._add(member)
            elif isinstance(member, View):  # Numba's array; the zeros are for CPU arrays' owners.
                numbers += 0, 0, member.size, member.itemsize
                self._add_other(member)
                numbers += [int(x) % 2**64 for x in (*member.shape, *member.strides)]
            elif isinstance(member, Blank):
                self._add_other(member)
            elif isinstance(member, ArgumentTable):
                self._add_other(member.memory)
                numbers.append(len(member.rows))
            elif isinstance(member, (complex, np.complexfloating)):
                self._add((member.real, member.imag))
            elif isinstance(member, (int, float, np.generic)):  # What is left, a part, has none.
                numbers.append(int.from_bytes(np.asarray(member).tobytes(), "little") % 2**64)

    def _add_other(self, value: Any) -> int:
        self.others[field := len(self.numbers)] = value
        self.numbers.append(0)
        return field


@lru_cache(maxsize=256)
def _format(count: int, tensor_maps: tuple[int, ...]) -> tuple[RowLayout, struct.Struct]:
    """The layout of so many fields, and what writes the first word of each."""
    sizes = (driver.TENSOR_MAP_BYTES if i in tensor_maps else WORD_BYTES for i in range(count))
    layout = lay_out_fields(tuple(sizes))
    steps = (end - start for start, end in itertools.pairwise((*layout.offsets, layout.size)))
    return layout, struct.Struct("<" + "".join(f"Q{step - WORD_BYTES}x" for step in steps))


@lru_cache(maxsize=256)
def _word_of_bits(bits: int, element: ElementType) -> int:
    return int.from_bytes(number_of_bits(bits, element).tobytes(), "little")
