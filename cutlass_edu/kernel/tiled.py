"""The GEMM kernel in which every thread does everything: scheduler, mainloop, epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import cuda

from cutlass_edu import arch
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.kernel.reduction import LastArrival
from cutlass_edu.kernel.schedulers import Scheduler
from cutlass_edu.kernel.turns import current_turn, first_turn, most_turns
from cutlass_edu.thread import Fragment, device_function
from cutlass_edu.threadblock import TiledMainloop


class Task(NamedTuple):
    """What a kernel is told of one problem: the run-time half of each of its parts."""

    schedule: Any
    operands: Any
    output: Any
    workspace: Any = None


@device_function
def follow_previous_kernel() -> None:
    """Wait for the kernel before this one. From Hopper on, this one's launch overlaps its end."""
    if arch.sm_version() >= 90:
        arch.griddepcontrol_wait()
        arch.griddepcontrol_launch_dependents()


@cuda.jit
def tiled_gemm(
    scheduler: Scheduler,
    mainloop: TiledMainloop,
    reduction: LastArrival | None,
    epilogue: Epilogue,
    tasks: Sequence[Task],
) -> None:
    """Compute one problem, or a group of them, tile by tile.

    Args:
        scheduler: Says which tiles this block gets.
        mainloop: Sums a tile over K, into registers.
        reduction: Adds up the slices of a split tile; None if that is not this kernel's job.
        epilogue: Writes a tile. It may use the mainloop's shared memory.
        tasks: A `Task` for each problem.
    """
    follow_previous_kernel()
    acc = Fragment(mainloop.accumulators.count, mainloop.accumulators.element)
    for number in range(len(tasks)):
        turn = first_turn(scheduler, tasks[number].schedule)
        for taken in range(most_turns(scheduler, tasks[number].schedule)):
            turn = current_turn(scheduler, tasks[number].schedule, turn, taken)
            if not turn.has_work:
                break
            work = scheduler.work(tasks[number].schedule, turn.place)
            mainloop.run(acc, tasks[number].operands, work)
            if reduction is None or reduction.gather(acc, tasks[number].workspace, work):
                epilogue.store(acc, tasks[number].output, work)
            if scheduler.is_persistent and epilogue.shared_end:
                cuda.syncthreads()  # The next mainloop overwrites what the epilogue staged.
