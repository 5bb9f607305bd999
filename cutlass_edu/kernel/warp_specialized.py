"""Hopper's GEMM kernel: a producer that only loads, and consumers that only compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from numba import cuda, int32, uint64

from cutlass_edu import arch
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.hardware import WARP_SIZE, WARPGROUP_SIZE
from cutlass_edu.kernel.reduction import LastArrival
from cutlass_edu.kernel.schedulers import Scheduler
from cutlass_edu.kernel.tiled import Task, follow_previous_kernel
from cutlass_edu.kernel.turns import first_turn, most_turns, next_turn
from cutlass_edu.thread import Fragment, Part, device_function, rolled
from cutlass_edu.threadblock import ProducerConsumerMainloop

_REGISTER_FILE = 64 * 1024


class Role(NamedTuple):
    """A warp's place in its block. The compiler knows that all its lanes have the same."""

    is_producer: bool
    warpgroup: int
    warp: int


@dataclass(frozen=True)
class Roles(Part):
    """The warp roles of a block. The consumers come first, and the producer after them.

    Attributes:
        consumers: How many warpgroups multiply.
        pingpong: Whether two of them take alternate tiles, in place of sharing each.
        offset: The place in shared memory of two mbarriers, one for each ping-pong consumer. A
            consumer waits on its own before it multiplies, and arrives on the other's afterwards.
        is_grouped: Whether the tensor maps lie in global memory, not among the kernel's arguments.
    """

    consumers: int
    pingpong: bool = False
    offset: int = 0
    is_grouped: bool = False

    shared_bytes = 16
    shared_alignment = 8

    @cached_property
    def threads(self) -> int:
        """The block's size. Only a whole warpgroup can give its registers away."""
        return self.consumers * WARPGROUP_SIZE + (
            WARPGROUP_SIZE if self.consumers > 1 else WARP_SIZE
        )

    @cached_property
    def producer_registers(self) -> int:
        """What the producer keeps of its equal share of the register file."""
        return 24 if self.consumers == 2 else 32

    @cached_property
    def consumer_registers(self) -> int:
        """What each consumer thread may then have."""
        spare = _REGISTER_FILE // WARPGROUP_SIZE - self.producer_registers
        return min(spare // self.consumers, 255) // 8 * 8

    @cached_property
    def shared_end(self) -> int:
        """Where its shared memory ends."""
        return self.offset + self.shared_bytes

    def _looks_ahead(self, scheduler: Scheduler) -> bool:
        """Whether the producer finds its first tile while the kernel before this one is ending.

        That saves about 0.2 µs. It is safe only if finding the tile reads no global memory.
        """
        return not self.is_grouped and getattr(scheduler, "_is_arithmetic", False)

    @device_function
    def set_up(self) -> None:
        """Initialise its barriers after the mainloop's, from the same thread, and publish all."""
        if self.pingpong:
            turns = arch.shared_buffer(2, uint64, self.offset)
            arch.mbarrier_init(turns, 0, WARPGROUP_SIZE // WARP_SIZE)
            arch.mbarrier_init(turns, 1, WARPGROUP_SIZE // WARP_SIZE)
        arch.mbarrier_init_fence()

    @device_function
    def assign(self, blocks: int) -> Role:
        """Wait for `set_up` in a cluster of `blocks`, and for the kernel before; give the role."""
        role = self._assign_early(blocks)
        follow_previous_kernel()
        return role

    @device_function
    def _assign_early(self, blocks: int) -> Role:
        """`assign`, but the caller must wait for the kernel before to use global memory."""
        # No one uses a barrier, in any block of the cluster, before it is set up.
        if blocks > 1:
            arch.cluster_sync(relaxed=True)
        else:
            cuda.syncthreads()
        warp = arch.warp_uniform(cuda.threadIdx.x // WARP_SIZE)
        warpgroup = int32(warp * WARP_SIZE // WARPGROUP_SIZE)
        return Role(warpgroup == self.consumers, warpgroup, warp)

    @device_function
    def become_producer(self, role: Role) -> bool:
        """Give up this warpgroup's registers, and say whether this is the one thread that loads."""
        if self.consumers > 1:
            arch.setmaxnreg_dec(self.producer_registers)
        return role.warp * WARP_SIZE % WARPGROUP_SIZE == 0 and arch.elect_one() != 0

    @device_function
    def become_consumer(self) -> None:
        """Take a share of the registers that the producer gives up."""
        if self.consumers > 1:
            arch.setmaxnreg_inc(self.consumer_registers)

    @device_function
    def await_turn(self, consumer: int, piece: int) -> None:
        """Wait until the other consumer has started every wgmma of work tile ``piece - 1``."""
        if self.pingpong and piece > 0:
            turns = arch.shared_buffer(2, uint64, self.offset)
            arch.mbarrier_wait(turns, consumer, (piece - 1) // 2 % 2)

    @device_function
    def pass_turn(self, consumer: int) -> None:
        """Let the other consumer start."""
        if self.pingpong and cuda.threadIdx.x % WARP_SIZE == 0:
            turns = arch.shared_buffer(2, uint64, self.offset)
            arch.mbarrier_arrive(turns, 1 - consumer)


@cuda.jit
def warp_specialized_gemm(
    roles: Roles,
    scheduler: Scheduler,
    mainloop: ProducerConsumerMainloop,
    reduction: LastArrival | None,
    epilogue: Epilogue,
    tasks: Sequence[Task],
) -> None:
    """Compute one problem, or a group of them. The arguments are `tiled_gemm`'s, and `roles`."""
    if cuda.threadIdx.x == 0:
        mainloop.pipeline.set_up()
        roles.set_up()
        if not roles.is_grouped:
            mainloop.prefetch(tasks[0].operands)
    role = roles._assign_early(mainloop.pipeline.blocks)
    if role.is_producer:
        if roles.become_producer(role):
            produce(roles, scheduler, mainloop, tasks)
    else:
        roles.become_consumer()
        follow_previous_kernel()
        consume(roles, scheduler, mainloop, reduction, epilogue, tasks, role.warpgroup)


@device_function
def produce(
    roles: Roles, scheduler: Scheduler, mainloop: ProducerConsumerMainloop, tasks: Sequence[Task]
) -> None:
    """Load every work tile, running ahead of the consumers as far as the pipeline allows."""
    if not roles._looks_ahead(scheduler):
        follow_previous_kernel()
    position = mainloop.pipeline.start()
    for number in range(len(tasks)):
        task = tasks[number]
        if roles.is_grouped:
            mainloop.acquire(task.operands)
        turn = first_turn(scheduler, task.schedule)
        for _ in rolled(0, most_turns(scheduler, task.schedule)):
            if not turn.has_work:
                break
            work = scheduler.work(task.schedule, turn.place)
            if roles._looks_ahead(scheduler) and turn.place == 0:
                follow_previous_kernel()
            position = mainloop.produce(position, task.operands, work)
            turn = next_turn(scheduler, task.schedule, turn)
    if mainloop.pipeline.blocks > 1:
        mainloop.pipeline.tail(position)  # The block stays while others may arrive on its barriers.


@device_function
def consume(
    roles: Roles,
    scheduler: Scheduler,
    mainloop: ProducerConsumerMainloop,
    reduction: LastArrival | None,
    epilogue: Epilogue,
    tasks: Sequence[Task],
    consumer: int,
) -> None:
    """Multiply and store every work tile or, in ping-pong, every other one."""
    acc = Fragment(mainloop.accumulators.count, mainloop.accumulators.element)
    position, tiles_seen = mainloop.pipeline.start(), int32(0)
    for number in range(len(tasks)):
        if roles.is_grouped:
            epilogue.acquire(tasks[number].output)
        turn = first_turn(scheduler, tasks[number].schedule)
        for _ in rolled(0, most_turns(scheduler, tasks[number].schedule)):
            if not turn.has_work:
                break
            work = scheduler.work(tasks[number].schedule, turn.place)
            if roles.pingpong and tiles_seen % 2 != consumer:
                position = mainloop.pipeline.skip(position, work.k_count)
            else:
                roles.await_turn(consumer, tiles_seen)
                share = 0 if roles.pingpong else consumer
                last = mainloop.consume(acc, position, tasks[number].operands, work, share)
                roles.pass_turn(consumer)
                mainloop.drain(acc, last)
                if reduction is None or reduction.gather(acc, tasks[number].workspace, work):
                    epilogue.store(acc, tasks[number].output, work)
                position = mainloop.pipeline.next(last)
            tiles_seen = int32(tiles_seen + 1)
            turn = next_turn(scheduler, tasks[number].schedule, turn)
    epilogue.finish()
