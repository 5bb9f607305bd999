"""Bridges between versions of the packages that we stand on."""

import importlib
import importlib.util

import numpy as np


def bridge_numpy() -> None:
    """Give back ``np.row_stack``, which NumPy 2.5 dropped and numba-cuda still looks up."""
    if not hasattr(np, "row_stack"):
        # A new function, because Numba keys its overloads on identity and has one for vstack.
        setattr(np, "row_stack", lambda arrays: np.vstack(arrays))  # noqa: B010


def extend_numba() -> None:
    """Teach Numba our device code, before it reads a kernel. Plain Numba can only simulate."""
    if importlib.util.find_spec("numba_cuda"):
        importlib.import_module("cutlass_edu.runtime.lowering")
