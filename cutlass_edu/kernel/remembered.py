"""The plans that `gemm` keeps. They live here so that a change of families can discard them."""

from typing import Any

from cutlass_edu.runtime.compiling.cache import BoundedCache

BY_ARRAYS: BoundedCache[Any] = BoundedCache(1024)
"""Prepared calls, by what PyTorch's or CuPy's arrays say of themselves in a microsecond."""

BY_VIEWS: BoundedCache[Any] = BoundedCache(1024)
"""Prepared calls, by the arrays' views. This serves every library."""

BY_ALL_BUT_ROWS: BoundedCache[Any] = BoundedCache(1024)
"""Prepared calls that would be right for an A with more rows or fewer."""

BY_KERNEL: BoundedCache[Any] = BoundedCache(1024)
"""The parts of each kernel, which the plans for many shapes share; False if they may not."""


def forget_plans() -> None:
    """Make later calls choose their kernels afresh, as after a change of tuning."""
    for cache in BY_ARRAYS, BY_VIEWS, BY_ALL_BUT_ROWS, BY_KERNEL:
        cache.clear()
