import json
from pathlib import Path

import numpy as np
import pytest

from cutlass_edu.dtypes import BF16, F16, F32, S32, element_type
from cutlass_edu.epilogue import (
    LinearCombination,
    LinearCombinationGeneric,
    LinearCombinationRelu,
    ScaleType,
)

CASES = json.loads((Path(__file__).parents[1] / "data" / "epilogue.json").read_text())["cases"]


def values(bits, kind):
    return np.array(bits, f"u{kind.bytes}").view(kind.numpy)[()]


def canonical_bits(x):
    """Any NaN matches any NaN."""
    with np.errstate(invalid="ignore"):
        return np.where(x != x, -1, x.view(f"u{x.itemsize}").astype(np.int64)).tolist()


def check_against_cutlass(case, backend):
    output, accumulator, compute = map(element_type, case["types"].split("/"))
    scalars = {k: values(case[k], compute) for k in ("alpha", "beta", "threshold") if k in case}
    op = (LinearCombinationRelu if case["op"] == "relu" else LinearCombination)(
        **scalars,
        scale_type=ScaleType(case["scale_type"]),
        output=output.numpy,
        accumulator=accumulator.numpy,
        compute=compute.numpy,
    )
    if "k" in case:
        op = op.for_k_partition(*case["k"])
    assert op.is_source_needed == case["source_needed"], case
    source = values(case["src"], output) if case["form"] == "acc_src" else None
    per_channel = {k: values(case[k], compute) for k in ("scale", "bias") if k in case}
    result = op.apply(values(case["acc"], accumulator), source, **per_channel, backend=backend)
    assert canonical_bits(result) == canonical_bits(values(case["out"], output)), case


@pytest.mark.parametrize(("types", "op"), sorted({(c["types"], c["op"]) for c in CASES}))
def test_equals_cutlass(types, op, backend):
    for case in CASES:
        if (case["types"], case["op"]) == (types, op):
            check_against_cutlass(case, backend)


def test_the_oldest_gpu_clamps_alike(backend):
    cases = [c for c in CASES if c["types"] == "bf16/f32/f32" and c["tag"] != "grid"]
    assert {"signed_zero", "nan_inf"} <= {case["tag"] for case in cases}
    for case in cases:
        if case["op"] == "relu":
            check_against_cutlass(case, f"{backend}:sm_75")


def test_scalars_in_memory_are_read_when_it_runs(backend):
    alpha, beta = np.float32([2]), np.array(0, np.float16)
    op = LinearCombinationRelu(alpha, beta, threshold=-5)
    assert op.is_source_needed
    alpha[0], beta[()] = 3, 10
    result = op.apply(np.float32([1, -9]), np.float32([1, 1]), backend=backend)
    assert result.tolist() == [13, -5]


def test_new_scalars_need_no_new_kernel():
    types = {"output": BF16, "accumulator": F32}
    first, _ = LinearCombinationRelu(**types).for_kernel()
    second, params = LinearCombinationRelu(2, 3, np.nan, **types).for_kernel()
    assert first == second
    assert params == (2, 3, -np.inf)


def test_unscaled_integers_stay_exact(backend):
    odd = np.int32([2**24 + 1, -(2**24) - 1, 2**31 - 1])
    result = LinearCombinationRelu(beta=1).apply(odd, np.int32(2)[None], backend=backend)
    assert result.tolist() == [2**24 + 3, 0, 2**31 - 1]
    assert LinearCombination(compute=F32).apply(odd, backend=backend)[0] == 2**24


def test_float64_stays_float64(backend):
    op = LinearCombinationRelu(alpha=0.1, threshold=-0.0)
    result = op.apply(np.float64([3, -3, np.nan, 0]), backend=backend)
    np.testing.assert_array_equal(result, [0.1 * 3, 0, np.nan, 0])
    assert np.signbit(result[[1, 3]]).tolist() == [True, False]


def test_rounding_style_reaches_the_output(backend):
    op = LinearCombination(rounding="toward_zero", output=np.int8)
    assert op.apply(np.float32([1.9, -1.9]), backend=backend).tolist() == [1, -1]


@pytest.mark.parametrize(
    "op", [LinearCombinationRelu(2, 3), LinearCombinationGeneric(2, 3, lambda x: max(x, 0))]
)
def test_partitions_chain_to_the_whole(op):
    slices = np.float32([[-50, 5], [20, -9], [40, 1]])
    d = np.float32([1, 1])
    for index, acc in enumerate(slices):
        d = op.for_k_partition(index, len(slices)).apply(acc, d, backend="sim")
    assert d.tolist() == [23, 0]


def test_arrays_broadcast_and_keep_their_shape():
    acc = np.arange(15, dtype=np.float32).reshape(5, 3).T
    result = LinearCombination(output=F16).apply(acc, bias=np.arange(5), backend="sim")
    np.testing.assert_array_equal(result, (acc + np.arange(5)).astype(np.float16), strict=True)


def test_only_activations_are_heavy():
    assert not LinearCombinationRelu().is_heavy
    assert not LinearCombinationGeneric(activation="relu").is_heavy
    assert LinearCombinationGeneric(activation="gelu").is_heavy


ONES = np.ones(4, np.float32)
PER_CHANNEL = LinearCombinationRelu(scale_type=ScaleType.ONLY_ALPHA_PER_CHANNEL_SCALING)


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (TypeError, "alpha must be a real number", lambda: LinearCombination("2")),
        (TypeError, "beta must be a real number", lambda: LinearCombination(1, 2j)),
        (
            ValueError,
            r"alpha must have one element, not shape \(4,\)",
            lambda: LinearCombination(ONES),
        ),
        (
            TypeError,
            "threshold must be a real number",
            lambda: LinearCombinationRelu(threshold=None),
        ),
        (
            TypeError,
            "scale_type must be a ScaleType",
            lambda: LinearCombination(scale_type="Default"),
        ),
        (ValueError, "rounding must be one of", lambda: LinearCombination(rounding="up")),
        (TypeError, "compute must be .* not bf16", lambda: LinearCombination(compute=BF16)),
        (ValueError, "not 2 of 2", lambda: LinearCombination().for_k_partition(2, 2)),
        (ValueError, "accumulator and output types", lambda: LinearCombination().for_kernel()),
        (
            TypeError,
            "output type is f16, not f32",
            lambda: LinearCombination(output=F16).apply(ONES, ONES),
        ),
        (ValueError, "not both", lambda: LinearCombination().apply(ONES, ONES, bias=ONES)),
        (ValueError, "scale needs a bias", lambda: PER_CHANNEL.apply(ONES, scale=ONES)),
        (ValueError, "needs a scale", lambda: PER_CHANNEL.apply(ONES, bias=ONES)),
        (
            ValueError,
            r"acc \(4,\), source \(3,\)",
            lambda: LinearCombination().apply(ONES, ONES[:3]),
        ),
        (
            ValueError,
            "alpha must be an int32",
            lambda: LinearCombination(0.5, compute=S32).apply(ONES),
        ),
    ],
)
def test_bad_arguments_are_named(error, message, action):
    with pytest.raises(error, match=message):
        action()
