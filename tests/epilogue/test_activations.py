import functools
import math
from math import exp

import numba
import numpy as np
import pytest
from numba import cuda

from cutlass_edu.dtypes import BF16, F16, F32, F64
from cutlass_edu.epilogue import ACTIVATIONS, LinearCombinationGeneric
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Fragment

X = np.r_[np.linspace(-8, 8, 257), -1e4, -100, -20, -1e-3, 1e-10, 1e-3, 20, 100, 1e4].astype("f4")


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


REFERENCES = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


def activate(activation, x, backend, output=None, **operands):
    op = LinearCombinationGeneric(activation=activation, output=output)
    return op.apply(x, **operands, backend=backend)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    ("kind", "rtol", "atol"),
    [(F64, 1e-13, 1e-30), (F32, 5e-7, 1.5e-7), (F16, 2**-11, 2e-5)],
    ids=str,
)
def test_named_ones_are_right_to_the_outputs_precision(name, kind, rtol, atol, backend):
    x = np.r_[X, np.nan].astype(kind.accumulator.numpy)
    with np.errstate(invalid="ignore"):
        expected = REFERENCES[name](x.astype(float))
    result = activate(name, x, backend, kind)
    np.testing.assert_allclose(result.astype(float), expected, rtol, atol)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_infinity_gives_the_limit(name, backend):
    limit = 1 if name in ("sigmoid", "tanh") else np.inf
    assert activate(name, np.float32([np.inf]), backend) == limit


SLOPE = 0.01
STEPS = np.float64([0.25, 0.5])


def leaky(x):
    return x if x > 0 else SLOPE * x


def softplus(x):
    return math.log1p(exp(-abs(x))) + max(x, 0)


@numba.njit
def jitted(x):
    return 0.5 * x + 1


@cuda.jit(device=True)
def on_device(x, scale=1.5):
    return scale * x


def series(x):
    total = 0
    for k in range(1, 4):
        total += (x / 8) ** k / k
    return total


def with_inner_function(x):
    def third(y):
        return y / 3

    return 0.1 * third(x)


def tanh(x):
    return math.tanh(x)


USERS = {
    "quick_gelu": lambda x: x / (1 + math.exp(-1.702 * x)),
    "leaky": leaky,
    "integer_branch": lambda x: x * 2 if x > 0 else 0,
    "hard_swish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "mish": lambda x: x * math.tanh(softplus(x)),
    "jitted_helpers": lambda x: jitted(x) + on_device(x),
    "loop": series,
    "mask": lambda x: (x > 0.5) * x,
    "inner_function": with_inner_function,
    "named_as_in_math": tanh,
    "numpy": lambda x: np.where(x > 0, np.clip(x, 0.5, 6), np.exp(-np.abs(x)) * np.sign(x)),
    "builtin": abs,
    "ufunc": np.tanh,
    "math": math.erf,
}


@pytest.mark.parametrize("name", USERS)
def test_a_users_function_gives_what_python_does(name, backend):
    x = X[abs(X) <= 100]
    function = USERS[name] if name != "jitted_helpers" else lambda x: 2 * x + 1
    expected = [function(value) for value in x.tolist()]
    np.testing.assert_allclose(activate(USERS[name], x, backend), expected, rtol=2e-6, atol=5e-7)


@cuda.jit
def activate_one(d, op, params, sums):
    out, acc = Fragment(1, op.output), Fragment(1, op.accumulator)
    acc[0] = sums[0]
    op.apply(op.load(params), out, acc)
    d[0] = out[0]


def compiled(activation, output, arch="sm_90a"):
    op = LinearCombinationGeneric(activation=activation, accumulator=F32, output=output)
    arguments = np.empty(1, output.storage), *op.for_kernel(), np.empty(1, np.float32)
    return compile_kernel(activate_one, arguments, arch)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *USERS.values()], ids=[*ACTIVATIONS, *USERS])
def test_no_float64_subroutine_or_stack(activation):
    kernel = compiled(activation, F32, "sm_75")
    assert ".f64" not in kernel.ptx
    assert "CALL" not in kernel.sass()
    assert kernel.stack_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "count"), [("gelu_tanh", 1), (USERS["quick_gelu"], 2)])
def test_a_narrow_output_needs_few_special_functions_and_no_selects(activation, count):
    sass = compiled(activation, BF16).sass()
    assert sass.count("MUFU") == count
    assert "FSETP" not in sass


def test_overflow_and_bad_domains_give_what_a_gpu_does(backend):
    x = np.float32([-1000, 0, 1000])
    assert activate(USERS["quick_gelu"], x, backend, BF16).tolist() == [0, 0, 1000]
    result = activate(lambda x: 1 / x + math.sqrt(x), x, backend)
    np.testing.assert_allclose(result, [np.nan, np.inf, 0.001 + 1000**0.5], rtol=1e-6)


def test_division_rounds_as_ieee_does(backend):
    edges = np.float32([0, -0.0, 1, np.inf, -np.inf, np.nan, 2.0**127, 2.0**-127])
    pairs = np.broadcast_arrays(edges[:, None], edges)
    whole = np.arange(1, 129, dtype=np.float32)
    a, b = np.r_[pairs[0].ravel(), 7 * whole], np.r_[pairs[1].ravel(), whole]
    with np.errstate(all="ignore"):
        expected = a / b
    result = activate(lambda x, y: x / y, a, backend, aux=b)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(
        np.signbit(result[result == 0]), np.signbit(expected[result == 0])
    )


def test_constants_are_float32_on_both_backends(backend):
    x = np.float32([0.1, 3])
    assert activate(lambda x: 1 if x > 0.1 else 0, x, backend).tolist() == [0, 1]
    assert activate(lambda x: (x + 1e9) - 1e9, x, backend).tolist() == [0, 0]


def test_float64_constants_stay_whole_for_float64_sums(backend):
    result = activate(lambda x: 0.1 * x + softplus(x), np.float64([3]), backend)
    np.testing.assert_allclose(result, 0.1 * 3 + softplus(3), rtol=1e-15)


def test_changed_values_are_seen(backend, monkeypatch):
    offset = 1.0

    def activation(x):
        return leaky(x) + offset + STEPS[1]

    x = np.float32([-100])
    assert activate(activation, x, backend) == 0.5
    offset = 2.0
    assert activate(activation, x, backend) == 1.5
    monkeypatch.setitem(globals(), "SLOPE", 0.5)
    assert activate(activation, x, backend) == -47.5
    monkeypatch.setitem(globals(), "STEPS", np.float64([0, 8]))
    assert activate(activation, x, backend) == -40


def test_equal_functions_share_a_kernel():
    def part(factor):
        op = LinearCombinationGeneric(activation=lambda x: factor * x, accumulator=F32, output=F32)
        return op.for_kernel()[0]

    assert part(2) == part(2) != part(3)


def recursive(x):
    return x if x < 1 else recursive(x / 2)


@pytest.mark.parametrize(
    ("activation", "aux", "error", "message"),
    [
        ("swish", None, ValueError, "one of relu, gelu, .* not 'swish'"),
        (3, None, TypeError, "activation must be a name"),
        (functools.partial(max, 0), None, TypeError, "activation must be a name"),
        ("relu", X, ValueError, "aux needs an activation of two arguments"),
        (softplus, X, ValueError, "softplus must take two arguments"),
        (np.maximum, None, ValueError, "maximum must take one argument"),
        (lambda x: undefined(x), None, TypeError, "undefined, which is not defined"),  # noqa: F821
        (lambda x: None, None, TypeError, "must return a number"),
        (recursive, None, TypeError, "recursive calls itself"),
    ],
)
def test_bad_activations_are_named(activation, aux, error, message):
    with pytest.raises(error, match=message):
        activate(activation, X, "sim", aux=aux)


@pytest.mark.parametrize(
    ("activation", "message"),
    [(lambda x: x.size_in_miles, "cannot compile the activation"), (lambda x: "x", "a number")],
)
def test_what_numba_cannot_compile_is_a_type_error(activation, message):
    with pytest.raises(TypeError, match=message):
        compiled(activation, F32)
