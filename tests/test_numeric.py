import json
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, F32, F64, S8, S32, TF32, U8, element_type
from cutlass_edu.numeric import Converter, convert
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Fragment, unrolled

CASES = json.loads((Path(__file__).parent / "data" / "convert.json").read_text())["cases"]
NARROW = (F16, BF16, E4M3, E5M2)


@pytest.fixture(params=["", ":sm_75"], ids=["native", "sm_75"])
def target(request, backend):
    """Each backend with its own instructions, and with the oldest GPU's."""
    return backend + request.param


def assert_same_bits(actual, expected):
    """Any NaN matches any NaN."""
    assert actual.dtype == expected.dtype
    with np.errstate(invalid="ignore"):
        is_nan = expected != expected
        np.testing.assert_array_equal(actual != actual, is_nan)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@cuda.jit
def convert_threes(out, converter, x):
    """An odd length takes the one-at-a-time instructions."""
    values, results = Fragment(3, converter.source), Fragment(3, converter.target)
    for i in unrolled(3):
        values[i] = x[cuda.grid(1)]
    converter.fragment(results, values)
    out[cuda.grid(1)] = results[2]


@pytest.mark.parametrize(("to", "rounding"), sorted({(c["to"], c["round"]) for c in CASES}))
def test_equals_cutlass(to, rounding, target):
    kind = element_type(to)
    cases = [case for case in CASES if (case["to"], case["round"]) == (to, rounding)]
    x = np.uint32([case["in"] for case in cases]).view(np.float32)
    expected = np.array([case["out"] for case in cases], f"u{kind.bytes}").view(kind.numpy)
    assert_same_bits(convert(x, to, rounding, target), expected)

    singly = np.empty(len(x), kind.storage)
    ce.launch(convert_threes, 1, len(x), singly, Converter(F32, kind, rounding), x, backend=target)
    assert_same_bits(singly.view(kind.numpy), expected)


def patterns(kind):
    """Every fp8 value, or a spread of 16-bit ones that includes the ends."""
    count = 256**kind.bytes
    chosen = np.unique(
        np.r_[0 : count : count // 256 | 1, 0x7C00 % count, 0x7F80 % count, count - 1]
    )
    return chosen.astype(f"u{kind.bytes}").view(kind.numpy)


@pytest.mark.parametrize("kind", [*NARROW, S8, U8], ids=str)
def test_widening_is_exact(kind, target):
    x, wide = patterns(kind), kind.accumulator.numpy
    with np.errstate(invalid="ignore"):
        assert_same_bits(convert(x, wide, backend=target), x.astype(wide))


def finite_values(kind):
    with np.errstate(invalid="ignore"):
        values = np.arange(256**kind.bytes // 2, dtype=kind.storage).view(kind.numpy).astype(float)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("kind", NARROW, ids=str)
def test_values_around_every_tie_round_once(kind, source, target):
    values = finite_values(kind)
    below = np.arange(0, len(values) - 1, len(values) // 128 | 1)
    ties = ((values[below] + values[below + 1]) / 2).astype(source.numpy)
    x = np.stack([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = values[np.stack([below, below + below % 2, below + 1])]
    result = convert(np.stack([x, -x]), kind, backend=target)
    assert_same_bits(result, np.stack([expected, -expected]).astype(kind.numpy))


@pytest.mark.parametrize(
    ("x", "to", "rounding", "expected"),
    [
        (np.int32([-129, -128, 127, 2**31 - 1]), S8, "nearest", [-128, -128, 127, 127]),
        (np.int32([-1, 0, 255, 256]), U8, "nearest", [0, 0, 255, 255]),
        (np.int32([2**31 - 1, 2**24 + 1]), F64, "nearest", [2**31 - 1, 2**24 + 1]),
        (np.int32([2**24 + 3, -(2**24) - 3]), F32, "toward_zero", [2**24 + 2, -(2**24) - 2]),
        (np.float64([np.nan, 2**24 + 1, 2.5, -1e300]), S32, "nearest", [0, 2**24 + 1, 2, -(2**31)]),
        (np.float64([1e300, 1 - 1e-12]), F32, "toward_zero", [2.0**128 - 2.0**104, 1 - 2**-24]),
        (np.float64([1e300, -1e-300]), F16, "nearest", [np.inf, -0.0]),
        (np.float32([1 + 2**-11, 65520]), F16, "half_ulp_truncate", [1, np.inf]),
        (np.float32([1.99, 500]), E4M3, "toward_zero", [2, 448]),
        (np.float32([1.9, -1.9]), S8, "half_ulp_truncate", [1, -1]),
    ],
)
def test_other_sources_and_styles_that_fall_back(x, to, rounding, expected, backend):
    assert_same_bits(convert(x, to, rounding, backend), np.array(expected).astype(to.numpy))


@pytest.mark.parametrize("to", [BF16, TF32], ids=str)
@pytest.mark.parametrize("rounding", ["toward_zero", "half_ulp_truncate"])
def test_a_nan_in_the_dropped_bits_stays_nan(to, rounding, target):
    x = np.uint32([0x7F800001, 0xFF800001]).view(np.float32)
    assert np.isnan(convert(x, to, rounding, target).astype(np.float32)).all()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5)])
def test_any_shape_and_strides(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape).T
    assert_same_bits(convert(x, np.float16, backend="sim"), x.astype(np.float16))


def test_bad_arguments_are_named():
    x = np.zeros(2, np.float32)
    with pytest.raises(ValueError, match=r"rounding must be one of .* not 'up'"):
        convert(x, "f16", "up")
    with pytest.raises(TypeError, match="f4m3 is not a supported element type"):
        convert(x, "f4m3")
    with pytest.raises(TypeError, match="x must be a NumPy"):
        convert([1.0], "f16")


@cuda.jit
def convert_four(out, converter, x):
    values, results = Fragment(4, converter.source), Fragment(4, converter.target)
    ce.arch.global_load(values, x, 0)
    converter.fragment(results, values)
    ce.arch.global_store(out, 0, results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "arch", "packed"),
    [(BF16, "sm_80", "F2FP.BF16"), (E4M3, "sm_89", "F2FP.SATFINITE.E4M3"), (S8, "sm_75", "I2IP")],
    ids=str,
)
def test_pairs_share_an_instruction(to, arch, packed):
    arguments = np.empty(4, to.storage), Converter(F32, to), np.empty(4, np.float32)
    assert compile_kernel(convert_four, arguments, arch).sass().count(packed) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BF16, E4M3, E5M2], ids=str)
def test_types_that_the_oldest_gpu_lacks_assemble_for_it(kind):
    for source, to in ((F32, kind), (kind, F32)):
        arguments = np.empty(4, to.storage), Converter(source, to), np.empty(4, source.storage)
        compiled = compile_kernel(convert_four, arguments, "sm_75")
        assert compiled.stack_bytes == 0
        assert ".f64" not in compiled.ptx
