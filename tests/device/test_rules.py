"""What `gemm`, `grouped_gemm` and `plan` promise about shapes, types, options and errors."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import cutlass_edu as ce
from cutlass_edu.epilogue import LinearCombination, LinearCombinationRelu


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 4, 5), (5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 4, 5), (2, 5, 3)),
        ((2, 1, 4, 5), (2, 5, 3)),
        ((0, 4, 5), (5, 3)),
    ],
)
def test_shapes_are_those_of_matmul(gemm, integers, a_shape, b_shape):
    a, b = integers(*a_shape), integers(*b_shape)
    c = integers(*np.shape(a @ b)) if a.ndim + b.ndim > 2 else None
    assert_array_equal(gemm(a, b, c), a @ b + (0 if c is None else c), strict=True)


def test_batch_axes_with_no_common_stride(gemm, integers):
    a, b = integers(2, 4, 2, 8).swapaxes(1, 2), integers(2, 2, 8, 3).swapaxes(0, 1)
    c, out = integers(2, 1, 1, 3), np.full((2, 4, 2, 3), np.nan, np.float16).swapaxes(1, 2)
    assert_array_equal(gemm(a, b, c, out=out), a @ b + c)


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    [
        *((kind, kind, kind) for kind in (np.float64, np.float32, np.float16, bfloat16)),
        (float8_e4m3fn, float8_e4m3fn, bfloat16),
        (float8_e5m2, float8_e4m3fn, bfloat16),
        (np.int8, np.int8, np.int32),
        (np.uint8, np.uint8, np.int32),
    ],
)
def test_result_types(gemm, integers, a_type, b_type, result):
    a, b = abs(integers(3, 5)), abs(integers(5, 4))
    assert_array_equal(
        gemm(a.astype(a_type), b.astype(b_type)), (a @ b).astype(result), strict=True
    )


def test_float32_is_true_float32_unless_tf32_is_asked_for(gemm):
    a, b = np.full((1, 1), 1 + 2**-20, np.float32), np.ones((1, 1), np.float32)
    assert (gemm(a, b).item(), gemm(a, b, tf32=True).item()) == (1 + 2**-20, 1)


def test_the_whole_formula(gemm, integers):
    a, b, c, aux = integers(2, 6, 8), integers(8, 4), integers(6, 1), integers(2, 6, 4)
    rows, columns, bias = (integers(n, dtype=np.float32) for n in (6, 4, 4))
    d = gemm(
        a, b, c, alpha=2, beta=-1, scale_a=rows, scale_b=columns[None], bias=bias, aux=aux,
        activation=lambda x, gate: x * gate + 0.5, out_dtype=np.float16,
    )  # fmt: skip
    assert_array_equal(d, (2 * (rows[:, None] * a) @ (columns * b) - c + bias) * aux + 0.5)


def test_closures_made_in_a_loop_each_keep_their_own_value(gemm):
    x = np.ones((8, 8), np.float16)

    def sweep():
        return [gemm(x, x, activation=lambda v: v + shift)[0, 0] for shift in (1, 2)]  # noqa: B023

    assert sweep() == sweep() == [9, 10]


def test_scalars_may_be_in_device_memory(gemm, integers):
    a, b, c = integers(3, 8), integers(8, 4), integers(3, 4)
    alpha, beta, scale = np.float32([2]), np.float32([[3]]), np.float32([0.5])
    assert_array_equal(gemm(a, b, c, alpha=alpha, beta=beta, scale_a=scale), a @ b + 3 * c)
    alpha[0] = 4
    assert_array_equal(gemm(a, b, c, alpha=alpha, beta=beta, scale_a=scale), 2 * a @ b + 3 * c)


def test_a_functor_gives_the_epilogue_and_its_type(gemm, integers):
    a, b = integers(3, 8), integers(8, 4)
    d = gemm(a, b, epilogue=LinearCombinationRelu(alpha=2, threshold=1, output=np.float32))
    assert_array_equal(d, np.maximum(2 * a @ b, 1).astype(np.float32), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["blocks", "columns", "bfloat16 blocks", "nothing"])
def test_block_scales(gemm, integers, other):
    a, b = integers(3, 200, dtype=np.float64), integers(200, 130, dtype=np.float64)
    scale_a, blocks = 2 ** integers(3, 2, dtype=np.float32), 2 ** integers(2, 2, dtype=np.float32)
    spread = np.kron(blocks, np.ones((128, 128)))[:200, :130]
    scale_b, factors = {
        "blocks": (blocks, spread),
        "bfloat16 blocks": (blocks.astype(bfloat16), spread),
        "columns": (spread[0].astype(np.float32), spread[0]),
        "nothing": (None, 1),
    }[other]
    d = gemm(a.astype(float8_e4m3fn), b.astype(float8_e4m3fn), scale_a=scale_a, scale_b=scale_b)
    expected = (a * np.repeat(scale_a, 128, axis=1)[:, :200]) @ (b * factors)
    assert_array_equal(d, expected.astype(bfloat16))


def test_elements_that_start_on_any_byte(gemm, integers):
    def shifted(x):
        moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
        moved[...] = x
        return moved

    a, b, c, bias = integers(3, 8), integers(8, 4), integers(3, 4), integers(4)
    out = shifted(np.full((3, 4), np.nan, np.float16))
    gemm(shifted(a), shifted(b), shifted(c), bias=shifted(bias), out=out)
    assert_array_equal(out, a @ b + c + bias)


def test_byte_swapped_read_only_and_broadcast_host_arrays(backend, integers):
    a, b = integers(3, 8), np.broadcast_to(integers(1, 4), (8, 4))
    out = np.zeros((3, 8), ">f2")[:, ::-2]
    assert ce.gemm(a.astype(">f2"), b, out=out, backend=backend) is out
    assert_array_equal(out, a @ b)
    assert_array_equal(ce.gemm(a.astype(">f2"), b, backend=backend), a @ b, strict=True)


def test_groups_take_the_same_options(grouped_gemm, integers):
    a = [integers(3, 8), integers(16, 1).T, integers(2, 5, 24)]
    b = [integers(8, 4), integers(8, 16).T, integers(24, 7)]
    bias, rows = [integers(x.shape[1]) for x in b], [integers(x.shape[-2]) for x in a]
    results = grouped_gemm(a, b, alpha=[1, 2, 3], scale_a=rows, bias=bias, activation="relu")
    for i, d in enumerate(results):
        assert_array_equal(d, np.maximum((i + 1) * rows[i][:, None] * a[i] @ b[i] + bias[i], 0))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_an_empty_sum_beside_a_strided_row_and_column(integers, arch):
    a, b = integers(16, 8)[:, :1].T, integers(16, 8)[:, :1]
    empty = integers(5, 0), integers(0, 8)
    dot, zeros = ce.grouped_gemm([a, empty[0]], [b, empty[1]], backend=f"sim:{arch}")
    assert_array_equal(dot, a @ b)
    assert_array_equal(zeros, np.zeros((5, 8)))


def test_groups_that_differ_in_their_epilogues(grouped_gemm, integers):
    a, b, c = integers(3, 8), integers(8, 4), integers(3, 4)
    with_c, without = grouped_gemm([a, a], [b, b], [c, None])
    assert_array_equal([with_c, without], [a @ b + c, a @ b])


def test_one_groups_out_may_be_anothers_input(grouped_gemm, integers):
    x, y = integers(8, 8), integers(8, 8)
    expected = [y @ y, x @ x]
    grouped_gemm([y, x], [y, x], out=[x, y])
    assert_array_equal([x, y], expected)


def test_groups_are_one_launch(integers):
    a, b = [integers(m, 8) for m in (1, 2, 3)], [integers(8, 8)] * 3
    with ce.sim.reports() as reports:
        ce.grouped_gemm(a, b, alpha=[1, 2, 1], backend="sim")
    assert len(reports) == 1


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
def test_aligned_operands_need_no_copy_in_any_order(dtype, arch):
    x = np.empty((512, 512), dtype)
    for a, b in (x, x), (x, x.T), (x.T, x), (x.T, x.T):
        assert ce.plan(a, b, backend=f"sim:{arch}").repacked == {}


def test_a_plan_says_what_it_does_and_does_it(backend, integers):
    a, b = integers(16, 33), integers(33, 16)
    plan = ce.plan(a, b, alpha=2, backend=backend)
    assert list(plan.repacked) == ["a"]
    for fact in "16 x 16 x 33", plan.config.family, plan.reason, plan.repacked["a"]:
        assert fact in str(plan)
    assert_array_equal(plan(-a, b), -2 * a @ b)


@pytest.mark.parametrize("shape", [(4096, 4096), (1, 2**29), (2**15, 0)])
def test_the_simulator_refuses_too_much_before_it_starts(shape):
    x = np.broadcast_to(np.float16(1), shape)
    with pytest.raises(ce.sim.TooLargeError):
        ce.gemm(x, x.T, backend="sim")


def test_the_environment_names_the_backend(monkeypatch, integers):
    x = integers(8, 8)
    for arch in "sm_75", "sm_80":
        monkeypatch.setenv("CUTLASS_EDU_BACKEND", f"sim:{arch}")
        assert ce.plan(x, x).backend.arch == arch


A, B, D = np.ones((2, 3), np.float16), np.ones((3, 4), np.float16), np.ones((2, 4), np.float16)
FP8 = {"a": np.ones((2, 256), float8_e4m3fn), "b": np.ones((256, 4), float8_e4m3fn)}
SLIDING = np.lib.stride_tricks.as_strided(D, (2, 4), (2, 2))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"b": A}, ValueError, r"a has shape \(2, 3\) and b \(2, 3\)"),
        ({"a": A[0, 0, ...]}, ValueError, "at least one axis"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "batch axes"),
        ({"a": A.tolist()}, TypeError, "a must be a NumPy, .* not list"),
        ({"b": None}, TypeError, "b must be a NumPy, .* not NoneType"),
        ({"a": np.ma.array(A)}, TypeError, "a is a masked array"),
        ({"a": A.astype(np.float32)}, TypeError, "a has type float32 and b float16; cast"),
        ({"a": A.astype(np.int8), "b": B.astype(np.uint8)}, TypeError, "int8 and b uint8; cast"),
        *(({"a": A.astype(t)}, TypeError, "a has type .* cast it") for t in (*"?ilDOg", "V2")),
        ({"c": B}, ValueError, r"c has shape \(3, 4\).*\(2, 4\)"),
        ({"c": D.astype(np.float64)}, TypeError, "c has type float64; cast it to float16 or"),
        ({"beta": 2}, ValueError, r"beta is 2\), but c is None"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number"),
        ({"alpha": D}, ValueError, "alpha must be one number"),
        ({"bias": D}, ValueError, r"bias must have one value per column, shape \(4,\)"),
        ({"scale_a": D[0]}, ValueError, r"scale_a has shape \(4,\)"),
        ({"scale_b": D[:, :1]}, ValueError, r"scale_b has shape \(2, 1\)"),
        (FP8 | {"scale_a": np.ones((2, 2), "f"), "accumulate": "fast"}, ValueError, "'fast'"),
        ({"accumulate": "fast"}, ValueError, "fp8 only"),
        ({"accumulate": "slow"}, ValueError, "accumulate must be .* 'slow'"),
        ({"activation": "swish"}, ValueError, "swish"),
        ({"aux": D}, ValueError, "aux"),
        ({"epilogue": LinearCombination(), "alpha": 2}, ValueError, "not both"),
        ({"epilogue": LinearCombination(), "activation": "relu"}, ValueError, "not both"),
        ({"epilogue": "relu"}, TypeError, "epilogue must be a functor"),
        ({"out": B}, ValueError, r"out has shape \(3, 4\), but the result's is \(2, 4\)"),
        ({"out": np.broadcast_to(D, D.shape)}, ValueError, "out is read-only"),
        ({"out": SLIDING}, ValueError, "out overlaps itself"),
        ({"out_dtype": np.float32}, TypeError, "out has type f16, but out_dtype is f32"),
        ({"out_dtype": complex, "out": None}, TypeError, "out_dtype: complex128"),
        ({"out_dtype": [1], "out": None}, TypeError, "out_dtype"),
        ({"split_k": 2.5}, ValueError, "split_k must be .* 2.5"),
        ({"config": "hopper"}, TypeError, "config must be a GemmConfig"),
        ({"stream": "default"}, TypeError, "stream must be"),
        ({"backend": "sim:sm_60"}, ValueError, "backend must be"),
    ],
)
def test_errors_name_the_argument_and_come_before_any_write(keywords, error, message):
    out = np.full((2, 4), 7, np.float16)
    with pytest.raises(error, match=message):
        ce.gemm(**{"a": A, "b": B, "out": out, "backend": "sim"} | keywords)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"b": [B]}, ValueError, "a has 2 groups, but b has 1"),
        ({"b": B}, TypeError, "b must be a list"),
        ({"b": [B, A]}, ValueError, "in group 1, a has shape"),
        ({"b": [B, 1]}, TypeError, r"b\[1\] must be"),
        ({"a": [A, A.astype("f")], "b": [B, B.astype("f")]}, TypeError, "the same types"),
        ({"biass": D}, TypeError, "unknown keyword 'biass'"),
    ],
)
def test_errors_of_groups(keywords, error, message):
    with pytest.raises(error, match=message):
        ce.grouped_gemm(**{"a": [A, A], "b": [B, B], "backend": "sim"} | keywords)
