"""The exercises of the lesson on reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda, float32

from cutlass_edu import sim
from cutlass_edu.course.exercises import build, exercise
from cutlass_edu.course.judging import (
    expect,
    expect_close,
    expect_equal,
    expect_prediction,
    unwritten,
)
from cutlass_edu.course.reviewing import Review
from cutlass_edu.ladder import model_reductions as ours
from cutlass_edu.runtime import launch

SECTOR_ELEMENTS = 16  # of FP16
TIMED_SHAPE = 16384, 4096
EPSILON = np.float32(1e-2)  # large, so that leaving it out shows


@exercise("predict")
def two_shuffles(lane_5: int, lane_30: int) -> str:
    """What two lanes hold after the first two steps of a butterfly."""

    @cuda.jit
    def two_steps(held: Any) -> None:
        value = cuda.threadIdx.x
        for distance in (1, 2):
            value += cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
        held[cuda.threadIdx.x] = value

    held = np.zeros(32, np.int32)
    sim.run(two_steps, 1, 32, held)
    for lane, answer in (5, lane_5), (30, lane_30):
        nudge = f"Lane {lane} reads lane {lane ^ 1}, and then lane {lane ^ 2}. What has that added?"
        expect_prediction(answer, held[lane], nudge, what=f"lane_{lane}")
    return "Each group of 4 neighbouring lanes now agrees on its own sum."


@build("guided")
def build_block_reduce(review: Review, block_reduce: Any) -> str:
    """A reduction over a CTA, from shuffles and shared memory."""

    @cuda.jit
    def twice(x: Any, largest: Any, total: Any) -> None:
        t, partials = cuda.threadIdx.x, cuda.shared.array(ours.WARPS, float32)
        largest[t] = block_reduce(x[t], ours.larger, partials)
        total[t] = block_reduce(x[t], ours.add, partials)

    values = np.random.default_rng(0).permutation(ours.THREADS).astype(np.float32)
    for name, x in ("positive", values + 1), ("negative", -values[::-1] - 1):
        largest, total = unwritten(ours.THREADS), unwritten(ours.THREADS)
        with review.case(f"a maximum and then a sum of {name} values"):
            report = review.run(twice, 1, ours.THREADS, x, largest, total)
            expect_equal(largest, np.full_like(x, x.max()), "the maximum", owner=_thread)
            expect_equal(total, np.full_like(x, x.sum()), "the sum", owner=_thread)
    review.at_most(
        report, "shared_store_requests", 2 * ours.WARPS,
        "Reduce within the warp first, so that each warp stores once.",
    )  # fmt: skip
    review.registers()
    return "Five shuffles and two barriers, and every thread has the answer."


def _thread(index: int) -> str:
    return f"thread {index}"


@build("partial")
def build_softmax(review: Review, kernel: Any) -> str:
    """A softmax that reads and writes each element once."""
    cases = {
        "rows of 40": _random(2, 40),
        "scores near 1000": _random(1, 1032) + 1000,
        "scores near -1000, in a row that leaves some threads without a vector": -1000
        + _random(1, 8),
        "rows of 2048": _random(2, 2048),
    }
    for description, x in cases.items():
        y, wide = unwritten(*x.shape, dtype=np.float16), x.astype(np.float64)
        powers = np.exp(wide - wide.max(axis=1, keepdims=True))
        with review.case(description, exact=False):
            report = review.run(kernel, len(x), ours.THREADS, ours.row_tile(x), x, y)
            expect(
                np.isfinite(y).all() or not report.global_store_requests,
                "Some of y is infinite or NaN. Is the exponent at most 0 for every element, and "
                "exactly 0 for the largest? And is every row written?",
            )
            expect_close(y, powers / powers.sum(axis=1, keepdims=True), "y")
    _mark_cost(review, report, x.size, x.size)
    review.race(_launcher(kernel), ours.softmax, lambda: _large_operands()[::2])
    return "Each element crosses the memory bus twice, as in a copy."


@build("blank")
def build_rms_norm(review: Review, kernel: Any) -> str:
    """RMSNorm, the same way."""
    cases = {
        "rows of 40": _random(2, 40),
        "a row of zeros": np.zeros((1, 8), np.float16),
        "values whose squares overflow FP16": 300 * _random(1, 1032),
        "rows of 2048": _random(2, 2048),
    }
    for description, x in cases.items():
        y, wide = unwritten(*x.shape, dtype=np.float16), x.astype(np.float64)
        weight = np.linspace(0.5, 2, x.shape[1], dtype=np.float16)
        root = np.sqrt((wide * wide).mean(axis=1, keepdims=True) + EPSILON)
        with review.case(description, exact=False):
            args = ours.row_tile(x), x, weight, y, EPSILON
            report = review.run(kernel, len(x), ours.THREADS, *args)
            expect_close(y, wide / root * weight, "y")
    _mark_cost(review, report, 2 * x.size, x.size)  # Each CTA reads the weights too.
    review.race(_launcher(kernel, EPSILON), ours.rms_norm, _large_operands)
    return "One reduction in place of two, and the same traffic."


def _random(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(columns).standard_normal((rows, columns)).astype(np.float16)


def _large_operands() -> tuple[np.ndarray, ...]:
    x = np.ones(TIMED_SHAPE, np.float16)
    return x, x[0].copy(), np.empty_like(x)


def _launcher(kernel: Any, *numbers: Any) -> Callable[..., None]:
    def start(x: Any, *others: Any) -> None:
        launch(kernel, x.shape[0], ours.THREADS, ours.row_tile(x), x, *others, *numbers)

    return start


def _mark_cost(review: Review, report: sim.Report, loaded: int, stored: int) -> None:
    review.at_most(
        report, "global_load_sectors", loaded // SECTOR_ELEMENTS,
        "Load the row once, and keep it in a fragment.",
    )  # fmt: skip
    review.at_most(
        report, "global_store_sectors", stored // SECTOR_ELEMENTS, "Store only the final values."
    )
    if listing := review.compiled():
        review.in_fp32(listing)
    review.registers(64)
