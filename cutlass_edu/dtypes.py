"""The element types that the kernels know."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

__all__ = [
    "BF16", "E2M1", "E4M3", "E5M2", "ELEMENT_TYPES", "F16", "F32", "F64", "S8", "S32", "TF32",
    "U4", "U8", "ElementType", "element_type",
]  # fmt: skip


@dataclass(frozen=True, repr=False)
class ElementType:
    """One number format.

    Attributes:
        name: What PTX calls it, such as ``"bf16"``.
        numpy: The type of a host array of it.
        storage: The type that a kernel holds it in. Floats narrower than 32 bits travel as
            unsigned bit patterns, and only conversions and tensor cores look inside them.
        bits: The width of one element. If it is less than a byte, `storage` holds several.
    """

    name: str
    numpy: np.dtype
    storage: np.dtype
    bits: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", self.bits or 8 * self.storage.itemsize)

    @cached_property
    def bytes(self) -> int:
        """The size of one element, which must be a whole number of bytes."""
        return self.bytes_of(1)

    def bytes_of(self, count: int) -> int:
        """The size of so many elements, packed side by side."""
        if count * self.bits % 8:
            raise ValueError(
                f"{count} of {self}, at {self.bits} bits each, do not fill whole bytes"
            )
        return count * self.bits // 8

    @property
    def is_integer(self) -> bool:
        """Whether it is u4, s8, u8 or s32."""
        return self.numpy.kind in "iu" or self.name == "u4"

    @property
    def is_fp8(self) -> bool:
        """Whether it is e4m3 or e5m2."""
        return self.name in ("e4m3", "e5m2")

    @cached_property
    def accumulator(self) -> "ElementType":
        """The type in which products of this one are summed."""
        return S32 if self.is_integer else F64 if self.name == "f64" else F32

    @cached_property
    def default_output(self) -> "ElementType":
        """The type of a product of this one, unless the caller asks for another."""
        return BF16 if self.is_fp8 else S32 if self.is_integer else element_type(self.numpy)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Kernels tell types apart with `is`, so a copy of BF16 would compile to other code.
        if self in ELEMENT_TYPES:
            return element_type, (self.name,)
        if self in (U4, E2M1):
            return self.name.upper()  # The name of the constant.
        return ElementType, (self.name, self.numpy, self.storage, self.bits)

    def __repr__(self) -> str:
        return self.name


def _declare(name: str, numpy: type, storage: type | None = None, bits: int = 0) -> ElementType:
    return ElementType(name, np.dtype(numpy), np.dtype(storage or numpy), bits)


F64 = _declare("f64", np.float64)
F32 = _declare("f32", np.float32)
TF32 = _declare("tf32", np.float32)
F16 = _declare("f16", np.float16, np.uint16)
BF16 = _declare("bf16", ml_dtypes.bfloat16, np.uint16)
E4M3 = _declare("e4m3", ml_dtypes.float8_e4m3fn, np.uint8)
E5M2 = _declare("e5m2", ml_dtypes.float8_e5m2, np.uint8)
S8 = _declare("s8", np.int8)
U8 = _declare("u8", np.uint8)
S32 = _declare("s32", np.int32)

ELEMENT_TYPES = (F64, F32, TF32, F16, BF16, E4M3, E5M2, S8, U8, S32)

# No array holds these two as they are: they are the codes of a `QuantizedMatrix`.
U4 = _declare("u4", ml_dtypes.uint4, np.uint8, bits=4)
"""An integer from 0 to 15, the code of an "int4" weight. A byte holds two."""
E2M1 = _declare("e2m1", ml_dtypes.float4_e2m1fn, np.uint8, bits=4)
"""A sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6: the code of an "mxfp4" weight."""

# Reversed, so that "float32" names f32 and not tf32.
_BY_NAME = {name: t for t in reversed(ELEMENT_TYPES) for name in (t.name, t.numpy.name)}


def element_type(kind: Any) -> ElementType:
    """Look a type up by its name, or from a NumPy, ml_dtypes, PyTorch, CuPy or JAX type.

    >>> element_type("bf16"), element_type(np.int8)
    (bf16, s8)
    """
    if isinstance(kind, ElementType):
        return kind
    name = str(kind).removeprefix("torch.")
    if name not in _BY_NAME and kind is not None:
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(kind).name
    if name not in _BY_NAME:
        known = ", ".join(t.name for t in ELEMENT_TYPES)
        raise TypeError(f"{name} is not a supported element type; those are {known}")
    return _BY_NAME[name]
