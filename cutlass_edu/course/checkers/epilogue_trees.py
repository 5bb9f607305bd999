"""The exercises of the lesson on epilogue trees."""

import math
from typing import Any

import numpy as np

from cutlass_edu.arch import TensorMap
from cutlass_edu.course.checkers import _hopper
from cutlass_edu.course.exercises import build, exercise
from cutlass_edu.course.judging import (
    expect,
    expect_close,
    expect_equal,
    expect_prediction,
    is_close,
    unwritten,
)
from cutlass_edu.course.reviewing import Review
from cutlass_edu.dtypes import F16
from cutlass_edu.ladder import model_epilogues as ours
from cutlass_edu.ladder.rung08_wgmma import BN
from cutlass_edu.ladder.rung09_warp_specialised import load_stage
from cutlass_edu.timing.exact import small_integers

RAGGED = 28, 136, 72  # two tiles of D, and two K tiles
TIMED = 4096


@exercise("predict")
def trips_of_a_residual(separate: int, fused: int) -> str:
    """How often a residual and its RMSNorm move a matrix of D's size."""
    expect_prediction(
        separate, 1 + 3 + 2, "Count the reads and the writes of each of the three kernels.",
        what="separate", slips={5: "The addition reads two matrices: the product and skip."},
    )  # fmt: skip
    expect_prediction(
        fused, 2, "What must come from memory, and what does the next layer need there?",
        what="fused", slips={1: "skip is in global memory, so the epilogue has to read it."},
    )  # fmt: skip
    return "Fusion removes 4 of the 6 trips, and 2 of the 3 kernels."


@build("guided")
def build_swiglu(review: Review, load: Any, epilogue: Any) -> str:
    """SwiGLU: two products in one tile, of which neither is stored."""

    def swiglu(a: Any, w_gate: Any, w_up: Any, d: Any) -> None:
        ours.launch_fused(load, epilogue, a, (w_gate, w_up), TensorMap(d, (16, 64)))

    m, n, k = RAGGED
    a, w_gate, w_up = _operands((m, k), (k, n), (k, n))
    a /= 32  # Most gates are then where silu bends.
    gate, up = (a.astype(np.float64) @ w for w in (w_gate, w_up))
    exact, d = gate / (1 + np.exp(-gate)) * up, unwritten(m, n, dtype=np.float16)
    with review.case(f"M, N, K = {m}, {n}, {k}", exact=False):
        report = review.call(swiglu, a, w_gate, w_up, d)
        expect(
            not is_close(d, up / (1 + np.exp(-up)) * gate).all(),
            "That is silu(up) * gate. The gate's boxes go first in the stage, so its accumulators "
            "are the first 64.",
        )
        expect_close(d, exact, "d")
    review.at_most(report, "global_bytes_written", d.nbytes, "Store only the final values.")
    _mark_machine_code(review)
    review.race(swiglu, ours.swiglu, lambda: _large_matrices(4), 0.9)
    return "Two products and an activation, and only one matrix is written."


@build("partial")
def build_residual(review: Review, epilogue: Any) -> str:
    """A residual whose epilogue also sums each row's squares."""

    def residual(a: Any, b: Any, skip: Any, d: Any, partials: Any) -> None:
        ours.launch_fused(load_stage, epilogue, a, (b,), (skip, TensorMap(d, (16, 64)), partials))

    m, n, k = RAGGED
    a, b, skip = _operands((m, k), (k, n), (m, n))
    exact, d = a.astype(np.float64) @ b + skip, unwritten(m, n, dtype=np.float16)
    partials = unwritten(math.ceil(n / BN), m)
    with review.case(f"M, N, K = {m}, {n}, {k}"):
        report = review.call(residual, a, b, skip, d, partials)
        expect_equal(d, exact)
        squares = np.add.reduceat(exact * exact, range(0, n, BN), axis=1).T
        expect_equal(partials, squares, "partials", owner=_quad)
    review.at_most(report, "shared_load_requests", 0, "Combine a row's 4 lanes with shuffles.")
    review.at_most(
        report, "global_store_requests", 2 * math.ceil(m / 16) * len(partials),
        "Let store_tile write D. Each warp then needs only 2 stores a tile, for its 16 sums.",
    )  # fmt: skip
    _mark_machine_code(review)
    review.race(
        residual, ours.residual, lambda: [*_large_matrices(4), unwritten(TIMED // BN, TIMED)], 0.9
    )
    return "The statistics cost 4 shuffles for each thread and tile, and no pass over D."


def _quad(tile: int, row: int) -> str:
    first = 4 * (row % 8)
    return f"lanes {first} to {first + 3} of warp {row // 16}"


def _operands(*shapes: tuple[int, int]) -> list[np.ndarray]:
    return [small_integers(*x, dtype=F16.numpy, seed=seed) for seed, x in enumerate(shapes)]


def _large_matrices(count: int) -> list[np.ndarray]:
    return [x / 64 for x in _operands(*[(TIMED, TIMED)] * count)]


def _mark_machine_code(review: Review) -> None:
    if listing := review.compiled():
        review.in_fp32(listing)
        review.require(
            "divisions", not listing.sass.count(r"\bCALL"), "no subroutine calls",
            "The SASS has a CALL, since `/` is a subroutine. Multiply by arch.rcp_approx instead.",
        )  # fmt: skip
    review.registers(_hopper.MOST_REGISTERS)
