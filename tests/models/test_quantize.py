"""`quantize` and `QuantizedMatrix` on the host: their formulas, their round trips, their errors."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutlass_edu as ce
from cutlass_edu.dtypes import E2M1, U4

BF16 = ml_dtypes.bfloat16
GROUPS = [32, 64, 128, None]
FORMATS = [(name, group) for name in ("int4", "int8", "e4m3") for group in GROUPS] + [("mxfp4", 32)]
TYPES = [np.float16, BF16, np.float32]
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

sizes = st.tuples(st.integers(0, 300), st.integers(0, 140))
seeds = st.integers(0, 2**32)


def spread(table, k, group):
    """A value for each group, repeated for each of its weights."""
    return np.float64(table).repeat(group or k, axis=0)[:k]


def weights(random, shape, dtype):
    """Small weights, with a few a thousand times larger, and a first group of zeros."""
    w = random.normal(0, 0.05, shape) * np.where(random.random(shape) < 0.01, 1000, 1)
    w[:128, :1] = 0
    return w.astype(dtype)


@given(st.sampled_from(FORMATS), st.sampled_from(TYPES), sizes, seeds)
def test_plain_arrays_come_back_and_mean_what_the_formula_says(kind, dtype, shape, seed):
    (name, group), (k, n), random = kind, shape, np.random.default_rng(seed)
    levels, tables = 256 if name in ("int8", "e4m3") else 16, (-(-k // group) if group else 1, n)
    codes, zeros = random.integers(0, levels, shape), random.integers(0, levels, tables)
    scales = random.normal(size=tables).astype(dtype)
    if name == "mxfp4":
        scales, zeros = random.integers(100, 150, tables).astype(np.uint8), None
        expected = E2M1_VALUES[codes] * 2 ** (spread(scales, k, group) - 127)
    elif name == "e4m3":
        codes, zeros = np.where(codes % 128 == 127, 0, codes), None
        values = np.float64(codes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn))
        expected = values * spread(scales, k, group)
    else:
        expected = (codes - spread(zeros, k, group)) * spread(scales, k, group)

    q = ce.QuantizedMatrix(codes, scales, zeros, format=name, group=group)
    assert (q.shape, q.format, q.group) == (shape, name, group)
    np.testing.assert_array_equal(q.codes, codes.astype(np.uint8), strict=True)
    np.testing.assert_array_equal(q.dequantize(np.float32), np.float32(expected), strict=True)
    if k:
        np.testing.assert_array_equal(q.scales, scales, strict=True)
        np.testing.assert_array_equal(q.zeros, zeros)


@given(st.sampled_from(FORMATS), st.sampled_from(TYPES), sizes, seeds)
def test_each_weight_is_rounded_to_the_nearest_code(kind, dtype, shape, seed):
    (name, group), k = kind, shape[0]
    w = weights(np.random.default_rng(seed), shape, dtype)
    q = ce.quantize(w, name, group)
    assert (q.dequantize().dtype, q.dequantize().shape) == (w.dtype, w.shape)
    if not w.size:
        return
    w, starts = np.float64(w), np.arange(0, k, group or k)
    high = spread(np.maximum.reduceat(w.clip(0), starts), k, group)
    low = spread(np.minimum.reduceat(w.clip(None, 0), starts), k, group)
    largest = np.maximum(high, -low)
    # Each is half a step of the format. A scale is rounded up, by 2**-7 at most or a subnormal.
    allowed = {
        "int4": (high - low) / 15 / 2,
        "int8": (high - low) / 255 / 2,
        "e4m3": np.maximum(abs(w) / 16, largest / 448 / 1024),
        "mxfp4": np.maximum(abs(w) / 4, largest / 16),
    }[name] * 1.01 + 2**-24
    result = q.dequantize(np.float32)
    np.testing.assert_array_less(abs(result - w), allowed)
    assert not result[w == 0].any()


@pytest.mark.parametrize("name", ["int4", "int8", "e4m3", "mxfp4"])
@pytest.mark.parametrize("dtype", TYPES)
def test_the_extremes_of_a_type_stay_finite(name, dtype):
    info = ml_dtypes.finfo(dtype)
    top, tiny = float(info.max), float(info.smallest_subnormal)
    w = np.array([[top, top, -top, tiny], [-top, 0, top / 3, -tiny]]).astype(dtype)
    result = np.float64(ce.quantize(w, name).dequantize())
    np.testing.assert_allclose(result, np.float64(w), rtol=0, atol=top / 3.9)


def test_a_matrix_of_several_bands_is_its_columns_side_by_side():
    w = weights(np.random.default_rng(0), (4100, 150), np.float16)
    apart = [ce.quantize(w[:, i : i + 50]).dequantize() for i in range(0, 150, 50)]
    np.testing.assert_array_equal(ce.quantize(w).dequantize(), np.hstack(apart))
    w[7, 140] = np.nan
    with pytest.raises(ValueError, match=r"w\[7, 140\] is nan"):
        ce.quantize(w)


def test_mxfp4_has_the_scales_of_its_standard():
    q = ce.quantize(np.float32([[4, 7.9, 3.9, 0], [1, -0.74, 1, 0]]), "mxfp4")
    assert q.scales.tolist() == [[127, 127, 126, 0]]
    assert q.dequantize().tolist() == [[4, 6, 3, 0], [1, -0.5, 1, 0]]


def test_zero_points_default_to_the_middle_and_sizes_are_small():
    q = ce.QuantizedMatrix(np.zeros((256, 64), int), np.ones((2, 64), np.float16))
    assert (q.dequantize() == -8).all()
    assert q.nbytes * 8 / (256 * 64) == 4.25


def test_a_pickle_or_a_copy_is_the_same_matrix():
    q = ce.quantize(weights(np.random.default_rng(0), (70, 9), np.float32), "mxfp4")
    for other in pickle.loads(pickle.dumps(q)), copy.deepcopy(q):
        np.testing.assert_array_equal(other.dequantize(), q.dequantize(), strict=True)
    for kind in U4, E2M1, q._packing:
        assert pickle.loads(pickle.dumps(kind)) is kind


@pytest.mark.slow
def test_results_are_in_the_library_of_the_weights():
    torch = pytest.importorskip("torch")
    w = torch.randn(9, 70, generator=torch.Generator().manual_seed(0)).bfloat16().t()
    q = ce.quantize(w, "int8", 64)
    assert (q.codes.dtype, q.scales.dtype, q.dequantize().dtype) == (torch.uint8, w.dtype, w.dtype)
    torch.testing.assert_close(q.dequantize(), w, atol=0.03, rtol=0)
    moved = q.to(np.empty(0))
    np.testing.assert_array_equal(moved.dequantize("f32"), q.dequantize(torch.float32).numpy())


ONES, CODES, SCALES = np.ones((40, 3), "f2"), np.ones((40, 3), "u1"), np.ones((1, 3), "f2")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ce.quantize(ONES, "int3"), ValueError, "not 'int3'"),
        (lambda: ce.quantize(ONES, "int4", 48), ValueError, "not 48"),
        (lambda: ce.quantize(ONES, "int4", 32.0), ValueError, "not 32.0"),
        (lambda: ce.quantize(ONES, "mxfp4", 128), ValueError, "must be 32, not 128"),
        (lambda: ce.quantize(ONES[0]), ValueError, r"not \(3,\)"),
        (lambda: ce.quantize(CODES), TypeError, "uint8"),
        (lambda: ce.quantize([[1.0]]), TypeError, "list"),
        (lambda: ce.quantize(np.float32([[0, np.inf]])), ValueError, r"w\[0, 1\] is inf"),
        (lambda: ce.QuantizedMatrix(CODES * 16, SCALES), ValueError, "0 to 15.* to 16"),
        (lambda: ce.QuantizedMatrix(ONES, SCALES), TypeError, "codes must be integers"),
        (lambda: ce.QuantizedMatrix(CODES, SCALES, group=32), ValueError, r"must be \(2, 3\)"),
        (lambda: ce.QuantizedMatrix(CODES, SCALES, CODES), ValueError, "zeros has shape"),
        (lambda: ce.QuantizedMatrix(CODES, SCALES * np.nan), ValueError, "nan"),
        (lambda: ce.QuantizedMatrix(CODES, CODES[:1]), TypeError, "scales has type uint8"),
        (lambda: ce.QuantizedMatrix(CODES * 127, SCALES, format="e4m3"), ValueError, "NaN"),
        (lambda: ce.QuantizedMatrix(CODES, SCALES, CODES, format="e4m3"), ValueError, "no zero"),
        (lambda: ce.quantize(ONES).dequantize(np.int8), TypeError, "int8"),
    ],
)
def test_a_wrong_argument_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
