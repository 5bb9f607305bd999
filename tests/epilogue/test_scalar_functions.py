"""A user's function means the same on both backends, and never stops a kernel.

PYTEST_DONT_REWRITE, i0e the functions under test have asserts of their own.
"""

import math

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.dtypes import F32
from cutlass_edu.epilogue import LinearCombinationGeneric
from cutlass_edu.epilogue.activations import scalar_function
from cutlass_edu.runtime import compile_kernel

X = np.float32([-100, -2.5, -1, 0, 0.5, 1.5, 2.5, 3, 100])
TABLE, GRID = np.float32([10, 20, 30]), np.float32([[1, 2], [3, 4]])


@cuda.jit
def apply_each(out, function, x):
    i = cuda.grid(1)
    out[i] = function(x[i])[0]


def evaluate(function, x, backend):
    out = np.full_like(x, 7)
    device = scalar_function(function, 1, 1, F32, F32)
    ce.launch(apply_each, 1, len(x), out, device, x, backend=backend)
    return out


def compiled(function):
    return compile_kernel(apply_each, (X, scalar_function(function, 1, 1, F32, F32), X))


def scaled(x, *, slope=0.25):
    return x * slope


PYTHONS = {
    "sum_of_truths": lambda x: (x > 0) + (x > 1),
    "sign": lambda x: (x > 0) - (x < 0),
    "negated_truth": lambda x: -(math.tanh(x) > 0) + ((x > 0) & (x < 2)),
    "negative_power": lambda x: 2 ** int(x / 40),
    "whole_power": lambda x: int(x) ** 2 % 7,
    "round": lambda x: round(x) // 2,
    "numpy_round": lambda x: np.round(x) + np.round(x / 3, 1) + np.rint(x),
    "base": lambda x: math.log(abs(x) + 1, 2),
    "keyword_only": scaled,
    "keyword": lambda x: scaled(x, slope=2),
    "extremes": lambda x: max(x, 0, -x - 3) + min(1, x),
    "table": lambda x: GRID[int(x > 0), int(x > 2)] + TABLE[int(x) % 3],
}


@pytest.mark.parametrize("name", PYTHONS)
def test_it_gives_what_python_does(name, backend):
    expected = [PYTHONS[name](x) for x in X.tolist()]
    np.testing.assert_allclose(evaluate(PYTHONS[name], X, backend), expected, rtol=1e-6)


def positive(x):
    assert x > 0
    return x + 1


def refusing(x):
    if x <= 0:
        raise ValueError("not positive")
    return x + 1


RAISING = {
    "assert": positive,
    "raise_in_a_helper": lambda x: refusing(x),
    "tuple_index": lambda x: x + (1.0, 1.0)[2 * int(x <= 0)],
    "array_index": lambda x: x + TABLE[3 * int(x <= 0)] / 10,
    "zero_step": lambda x: x + len(range(0, 1, int(x > 0))),
}


@pytest.mark.parametrize("name", RAISING)
def test_an_exception_gives_nan_for_that_element(name, backend):
    np.testing.assert_allclose(evaluate(RAISING[name], X, backend), np.where(X > 0, X + 1, np.nan))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PYTHONS, *RAISING])
def test_it_compiles(name):
    assert "st.global" in compiled({**PYTHONS, **RAISING}[name]).ptx


@pytest.mark.slow
def test_the_padding_of_a_tile_cannot_trip_an_assert(backend):
    a, b = np.ones((100, 64), np.float16), np.ones((64, 72), np.float16)
    np.testing.assert_array_equal(ce.gemm(a, b, activation=positive, backend=backend), 65)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: max(x, 0), [np.nan, 0, np.inf]),
        (lambda x: max(0, x), [0, 0, np.inf]),
        (lambda x: int(x), [-(2.0**63), 0, 2.0**63]),
        (lambda x: 1 / (x > 0), [np.inf, np.inf, 1]),
        (lambda x: 6 // (x > 0) + 6 % (x > 0), [0, 0, 6]),
        (lambda x: ~(x > 0), [1, 1, 0]),
    ],
)
def test_the_edges(function, expected, backend):
    result = evaluate(function, np.float32([np.nan, 0, np.inf]), backend)
    np.testing.assert_array_equal(result, expected)


@cuda.jit
def apply_to_three(out, function, x):
    out[0], out[1], out[2] = function(x[0], x[1], x[2])


def residual(acc, bias, skip):
    x = acc + bias + skip
    return max(x, 0), x > 0, x * x


def test_several_arguments_and_results(backend):
    out, x = np.zeros(3, np.float32), np.float32([1, 2, 0.5])
    function = scalar_function(residual, 3, 3, F32, F32)
    ce.launch(apply_to_three, 1, 1, out, function, x, backend=backend)
    np.testing.assert_array_equal(out, [3.5, 1, 12.25])
    assert ".f64" not in compile_kernel(apply_to_three, (out, function, x)).ptx


@pytest.mark.parametrize("attempt", [lambda f: evaluate(f, X, "sim"), compiled])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x), "must return a number, not a tuple of 2"),
        (lambda x: x if x > 0 else None, "must return a number on every path"),
        (lambda x, y: x, "must take 1 argument"),
        (lambda x: math.sqr(x), "the epilogue <lambda>.*sqr"),
    ],
)
def test_a_wrong_function_is_named(attempt, function, message):
    with pytest.raises(TypeError, match=message):
        attempt(function)


@pytest.mark.parametrize(
    "function", [lambda x: np.i0(x), lambda x: np.mean(x), lambda x: np.cbrt(x)]
)
def test_what_only_the_cpu_has_is_named_in_a_sentence(function):
    with pytest.raises(TypeError, match=r"(i0|mean|cbrt).*Write it with arithmetic") as caught:
        compiled(function)
    assert "\n" not in str(caught.value)


def test_an_activation_with_two_results_is_pointed_to_custom_epilogues():
    with pytest.raises(TypeError, match=r"not a tuple of 2.*ce\.epilogue\.custom"):
        LinearCombinationGeneric(activation=lambda x: (x, x)).apply(X, backend="sim")


def test_numpys_round_is_an_activation(backend):
    result = LinearCombinationGeneric(activation=np.round).apply(X, backend=backend)
    np.testing.assert_array_equal(result, np.round(X))


def test_a_function_of_tensors_is_refused_with_what_to_write():
    torch = pytest.importorskip("torch")
    relu = torch.nn.functional.relu
    for activation in relu, torch.tanh, torch.nn.ReLU(), lambda x: 2 * torch.nn.functional.relu(x):
        with pytest.raises(TypeError, match=r'PyTorch.*"relu"'):
            LinearCombinationGeneric(activation=activation).apply(X, backend="sim")
