"""Hopper's kernel for a few rows of A, which streams each weight through once.

Such a product takes a few microseconds, and starting and ending a kernel takes about as long. So
blocks are small, and several share a multiprocessor. Wherever there is room, the next kernel in the
stream sets itself up and has L2 fetch its first weights, while this one is still multiplying.
"""

from collections.abc import Sequence

from numba import cuda

from cutlass_edu import arch
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.hardware import WARPGROUP_SIZE
from cutlass_edu.kernel.cluster_split import ClusterReduction, ClusterSplitK
from cutlass_edu.kernel.tiled import Task, follow_previous_kernel
from cutlass_edu.thread import Fragment
from cutlass_edu.threadblock.quantized_wgmma import QuantizedWgmmaMainloop


@cuda.jit
def streaming_gemm(
    cluster: ClusterReduction,
    scheduler: ClusterSplitK,
    mainloop: QuantizedWgmmaMainloop,
    reduction: None,
    epilogue: Epilogue,
    tasks: Sequence[Task],
) -> None:
    """Compute one slice of one tile. The consumers come first, and then one producer warp.

    The arguments are `tiled_gemm`'s, for one task. The `cluster` adds the slices up, so there is
    no `reduction` in global memory.
    """
    operands, work = tasks[0].operands, scheduler.work(tasks[0].schedule, 0)
    warpgroup = arch.warp_uniform(cuda.threadIdx.x // WARPGROUP_SIZE)
    # Left as a formula, the count would be worked out again for every K tile.
    work = work._replace(k_count=arch.warp_uniform(work.k_count))
    if cuda.threadIdx.x == 0:
        mainloop.pipeline.set_up()
        cluster.set_up(work)
        arch.mbarrier_init_fence()
        mainloop.prefetch(operands)
    mainloop.prefetch_weights(operands, work)
    arch.cluster_sync(relaxed=True)  # No one uses a barrier, in any block, before it is set up.
    follow_previous_kernel()

    if warpgroup == mainloop.warps.warpgroups:
        if arch.elect_one():
            mainloop.produce(mainloop.pipeline.start(), operands, work)
    else:
        acc = Fragment(mainloop.accumulators.count, mainloop.accumulators.element)
        last = mainloop.consume(acc, mainloop.pipeline.start(), operands, work, warpgroup)
        mainloop.drain(acc, last)
        if cluster.gather(acc, work):
            epilogue.store(acc, tasks[0].output, work)
        epilogue.finish()
