"""What a case is, and the arrays that cases are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cutlass_edu as ce


class Problem(NamedTuple):
    """``start(*args, backend=...)`` launches a kernel, which leaves `expected` in ``args[0]``."""

    start: Callable[..., None]
    args: tuple[Any, ...]
    expected: Callable[[], Any]


class Case(NamedTuple):
    """A problem of any size: `size` is timed and estimated, and the simulator checks `small`."""

    name: str
    make: Callable[[Any], Problem]
    size: Any
    small: Any


def problem(
    kernel: Any, grid: Any, block: Any, *args: Any, expected: Any, **options: Any
) -> Problem:
    """A launch as ``kernel[grid, block](*args)`` would compile it."""
    start = partial(ce.launch, kernel, grid, block, blocks_per_sm=None, **options)
    return Problem(start, args, expected)


def values(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Random numbers from 0 to 1."""
    return np.random.default_rng(shape).random(shape, dtype)


def keys(count: int, limit: int) -> np.ndarray:
    """Random integers below a limit."""
    return np.random.default_rng(0).integers(0, limit, count, np.int32)


def blank(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """An array for a result."""
    return np.zeros(shape, dtype)
