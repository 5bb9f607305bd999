"""Honest GPU timing, with cuBLAS as the yardstick.

A GPU's speed drifts with its temperature, its power draw and even the values that it multiplies,
so a time means little alone. `race` times several contenders in one process, in turns, and the
ratio of their times is the figure to trust::

    import cutlass_edu as ce

    ours = lambda a, b, d: ce.gemm(a, b, out=d)  # It needs a GPU, and PyTorch or CuPy.
    times = ce.timing.race_cublas({"ours": ours}, (4096, 4096, 4096), "f16")
    print(times["cuBLAS"].seconds / times["ours"].seconds)
"""

from cutlass_edu.timing.peers import cublas, cublas_library
from cutlass_edu.timing.racing import Timing, exclusive, race
from cutlass_edu.timing.yardstick import (
    gemm_operands,
    machine,
    race_cublas,
    with_numba_arrays,
)

__all__ = [
    "Timing",
    "cublas",
    "cublas_library",
    "exclusive",
    "gemm_operands",
    "machine",
    "race",
    "race_cublas",
    "with_numba_arrays",
]
