"""The check accepts what a correct kernel may give, and refuses what a subtly wrong one does."""

from dataclasses import replace

import numpy as np
import pytest

from cutlass_edu.dtypes import BF16, E4M3, F16, F32, F64, S8, S32, TF32
from cutlass_edu.timing import verification
from cutlass_edu.timing.arrays import Arrays, Distribution, TorchArrays
from cutlass_edu.timing.case import Case, Matrix
from cutlass_edu.timing.verification import Trial
from cutlass_edu.timing.yardstick import result_type


def case_of(element, k=4096, **rest):
    matrices = Matrix(element), Matrix(element, "column"), Matrix(result_type(element))
    return Case(24, 16, k, *matrices, **rest)


def exact(a, b, c, bias, d, skip=0):
    product = a[..., skip:].astype(np.float64) @ b[..., skip:, :].astype(np.float64)
    d[...] = product.astype(d.dtype)


LONG_SUMS = [
    *(case_of(element) for element in (F64, F32, F16, BF16, S8, E4M3)),
    case_of(TF32),
    case_of(E4M3, accumulate="fast"),
    case_of(BF16, batch=2),
]


@pytest.mark.parametrize("case", LONG_SUMS, ids=lambda x: f"{x.a.element}-{x.accumulate}-{x.batch}")
def test_one_missing_term_of_4096_is_found(case):
    trial = Trial(case, Arrays(0))
    assert trial.check(exact).fault is None
    assert "should be" in trial.check(lambda *operands: exact(*operands, skip=1)).fault


def test_a_missing_tile_of_the_longest_sum_is_found():
    trial = Trial(case_of(BF16, k=65536), Arrays(0))
    assert trial.check(exact).fault is None
    assert trial.check(lambda *operands: exact(*operands, skip=64)).fault


def test_tf32_does_not_pass_for_true_f32():
    def truncating(a, b, c, bias, d):
        exact(*((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b)), c, bias, d)

    assert Trial(case_of(F32, k=256), Arrays(0)).check(truncating).fault
    assert Trial(case_of(TF32, k=256), Arrays(0)).check(truncating).fault is None


@pytest.mark.parametrize("element", [BF16, F64, S8])
def test_one_unwritten_element_is_named(element, monkeypatch):
    monkeypatch.setattr(verification, "_PIECE", 64)

    def forgetful(a, b, c, bias, d):
        poison = d[21, 5].copy()
        exact(a, b, c, bias, d)
        d[21, 5] = poison

    assert Trial(case_of(element, k=64), Arrays(0)).check(forgetful).fault.startswith("d[21, 5] is")


def test_an_integer_that_is_off_by_one_is_found():
    def off(a, b, c, bias, d):
        exact(a, b, c, bias, d)
        d[0, 0] += 1

    assert Trial(case_of(S8), Arrays(0)).check(off).fault


def test_the_error_is_that_of_the_outputs_rounding():
    assert 1e-3 < Trial(case_of(BF16), Arrays(0)).check(exact).error < 2**-8


EPILOGUES = [
    case_of(BF16, 72, alpha=0.5, beta=-2, c=Matrix(F32, "column"), bias=True, activation="gelu"),
    case_of(F16, 72, activation="gelu_tanh", bias=True),
    case_of(BF16, 72, activation="quick_gelu", alpha=0.1),
    case_of(F16, 72, alpha=1e4),  # Some results overflow.
    case_of(TF32, 40, activation="silu"),
    case_of(F32, 8, activation="sigmoid"),
    case_of(F64, 8, activation="tanh", alpha=0.1),
    case_of(E4M3, 300, accumulate="fast"),
    replace(case_of(E4M3, 72, alpha=30), d=Matrix(E4M3, "column")),  # Some saturate.
    case_of(S8, 72, beta=1, c=Matrix(S32)),
    replace(case_of(S8, 72, alpha=0.03, activation="relu"), d=Matrix(S8)),
    case_of(BF16, 72, groups=(8, 16)),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", EPILOGUES, ids=lambda x: f"{x.a.element}-{x.d}-{x.activation}")
def test_our_kernels_pass_and_a_wrong_alpha_does_not(case):
    trial = Trial(case, Arrays(1))
    assert trial.check(case.gemm(backend="sim")).fault is None
    assert trial.check(replace(case, alpha=case.alpha * 1.05).gemm(backend="sim")).fault


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "uniform", "sequential", "identity"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_distributions(kind, library):
    if library == "torch":
        pytest.importorskip("torch")
    arrays = Arrays(0) if library == "numpy" else TorchArrays(0, "cpu")
    case, distribution = case_of(F32, k=64), Distribution(kind, start=2, width=4, scale=1)
    a, b, *_ = (x if x is None else np.asarray(x) for x in arrays.operands(case, distribution))
    assert a.flags.c_contiguous and b.flags.f_contiguous
    assert np.array_equal(a * 2, np.round(a * 2))
    assert {
        "gaussian": abs(a.mean() - 2) < 0.4 and abs(a.std() - 4) < 0.4,
        "uniform": (a.min(), a.max()) == (2, 6),
        "sequential": np.array_equal(a.ravel(), 2 + 4 * np.arange(a.size)),
        "identity": np.array_equal(a, np.eye(24, 64)) and np.array_equal(b, np.eye(64, 16)),
    }[kind]
    assert Trial(case, arrays, distribution).check(case.gemm(backend="sim")).fault is None
