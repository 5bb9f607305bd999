from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from cutlass_edu.arch.tensor_core import multiply_accumulate
from cutlass_edu.dtypes import BF16, E4M3, F16, F64, S8, TF32, U8, element_type

RECORDED = np.load(Path(__file__).parents[1] / "data" / "h100_products.npz")
RESULTS = [key for key in RECORDED if not key.endswith(("/a", "/b"))]


def chain(a, b, a_type, b_type, **options):
    """Sum over K as a mainloop does, 32 bytes an instruction."""
    acc = np.zeros((a.shape[0], b.shape[1]), a_type.accumulator.numpy)
    step = 32 // a_type.bytes
    for k in range(0, a.shape[1], step):
        part = slice(k, k + step)
        acc = multiply_accumulate(a[:, part], b[part], acc, a_type, b_type, **options)
    return acc


@pytest.mark.parametrize("key", RESULTS)
def test_equals_products_recorded_on_an_h100(key):
    case, kind = key.rsplit("/", 1)
    names = case.split("/")[0].split("_")
    a_type, b_type = element_type(names[0]), element_type(names[-1])
    a, b = RECORDED[f"{case}/a"].view(a_type.numpy), RECORDED[f"{case}/b"].view(b_type.numpy).T
    stretch = 128 if kind == "promoted" else len(b)
    result = sum(
        chain(a[:, k : k + stretch], b[k : k + stretch], a_type, b_type)
        for k in range(0, len(b), stretch)
    )
    np.testing.assert_array_equal(result.view(np.uint32), RECORDED[key].view(np.uint32))


def test_fp8_adder_is_narrow_only_in_wgmma():
    a, b = np.ones((1, 32), E4M3.numpy), np.ones((32, 1), E4M3.numpy)
    acc = np.full((1, 1), 2.0**14, np.float32)
    assert multiply_accumulate(a, b, acc, E4M3, E4M3) == 2**14
    assert multiply_accumulate(a, b, acc, E4M3, E4M3, mma_sync=True) == 2**14 + 32


def test_tf32_ignores_the_low_13_bits():
    a = np.full((1, 8), 1 + 2.0**-10 + 2.0**-11 + 2.0**-12, np.float32)
    assert chain(a, np.ones((8, 1), np.float32), TF32, TF32) == 8 + 2.0**-7


def test_integers_wrap():
    a, b = np.full((1, 32), -128, np.int8), np.full((32, 1), 255, np.uint8)
    acc = np.full((1, 1), -(2**31), np.int32)
    assert multiply_accumulate(a, b, acc, S8, U8) == 2**31 - 32 * 128 * 255


@pytest.mark.parametrize("kind", [F16, BF16, TF32, F64])
def test_infinities_and_nan(kind):
    a = np.array([[np.inf, 1], [np.inf, -np.inf], [np.nan, 0], [1, 2]]).astype(kind.numpy)
    b = np.array([[1, 0], [1, 1]]).astype(kind.numpy)
    expected = [[np.inf, np.nan], [np.nan, np.nan], [np.nan, np.nan], [3, 2]]
    np.testing.assert_array_equal(chain(a, b, kind, kind), expected)


@pytest.mark.parametrize("scale", [1.0, 1e-155, 1e150])
def test_f64_is_a_chain_of_fused_multiply_adds(scale):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(16, 4)) * scale, random.normal(size=(4, 8)) * scale
    expected = np.zeros((16, 8))
    for m, n, k in np.ndindex(16, 8, 4):
        expected[m, n] = Fraction(a[m, k]) * Fraction(b[k, n]) + Fraction(expected[m, n])
    np.testing.assert_array_equal(chain(a, b, F64, F64), expected)
