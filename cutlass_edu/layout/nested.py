"""Nested tuples of integers, of which shapes and strides are made."""

import operator
from collections.abc import Iterator
from typing import Any, TypeAlias

Nested: TypeAlias = "int | tuple[Nested, ...]"


def as_nested(value: Any, name: str) -> Nested:
    """Turn lists into tuples and NumPy integers into Python's, so that equal values hash alike."""
    if isinstance(value, tuple | list) and value:
        return tuple(as_nested(item, name) for item in value)
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"a {name} holds integers and non-empty tuples, not {value!r}") from None


def flatten(value: Nested) -> tuple[int, ...]:
    """List the integers, left to right."""
    if isinstance(value, int):
        return (value,)
    return tuple(leaf for item in value for leaf in flatten(item))


def unflatten(leaves: Iterator[int], like: Nested) -> Nested:
    """Nest `leaves` in the way that `like` is nested."""
    if isinstance(like, int):
        return next(leaves)
    return tuple(unflatten(leaves, item) for item in like)


def congruent(a: Nested, b: Nested) -> bool:
    """Tell whether the two have their brackets in the same places."""
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int)
    return len(a) == len(b) and all(map(congruent, a, b))
