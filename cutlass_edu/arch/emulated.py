"""Conversions that some GPUs have no instruction for, made from ones that all have."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from cutlass_edu.arch.arithmetic import add, mul
from cutlass_edu.arch.convert import bits_to_f32, f16_to_f32, f32_to_bits
from cutlass_edu.arch.rounding import NAN_F32
from cutlass_edu.dtypes import E5M2, ElementType
from cutlass_edu.runtime.parts import Part, device_function

_FRACTION_BITS = 23
_EXPONENT_MASK = 0x7F800000
_NAN_BITS = 0x7FFFFFFF
_FP8_NAN = 0x7F
_FP8_SIGN = 0x80


@dataclass(frozen=True)
class Shortener(Part):
    """Rounds a float32 to fewer fraction bits, as bf16 and tf32 have.

    Those types keep float32's exponent, so rounding is an integer addition on the bit pattern: a
    carry out of the fraction steps the exponent up, and from the largest one to infinity.
    """

    dropped_bits: int
    rounding: str

    @device_function
    def __call__(self, x: np.float32) -> int:
        """The float32 bit pattern, with the dropped bits clear."""
        bits, ulp = int(f32_to_bits(x)), 1 << self.dropped_bits
        if self.rounding == "nearest":
            is_odd = bits >> self.dropped_bits & 1
            bits += ulp // 2 - 1 + is_odd
        elif self.rounding == "half_ulp_truncate":
            bits += ulp // 2
        return (bits if x == x else _NAN_BITS) & -ulp


@dataclass(frozen=True)
class Fp8(Part):
    """Converts between float32 and the bit patterns of e4m3 or e5m2."""

    kind: ElementType

    @cached_property
    def _spare_bits(self) -> int:
        return _FRACTION_BITS - int(ml_dtypes.finfo(self.kind.numpy).nmant)

    @cached_property
    def _largest(self) -> np.float32:
        return np.float32(ml_dtypes.finfo(self.kind.numpy).max)

    @cached_property
    def _least_normal(self) -> np.float32:
        return np.float32(ml_dtypes.finfo(self.kind.numpy).smallest_normal)

    @cached_property
    def _to_lowest_exponents(self) -> np.float32:
        return np.finfo(np.float32).smallest_normal / self._least_normal

    @device_function
    def encode(self, x: np.float32) -> int:
        """Round to nearest even, saturating."""
        magnitude = min(abs(x), self._largest)
        # Next to a number this much larger, the adder itself rounds away the spare bits.
        exponent = f32_to_bits(max(magnitude, self._least_normal)) & _EXPONENT_MASK
        larger = bits_to_f32(exponent + (self._spare_bits << _FRACTION_BITS))
        rounded = add(add(magnitude, larger), -larger)
        # Scaled so that the subnormals of both types line up, its leading bits are the answer.
        bits = f32_to_bits(mul(rounded, self._to_lowest_exponents)) >> self._spare_bits
        bits |= f32_to_bits(x) >> 24 & _FP8_SIGN
        return bits if x == x else _FP8_NAN

    @device_function
    def decode(self, pattern: int) -> np.float32:
        """Widen, exactly."""
        sign, magnitude = int(pattern) & _FP8_SIGN, int(pattern) & ~_FP8_SIGN
        if self.kind is E5M2:  # The top half of an f16.
            return f16_to_f32(int(pattern) << 8)
        # Under a fifth exponent bit of zero it is an f16, whose exponent bias is 8 more.
        value = mul(f16_to_f32(sign << 8 | magnitude << 7), np.float32(2**8))
        return value if magnitude != _FP8_NAN else NAN_F32
