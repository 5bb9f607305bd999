"""Layouts derived from an instruction, against NumPy and against the instruction itself."""

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu import arch, sim
from cutlass_edu.dtypes import BF16, F16, F32, S8
from cutlass_edu.layout import Layout, Swizzle, SwizzledLayout, Tensor
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Accumulators, Fragment, unrolled
from cutlass_edu.warp import SharedTile, SimtWarpTile, TiledMma

K16 = arch.Mma((16, 8, 16), F16, F16)
TILES = {
    "mma.sync": TiledMma(K16, 96, 32, (2, 2)).accumulators,
    "eight rows": TiledMma(arch.Mma((8, 8, 16), S8, S8), 32, 16).accumulators,
    "wgmma": TiledMma(arch.Wgmma(24, BF16, BF16), 192, 24, (1, 1)).accumulators,
    "simt": SimtWarpTile(*[SharedTile.padded(F32, 32, 8)] * 2, (2, 1)).accumulators,
    "a mode crosses a column's end": Accumulators(4, 16, Layout((32, 2), (1, 32)), F32),
}


@pytest.mark.parametrize("tile", [*TILES.values(), Accumulators(4, 8, Layout((8, 4), (1, 8)), F32)])
def test_rows_and_columns_are_those_of_the_layout(tile):
    everyone = np.indices((tile.threads, tile.count))
    columns, rows = np.divmod(tile.layout(*everyone), tile.m)
    np.testing.assert_array_equal(tile.row(*everyone), rows)
    np.testing.assert_array_equal(tile.column(*everyone), columns)


def test_layouts_that_have_no_rows_or_miss_an_element_are_refused():
    with pytest.raises(ValueError, match="unevenly"):
        Accumulators(6, 2, Layout((4, 3), (1, 4)), F32).row(1, 1)
    with pytest.raises(ValueError, match="each element"):
        Accumulators(2, 4, Layout((2, (2, 2)), (1, (3, 3))), F32)
    with pytest.raises(ValueError, match="whole warps"):
        assert Accumulators(32, 3, Layout(((3, 32), 1), ((32, 1), 0)), F32).row_lanes
    with pytest.raises(ValueError, match="multiple of 16 x 8"):
        TiledMma(K16, 48, 32, (2, 2))


@cuda.jit
def register_gemm(tiled, a, bt, d):
    """A and B are flat and column-major, so a layout's offsets index them."""
    t, (down, across), tile = cuda.threadIdx.x, tiled.repeats, tiled.accumulators
    a_frag, b_frag, acc = Fragment(8, F16), Fragment(4, F16), Fragment((down, across, 4), F32)
    acc.fill(0)
    for i in unrolled(down):
        for j in unrolled(across):
            for value in unrolled(8):
                a_frag[value] = a[tiled.a_layout(t, (value, i))]
            for value in unrolled(4):
                b_frag[value] = bt[tiled.b_layout(t, (value, j))]
            tiled.atom(acc[i, j], a_frag, b_frag)
    for i in unrolled(tile.count):
        d[tile.row(t, i), tile.column(t, i)] = acc.reshape(-1)[i]


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float16)


def test_the_three_layouts_make_a_gemm(backend):
    a, bt, d = integers(64, 16), integers(48, 16, seed=1), np.zeros((64, 48), np.float32)
    flat = [x.ravel("F").view(np.uint16) for x in (a, bt)]
    ce.launch(register_gemm, 1, 192, TiledMma(K16, 64, 48, (2, 3)), *flat, d, backend=backend)
    np.testing.assert_array_equal(d, a @ bt.T)


@cuda.jit
def row_statistics(tile, x, sums, maxima):
    t, acc = cuda.threadIdx.x, Fragment(tile.count, F32)
    total, largest = Fragment(tile.rows_per_thread, F32), Fragment(tile.rows_per_thread, F32)
    for i in unrolled(tile.count):
        acc[i] = x[tile.row(t, i), tile.column(t, i)]
    tile.reduce_rows(total, acc, arch.add)
    tile.reduce_rows(largest, acc, max)
    for slot in unrolled(tile.rows_per_thread):
        sums[t, slot], maxima[t, slot] = total[slot], largest[slot]


@pytest.mark.parametrize("tile", TILES.values(), ids=TILES)
def test_every_lane_gets_its_rows_reduced_over_its_warps_columns(tile, backend):
    x = np.random.default_rng(0).integers(-900, 9, (tile.m, tile.n)).astype(np.float32)
    sums, maxima = np.zeros((2, tile.threads, tile.rows_per_thread), np.float32)
    ce.launch(row_statistics, 1, tile.threads, tile, x, sums, maxima, backend=backend)
    columns = tile.column(*np.indices((tile.threads, tile.count))).reshape(tile.threads // 32, -1)
    for t, slot in np.ndindex(sums.shape):
        row = x[tile.thread_rows(t, slot), np.unique(columns[t // 32])]
        assert (sums[t, slot], maxima[t, slot]) == (row.sum(), row.max())


@pytest.mark.slow
def test_a_row_reduction_stays_in_registers():
    x = np.zeros((1, 1), np.float32)
    compiled = compile_kernel(row_statistics, (TILES["mma.sync"], x, x, x))
    assert compiled.stack_bytes == 0
    assert compiled.sass().count("SHFL.BFLY") == 2 * 6 * 2  # reductions, rows, steps


CHAIN = TiledMma(arch.Wgmma(16, F16, F16), 64, 16)
B_TILE = SwizzledLayout(Swizzle(1, 3, 3), Layout((16, 16), (16, 1)))
TO_F16 = Converter(F32, F16)


@cuda.jit
def twice(a, bt, d, fences, waits):
    """(A @ B) @ B, with the first product's accumulators as the second one's A."""
    t, tile, smem = cuda.threadIdx.x, CHAIN.accumulators, arch.shared_buffer(256, F16)
    for i in range(t, 256, 128):
        Tensor(smem, B_TILE)[i] = bt[i]
    arch.async_proxy_fence()
    cuda.syncthreads()
    b = arch.matrix_descriptor(arch.shared_address(smem, 0), 0, 256, 32)
    a_frag, first, second = Fragment(8, F16), Fragment(8, F32), Fragment(8, F32)
    for value in unrolled(8):
        a_frag[value] = a[CHAIN.a_layout(t, value)]
    arch.wgmma_fence(first, a_frag)
    arch.wgmma_rs(first, a_frag, b, False, F16, F16)
    arch.wgmma_commit()
    if not waits:
        a_frag.fill(0)
    arch.wgmma_wait(0, first)
    TO_F16.fragment(a_frag, first)
    if fences:
        arch.wgmma_fence(second, a_frag)
    arch.wgmma_rs(second, a_frag, b, False, F16, F16)
    arch.wgmma_commit()
    arch.wgmma_wait(0, second)
    for i in unrolled(8):
        d[tile.row(t, i), tile.column(t, i)] = second[i]


def run_twice(backend, fences=True, waits=True):
    a, bt, d = integers(64, 16), integers(16, 16, seed=1), np.zeros((64, 16), np.float32)
    flat = [x.ravel("F").view(np.uint16) for x in (a, bt)]
    ce.launch(twice, 1, 128, *flat, d, fences, waits, shared_bytes=512, backend=backend)
    np.testing.assert_array_equal(d, (a @ bt.T).astype(np.float32) @ bt.T)


def test_accumulators_are_the_next_wgmmas_a(backend):
    if ce.runtime.resolve_backend(backend).sm != 90:
        pytest.skip("needs wgmma")
    run_twice(backend)


@pytest.mark.parametrize(
    ("mistake", "words"), [("fences", "no wgmma fence"), ("waits", "still reading them")]
)
def test_the_simulator_guards_the_registers_of_a(mistake, words):
    with pytest.raises(sim.RaceError, match=words):
        run_twice("sim", **{mistake: False})
