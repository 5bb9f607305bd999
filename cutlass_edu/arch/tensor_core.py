"""The arithmetic of one matrix instruction on an H100, bit for bit, in NumPy.

A tensor core does not add its products one by one. It lines them all up against the largest,
drops the bits that fall off the end of a fixed-point adder, and truncates the sum. For fp8 that
adder is only 13 bits wide, which is why long fp8 sums are promoted.
"""

from functools import cache

import ml_dtypes
import numpy as np

from cutlass_edu.arch.rounding import fused_f64
from cutlass_edu.dtypes import F16, F64, TF32, ElementType

_TF32_BITS = np.uint32(0xFFFFE000)
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)
_ZERO_EXPONENT = -1000  # So low that a zero never leads the alignment.
_F32_LEAST_NORMAL = -126
_LOWEST_ALIGNMENT = -133  # Smaller products still line up against this exponent.
_F32_STEP = 2.0**-149


def multiply_accumulate(
    a: np.ndarray,
    b: np.ndarray,
    acc: np.ndarray,
    a_type: ElementType,
    b_type: ElementType,
    *,
    mma_sync: bool = False,
) -> np.ndarray:
    """Return ``a @ b + acc`` as one matrix instruction computes it.

    Args:
        a: M x K, of ``a_type.numpy``.
        b: K x N, of ``b_type.numpy``.
        acc: M x N, of the accumulator's type. It is not changed.
        a_type: The type that the instruction takes A to have.
        b_type: Likewise for B.
        mma_sync: Model ``mma.sync`` instead of ``wgmma``. They differ only for fp8.
    """
    if a_type.is_integer:
        return np.einsum("mk,kn->mn", a.astype(np.int32), b.astype(np.int32)) + acc
    with np.errstate(all="ignore"):
        if a_type == F64:
            for k in range(a.shape[1]):
                acc = _fma_f64(a[:, k, None], b[None, k], acc)
            return acc
        if a_type == TF32:
            a, b = ((x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in (a, b))
        a, b = a.astype(np.float64), b.astype(np.float64)
        if not a_type.is_fp8:
            result = _aligned_sum(a, b, acc, a_type, b_type, adder_bits=25, result_bits=23)
        elif mma_sync:
            result = acc + _fp8_as_f16(a, b)
        else:
            result = _aligned_sum(a, b, acc, a_type, b_type, adder_bits=13, result_bits=13)
    result[np.isnan(result)] = _NAN
    return result


def _fp8_as_f16(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Hopper has no fp8 ``mma.sync``: it widens each register's two halves for two f16 ones."""
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    is_low_half = np.arange(a.shape[1]) % 4 < 2
    for half in (is_low_half, ~is_low_half):
        total = _aligned_sum(a[:, half], b[half], total, F16, F16, adder_bits=25, result_bits=23)
    return total


def _aligned_sum(
    a: np.ndarray,
    b: np.ndarray,
    acc: np.ndarray,
    a_type: ElementType,
    b_type: ElementType,
    *,
    adder_bits: int,
    result_bits: int,
) -> np.ndarray:
    """Add in fixed point. Every step is exact in float64, and carries infinities and NaN along."""
    a_exponents = _exponents(a.T, _least_normal_exponent(a_type))  # (K, M)
    b_exponents = _exponents(b, _least_normal_exponent(b_type))  # (K, N)
    leading = (a_exponents[:, :, None] + b_exponents[:, None, :]).max(axis=0)
    leading = np.maximum(leading, _exponents(acc, _F32_LEAST_NORMAL))
    leading = np.maximum(leading, _LOWEST_ALIGNMENT)
    to_fixed_point = np.ldexp(1.0, adder_bits - leading)

    products = a.T[:, :, None] * b[:, None, :]  # (K, M, N)
    products *= to_fixed_point
    total = np.trunc(products, out=products).sum(axis=0) + np.trunc(acc * to_fixed_point)
    return _truncate(total / to_fixed_point, result_bits)


@cache
def _least_normal_exponent(kind: ElementType) -> int:
    return int(ml_dtypes.finfo(kind.numpy).minexp)


def _exponents(x: np.ndarray, least: int) -> np.ndarray:
    exponents = np.maximum(np.frexp(x)[1] - 1, least).astype(np.int16, order="C")
    exponents[x == 0] = _ZERO_EXPONENT
    return exponents


def _truncate(x: np.ndarray, fraction_bits: int) -> np.ndarray:
    """Round float64 toward zero, into a float32 that has only so many fraction bits."""
    x = (x.view(np.int64) & -(1 << 52 - fraction_bits)).view(np.float64)
    return (np.trunc(x / _F32_STEP) * _F32_STEP + 0.0).astype(np.float32)


def _fma_f64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A singly rounded ``a * b + c``, from error-free transformations (Boldo and Melquiond)."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product = a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(product, c)
    tail, tail_error = _two_sum(total_error, product_error)
    # Rounding the tail to odd keeps the last addition from seeing a tie that is not one.
    is_even = (tail_error != 0) & (tail.view(np.int64) & 1 == 0)
    tail = np.where(is_even, np.nextafter(tail, tail_error * np.inf), tail)
    result = np.where(tail == 0, total, total + tail)

    # Those transformations are exact only well inside float64's range.
    is_extreme = ~np.isfinite(result) | ((abs(product) < 1e-270) & (a != 0) & (b != 0))
    if is_extreme.any():
        operands = (x[is_extreme] for x in np.broadcast_arrays(a, b, c))
        result[is_extreme] = list(map(fused_f64, *operands))
    return result


def _split(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)
