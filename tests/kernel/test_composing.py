"""A kernel that the package does not have, from its public parts alone."""

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.arch import Mma
from cutlass_edu.dtypes import F16, F32
from cutlass_edu.epilogue import DirectStore, plain
from cutlass_edu.kernel import DataParallel, TileOrder
from cutlass_edu.runtime import View
from cutlass_edu.thread import Fragment, unrolled
from cutlass_edu.threadblock import DoubleBufferedMainloop, TileCopy
from cutlass_edu.warp import SharedTile, TensorCoreWarpTile


@cuda.jit
def gated_gemm(scheduler, mainloop, epilogue, schedule, gate, up, output):
    """D = relu(X @ G.T) * (X @ U.T), with neither product ever in memory."""
    gates = Fragment(mainloop.accumulators.count, F32)
    values = Fragment(mainloop.accumulators.count, F32)
    work = scheduler.work(schedule, 0)
    mainloop.run(gates, gate, work)
    mainloop.run(values, up, work)
    for i in unrolled(len(values)):
        values[i] *= max(gates[i], np.float32(0))
    epilogue.store(values, output, work)


@pytest.mark.slow
def test_two_mainloops_share_one_epilogue(backend):
    m, n, k = 70, 40, 48
    rng = np.random.default_rng(0)
    x, g, u = (rng.integers(-2, 3, (1, rows, k)).astype(np.float16) for rows in (m, n, n))
    d = np.full((1, m, n), np.nan, np.float32)

    tile = SharedTile.swizzled(F16, 32, 32)
    warp = TensorCoreWarpTile(tile, tile, (2, 1), Mma((16, 8, 8), F16, F16))
    copy = TileCopy(tile, warp.accumulators.threads, F16)
    mainloop = DoubleBufferedMainloop(warp, copy, copy)
    fusion, arguments = plain(F32, F32)
    epilogue = DirectStore(mainloop.accumulators, fusion)
    scheduler = DataParallel(TileOrder(mainloop.tile))
    schedule = scheduler.schedule((1, m, n, k))

    x_bits, g_bits, u_bits = (View.of_numpy(array.view(np.uint16)) for array in (x, g, u))
    ce.launch(
        gated_gemm, int(schedule.pieces), mainloop.accumulators.threads,
        scheduler, mainloop, epilogue, schedule,
        mainloop.operands(x_bits, g_bits), mainloop.operands(x_bits, u_bits),
        epilogue.output(d, arguments), shared_bytes=mainloop.shared_bytes, backend=backend,
    )  # fmt: skip
    x, g, u = (array[0].astype(float) for array in (x, g, u))
    np.testing.assert_array_equal(d[0], np.maximum(x @ g.T, 0) * (x @ u.T))
