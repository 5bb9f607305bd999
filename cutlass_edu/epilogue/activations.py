"""The named activations, and the step from a user's Python function to device code.

An activation runs while the tensor cores stand idle, so every instruction in it shows. The costly
ones are the special functions (``ex2``, ``rcp``, ``tanh``), of which a multiprocessor starts only
16 a cycle. An output of 16 bits or fewer hides small errors, and gets cheaper formulas.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_edu.arch.arithmetic import ex2_approx, fma, max_nan, mul, rcp_approx, tanh_approx
from cutlass_edu.dtypes import F64, ElementType
from cutlass_edu.runtime.parts import device_function, unrolled
from cutlass_edu.runtime.precision import Contract, Precision, ScalarFunction, refuse_array_function

__all__ = ["ACTIVATIONS"]

Activation = Callable[..., Any]

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_LOG2_E = np.float32(math.log2(math.e))

# gelu_tanh(x) = x / 2 * (1 + tanh(u)) = x * sigmoid(2 u), where u = x * (linear + cubic * x * x).
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_LINEAR_F32, _CUBIC_F32 = np.float32(_LINEAR), np.float32(_CUBIC)
_THREE_CUBIC_F32 = np.float32(3 * _CUBIC)

# log2 of the normal distribution's tail beyond t, highest power first: a minimax fit on [0, 6],
# weighted by the tail's square root. Past that it keeps falling, and by _NO_TAIL it gives zero.
_LOG2_TAIL = tuple(np.array([
    -9.1466103e-07, 1.5185739e-05, -6.563553e-05, -4.402905e-04, 7.4712434e-03,
    -5.278039e-02, -4.5911747e-01, -1.1511146, -1,
], np.float32))  # fmt: skip
_NO_TAIL = np.float32(16)
_MINUS_HALF_LOG2_E = np.float32(-math.log2(math.e) / 2)
_LOG2_PEAK_DENSITY = np.float32(-math.log2(2 * math.pi) / 2)


@device_function
def _exp(x: np.float32) -> np.float32:
    return ex2_approx(mul(x, _LOG2_E))


@device_function
def _divide_roughly(a: np.float32, b: np.float32) -> np.float32:
    return mul(a, rcp_approx(b))


@device_function
def _divide(a: np.float32, b: np.float32) -> np.float32:
    """Divide without the subroutine that ``/`` calls. A quotient that can be exact is."""
    scale = np.float32(2.0**-24) if abs(b) > _ONE else np.float32(2.0**24)  # Dodges subnormals.
    reciprocal = mul(rcp_approx(mul(b, scale)), scale)
    rough = mul(a, reciprocal)
    refined = fma(fma(-b, rough, a), reciprocal, rough)
    return refined if abs(refined) > _ZERO else rough  # Zeros and infinities need no refining.


@device_function
def _sigmoid(x: np.float32) -> np.float32:
    return rcp_approx(_ONE + _exp(-x))


@device_function
def _silu(x: np.float32) -> np.float32:
    return mul(x, _sigmoid(x))


@device_function
def _tanh(x: np.float32) -> np.float32:
    return np.float32(math.tanh(x))


@device_function
def _gelu(x: np.float32) -> np.float32:
    """GELU is ReLU less ``|x|`` times the normal distribution's tail beyond ``|x|``."""
    t, log2_tail = min(abs(x), _NO_TAIL), _LOG2_TAIL[0]
    for power in unrolled(len(_LOG2_TAIL) - 1):
        log2_tail = fma(log2_tail, t, _LOG2_TAIL[power + 1])
    return fma(-t, ex2_approx(log2_tail), max_nan(x, _ZERO))


@device_function
def _times_gelu_slope(x: np.float32, gradient: np.float32) -> np.float32:
    """The slope is the normal distribution up to x, plus x times its density at x."""
    t, log2_tail = min(abs(x), _NO_TAIL), _LOG2_TAIL[0]
    for power in unrolled(len(_LOG2_TAIL) - 1):
        log2_tail = fma(log2_tail, t, _LOG2_TAIL[power + 1])
    tail = ex2_approx(log2_tail)
    density = ex2_approx(fma(mul(x, x), _MINUS_HALF_LOG2_E, _LOG2_PEAK_DENSITY))
    return mul(gradient, fma(x, density, tail if x < _ZERO else _ONE - tail))


@device_function
def _gelu_argument(x: np.float32) -> np.float32:
    return mul(x, fma(mul(x, x), _CUBIC_F32, _LINEAR_F32))


@device_function
def _gelu_tanh(x: np.float32) -> np.float32:
    u = _gelu_argument(x)
    return mul(x, _sigmoid(u + u))


@device_function
def _gelu_tanh_roughly(x: np.float32) -> np.float32:
    half = mul(x, _HALF)
    return fma(half, tanh_approx(_gelu_argument(x)), half)


@device_function
def _times_gelu_tanh_slope(x: np.float32, gradient: np.float32) -> np.float32:
    u, inner_slope = _gelu_argument(x), fma(mul(x, x), _THREE_CUBIC_F32, _LINEAR_F32)
    s = _sigmoid(u + u)
    return mul(gradient, fma(mul(x + x, fma(-s, s, s)), inner_slope, s))


@device_function
def _times_silu_slope(x: np.float32, gradient: np.float32) -> np.float32:
    s = _sigmoid(x)
    return mul(gradient, fma(x, fma(-s, s, s), s))


@device_function
def _sigmoid_f64(x: float) -> float:
    small = math.exp(-abs(x))
    return (small if x < 0 else 1.0) / (1 + small)


@device_function
def _silu_f64(x: float) -> float:
    return x * _sigmoid_f64(x)


@device_function
def _tanh_f64(x: float) -> float:
    return math.tanh(x)


@device_function
def _gelu_f64(x: float) -> float:
    return x / 2 * math.erfc(-x * math.sqrt(0.5))


@device_function
def _gelu_tanh_f64(x: float) -> float:
    return x * _sigmoid_f64(2 * x * (_LINEAR + _CUBIC * x * x))


# For a narrow output, for float32, and for float64.
_NAMED: dict[str, tuple[Activation, Activation, Activation]] = {
    "gelu": (_gelu, _gelu, _gelu_f64),
    "gelu_tanh": (_gelu_tanh_roughly, _gelu_tanh, _gelu_tanh_f64),
    "silu": (_silu, _silu, _silu_f64),
    "sigmoid": (_sigmoid, _sigmoid, _sigmoid_f64),
    "tanh": (tanh_approx, _tanh, _tanh_f64),
}
_QUICK_SLOPES: dict[Any, Activation] = {
    "gelu": _times_gelu_slope,
    "gelu_tanh": _times_gelu_tanh_slope,
    "silu": _times_silu_slope,
}
_PRECISIONS = (
    Precision(np.dtype(np.float32), _divide, _divide_roughly, _exp),
    Precision(np.dtype(np.float32), _divide),
    Precision(np.dtype(np.float64)),
)

ACTIVATIONS = ("relu", *_NAMED)
"""The activations that have names: relu, gelu, gelu_tanh, silu, sigmoid and tanh."""


def check_activation(activation: Any) -> None:
    """Refuse what is neither a known name nor a function that could be compiled."""
    refuse_array_function(activation, "the activation is")
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(ACTIVATIONS)} or a function, "
                f"not {activation!r}"
            )
    elif not _is_python_function(activation) and not _is_library_function(activation):
        raise TypeError(
            "activation must be a name, a Python function of numbers, or a function of math or "
            f"NumPy; not {activation!r}"
        )


def check_arity(activation: str | Activation | None, has_aux: bool) -> None:
    """Refuse an activation that cannot take x, and the element of ``aux`` if there is one."""
    if activation is None or isinstance(activation, str):
        if has_aux:
            raise ValueError(f"aux needs an activation of two arguments, not {activation!r}")
        return
    if not _takes(activation, 1 + has_aux):
        wanted = (
            "two arguments, since aux is given"
            if has_aux
            else "one argument, since there is no aux"
        )
        raise ValueError(f"activation {activation.__name__} must take {wanted}")


def device_activation(
    activation: str | Activation, has_aux: bool, compute: ElementType, output: ElementType
) -> Activation:
    """The device function for a user's function, or for any name but "relu"."""
    if isinstance(activation, str):
        return _NAMED[activation][_grade(compute, output)]
    contract = Contract(f"the activation {activation.__name__}", None)
    precision = _PRECISIONS[_grade(compute, output)]
    return ScalarFunction(_in_python(activation, 1 + has_aux), precision, contract)


def quick_slope(activation: str | Activation, output: ElementType) -> Activation | None:
    """A device function of (x, gradient) that gives the gradient times the activation's slope.

    There is one only for a narrow output, and for the activations whose plain slope is costly.
    """
    return _QUICK_SLOPES.get(activation) if _grade(output.accumulator, output) == 0 else None


def scalar_function(
    function: Callable[..., Any],
    arguments: int,
    results: int,
    compute: ElementType,
    output: ElementType,
    role: str = "epilogue",
) -> Callable[..., tuple[Any, ...]]:
    """The device function for a user's function of several numbers. It always gives a tuple.

    Args:
        function: A Python function, or one of ``math`` or NumPy.
        arguments: How many numbers the kernel passes.
        results: How many it expects. With 1, the function may return a bare number.
        compute: The type of those numbers.
        output: The most exact type that a result is stored in. A narrow one allows rough formulas.
        role: What errors call the function.
    """
    refuse_array_function(function, f"the {role} is")
    if not _is_python_function(function) and not _is_library_function(function):
        raise TypeError(f"the {role} must be a Python function of numbers, not {function!r}")
    name = f"the {role} {function.__name__}"
    if not _takes(function, arguments):
        raise TypeError(f"{name} must take {arguments} argument{'s' * (arguments != 1)}")
    precision = _PRECISIONS[_grade(compute, output)]
    return ScalarFunction(_in_python(function, arguments), precision, Contract(name, results))


def _grade(compute: ElementType, output: ElementType) -> int:
    return 2 if compute is F64 else 0 if output.bytes <= 2 and not output.is_integer else 1


def _takes(function: Callable[..., Any], count: int) -> bool:
    if isinstance(function, np.ufunc):
        return function.nin == count
    try:
        inspect.signature(getattr(function, "py_func", function)).bind(*[0] * count)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def _in_python(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """A function with code of its own, which one of ``math`` or NumPy lacks."""
    if _is_python_function(function):
        return function
    if count > 2:
        raise TypeError(
            f"write a Python function of {count} numbers that calls {function.__name__}"
        )
    return (lambda x, y: function(x, y)) if count == 2 else (lambda x: function(x))


def _is_python_function(value: Any) -> bool:
    return inspect.isfunction(getattr(value, "py_func", value))


def _is_library_function(value: Any) -> bool:
    is_builtin = inspect.isbuiltin(value) and value.__module__ in ("math", "builtins", "_operator")
    return is_builtin or isinstance(value, np.ufunc) or value is np.round or value is np.around
