from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cutlass_edu import arch

singles = st.floats(-(2.0**40), 2.0**40, width=32).map(np.float32)
halves = st.floats(-128, 128, width=16).map(np.float16)


def assert_nearest(result, exact):
    """No neighbour of the result is nearer, and a tie has gone to the even one."""
    error = abs(Fraction(float(result)) - exact)
    for toward in (-np.inf, np.inf):
        neighbour = abs(Fraction(float(np.nextafter(result, type(result)(toward)))) - exact)
        assert error < neighbour or (error == neighbour and result.tobytes()[0] % 2 == 0)


def exact(a, b, c):
    return Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))


@given(singles, singles, singles)
@example(*np.float32([1 + 2**-12, 1 + 2**-12, 2**-60]))  # Rounding through float64 gets this wrong.
@example(*np.float32([2**-75, 2**-75, 2**-149]))
def test_fma_rounds_once(a, b, c):
    assert_nearest(arch.fma(a, b, c), exact(a, b, c))


@given(*[st.floats(-1e100, 1e100)] * 3)
def test_fma_f64_rounds_once(a, b, c):
    assert_nearest(arch.fma_f64(a, b, c), exact(a, b, c))


@given(halves, halves, halves)
def test_fma_f16_rounds_once(a, b, c):
    bits = arch.fma_f16(*(x.view(np.uint16) for x in (a, b, c)))
    assert_nearest(np.uint16(bits).view(np.float16), exact(a, b, c))


def test_python_floats_are_rounded_to_float32_first():
    assert arch.fma(0.1, 10, -1) == np.float32(0.1).item() * 10 - 1 != 0


@pytest.mark.filterwarnings("error")
def test_overflow_is_silent():
    assert arch.mul(np.float32(1e30), np.float32(-1e30)) == -np.inf
    assert np.isnan(arch.fma(np.float32(np.inf), np.float32(0), np.float32(1)))
    assert arch.ex2_approx(np.float32(1e30)) == np.inf
