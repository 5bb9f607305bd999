"""Bridges between versions of the packages that we stand on."""

import numpy as np


def bridge_numpy() -> None:
    """Give back ``np.row_stack``, which NumPy 2.5 dropped and numba-cuda still looks up."""
    if not hasattr(np, "row_stack"):
        # A new function, because Numba keys its overloads on identity and has one for vstack.
        setattr(np, "row_stack", lambda arrays: np.vstack(arrays))  # noqa: B010
