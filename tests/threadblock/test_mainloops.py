"""The double-buffered and multistage mainloops, on one tile, in a kernel of their own."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.arch import Mma
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, F32, F64, S8, TF32, U8
from cutlass_edu.runtime import View, resolve_backend
from cutlass_edu.thread import Fragment, unrolled
from cutlass_edu.threadblock import DoubleBufferedMainloop, MultistageMainloop, TileCopy, Work
from cutlass_edu.warp import SharedTile, SimtWarpTile, TensorCoreWarpTile

ORDERS = list(product([False, True], repeat=2))
K_MAJOR = (False, False)


@cuda.jit
def one_tile(loop, operands, work, d):
    sums, thread = loop.accumulators, cuda.threadIdx.x
    acc = Fragment(sums.count, sums.element)
    loop.run(acc, operands, work)
    for i in unrolled(sums.count):
        d[sums.row(thread, i), sums.column(thread, i)] = acc[i]


def assemble(kind, warp, types, orders, **options):
    threads = warp.accumulators.threads
    copies = map(TileCopy, (warp.a, warp.b), (threads, threads), types, orders)
    return kind(warp, *copies, **options)


def simt(element, orders=K_MAJOR, tile=(32, 32, 8), warps=(2, 1), flip=1, **options):
    a = SharedTile.padded(element.accumulator, tile[0], tile[2])
    b = SharedTile.padded(element.accumulator, tile[1], tile[2], flip)
    warp = SimtWarpTile(a, b, warps)
    return assemble(DoubleBufferedMainloop, warp, (element, element), orders, **options)


def tensor_core(mma, orders=K_MAJOR, tile=None, warps=(1, 2), kind=MultistageMainloop, **options):
    m, n, k = tile or (32, 32, 2 * mma.shape[2])
    a = SharedTile.swizzled(mma.a_type, m, k, orders[0])
    b = SharedTile.swizzled(mma.b_type, n, k, orders[1])
    warp = TensorCoreWarpTile(a, b, warps, mma)
    return assemble(kind, warp, (mma.a_type, mma.b_type), orders, **options)


def operand(copy, extent, k, seed):
    """Small integers of shape (1, extent, k), with aligned rows, inside a border of poison."""
    kind, shape = copy.element, (k, extent) if copy.mn_major else (extent, k)
    border = np.full((1, shape[0] + 1, shape[1] // 16 * 16 + 16), 99 if kind.is_integer else np.nan)
    inside = border.astype(kind.numpy)[:, : shape[0], : shape[1]]
    inside[...] = np.random.default_rng(seed).integers(-3, 4, shape).astype(kind.numpy)
    return inside.transpose(0, 2, 1) if copy.mn_major else inside


def run(loop, a, b, backend, work=None, scales=None):
    work = work or Work(0, 0, 0, 0, -(-a.shape[2] // loop.tile[2]))
    views = [
        View.of_numpy(x.view(c.element.storage)) for x, c in [(a, loop.a_copy), (b, loop.b_copy)]
    ]
    operands = loop.operands(*views, scales and tuple(map(View.of_numpy, scales)))
    d = np.full(loop.tile[:2], 77, loop.accumulators.element.numpy)
    ce.launch(
        one_tile, 1, loop.accumulators.threads, loop, operands, work, View.of_numpy(d),
        shared_bytes=loop.shared_bytes, backend=backend,
    )  # fmt: skip
    return d


def wide(x):
    return x[0].astype(np.float64)


def check(loop, backend, shapes=None):
    """A whole tile with a ragged end of K, and a tile that is ragged every way."""
    if getattr(loop.warp, "mma", None) and loop.warp.mma.since > resolve_backend(backend).sm:
        pytest.skip("this GPU lacks the instruction")
    m, n, k = loop.tile
    for rows, columns, depth in shapes or [(m, n, loop.stages * k + 3), (m - 3, n - 5, k + 1)]:
        a, b = operand(loop.a_copy, rows, depth, 1), operand(loop.b_copy, columns, depth, 2)
        expected = np.zeros((m, n))
        expected[:rows, :columns] = wide(a) @ wide(b).T
        np.testing.assert_array_equal(run(loop, a, b, backend), expected)


@pytest.mark.slow
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize(("element", "flip"), [(F32, 1), (F64, 0)])
def test_outer_products_in_every_order(backend, element, flip, orders):
    check(simt(element, orders, flip=flip), backend)


@pytest.mark.parametrize("element", [F16, BF16, E4M3, E5M2, S8, U8])
def test_narrow_types_are_widened(backend, element):
    check(simt(element, (False, True)), backend)


@pytest.mark.slow
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize(
    "mma",
    [Mma((16, 8, 16), BF16, BF16), Mma((16, 8, 8), TF32, TF32), Mma((16, 8, 4), F64, F64)],
    ids=lambda mma: mma.name[17:],
)
def test_tensor_cores_in_every_order(backend, mma, orders):
    check(tensor_core(mma, orders, stages=3), backend)


@pytest.mark.parametrize("mma", ce.arch.mma_table(), ids=lambda mma: mma.name[17:])
def test_every_instruction_is_fed_its_own_layout(backend, mma):
    check(tensor_core(mma), backend, [(32, 32, 5 * mma.shape[2])])


@pytest.mark.parametrize(
    ("mma", "orders"),
    [(Mma((16, 8, 8), F16, F16), orders) for orders in ORDERS]
    + [(Mma((8, 8, 16), S8, U8), K_MAJOR)],
)
def test_turing_needs_no_cp_async(backend, mma, orders):
    check(tensor_core(mma, orders, kind=DoubleBufferedMainloop), f"{backend}:sm_75")


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3, 5])
def test_k_may_be_shorter_or_longer_than_the_pipeline(backend, stages):
    loop = tensor_core(Mma((16, 8, 16), F16, F16), tile=(16, 16, 32), stages=stages)
    check(loop, backend, [(16, 16, k) for k in (1, *range(32, 32 * (2 * stages + 2), 32))])


@pytest.mark.parametrize(
    "loop", [simt(F32), tensor_core(Mma((16, 8, 8), TF32, TF32), stages=4)], ids=["simt", "mma"]
)
def test_only_the_work_is_summed(backend, loop):
    k = loop.tile[2]
    a, b = operand(loop.a_copy, 64, 9 * k, 1), operand(loop.b_copy, 96, 9 * k, 2)
    d = run(loop, a, b, backend, Work(0, 32, 64, first_k=2, k_count=5))
    np.testing.assert_array_equal(d, wide(a)[32:, 2 * k : 7 * k] @ wide(b)[64:, 2 * k : 7 * k].T)


@pytest.mark.parametrize("first_k", [0, 3])
@pytest.mark.parametrize(
    "loop",
    [
        simt(E4M3, tile=(16, 32, 32), warps=(1, 1), promotes=True),
        tensor_core(Mma((16, 8, 32), E4M3, E5M2), tile=(16, 32, 64), promotes=True),
    ],
    ids=["simt", "mma"],
)
def test_block_scales_follow_the_row_the_column_and_k(backend, loop, first_k):
    if isinstance(loop, MultistageMainloop) and resolve_backend(backend).sm < 89:
        pytest.skip("this GPU lacks the instruction")
    (m, n, k), depth = (29, 150, 300), loop.tile[2]
    a, b = operand(loop.a_copy, m, k, 1), operand(loop.b_copy, n, k, 2)
    random = np.random.default_rng(3)
    scales = [random.integers(1, 9, shape).astype(np.float32) for shape in [(m, 3), (3, 2)]]
    d = run(loop, a, b, backend, Work(0, 16, 128, first_k, -(-k // depth) - first_k), scales)
    scaled_a = (wide(a) * scales[0].repeat(128, 1)[:, :k])[16:, first_k * depth :]
    scaled_b = (wide(b) * scales[1][:, 1].repeat(128)[:k])[128:, first_k * depth :]
    np.testing.assert_array_equal(d[: m - 16, : n - 128], scaled_a @ scaled_b.T)


def test_outer_products_are_summed_in_order_with_one_rounding_each(backend):
    loop, random = simt(F32), np.random.default_rng(0)
    a, b = random.normal(size=(2, 1, 32, 20)).astype(np.float32)
    expected = np.zeros(32, np.float32)
    for k in range(20):
        expected[:] = [ce.arch.fma(a[0, 5, k], b[0, j, k], expected[j]) for j in range(32)]
    np.testing.assert_array_equal(run(loop, a, b, backend)[5], expected)


@pytest.mark.parametrize(
    "loop",
    [simt(F32, orders, (64, 64, 16), (1, 2)) for orders in ORDERS[1:3]]
    + [simt(F64, ORDERS[1], (32, 32, 8))]
    + [
        tensor_core(mma, orders, (m, m, row_bytes // mma.a_type.bytes))
        for mma in (
            Mma((16, 8, 16), F16, F16),
            Mma((16, 8, 8), TF32, TF32),
            Mma((16, 8, 4), F64, F64),
        )
        for orders, m, row_bytes in [(ORDERS[1], 32, 64), (ORDERS[2], 64, 128)]
    ]
    + [
        tensor_core(Mma((16, 8, 8), F16, F16), ORDERS[1], (32, 32, 32), kind=DoubleBufferedMainloop)
    ],
    ids=lambda loop: f"{type(loop.warp).__name__}-{loop.warp.a.element}-{loop.tile[2]}",
)
def test_shared_memory_has_no_bank_conflicts(loop):
    with ce.sim.reports() as reports:
        check(loop, "sim", [loop.tile])
    assert reports[0].shared_load_wavefronts > 0
    assert reports[0].bank_conflicts == 0


def test_without_its_swizzle_a_tile_has_conflicts():
    tile = replace(SharedTile.swizzled(F16, 32, 64), swizzle=ce.layout.Swizzle(0, 0, 0))
    warp = TensorCoreWarpTile(tile, tile, (1, 1), Mma((16, 8, 16), F16, F16))
    with ce.sim.reports() as reports:
        check(assemble(MultistageMainloop, warp, (F16, F16), K_MAJOR), "sim", [(32, 32, 64)])
    assert reports[0].bank_conflicts > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: simt(F32, stages=3), "has 2 stages, not 3"),
        (lambda: simt(F32, warps=(4, 1)), "4 x 1 warps cannot share a 32 x 32 x 8 tile"),
        (lambda: simt(F32, tile=(32, 32, 4)), "64 threads cannot share 32 rows of 4"),
        (lambda: simt(E4M3, tile=(32, 32, 256), promotes=True), "must divide 128, unlike 256"),
        (lambda: tensor_core(Mma((16, 8, 16), F16, F16), stages=1), "at least 2 stages, not 1"),
        (lambda: tensor_core(Mma((16, 8, 16), F16, F16), tile=(32, 32, 16)), "multiple of 32"),
        (lambda: tensor_core(Mma((16, 8, 32), S8, S8), (True, False)), "must be K-major"),
        (lambda: simt(E4M3).operands(None, None, (1, 1)), "need a mainloop that promotes"),
    ],
)
def test_parts_that_do_not_fit_say_why(build, message):
    with pytest.raises(ValueError, match=message):
        build()
