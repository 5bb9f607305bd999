"""Tensors against NumPy's indexing, on the host and in kernels."""

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu import arch
from cutlass_edu.dtypes import F16
from cutlass_edu.layout import (
    Layout,
    Swizzle,
    SwizzledLayout,
    Tensor,
    local_partition,
    local_tile,
    partition,
)
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Fragment, device_function, unrolled

MATRIX = np.arange(21 * 40).reshape(21, 40)
STAGED = SwizzledLayout(Swizzle(3, 3, 3), Layout((16, 64, 2), (64, 1, 1024)))
VECTORS = Layout(((8, 4), 8), ((32, 1), 4))  # 32 threads cover 4 x 64, with 8 neighbours each
GRID = Layout((4, 8), (8, 1))


@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, MATRIX[::-1, ::2]])
def test_a_tile_is_a_slice_whatever_the_strides(array):
    tile = local_tile(array, (8, 4), (1, 2))
    np.testing.assert_array_equal(tile, array[8:16, 8:12])
    np.testing.assert_array_equal(local_tile(tile, (2, 2), (3, 1)), array[14:16, 10:12])


def test_a_tile_that_overhangs_knows_which_elements_exist():
    tile = local_tile(MATRIX, (8, 16), (2, 2))
    inside = np.array([[tile.in_bounds(i, j) for j in range(16)] for i in range(8)])
    assert inside[:5, :8].all() and inside.sum() == 40


@pytest.mark.parametrize("threads", [Layout((2, 4)), Layout((2, 4), (4, 1))])
def test_local_partition_is_a_strided_slice(threads):
    tile = local_tile(MATRIX, (8, 16), (1, 1))
    for i, j in np.ndindex(2, 4):
        mine = local_partition(tile, threads, threads(i, j))
        np.testing.assert_array_equal(mine, MATRIX[8 + i : 16 : 2, 16 + j : 32 : 4])


@pytest.mark.parametrize("mma", [arch.Mma((16, 8, 16), F16, F16), arch.Mma((16, 8, 8), F16, F16)])
def test_a_partition_of_a_swizzled_tensor_follows_the_instruction(mma):
    tensor, depth = Tensor(np.arange(2048), STAGED), mma.shape[2]
    for lane in (0, 5, 31):
        mine = partition(tensor, (16, depth), mma.a_layout, lane)
        assert mine.shape == (depth // 2, 1, 64 // depth, 2)
        for value, _, step, stage in np.ndindex(mine.shape):
            k, row = divmod(mma.a_layout(lane, value), 16)
            assert mine[value, 0, step, stage] == STAGED(row, depth * step + k, stage)


def test_a_write_goes_to_the_array():
    array = np.zeros((4, 6), int)
    local_tile(array, (2, 3), (1, 1))[1, 2] = 7
    assert array[3, 5] == 7 == array.sum()


TILE = local_tile(MATRIX, (8, 16), (0, 0))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Tensor(MATRIX, Layout(4)), TypeError, "one axis"),
        (lambda: Tensor(np.arange(4), (4, 1)), TypeError, "needs a Layout"),
        (lambda: Tensor(np.arange(4), Layout(4, -1)), ValueError, "negative stride"),
        (lambda: local_tile(MATRIX, (8,), (0,)), ValueError, "2 axes"),
        (lambda: local_tile(MATRIX, (8, 0), (0, 0)), TypeError, "positive integers"),
        (lambda: local_tile(MATRIX, (8, 8), (-1, 0)), IndexError, "outside"),
        (lambda: local_tile(MATRIX, (8, 8), 1), IndexError, "one entry for each"),
        (lambda: local_tile(TILE, (3, 4), (0, 0)), ValueError, "evenly"),
        (lambda: local_tile(TILE, (4, 4), (2, 0)), IndexError, r"outside the shape \(2, 4\)"),
        (lambda: local_partition(MATRIX, GRID, 0), TypeError, "take a tile"),
        (lambda: local_partition(TILE, Layout((2, 2), (1, 4)), 0), ValueError, "once"),
        (lambda: local_partition(TILE, GRID, 32), IndexError, "outside"),
        (lambda: partition(TILE, (4, 4), Layout((8, 4)), 0), ValueError, "reaches past"),
        (lambda: partition(TILE, (4, 4), Layout(16), 0), TypeError, "thread, value"),
        (lambda: TILE[0, 0, 0], IndexError, "one entry for each"),
    ],
)
def test_a_mistake_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@device_function
def vectors_of(tensor):
    return partition(tensor, (4, 64), VECTORS, cuda.threadIdx.x)


@cuda.jit
def through_tensors(x, y):
    """Copy each tile into a swizzled stage by vectors, and out again by elements."""
    block = cuda.blockIdx.y, cuda.blockIdx.x
    smem = Tensor(arch.shared_buffer(STAGED.size, np.uint16), STAGED)
    source, target = vectors_of(local_tile(x, (16, 64), block)), vectors_of(smem)
    for i in unrolled(source.shape[1]):
        valid_bytes = 16 if source.in_bounds(0, i, 0) else 0
        arch.cp_async(target, (0, i, 0, 1), source, (0, i, 0), valid_bytes)
    arch.cp_async_commit()
    arch.cp_async_wait(0)
    cuda.syncthreads()
    mine = local_partition(smem, GRID, cuda.threadIdx.x)
    out = local_partition(local_tile(y, shape=(16, 64), coordinate=block), GRID, cuda.threadIdx.x)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            if out.in_bounds(i, j):
                out[i, j] = mine[i, j, 1] + out.index(i, j)[0] + out.data.shape[1] + out.size


def test_a_kernel_copies_ragged_tiles_through_tensors(backend):
    x = np.arange(21 * 72, dtype=np.uint16).reshape(21, 72)
    y = np.zeros((72, 21), np.uint16).T
    ce.launch(through_tensors, (2, 2), 32, x, y, shared_bytes=4096, backend=backend)
    np.testing.assert_array_equal(y, x + np.arange(21)[:, None] + 72 + 32)


@cuda.jit
def fragments_by_tensor(y):
    mine = vectors_of(Tensor(arch.shared_buffer(STAGED.size, np.uint16), STAGED))
    out, fragment = vectors_of(local_tile(y, (16, 64), (cuda.blockIdx.x, 0))), Fragment(8, F16)
    for i in unrolled(4):
        arch.shared_load(fragment, mine, (0, i, 0, 1))
        arch.global_store(out, (0, i, 0), fragment)


@cuda.jit
def fragments_by_hand(y):
    smem, fragment = arch.shared_buffer((2, 16, 64), np.uint16), Fragment(8, F16)
    k = cuda.threadIdx.x % 8 * 8
    for i in unrolled(4):
        row = 4 * i + cuda.threadIdx.x // 8
        arch.shared_load(fragment, smem, (1, row, k ^ (row % 8 * 8)))
        arch.global_store(y, (16 * cuda.blockIdx.x + row, k), fragment)


@pytest.mark.slow
def test_tensors_cost_no_more_than_addresses_by_hand():
    x = np.zeros((16, 64), np.uint16)
    assert compile_kernel(through_tensors, (x, x.T)).stack_bytes == 0
    sass = [
        compile_kernel(kernel, (x,)).sass() for kernel in (fragments_by_tensor, fragments_by_hand)
    ]
    ours, by_hand = (text.count(";") - text.count("NOP") for text in sass)
    assert ours <= by_hand


def test_the_compiler_names_a_mistake_too():
    @cuda.jit
    def kernel(x):
        local_tile(x, (4, 4), (0, 0))[0, 0, 0] = 1

    with pytest.raises(Exception, match="coordinate of 2 integers"):
        compile_kernel(kernel, (np.zeros((4, 4), np.float32),))
