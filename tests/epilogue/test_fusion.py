import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, E4M3, F16, F32, F64, S8, S32, element_type
from cutlass_edu.epilogue import LinearCombination, LinearCombinationRelu, ScaleType, fuse, plain
from cutlass_edu.epilogue.fusion import functor_for
from cutlass_edu.runtime import View, compile_kernel
from cutlass_edu.thread import Fragment, unrolled

RANDOM = np.random.default_rng(0)


def epilogue_kernel(run):
    @cuda.jit
    def kernel(d, sums, fusion, arguments):
        """One block covers 8 x 16 elements, so it reaches past both edges."""
        batch, row, column = cuda.blockIdx.x, cuda.threadIdx.y, cuda.threadIdx.x * run
        acc, out = Fragment(run, fusion.accumulator), Fragment(run, fusion.output)
        for i in unrolled(run):
            acc[i] = sums[batch, min(row, d.shape[1] - 1), min(column + i, d.shape[2] - 1)]
        fusion.apply(fusion.begin(arguments), out, acc, batch, row, column)
        for i in unrolled(run):
            if row < d.shape[1] and column + i < d.shape[2]:
                d[batch, row, column + i] = out[i]

    return kernel


def fused(functor, sums, output, **operands):
    def as_view(x):
        is_matrix = isinstance(x, np.ndarray) and x.ndim
        return View.of_numpy(x).broadcast_to(sums.shape) if is_matrix else x

    return fuse(functor.typed(sums.dtype, output), **{k: as_view(x) for k, x in operands.items()})


def run_epilogue(functor, sums, output, backend, run=2, **operands):
    d = np.zeros(sums.shape, output.storage)
    arguments = d, sums, *fused(functor, sums, output, **operands)
    ce.launch(epilogue_kernel(run), len(sums), (16 // run, 8), *arguments, backend=backend)
    return d.view(output.numpy)


def integers(shape, kind=F32):
    return RANDOM.integers(-3, 4, shape).astype(element_type(kind).numpy)


@pytest.mark.parametrize(
    ("output", "n", "run"),
    [(BF16, 12, 4), (F16, 10, 4), (F32, 12, 2), (F64, 12, 4), (BF16, 11, 1)],
    ids=str,
)
def test_the_whole_formula(output, n, run, backend):
    shape = 2, 5, n
    sums, c, aux = integers(shape, output.accumulator), integers(shape, output), integers(shape[1:])
    bias, scale_a, scale_b = integers(n, output), integers((5, 1)), integers(n)
    operands = {"c": c, "aux": aux, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    d = run_epilogue(
        functor_for(lambda x, y: abs(x) - y, 2, -3), sums, output, backend, run, **operands
    )
    expected = abs(2 * scale_a * scale_b * sums - 3 * c.astype(float) + bias.astype(float)) - aux
    np.testing.assert_array_equal(d.astype(float), expected)


@pytest.mark.parametrize("specialize", [True, False])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[:5, 1:13],
        lambda x: x.T[:5, :12],
        lambda x: x[9::-2, 23::-2],
        lambda x: x[:5, :1],
    ],
    ids=["shifted", "transposed", "backwards", "broadcast"],
)
def test_any_strides(arrange, specialize, backend):
    sums, c = integers((1, 5, 12)), arrange(integers((24, 24), F16))
    d = run_epilogue(
        LinearCombination(1, 2), sums, F16, backend, c=c, bias=c[0], specialize=specialize
    )
    np.testing.assert_array_equal(d, sums + 2 * c + c[0])


def test_one_scale_for_a_whole_operand_may_be_a_number_or_in_memory(backend):
    sums = np.float32([[[1, -1, 100, 0.5]]])
    d = run_epilogue(
        LinearCombination(2), sums, E4M3, backend, scale_a=3, scale_b=np.float32([-0.5])
    )
    assert d.ravel().tolist() == [-3, 3, -288, -1.5]


@pytest.mark.parametrize("beta", [0, -0.0, np.zeros(1, np.float32)])
def test_a_beta_of_zero_never_meets_a_nan(beta, backend):
    sums = integers((1, 3, 4))
    d = run_epilogue(LinearCombination(2, beta), sums, F32, backend, c=np.full_like(sums, np.nan))
    np.testing.assert_array_equal(d, 2 * sums)


def test_unscaled_integers_never_pass_through_a_float(backend):
    sums = np.int32([[[2**24 + 1, -9, 2**31 - 1, 0]]])
    d = run_epilogue(
        functor_for("relu", 1, 1), sums, S32, backend, c=np.int32([2]), bias=np.int32([4])
    )
    assert d.ravel().tolist() == [2**24 + 7, 0, 2**31 - 1, 6]
    assert run_epilogue(functor_for(None), sums, S32, backend).tolist() == sums.tolist()
    assert run_epilogue(functor_for(None), sums, S8, backend).ravel().tolist() == [127, -9, 127, 0]


def test_a_float_bias_makes_integers_compute_in_float(backend):
    sums = np.int32([[[1, 2]]])
    d = run_epilogue(functor_for(None), sums, S8, backend, bias=np.float32([0.75, -0.75]))
    assert d.ravel().tolist() == [2, 1]


@pytest.mark.parametrize("scale_type", ScaleType)
def test_scale_types_mean_what_they_do_in_apply(scale_type):
    op = LinearCombinationRelu(2, 3, -4, scale_type=scale_type)
    sums, c, scale, bias = integers((1, 3, 4)), integers((1, 3, 4)), integers(4), integers(4)
    expected = op.apply(sums, c if op.is_source_needed else None, backend="sim")
    np.testing.assert_array_equal(run_epilogue(op, sums, F32, "sim", c=c), expected)
    if not op.is_source_needed:
        is_per_channel = scale_type is ScaleType.ONLY_ALPHA_PER_CHANNEL_SCALING
        d = run_epilogue(op, sums, F32, "sim", bias=bias, scale_b=scale if is_per_channel else None)
        np.testing.assert_array_equal(d, op.apply(sums, scale=scale, bias=bias, backend="sim"))


@pytest.mark.parametrize(
    ("scale_type", "alpha", "beta"),
    [
        (ScaleType.DEFAULT, 2, 3),
        (ScaleType.NO_BETA_SCALING, 2, 1),
        (ScaleType.ONLY_ALPHA_SCALING, 2, 0),
        (ScaleType.NOTHING, 1, 0),
    ],
)
def test_scale_types_give_their_formulas(scale_type, alpha, beta):
    op = LinearCombinationRelu(2, 3, -4, scale_type=scale_type)
    sums, c = np.float32([[[-9, -1, 0, 5]]]), np.float32([[[1, -2, 7, 3]]])
    expected = np.maximum(alpha * sums + beta * c, -4)
    np.testing.assert_array_equal(run_epilogue(op, sums, F32, "sim", c=c), expected)


def test_a_needed_source_must_be_given():
    with pytest.raises(ValueError, match="c is missing"):
        fuse(LinearCombination(1, 2).typed(F32, F32))


def test_arrays_must_vary_as_their_roles_say():
    op, matrix = LinearCombination().typed(F32, F32), View.placeholder((1, 3, 4), np.float32)
    with pytest.raises(ValueError, match=r"bias must be broadcast to .* not of shape \(4,\)"):
        fuse(op, bias=matrix[0, 0])
    with pytest.raises(ValueError, match="bias must have one value for each column"):
        fuse(op, bias=matrix)
    with pytest.raises(ValueError, match="scale_a must have one value for each row"):
        fuse(op, scale_a=matrix)


def test_unspecialized_parts_serve_any_arrays():
    def part(m, n):
        operands = {"c": integers((m, n)), "bias": integers(n), "scale_a": integers((m, 1))}
        return fused(
            LinearCombination(1, 1), integers((1, m, n)), F32, **operands, specialize=False
        )[0]

    assert part(4, 8) == part(1, 3) == part(1, 1)


@pytest.mark.slow
def test_a_plain_epilogue_is_only_a_conversion():
    arguments = np.empty((1, 8, 16), np.uint16), np.empty((1, 8, 16), np.float32), *plain(F32, BF16)
    sass = compile_kernel(epilogue_kernel(2), arguments).sass()
    assert sass.count("F2FP") == 1
    assert not any(name in sass for name in ("FMUL", "FFMA", "FADD"))


@pytest.mark.slow
def test_rows_share_the_loads_of_a_bias():
    @cuda.jit
    def kernel(d, fusion, arguments):
        state, acc, out = fusion.begin(arguments), Fragment(2, F32), Fragment(2, F32)
        acc.fill(1)
        for row in unrolled(4):
            fusion.apply(state, out, acc, 0, row, 2 * cuda.threadIdx.x)
            ce.arch.global_store(d, (row, 2 * cuda.threadIdx.x), out)

    bias = View.placeholder((64,), BF16.numpy).broadcast_to((1, 4, 64))
    fusion = fuse(LinearCombination().typed(F32, F32), bias=bias)
    assert compile_kernel(kernel, (np.empty((4, 64), np.float32), *fusion)).sass().count("LDG") == 1
