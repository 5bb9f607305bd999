"""Estimating the time of a function that launches kernels, where no GPU can time it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cutlass_edu import sim
from cutlass_edu.dtypes import element_type
from cutlass_edu.runtime import Launch, resolve_backend
from cutlass_edu.runtime.arguments import Slot, map_arrays
from cutlass_edu.runtime.arrays import View, host_buffer
from cutlass_edu.runtime.backend import by_default
from cutlass_edu.runtime.launcher import _as_numpy
from cutlass_edu.timing.exact import Shape
from cutlass_edu.timing.yardstick import Order, result_type


def launches_of(function: Callable[..., object], *args: Any) -> list[Launch]:
    """The launches that a function makes on a simulated H100. None of them is run."""
    found: list[Launch] = []

    def keep(launch: Launch, backend: Any) -> None:
        found.append(replace(launch, args=map_arrays(launch.args, _lasting)))

    simulate, most = Launch.simulate, sim.limits.multiply_adds
    sim.limits.multiply_adds = sys.maxsize
    Launch.simulate = keep  # type: ignore[method-assign, assignment]
    try:
        with by_default(resolve_backend("sim:sm_90")):
            function(*args)
    finally:
        Launch.simulate, sim.limits.multiply_adds = simulate, most  # type: ignore[method-assign]
    return found


def _lasting(array: Any) -> Any:
    """A copy of an array that only a call keeps alive, such as its workspace."""
    if not (isinstance(array, View) and isinstance(array.owner, Slot)):
        return array
    low, high = array.span
    memory = host_buffer(high - low)
    copy = replace(array, pointer=memory.pointer + array.pointer - low, owner=memory)
    memory.numpy()[:] = View.dense(low, (high - low,), np.uint8, None).numpy()
    return copy


def estimate_launch(launch: Launch, compile: bool = True) -> sim.Estimate:
    """`sim.estimate`, for a launch that has been described already."""
    return sim.estimate(
        launch.kernel, launch.grid, launch.block, *map_arrays(launch.args, _as_numpy),
        shared_bytes=launch.shared_bytes, cluster=launch.cluster,
        blocks_per_sm=launch.blocks_per_sm, compile=compile,
    )  # fmt: skip


def blank_operands(
    shape: Shape, dtype: Any, out_dtype: Any = None, a_order: Order = "row", b_order: Order = "row"
) -> tuple[np.ndarray, ...]:
    """A GEMM's A, B and D as zeros, which take no memory until they are touched."""
    (m, n, k), element = shape, element_type(dtype)

    def matrix(rows: int, columns: int, order: Order) -> np.ndarray:
        return np.zeros((rows, columns), element.numpy, "C" if order == "row" else "F")

    d = np.zeros((m, n), result_type(element, out_dtype).numpy)
    return matrix(m, k, a_order), matrix(k, n, b_order), d


def estimate_call(function: Callable[..., object], *args: Any) -> tuple[float, sim.Estimate]:
    """The estimated seconds of all that a function launches, and its slowest launch's estimate."""
    if not (parts := [estimate_launch(each) for each in launches_of(function, *args)]):
        raise ValueError(f"{function!r} launches no kernel")
    return sum(part.seconds for part in parts), max(parts, key=lambda part: part.seconds)
