"""Numbers as a GPU has them: the casts, ``math``, bit counting and half precision.

Integers are Python's, and are cut down to size at casts and stores. Floats are NumPy scalars, so
float32 arithmetic rounds as float32.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from cutlass_edu.dtypes import ElementType


def as_dtype(kind: Any) -> np.dtype:
    """The dtype for a NumPy type, a Numba type, an `ElementType`, or one of the casts below."""
    if isinstance(kind, np.dtype):
        return kind
    if isinstance(kind, ElementType):
        return kind.storage
    if type(kind).__module__.startswith("numba"):
        return kind.dtype if hasattr(kind, "fields") else np.dtype(str(kind))
    return np.dtype(kind)


@cache
def converter(dtype: np.dtype) -> Callable[[Any], Any]:
    """The cast to a type. Integers wrap around, and floats become integers as `whole_part` says."""
    if dtype.kind not in "iu":
        return bool if dtype.kind == "b" else dtype.type
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    mask = most - least

    def cast(value: Any) -> int:
        if type(value) is not int:
            if isinstance(value, float | np.floating):
                value = whole_part(value, dtype)
            value = int(value)
        return value if least <= value <= most else (value - least & mask) + least

    cast.dtype = dtype  # type: ignore[attr-defined]  # So that NumPy takes it for the type.
    return cast


def whole_part(x: Any, dtype: np.dtype) -> int:
    """What the ``cvt`` that Numba chooses makes of a float. It saturates.

    A float16 is rounded to nearest, and others towards zero. Those others go to 8 bits by way of
    16, so ``int8(300.0)`` is 44. The results for NaN are those of the PTX manual.
    """
    is_half = isinstance(x, np.float16)
    bits = 8 * dtype.itemsize if is_half else max(8 * dtype.itemsize, 16)
    if math.isnan(x):
        return 1 << bits - 1 if bits == 64 or isinstance(x, float) else 0
    least = 0 if dtype.kind == "u" else -(1 << bits - 1)
    clamped = min(max(float(x), least), least + (1 << bits) - 1)
    return round(clamped) if is_half else int(clamped)


class _SizedInteger(int):
    """The result of a cast in a function that calls ``view`` or ``clz``, which need its size."""

    dtype: np.dtype

    def view(self, kind: Any) -> Any:
        return as_scalar(self.dtype.type(self).view(as_dtype(kind)))


def sized(cast: Any) -> Callable[[Any], int]:
    """An integer cast whose results can be viewed as another type."""

    def sized_cast(value: Any) -> int:
        result = _SizedInteger(cast(value))
        result.dtype = cast.dtype
        return result

    sized_cast.dtype = cast.dtype  # type: ignore[attr-defined]
    return sized_cast


def as_scalar(value: Any) -> Any:
    """A number as device code holds it. A Python float is a float64 there, as it is to Numba."""
    if type(value) is float:
        return np.float64(value)
    return value.item() if isinstance(value, np.integer | np.bool_) else value


def _keeping_precision(function: Callable[..., float]) -> Callable[..., Any]:
    """A function that only ``math`` has, made to give NaN or infinity where it would raise."""

    def evaluate(*operands: Any) -> Any:
        kind = np.result_type(*operands, 0.0).type
        try:
            return kind(function(*operands))
        except ValueError:
            return kind(np.inf if function is math.lgamma else np.nan)
        except OverflowError:
            return kind(np.inf)

    return evaluate


_SAME_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp exp2 expm1 fabs "
    "fmod hypot ldexp log log10 log1p log2 nextafter pow radians sin sinh sqrt tan tanh"
)
MATH: dict[Any, Any] = {
    **{getattr(math, name): getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f: _keeping_precision(f) for f in (math.erf, math.erfc, math.gamma, math.lgamma)},
    math.remainder: _keeping_precision(math.remainder),
    math.ceil: lambda x: np.ceil(x * 1.0),
    math.floor: lambda x: np.floor(x * 1.0),
    math.trunc: lambda x: np.trunc(x * 1.0),
}
"""What stands in for each function of ``math``: it keeps float32, and never raises."""


def fma(a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` with one rounding."""
    kind = np.result_type(a, b, c, 0.0).type
    if not (math.isfinite(a) and math.isfinite(b) and math.isfinite(c)) or not (a and b):
        return kind(a) * kind(b) + kind(c)
    (a, a_scale), (b, b_scale), (c, c_scale) = (float(x).as_integer_ratio() for x in (a, b, c))
    top, bottom = a * b * c_scale + c * a_scale * b_scale, a_scale * b_scale * c_scale
    # Keep a few bits more than the type has, and let the last say whether any were dropped.
    dropped = max(abs(top).bit_length() - np.finfo(kind).nmant - 4, 0)
    kept = abs(top) >> dropped | (abs(top) % (1 << dropped) != 0)
    return kind(np.ldexp(float(-kept if top < 0 else kept), dropped + 1 - bottom.bit_length()))


def _width(x: int) -> int:
    """A Python integer has forgotten its type, so take it for 32 bits unless it needs more."""
    if hasattr(x, "dtype"):
        return 8 * x.dtype.itemsize
    return 32 if -(2**31) <= x < 2**32 else 64


def _unsigned(x: int) -> int:
    return int(x) % (1 << _width(x))


BIT_FUNCTIONS = {
    "popc": lambda x: _unsigned(x).bit_count(),
    "clz": lambda x: _width(x) - _unsigned(x).bit_length(),
    "ffs": lambda x: (int(x) & -int(x)).bit_length(),
    "brev": lambda x: int(f"{_unsigned(x):0{_width(x)}b}"[::-1], 2),
}


def _in_half(function: Any) -> Callable[..., Any]:
    return lambda *operands: function(*map(np.float16, operands))


HALF_FUNCTIONS = {
    f"h{name}": _in_half(function)
    for name, function in {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": fma,
        "neg": np.negative, "abs": np.abs, "max": np.fmax, "min": np.fmin,
        "eq": np.equal, "ne": np.not_equal, "ge": np.greater_equal, "gt": np.greater,
        "le": np.less_equal, "lt": np.less,
        "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "log": np.log, "log2": np.log2,
        "log10": np.log10, "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: 10**x,
        "sqrt": np.sqrt, "rsqrt": lambda x: np.float16(np.float32(x) ** -0.5),
        "rcp": np.reciprocal, "floor": np.floor, "ceil": np.ceil, "rint": np.rint,
        "trunc": np.trunc,
    }.items()
}  # fmt: skip
"""``cuda.fp16``."""
