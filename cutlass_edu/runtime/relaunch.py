"""Starting a launch that is like an earlier one, by filling in its addresses and numbers."""

import itertools
import struct
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.runtime.arguments import Slot, field_sizes, leaves_of, map_arrays, signature_of
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.compiling.watch import current_fingerprint
from cutlass_edu.runtime.interop import GLANCES, library_of
from cutlass_edu.runtime.tensor_map import TensorMap

_NUMBERS = (int, float, np.generic)
_as_double, _as_word = struct.Struct("d").pack, struct.Struct("Q").unpack


class UnrepeatableError(Exception):
    """An argument is of a kind whose launch cannot be started again with other values."""


class Split(NamedTuple):
    """A launch's arguments, divided into what its packing depends on and what may change.

    Attributes:
        key: Equal for two launches that differ only in addresses and in the values of numbers.
        addresses: Of each array, in order.
        numbers: The bits of each number, in order.
    """

    key: Hashable
    addresses: list[int]
    numbers: list[int]


def split(kernel: Any, args: tuple[Any, ...]) -> Split:
    """Divide the arguments. This is most of what a repeated launch costs the host.

    Raises:
        UnrepeatableError: For a table, or an array whose library cannot describe it quickly.
    """
    key: list[Hashable] = []
    addresses: list[int] = []
    numbers: list[int] = []
    _divide(args, key, addresses, numbers)
    return Split((current_fingerprint(kernel), *key), addresses, numbers)


def _divide(args: Sequence[Any], key: list[Any], addresses: list[int], numbers: list[int]) -> None:
    for value in args:
        kind = type(value)
        if glance := GLANCES.get(kind):
            address, description = glance(value)
            addresses.append(address)
            key.append(description)
        elif kind is View:
            addresses.append(value.pointer)
            key.append(
                (
                    value.dtype,
                    value.shape,
                    value.strides,
                    value.device,
                    value.readonly,
                    value.layout,
                )
            )
        elif kind is float:
            numbers.append(_as_word(_as_double(value))[0])
            key.append(kind)
        elif (kind is int and -(2**63) <= value < 2**63) or kind is bool:
            numbers.append(value % 2**64)
            key.append(kind)
        elif isinstance(value, np.generic) and value.dtype.kind != "c":
            numbers.append(int.from_bytes(value.tobytes(), "little"))
            key.append(kind)
        elif isinstance(value, tuple):
            key.append((kind, len(value)))
            _divide(value, key, addresses, numbers)
        elif kind is TensorMap:
            key.append((kind, value.box, value.swizzle, value.rounds_to_tf32))
            _divide((value.array,), key, addresses, numbers)
        elif value is None:
            key.append(None)
        elif located := library_of(value).locate(value):
            addresses.append(located[0])
            key.append(located[1])
        elif hasattr(kind, "_numba_type_") and not hasattr(kind, "__cuda_array_interface__"):
            key.append(current_fingerprint(value))
        else:
            raise UnrepeatableError


def in_slots(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same views, numbered in the order of `Split.addresses`. They keep no array alive."""
    slots = itertools.count()
    return map_arrays(args, lambda view: replace(view, owner=Slot(next(slots), view.pointer)))


def number_fields(args: tuple[Any, ...]) -> list[int]:
    """Which of the kernel's parameters each of `Split.numbers` is."""
    found, field = [], 0
    for leaf in leaves_of(args):
        if isinstance(leaf, _NUMBERS):
            found.append(field)
        field += len(list(field_sizes(signature_of(leaf))))
    return found
