"""What checkers have in common: inputs, comparisons and the words for a mismatch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cutlass_edu import sim
from cutlass_edu.timing.exact import mismatch, small_integers


class WrongAnswerError(Exception):
    """Raised by a checker, with what is wrong and where to look."""


def expect(condition: object, message: str) -> None:
    """Reject the answer with a message, unless the condition holds."""
    if not condition:
        raise WrongAnswerError(message)


@contextlib.contextmanager
def trying(case: str) -> Iterator[None]:
    """Say which of several cases it was that a wrong answer or a kernel's fault came from."""
    try:
        yield
    except (WrongAnswerError, sim.KernelError) as fault:
        raise WrongAnswerError(f"With {case}:\n{fault}") from fault


def expect_prediction(
    answer: Any, truth: Any, nudge: str, *, what: str = "", slips: Mapping[Any, str] | None = None
) -> None:
    """Judge a predicted value, without giving the right one away.

    Args:
        answer: The reader's prediction.
        truth: The right value. Compute it by running the thing predicted. A float allows 2%.
        nudge: What to think about, if the answer is wrong.
        what: Which of several predictions this is.
        slips: Better nudges, for particular wrong answers.
    """
    if not _matches(answer, truth):
        known = [text for slip, text in (slips or {}).items() if _matches(answer, slip)]
        heading = f"{what}: not" if what else "Not"
        raise WrongAnswerError(f"{heading} {answer!r}. {known[0] if known else nudge}")


def _matches(answer: Any, value: Any) -> bool:
    if isinstance(value, float) and isinstance(answer, int | float | np.number):
        return bool(abs(answer - value) <= 0.02 * abs(value))
    return np.array_equal(answer, value)


def expect_equal(
    got: Any,
    expected: Any,
    name: str = "d",
    *,
    tolerance: float = 0.0,
    owner: Callable[..., str] | None = None,
) -> None:
    """Compare arrays element by element, and say where the first wrong one is.

    Args:
        got: The reader's result. Fill it with NaN beforehand, to tell unwritten from wrong.
        expected: The right result.
        name: What the reader calls it.
        tolerance: The absolute error allowed. Small integers as inputs need none.
        owner: Given an element's indexes, says which thread, lane or tile should write it.
    """
    if fault := mismatch(np.asarray(got), np.asarray(expected), name, tolerance, owner):
        raise WrongAnswerError(fault)


def is_close(got: np.ndarray, exact: np.ndarray, floor: float = 2**-24) -> np.ndarray:
    """Which elements are within two roundings to FP16, or within `floor`, of the exact ones."""
    return np.isclose(got, exact, rtol=2**-10, atol=floor)


def expect_close(got: np.ndarray, exact: np.ndarray, name: str, floor: float = 2**-24) -> None:
    """`expect_equal`, for a result that need only be `is_close`."""
    expect_equal(np.where(is_close(got, exact, floor), exact, got), exact, name)


def unwritten(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """An output array full of NaN, so that an element that nobody writes stands out."""
    return np.full(shape, np.nan, dtype)


def expect_gemm(
    kernel: Any,
    grid: Any,
    block: Any,
    shape: tuple[int, int, int],
    *,
    dtype: Any = np.float32,
    owner: Callable[[int, int], str] | None = None,
    **options: Any,
) -> sim.Report:
    """Simulate ``kernel(a, b, d)`` at one M x N x K, judge ``d``, and return the report."""
    m, n, k = shape
    a, b = small_integers(m, k, dtype=dtype), small_integers(k, n, dtype=dtype, seed=1)
    d = unwritten(m, n, dtype=dtype)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    with trying(f"M, N, K = {m}, {n}, {k}"):
        report = sim.run(kernel, grid, block, a, b, d, **options)
        expect_equal(d, exact, owner=owner)
    return report
