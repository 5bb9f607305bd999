"""IEEE rounding in plain Python: what the arithmetic and conversion instructions mean on a CPU.

The simulator calls these once per element, so they work on Python floats (which hold every narrower
float exactly) and avoid NumPy, which is slow on scalars and warns where a GPU does not.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, ElementType

NAN_F32 = np.uint32(0x7FFFFFFF).view(np.float32)  # The only NaN that GPU arithmetic makes.
_F32_OVERFLOW = 2.0**128 - 2.0**103
_KEEP_25_BITS = 2.0**28 + 1


def to_f32(x: float) -> np.float32:
    """Round to the nearest float32."""
    if -_F32_OVERFLOW < x < _F32_OVERFLOW:
        return np.float32(x)
    return NAN_F32 if x != x else np.float32(x * math.inf)


def sum_for_rounding(x: float, y: float) -> float:
    """Add, so that rounding the sum to 24 bits or fewer gives what rounding the exact sum would.

    Rounding twice goes wrong only if the first rounding lands on a tie of the second. Such a
    sum has at most 25 bits, and is moved one step back toward the truth.
    """
    total = x + y
    scaled = total * _KEEP_25_BITS
    if scaled - (scaled - total) == total:
        y_part = total - x
        if error := (x - (total - y_part)) + (y - y_part):
            return math.nextafter(total, error * math.inf)
    return total


def fused_f64(a: float, b: float, c: float) -> float:
    """Return ``a * b + c`` rounded once, by way of exact fractions."""
    a, b, c = float(a), float(b), float(c)
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    a_top, a_bottom = a.as_integer_ratio()
    b_top, b_bottom = b.as_integer_ratio()
    c_top, c_bottom = c.as_integer_ratio()
    top = a_top * b_top * c_bottom + c_top * a_bottom * b_bottom
    if top == 0:
        return a * b + c  # Exact, and zero gets its proper sign.
    try:
        return top / (a_bottom * b_bottom * c_bottom)
    except OverflowError:
        return math.inf if top > 0 else -math.inf


@dataclass(frozen=True)
class NarrowFloat:
    """Encodes and decodes the bit patterns of a float narrower than 32 bits."""

    kind: ElementType

    @cached_property
    def values(self) -> list[float]:
        """The value of every bit pattern."""
        patterns = np.arange(256**self.kind.bytes, dtype=self.kind.storage)
        with np.errstate(invalid="ignore"):
            return patterns.view(self.kind.numpy).astype(np.float64).tolist()

    @cached_property
    def _format(self) -> tuple[int, int, int, int]:
        info = ml_dtypes.finfo(self.kind.numpy)
        largest = int(info.max.view(self.kind.storage))
        return int(info.nmant), int(info.minexp), largest, 1 << info.bits - 1

    def encode(self, x: float, toward_zero: bool = False) -> int:
        """Round to a bit pattern. fp8 saturates, as its ``cvt.satfinite`` does."""
        fraction_bits, least_exponent, largest, sign_bit = self._format
        if x != x:
            return sign_bit - 1
        sign = sign_bit if math.copysign(1.0, x) < 0 else 0
        x = abs(x)
        if x == 0:
            return sign
        if x == math.inf:
            return sign | (largest if self.kind.is_fp8 else largest + 1)
        exponent = max(math.frexp(x)[1] - 1, least_exponent)
        steps = math.ldexp(x, fraction_bits - exponent)
        # The leading bit, and a carry out of the fraction, both add into the exponent field.
        bits = (exponent - least_exponent << fraction_bits) + (
            int(steps) if toward_zero else round(steps)
        )
        if bits > largest:
            bits = largest if toward_zero or self.kind.is_fp8 else largest + 1
        return sign | bits


F16_BITS, BF16_BITS, E4M3_BITS, E5M2_BITS = map(NarrowFloat, (F16, BF16, E4M3, E5M2))
