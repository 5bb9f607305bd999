"""A thread tile's outer product is a fused multiply-add for each sum."""

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu import arch
from cutlass_edu.dtypes import F16, F32, F64, S32
from cutlass_edu.thread import Fragment, ThreadTile, unrolled


@cuda.jit
def one_step(tile, sums, column, row):
    acc = Fragment(tile.m * tile.n, tile.element)
    a, b = Fragment(tile.m, tile.element), Fragment(tile.n, tile.element)
    for i in unrolled(tile.m):
        for j in unrolled(tile.n):
            a[i], b[j], acc[i * tile.n + j] = column[i], row[j], sums[i, j]
    tile.multiply(acc, a, b)
    for i in unrolled(tile.m):
        for j in unrolled(tile.n):
            sums[i, j] = acc[i * tile.n + j]


def stepped(element, a, b, c, backend):
    sums = c.copy()
    ce.launch(one_step, 1, 1, ThreadTile(len(a), len(b), element), sums, a, b, backend=backend)
    return sums


@pytest.mark.parametrize(
    ("element", "fma"), [(F32, arch.fma), (F64, arch.fma_f64), (S32, lambda a, b, c: a * b + c)]
)
def test_each_sum_gets_one_multiply_add(backend, element, fma):
    random = np.random.default_rng(0)
    a, b, c = ((100 * random.normal(size=n)).astype(element.numpy) for n in (4, 8, (4, 8)))
    expected = [[fma(a[i], b[j], c[i, j]) for j in range(8)] for i in range(4)]
    np.testing.assert_array_equal(stepped(element, a, b, c, backend), expected)


def test_it_rounds_once_where_float64_would_round_twice(backend):
    a = np.float32([1 + 2**-12, np.inf, 2**-100, 0])  # a[0] * b[0] is halfway between two floats.
    b = np.float32([1 + 2**-12, 1 + 2**-12, 2**-49, 0])
    c = np.float32([[2**-80, -(2**-80), 0, 0]] * 4)
    sums = stepped(F32, a, b, c, backend)
    assert sums[0, :2].tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]
    assert sums[2, 2] == 2**-149
    np.testing.assert_array_equal(sums[1], [np.inf, np.inf, np.inf, np.nan])


def test_a_tile_that_cannot_be_loaded_in_vectors_is_refused():
    with pytest.raises(ValueError, match="multiple of 4 rows and columns, not 6 x 8"):
        ThreadTile(6, 8)
    with pytest.raises(TypeError, match="not f16"):
        ThreadTile(8, 8, F16)
