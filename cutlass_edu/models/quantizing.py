"""`quantize`: rounding each weight to the nearest value that its group can hold."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np

from cutlass_edu.dtypes import E2M1, F32, ElementType
from cutlass_edu.models.host_copies import from_host, to_host
from cutlass_edu.models.packing import Plain
from cutlass_edu.models.quantized_matrix import (
    CODES,
    EXPONENT_BIAS,
    FLOATS,
    QuantizedMatrix,
    check_format,
    count_groups,
    without_blocks,
)
from cutlass_edu.thread.packing import BLOCK_N

_BAND_WEIGHTS = 2**18
_MOST_THREADS = 16


def quantize(w: Any, format: str = "int4", group: Any = ...) -> QuantizedMatrix:
    """Round a matrix to low-bit weights, which `gemm` takes as its `b`.

    Each group of weights along K gets a scale of `w`'s type. For the integer formats its codes run
    evenly from its least weight to its greatest, and zero is exact. For "e4m3" its largest
    magnitude becomes 448. For "mxfp4" the scale is the power of two that the OCP Microscaling
    format prescribes, so magnitudes above 6 times the scale are clipped. It is computed on the CPU.

    Args:
        w: (K, N) of float16, bfloat16 or float32, from any library that `gemm` takes. float64 is
            treated as float32. K and N may be any size.
        format: "int4", "int8", "e4m3" or "mxfp4".
        group: How many weights along K share a scale: 32, 64 or 128, or None for a whole column.
            By default 128, but "mxfp4" always has 32.

    Returns:
        A matrix in memory of `w`'s library, on `w`'s device.

    Raises:
        ValueError: For a wrong shape, format or group, or a weight that is not finite.
        TypeError: For a wrong type.

    Example:
        >>> import numpy as np
        >>> import cutlass_edu as ce
        >>> q = quantize(np.float16([[-3, 0], [12, 30], [4.2, 7.5]]), "int4")
        >>> q.dequantize().tolist()
        [[-3.0, 0.0], [12.0, 30.0], [4.0, 8.0]]
        >>> ce.gemm(np.ones((1, 3), np.float16), q, backend="sim").tolist()
        [[13.0, 38.0]]
    """
    group, values = check_format(format, group), to_host(w, "w")
    if values.ndim != 2:
        raise ValueError(f"w must have shape (K, N), not {values.shape}")
    if values.dtype not in FLOATS and values.dtype != np.float64:
        raise TypeError(f"w has type {values.dtype}; cast it to float16, bfloat16 or float32")
    (k, n), element = values.shape, FLOATS.get(values.dtype, F32)
    matrix = without_blocks((k, n), format, group, element)
    blocks = np.empty(matrix._packing.shape(k, n), np.uint8)
    # Columns are independent. A band of them stays in a core's cache from one step to the next,
    # and NumPy lets other threads run while it computes.
    strips = max(_BAND_WEIGHTS // (max(k, 1) * BLOCK_N), 1)

    def quantize_band(strip: int) -> None:
        columns = slice(strip * BLOCK_N, (strip + strips) * BLOCK_N)
        plain = _rounded(_as_float32(values, columns), CODES[format], group, element)
        blocks[strip : strip + strips] = QuantizedMatrix(*plain, format=format, group=group)._blocks

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(quantize_band, range(0, len(blocks), strips)))
    return matrix._holding(from_host(blocks, w))


def _as_float32(w: np.ndarray, columns: slice) -> np.ndarray:
    """Some columns of the weights, which must be finite."""
    with np.errstate(over="ignore"):
        band = w[:, columns].astype(np.float32, order="C")
    if not np.isfinite(band).all():
        row, column = np.argwhere(~np.isfinite(band))[0] + (0, columns.start)
        raise ValueError(f"w must be finite, and w[{row}, {column}] is {w[row, column]}")
    return band


def _rounded(w: np.ndarray, code: ElementType, group: int | None, element: ElementType) -> Plain:
    """The codes, scales and zero points of some weights."""
    k, n = w.shape
    rows, length = count_groups(k, group), group or max(k, 1)
    padded = np.pad(w, ((0, rows * length - k), (0, 0)))  # Zeros widen no group's range.
    rounding = _to_integers if code.is_integer else _to_floats
    codes, scales, zeros = rounding(padded.reshape(rows, length, n), code, element)
    return codes.reshape(padded.shape)[:k], scales[:, 0], None if zeros is None else zeros[:, 0]


def _to_integers(
    groups: np.ndarray, code: ElementType, element: ElementType
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes, scales and zero points for weights by (group, k, column)."""
    highest = 2**code.bits - 1
    least = groups.min(axis=1, keepdims=True, initial=0).astype(np.float64)
    scales = _rounded_up((groups.max(axis=1, keepdims=True, initial=0) - least) / highest, element)
    steps = np.where(scales == 0, 1, scales.astype(np.float32))
    zeros = np.rint(-least / steps).astype(np.float32)
    counts = _finite(np.rint(groups / steps), steps, element)
    return np.clip(counts + zeros, 0, highest).astype(np.uint8), scales, zeros.astype(np.uint8)


def _finite(counts: np.ndarray, steps: np.ndarray, element: ElementType) -> np.ndarray:
    """Step back from a multiple of the scale that is beyond the largest number of the type."""
    most = np.floor(float(ml_dtypes.finfo(element.numpy).max) / steps.astype(np.float64))
    most = np.minimum(most, 256).astype(np.float32)
    return np.maximum(np.minimum(counts, most, out=counts), -most, out=counts)


def _to_floats(
    groups: np.ndarray, code: ElementType, element: ElementType
) -> tuple[np.ndarray, np.ndarray, None]:
    """Codes and scales for weights by (group, k, column)."""
    largest = abs(groups).max(axis=1, keepdims=True).astype(np.float64)
    highest = float(ml_dtypes.finfo(code.numpy).max)
    if code is E2M1:  # The scale brings the largest magnitude into [4, 8).
        exponents = np.where(largest > 0, np.frexp(largest)[1] - 3, -EXPONENT_BIAS)
        exponents = exponents.clip(-EXPONENT_BIAS, EXPONENT_BIAS)
        scales = (exponents + EXPONENT_BIAS).astype(np.uint8)
        steps = (2.0**exponents).astype(np.float32)
    else:
        limit = float(ml_dtypes.finfo(element.numpy).max) / 455  # Even rounded up, 448 of it fit.
        scales = _rounded_up(np.minimum(largest / highest, limit), element)
        steps = np.where(scales == 0, 1, scales.astype(np.float32))
    codes = np.clip(groups / steps, -highest, highest).astype(code.numpy)
    return codes.view(np.uint8), scales, None


def _rounded_up(scales: np.ndarray, element: ElementType) -> np.ndarray:
    """Round scales up to their type, so that the codes still reach every weight."""
    rounded = scales.astype(element.numpy)
    bits = rounded.view(f"u{element.bytes}")
    bits += rounded.astype(np.float64) < scales
    return rounded
