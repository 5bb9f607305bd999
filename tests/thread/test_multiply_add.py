import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, F16, F32, F64, S32
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Fragment, FragmentMultiplyAdd, unrolled


def kernel_for(length, terms):
    @cuda.jit
    def kernel(out, op, a, b, c):
        d, c_frag = Fragment(length, op.kind), Fragment(length, op.kind)
        b_frag = Fragment(length * terms, op.kind)
        for i in unrolled(length * terms):
            b_frag[i] = b[i]
        for i in unrolled(length):
            c_frag[i] = c[i]
        op.multiply(d, a, b_frag)
        op.multiply_add(c_frag, a, b_frag, c_frag)
        for i in unrolled(length):
            out[0, i], out[1, i] = d[i], c_frag[i]

    return kernel


def arguments(kind, a, b, c):
    a, b, c = (np.array(x, kind.numpy).view(kind.storage) for x in (a, b, c))
    return np.zeros((2, len(c)), kind.storage), FragmentMultiplyAdd(kind), a[()], b, c


def products_and_sums(kind, a, b, c, backend):
    out, *rest = arguments(kind, a, b, c)
    ce.launch(kernel_for(len(c), len(b) // len(c)), 1, 1, out, *rest, backend=backend)
    return out.view(kind.numpy).tolist()


@pytest.mark.parametrize("kind", [F64, F32, F16, S32], ids=str)
@pytest.mark.parametrize("length", [1, 4, 5])
def test_every_element_is_written(kind, length, backend):
    b, c = np.arange(length) - 2, 10 * np.arange(length)
    assert products_and_sums(kind, 3, b, c, backend) == [list(3 * b), list(3 * b + c)]


@pytest.mark.parametrize(("kind", "step"), [(F64, 2**-30), (F32, 2**-13), (F16, 2**-6)], ids=str)
def test_rounds_once(kind, step, backend):
    result = products_and_sums(kind, 1 + step, [1 - step] * 3, [-1] * 3, backend)
    assert result == [[1] * 3, [-step * step] * 3]


@pytest.mark.parametrize(("kind", "sums"), [(F32, [3, 12, 48]), (F16, [5, 10, 48])], ids=str)
def test_a_longer_b_is_folded(kind, sums, backend):
    result = products_and_sums(kind, 1, [1, 2, 4, 8, 16, 32], [100] * 3, backend)
    assert result == [sums, [100 + x for x in sums]]


def test_integers_saturate(backend):
    products, sums = products_and_sums(S32, 2**16, [2**15, -(2**16)], [-2, 0], backend)
    assert (products, sums) == ([2**31 - 1, -(2**31)], [2**31 - 2, -(2**31)])


def test_halves_go_in_pairs():
    ptx = compile_kernel(kernel_for(5, 1), arguments(F16, 1, [0] * 5, [0] * 5), "sm_75").ptx
    counts = [
        ptx.count(f"{name}.rn.{kind} ") for name in ("mul", "fma") for kind in ("f16x2", "f16")
    ]
    assert counts == [2, 1, 2, 1]


def test_refuses_other_types_and_lengths():
    with pytest.raises(TypeError, match="not bf16"):
        FragmentMultiplyAdd(BF16)
    with pytest.raises(ValueError, match="b's 3 elements are not a multiple of d's 2"):
        FragmentMultiplyAdd(F32).multiply(np.zeros(2, np.float32), 1, np.zeros(3, np.float32))
