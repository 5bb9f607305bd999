"""Families, types, memory orders, ragged shapes, epilogues and schedules, crossed at random.

Against float64, small integers must be exact, and other values within their arithmetic's error.
"""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, F32, F64, S8, S32, TF32, U8
from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.kernel.schedulers import SCHEDULES
from cutlass_edu.runtime import resolve_backend

INPUTS = [F16, BF16, F32, TF32, F64, E4M3, E5M2, S8, U8]
ACTIVATIONS = {  # None has a slope above 1.2.
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "tanh": np.tanh,
}
ORDERS = ["rows", "columns", "aligned rows", "aligned columns", "backwards"]


def laid_out(x, order):
    """A copy of x in some memory order, with ones in every bit of the gaps."""
    if order.endswith("columns"):
        return laid_out(x.swapaxes(-1, -2), order.replace("columns", "rows")).swapaxes(-1, -2)
    *outer, n = x.shape
    room = {"rows": n, "aligned rows": n + -n % 16, "backwards": 2 * n}[order]
    whole = np.full((*outer, room * x.itemsize), 0xFF, np.uint8).view(x.dtype)
    copy = whole[..., ::-1, ::-2] if order == "backwards" else whole[..., :n]
    copy[...] = x
    return copy


def configs(family, kind):
    depth = {"hopper": 128 // kind.bytes, "multistage": 64 // kind.bytes, "simt": 16}[family]
    tiles = {"hopper": [(64, 64), (128, 64), (64, 128)]}.get(family, [(32, 32), (64, 32)])
    clusters = [(1, 1), (2, 1), (1, 2)] if family == "hopper" else [(1, 1)]

    def build(tile, cluster, schedule, slices):
        slices = slices if schedule.startswith("split_k") else 1
        return ce.GemmConfig(family, (*tile, depth), 2, cluster, schedule, slices)

    choices = map(st.sampled_from, (tiles, clusters, SCHEDULES, (2, 3, 7)))
    return st.builds(build, *choices)


def check_one_product(data, gemm, backend, family):
    def draw(strategy, label):
        return data.draw(strategy, label=label)

    gpu = resolve_backend(backend)
    usable = [t for t in INPUTS if family is None or FAMILIES[family].supports(t, t, gpu)]
    kind = draw(st.sampled_from(usable), "type")
    config = family and draw(configs(family, kind), "config")
    if config and gpu.sm >= 80 and family != "simt":
        config = replace(config, stages=draw(st.integers(2, 4), "stages"))
    random = np.random.default_rng(draw(st.integers(0, 2**32), "seed"))
    batch = draw(st.sampled_from([(), (), (2,)]), "batch")
    limits = (140, 140, 300) if family == "hopper" else (70, 70, 70)
    m, n, k = random.integers(1, limits if gpu.is_simulated else (600, 600, 1500)).tolist()
    is_exact = kind.is_integer or draw(st.booleans(), "small integers")

    def array(dtype, *shape):
        if np.dtype(dtype).kind in "iu":
            values = random.integers(0, 256, shape).astype(np.int8)
        else:
            values = random.integers(-2, 3, shape) if is_exact else random.normal(size=shape)
        values = values.astype(dtype)
        return laid_out(values, draw(st.sampled_from(ORDERS), "order")) if shape[1:] else values

    a, b = array(kind.numpy, *batch, m, k), array(kind.numpy, *batch[: random.integers(2)], k, n)
    output = draw(st.sampled_from([S32] if kind.is_integer else [kind.accumulator, F16]), "output")
    keywords = {"out": array(output.numpy, *batch, m, n), "tf32": kind is TF32, "config": config}
    expected, size = np.matmul(a, b, dtype=float), np.matmul(abs(a), abs(b), dtype=float)
    for name in draw(st.sets(st.sampled_from(["c", "bias"])).map(sorted), "addends"):
        keywords[name] = array(output.numpy, *((m, n) if name == "c" else (n,)))
    if not kind.is_integer and draw(st.booleans(), "scaled"):
        scale_a, scale_b = array(np.float32, m), array(np.float32, n)
        keywords |= {"alpha": 0.75, "scale_a": scale_a, "scale_b": scale_b}
        factor = 0.75 * np.outer(scale_a.astype(float), scale_b)
        expected, size = factor * expected, abs(factor) * size
    for name in {"c", "bias"} & keywords.keys():
        expected, size = expected + keywords[name], size + abs(keywords[name])
    name = draw(st.sampled_from([None, "relu"] if is_exact else list(ACTIVATIONS)), "activation")
    expected = ACTIVATIONS[name](expected)

    actual = gemm(a, b, activation=name, **keywords).astype(float)
    if is_exact:
        np.testing.assert_array_equal(actual, expected.astype(output.numpy))
        return
    # Each addition may lose one unit in its last place. Hopper adds fp8 with 13 fraction bits,
    # 32 at a time, and tf32 keeps 10 bits of each input.
    summing = (k + 4) * np.finfo(kind.accumulator.numpy).eps
    narrow = 2**-9 if kind is TF32 else 2**-8 if kind.is_fp8 else 0
    rounding = ml_dtypes.finfo(output.numpy)
    allowed = 1.2 * (summing + narrow) * size + float(rounding.eps) * abs(expected)
    allowed += float(rounding.smallest_subnormal)
    np.testing.assert_array_less(abs(actual - expected), allowed)


def crossing(examples):
    @pytest.mark.parametrize("family", ["hopper", "multistage", "simt", None])
    @settings(
        max_examples=examples,
        phases=[Phase.generate],  # Shrinking would compile a kernel for every try.
        suppress_health_check=list(HealthCheck),
    )
    @given(data=st.data())
    def test(gemm, backend, family, data):
        if family == "hopper" and resolve_backend(backend).sm != 90:
            pytest.skip("needs sm_90")
        check_one_product(data, gemm, backend, family)

    return test


test_a_few_crossings = pytest.mark.slow(crossing(8))
test_many_crossings = pytest.mark.exhaustive(crossing(100))
