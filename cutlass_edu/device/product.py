"""Checking one product's arguments, and bringing them to the same axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutlass_edu.device.options import Options
from cutlass_edu.dtypes import ELEMENT_TYPES, F32, S32, TF32, ElementType, element_type
from cutlass_edu.epilogue import Reduce
from cutlass_edu.epilogue.ports import SCALES, Geometry, Port
from cutlass_edu.kernel.problem import MAX_EXTENT
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread.packing import PACKINGS

_TYPES = {kind.numpy: kind for kind in ELEMENT_TYPES if kind != TF32}


@dataclass(frozen=True)
class Product:
    """A checked product. Every view has the same batch axes, by broadcasting.

    Attributes:
        geometry: Its shape.
        operands: A as (..., M, K), and then each B as (..., N, K), the transpose of the caller's.
        a_type: A's element type.
        b_type: B's element type.
        result_types: That of each result.
        inputs: The epilogue's inputs by name: numbers, and views (..., M, N).
        block_scales: Those of A and of B, or None for one that has none.
    """

    geometry: Geometry
    operands: tuple[View, ...]
    a_type: ElementType
    b_type: ElementType
    result_types: tuple[ElementType, ...]
    inputs: dict[str, Any]
    block_scales: tuple[View | None, ...]

    @property
    def is_empty(self) -> bool:
        """Whether D has no elements."""
        return 0 in self.geometry.full_shape

    @property
    def types(self) -> str:
        """Those of A, B and the results, in words."""
        return f"{self.a_type} @ {self.b_type} -> {', '.join(map(str, self.result_types))}"

    @property
    def multiply_adds(self) -> int:
        """The work in it. Kernels compute whole tiles, so no extent counts as less than 32."""
        batch, m, n, _, _ = self.geometry
        extents = (max(extent, 32) for extent in (m, n, self.operands[0].shape[-1]))
        return 0 if self.is_empty else math.prod((*batch, *extents, len(self.operands) - 1))

    def with_a(self, a: View) -> "Product":
        """The same with a matrix A of other rows. Its inputs must not vary from row to row."""
        b, geometry = self.operands[1], self.geometry._replace(m=a.shape[0])
        a = a.broadcast_to(a.shape)
        a = a.restride((geometry.m, b.shape[1]), a.strides)  # An alpha of 0 has left none of K.
        inputs = {
            name: x.restride(geometry.full_shape, x.strides) if isinstance(x, View) else x
            for name, x in self.inputs.items()
        }
        return replace(self, geometry=geometry, operands=(a, b), inputs=inputs)


def check_product(values: Sequence[Any], options: Options) -> Product:
    """Hold one product's values, which are views and numbers by now, to their ports' rules."""
    formula = options.formula
    first_input, first_result = 1 + formula.products, len(values) - len(formula.results)
    given = list(zip(formula.ports, values, strict=True))
    a, b, *other_bs = values[:first_input]
    a_type, b_type = _input_types(a, b, options)
    for other in other_bs:
        if (other.shape, other.dtype) != (b.shape, b.dtype):
            error = ValueError if other.dtype == b.dtype else TypeError
            raise error(
                f"the two Bs must have one shape and type, not {b.shape} of {b.dtype} and "
                f"{other.shape} of {other.dtype}"
            )
    geometry, operands = _matrices(a, [b, *other_bs])
    result_types = tuple(
        _result_type(port, out, result, asked, a_type, geometry)
        for (port, out), result, asked in zip(
            given[first_result:], formula.results, options.out_dtypes, strict=True
        )
    )

    inputs, block_scales = {}, dict.fromkeys(SCALES)
    for port, value in given[first_input:first_result]:
        if not isinstance(value, View):
            if value is not None:
                inputs[port.name] = value
            continue
        port.check_type(value, (result_types[0], a_type.accumulator))
        if port.is_block_scale(value, geometry, a_type):
            if options.accumulate == "fast":
                raise ValueError(
                    f"{port.name} has one value per block, shape {value.shape}. Those are applied "
                    "as the accumulators are promoted, so accumulate cannot be 'fast'"
                )
            block_scales[port] = port.spread_blocks(value, geometry)
        else:
            inputs[port.name] = port.spread(value, geometry)
    unread = formula.unread(inputs, a_type.accumulator, result_types)
    inputs = {name: value for name, value in inputs.items() if name not in unread}
    operands = tuple(x[..., :0] for x in operands) if "a" in unread else operands
    scales = tuple(x if operands[0].shape[-1] else None for x in block_scales.values())
    return Product(geometry, operands, a_type, b_type, result_types, inputs, scales)


def _input_types(a: View, b: View, options: Options) -> tuple[ElementType, ElementType]:
    if options.accumulate == "fast" and a.dtype in _TYPES and not _TYPES[a.dtype].is_fp8:
        raise ValueError(f"accumulate='fast' is for fp8 only, and a has type {a.dtype}")
    if b.dtype in PACKINGS:
        return PACKINGS[b.dtype].partner(a.dtype), PACKINGS[b.dtype]
    for name, array in ("a", a), ("b", b):
        if _TYPES.get(array.dtype) in (None, S32):
            raise TypeError(
                f"{name} has type {array.dtype}, which no kernel multiplies; cast it to float64, "
                "float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8 or uint8"
            )
    a_type, b_type = _TYPES[a.dtype], _TYPES[b.dtype]
    if a_type != b_type and not (a_type.is_fp8 and b_type.is_fp8):
        raise TypeError(f"a has type {a.dtype} and b {b.dtype}; cast one to the type of the other")
    return (TF32, TF32) if options.tf32 and a_type == F32 else (a_type, b_type)


def _matrices(a: View, bs: Sequence[View]) -> tuple[Geometry, tuple[View, ...]]:
    """Apply ``np.matmul``'s rules on shapes."""
    b = bs[0]

    def refusal(why: str, may_be_reversed: bool = False) -> ValueError:
        hint = _reversed_axes_hint("a", a) or _reversed_axes_hint("b", b)
        return ValueError(f"a has shape {a.shape} and b {b.shape}, {why}{hint * may_be_reversed}")

    if not a.ndim or not b.ndim:
        raise refusal("but each needs at least one axis")
    matrix_axes = "m" * (a.ndim > 1) + "n" * (b.ndim > 1)
    operands = [a if a.ndim > 1 else a[None], *(x.T if x.ndim > 1 else x[None] for x in bs)]
    (*a_batch, m, k), (*b_batch, n, b_k) = (x.shape for x in operands[:2])
    if k != b_k:
        raise refusal(f"whose inner extents {k} and {b_k} differ", may_be_reversed=True)
    try:
        batch = np.broadcast_shapes(a_batch, b_batch) if a_batch or b_batch else ()
    except ValueError:
        raise refusal("whose batch axes do not broadcast together", may_be_reversed=True) from None
    if max(math.prod(batch), m, n, k) > MAX_EXTENT:
        raise refusal(
            f"but M, N, K and the batch must each be a tile below 2**31: at most {MAX_EXTENT:,}"
        )
    spread = tuple(x.broadcast_to((*batch, *x.shape[-2:])) for x in operands)
    return Geometry(batch, m, n, k, matrix_axes), spread


def _reversed_axes_hint(name: str, array: View) -> str:
    """Advice for a batch whose first axis is the contiguous one, which is what ``.T`` makes."""
    if array.ndim < 3 or array.strides[0] != array.itemsize:
        return ""
    return f". On a batch, .T reverses every axis; to transpose each matrix, write {name}.mT"


def _result_type(
    port: Port, out: View | None, result: Any, asked: Any, a_type: ElementType, geometry: Geometry
) -> ElementType:
    """The type of one result, which must agree with its array if the caller gave one."""
    wanted = {}
    for name, kind in ("out_dtype", asked), (port.name, out and out.dtype):
        if kind is not None:
            try:
                wanted[name] = _TYPES[element_type(kind).numpy]
            except TypeError as error:
                raise TypeError(f"{name}: {error}") from None
    if len(set(wanted.values())) > 1:
        own, other = wanted[port.name], wanted["out_dtype"]
        raise TypeError(f"{port.name} has type {own}, but out_dtype is {other}")
    if out is not None and out.shape != (shape := geometry.shape(result.axes)):
        raise ValueError(f"{port.name} has shape {out.shape}, but the result's is {shape}")
    if not isinstance(result, Reduce):
        return next(iter(wanted.values()), result.type or a_type.default_output)
    allowed = (S32, F32) if a_type.accumulator == S32 else (a_type.accumulator,)
    if (kind := next(iter(wanted.values()), allowed[0])) not in allowed:
        names = " or ".join(map(str, allowed))
        raise TypeError(f"the reduction {result.name!r} must have type {names}")
    return kind
