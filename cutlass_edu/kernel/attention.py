"""Hopper's attention kernel: ``softmax(scale * Q @ K.T) @ V``, with no score ever in memory."""

from numba import cuda, int32

from cutlass_edu import arch
from cutlass_edu.dtypes import F32
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.epilogue.store import Output
from cutlass_edu.kernel.attention_scheduler import AttentionSchedule, AttentionScheduler
from cutlass_edu.kernel.warp_specialized import Roles
from cutlass_edu.thread import Fragment, device_function, rolled
from cutlass_edu.threadblock import Work
from cutlass_edu.threadblock.attention import AttentionMainloop, AttentionOperands
from cutlass_edu.warp.attention import AttentionFragments


@cuda.jit
def fused_attention(
    roles: Roles,
    scheduler: AttentionScheduler,
    mainloop: AttentionMainloop,
    epilogue: Epilogue,
    schedule: AttentionSchedule,
    operands: AttentionOperands,
    output: Output,
) -> None:
    """Attend with every query of every head. The output is of shape (batch * heads, M, depth)."""
    if cuda.threadIdx.x == 0:
        mainloop.set_up(operands)
        roles.set_up()
    role = roles.assign(scheduler.blocks)
    if role.is_producer:
        if roles.become_producer(role):
            produce(scheduler, mainloop, schedule, operands)
    else:
        roles.become_consumer()
        consume(scheduler, mainloop, epilogue, schedule, operands, output, role.warpgroup)


@device_function
def produce(
    scheduler: AttentionScheduler,
    mainloop: AttentionMainloop,
    schedule: AttentionSchedule,
    operands: AttentionOperands,
) -> None:
    """Load every work tile. The next one's first loads overlap this one's last products."""
    at = mainloop.start()
    for turn in rolled(0, scheduler.count(schedule)):
        at = mainloop.produce(at, operands, scheduler.work(schedule, turn))
    if scheduler.blocks > 1:  # The block stays while others may arrive on its barriers.
        mainloop.k.pipeline.tail(at.kv)
        mainloop.v.pipeline.tail(at.kv)


@device_function
def consume(
    scheduler: AttentionScheduler,
    mainloop: AttentionMainloop,
    epilogue: Epilogue,
    schedule: AttentionSchedule,
    operands: AttentionOperands,
    output: Output,
    warpgroup: int,
) -> None:
    """Compute and store this warpgroup's 64 rows of every work tile."""
    mma, at, count = mainloop.mma, mainloop.start(), scheduler.count(schedule)
    frags = AttentionFragments(
        Fragment((mma.depth // 16, 8), mma.element),
        Fragment(mma.scores.count, F32),
        Fragment(mma.outputs.count, F32),
    )
    mainloop.turns.start(warpgroup)
    mainloop.start_work(frags, at, warpgroup)
    arch.wgmma_wait(0, frags.scores)  # The first work tile has nothing to overlap with.
    for turn in rolled(0, count):
        work = scheduler.work(schedule, turn)
        at = mainloop.consume(frags, at, operands, work, warpgroup, turn + 1 == count)
        matrix = int32(work.batch * schedule.heads.value + work.head)
        epilogue.store(frags.outputs, output, Work(matrix, work.row, 0, 0, work.key_tiles))
        arch.wgmma_wait(0, frags.scores)  # The next one's first scores, computed during the store.
    mainloop.turns.finish(warpgroup)
    epilogue.finish()
