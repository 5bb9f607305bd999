"""Converting between element types: CUTLASS's ``NumericConverter``."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import cuda

from cutlass_edu.arch import convert as cvt
from cutlass_edu.arch.emulated import Fp8, Shortener
from cutlass_edu.dtypes import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    S8,
    S32,
    TF32,
    ElementType,
    element_type,
)
from cutlass_edu.runtime.elementwise import host_array, map_rows
from cutlass_edu.runtime.parts import Fragment, Part, device_function, sm_version, unrolled

__all__ = ["ROUNDINGS", "Converter", "convert"]

ROUNDINGS = ("nearest", "toward_zero", "half_ulp_truncate")
"""The rounding styles: ties to even, toward zero, and ties away from zero."""


def check_rounding(rounding: str) -> None:
    """Refuse a rounding style that there is not."""
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(ROUNDINGS)}; not {rounding!r}")


@dataclass(frozen=True)
class Converter(Part):
    """Converts from any element type to any other, in device code, on any supported GPU.

    Call it on one value, or use `fragment`. Values are of their type's `storage`. Integers and fp8
    saturate, and NaN becomes an integer 0. An int32 reaches the narrow floats by way of float32;
    every other conversion rounds once.

    Attributes:
        source: The type to convert from.
        target: The type to convert to.
        rounding: One of `ROUNDINGS`. As in CUTLASS, a style that the target lacks falls back:
            fp8 always rounds to nearest, and "half_ulp_truncate" is only for bf16 and tf32, and
            means nearest for other floats and toward zero for integers.

    >>> Converter(F32, S8)(np.float32(2.5)), Converter(F32, S8)(np.float32(1000))
    (2, 127)
    """

    source: ElementType
    target: ElementType
    rounding: str = "nearest"

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", element_type(self.source))
        object.__setattr__(self, "target", element_type(self.target))
        check_rounding(self.rounding)

    @device_function
    def __call__(self, x: Any) -> Any:
        """Convert one value."""
        if self.source is self.target:
            return x
        if self._gives_integer:
            return min(max(self._to_s32(x), self._lowest), self._highest)
        if self.target is F64:
            return np.float64(x if self.source is S32 else self._to_f32(x))
        return self._from_f32(self._to_f32(x))

    @device_function
    def fragment(self, out: Any, values: Any) -> None:
        """Convert a fragment, two elements to an instruction where the GPU can."""
        if (
            len(out) % 2 == 0
            and self._packs_since is not None
            and sm_version() >= self._packs_since
        ):
            pairs = out.view(self._pair_storage)
            for i in unrolled(len(pairs)):
                pairs[i] = self._pair(values[2 * i], values[2 * i + 1])
        else:
            for j in unrolled(len(out)):
                out[j] = self(values[j])

    @device_function
    def _pair(self, low: Any, high: Any) -> int:
        if self._gives_integer:
            if self.target is S8:
                return cvt.s32_to_s8x2(self._to_s32(low), self._to_s32(high))
            return cvt.s32_to_u8x2(self._to_s32(low), self._to_s32(high))
        x, y = self._to_f32(low), self._to_f32(high)
        if self.target is F16:
            return cvt.f32_to_f16x2(x, y, self._mode)
        if self.target is BF16:
            return cvt.f32_to_bf16x2(x, y, self._mode)
        if self.target is E4M3:
            return cvt.f32_to_e4m3x2(x, y)
        return cvt.f32_to_e5m2x2(x, y)

    @device_function
    def _to_s32(self, x: Any) -> int:
        if self._takes_integer:
            return int(x)
        if self.source is F64:
            return cvt.f64_to_s32(x, self._mode) if x == x else 0
        return cvt.f32_to_s32(self._to_f32(x), self._mode)

    @device_function
    def _to_f32(self, x: Any) -> np.float32:
        if self.source is F32 or self.source is TF32:
            return x
        if self.source is F16:
            return cvt.f16_to_f32(x)
        if self.source is BF16:
            return cvt.bf16_to_f32(x)
        if self.source is F64:
            return cvt.f64_to_f32(x, self._mode) if self.target is F32 else _round_to_odd(x)
        if self.source is S32 and self.rounding == "toward_zero":
            return cvt.f64_to_f32(np.float64(x), "rz")
        if self._takes_integer:
            return np.float32(x)
        return self._fp8_source.decode(x)

    @device_function
    def _from_f32(self, x: np.float32) -> Any:
        if self.target is F32:
            return x
        if self.target is F16:
            return cvt.f32_to_f16(x, self._mode)
        if self.target is BF16:
            if self._packs_since is not None and sm_version() >= self._packs_since:
                return cvt.f32_to_bf16(x, self._mode)
            return self._shorten(x) >> 16
        if self.target is TF32:
            return cvt.bits_to_f32(self._shorten(x))
        if sm_version() < 89:
            return self._fp8_target.encode(x)
        if self.target is E4M3:
            return cvt.f32_to_e4m3x2(x, np.float32(0))
        return cvt.f32_to_e5m2x2(x, np.float32(0))

    @cached_property
    def _packs_since(self) -> int | None:
        """The oldest architecture, if any, with an instruction that converts a pair."""
        if self.source is self.target or self.target.bytes > 2:
            return None
        if self.target is BF16 and self.rounding == "half_ulp_truncate":
            return None
        return 75 if self.target.is_integer else 89 if self.target.is_fp8 else 80

    @cached_property
    def _pair_storage(self) -> np.dtype:
        return np.dtype(f"u{2 * self.target.bytes}")

    @cached_property
    def _mode(self) -> str:
        if self.target.is_integer:
            return "rn" if self.rounding == "nearest" else "rz"
        return "rz" if self.rounding == "toward_zero" else "rn"

    @cached_property
    def _takes_integer(self) -> bool:
        return self.source.is_integer

    @cached_property
    def _gives_integer(self) -> bool:
        return self.target.is_integer

    @cached_property
    def _lowest(self) -> int:
        return int(np.iinfo(self.target.numpy).min)

    @cached_property
    def _highest(self) -> int:
        return int(np.iinfo(self.target.numpy).max)

    @cached_property
    def _shorten(self) -> Shortener:
        return Shortener(16 if self.target is BF16 else 13, self.rounding)

    @cached_property
    def _fp8_source(self) -> Fp8:
        return Fp8(self.source)

    @cached_property
    def _fp8_target(self) -> Fp8:
        return Fp8(self.target)


@device_function
def _round_to_odd(x: np.float64) -> np.float32:
    """Truncate, and set the last bit if that lost anything: a second rounding then cannot err."""
    truncated = cvt.f64_to_f32(x, "rz")
    return cvt.bits_to_f32(cvt.f32_to_bits(truncated) | int(np.float64(truncated) != x))


@cuda.jit
def _convert_rows(out: Any, converter: Converter, x: Any) -> None:
    row = cuda.grid(1)
    if row < len(out):
        values, results = Fragment(2, converter.source), Fragment(2, converter.target)
        values[0], values[1] = x[row, 0], x[row, 1]
        converter.fragment(results, values)
        out[row, 0], out[row, 1] = results[0], results[1]


def convert(x: Any, to: Any, rounding: str = "nearest", backend: str | None = None) -> np.ndarray:
    """Round an array with the device's own converter.

    Args:
        x: A float32 array, or one of any other element type.
        to: An element type, or "tf32", which comes back as float32.
        rounding: "nearest", "toward_zero" or "half_ulp_truncate"; see `Converter`.
        backend: Where to run, as for `gemm`.

    Returns:
        A NumPy array of the same shape.

    >>> convert(np.float32([0.3, 1000]), "e4m3", backend="sim").tolist()
    [0.3125, 448.0]
    """
    x = host_array(x, "x")
    converter = Converter(element_type(x.dtype), to, rounding)
    return map_rows(_convert_rows, 2, converter.target, [converter], [x], backend)
