"""Split-K inside a cluster: its blocks share one tile, and add their slices in shared memory.

That takes no second kernel and no trip through global memory, either of which costs microseconds.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numba import cuda, int32, uint32, uint64

from cutlass_edu import arch
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.kernel.division import divide
from cutlass_edu.kernel.schedulers import DataParallel, Schedule
from cutlass_edu.thread import Accumulators, Fragment, Part, device_function, rolled, unrolled
from cutlass_edu.threadblock.work import Work

_VECTOR = 4  # The accumulators in one store of 16 bytes.


@dataclass(frozen=True)
class ClusterSplitK(DataParallel):
    """One block for each slice. A tile's slices are neighbours, so they can be a cluster."""

    @device_function
    def work(self, schedule: Schedule, turn: int) -> Work:
        """The slice whose number is this block's rank."""
        number, index = divide(int32(cuda.blockIdx.x), schedule.slices)
        batch, row, column = self.order.corner(schedule.tiles, number, 0)
        length, longer = divide(schedule.tiles.k.value, schedule.slices)  # Some take 1 more K tile.
        first_k, k_count = index * length + min(index, longer), length + (index < longer)
        slices, slot = schedule.slices.value, int32(0)
        return Work(batch, row, column, int32(first_k), int32(k_count), index, slices, slot)


class Inbox(NamedTuple):
    """Accumulators by (slot, vector, lane), and the mbarrier that counts their bytes in."""

    slots: Any
    full: Any


@dataclass(frozen=True)
class ClusterReduction(Part):
    """Adds up a tile's slices, in order of K, so that every run gives the same bits.

    Warp w holds the same part of the tile in every block. They all send it to the block of rank
    ``w % slices``, whose own warp w adds it up and stores it.

    Attributes:
        accumulators: Which thread holds which accumulator.
        slots: How many warps' accumulators a block has room for: see `slots_for`.
        offset: Where in shared memory the slots start. An mbarrier follows them.
    """

    accumulators: Accumulators
    slots: int
    offset: int = 0

    shared_alignment = 16

    @staticmethod
    def slots_for(warps: int, slices: int) -> int:
        """The slots that the block of rank 0 needs, which receives the most."""
        return len(range(0, warps, slices)) * slices

    @cached_property
    def slot_bytes(self) -> int:
        """The size of one warp's accumulators."""
        return WARP_SIZE * self.accumulators.count * self.accumulators.element.bytes

    @cached_property
    def shared_bytes(self) -> int:
        """The shared memory that it takes."""
        return self.slots * self.slot_bytes + 8

    @device_function
    def inbox(self) -> Inbox:
        """View its shared memory."""
        shape = (self.slots, self.accumulators.count // _VECTOR, WARP_SIZE, _VECTOR)
        return Inbox(
            arch.shared_buffer(shape, self.accumulators.element, self.offset),
            arch.shared_buffer(1, uint64, self.offset + self.slots * self.slot_bytes),
        )

    @device_function
    def set_up(self, work: Work) -> None:
        """Initialise the barrier and announce its bytes, from one thread."""
        warps = self.accumulators.threads // WARP_SIZE
        own_warps = uint32(warps - work.slice + work.slices - 1) // uint32(work.slices)
        full, nbytes = self.inbox().full, own_warps * work.slices * self.slot_bytes
        arch.mbarrier_init(full, 0, 1)
        arch.mbarrier_arrive_expect_tx(full, 0, nbytes)

    @device_function
    def gather(self, acc: Any, work: Work) -> bool:
        """Send this warp's slice. If it is to store the sum, make that `acc` and return True."""
        if work.slices == 1:
            return True
        warp, lane = cuda.threadIdx.x // WARP_SIZE, cuda.threadIdx.x % WARP_SIZE
        owner = int32(uint32(warp) % uint32(work.slices))
        first_slot = int32(warp - owner)
        (slots, full), vectors = self.inbox(), acc.reshape(-1, _VECTOR)
        for i in unrolled(len(vectors)):
            place = first_slot + work.slice, i, lane
            arch.remote_store(slots, place, vectors[i], full, 0, owner)
        if owner != work.slice:
            return False
        arch.mbarrier_wait(full, 0, 0)  # Every slice has landed in this block.
        acc.fill(0)
        addend = Fragment(_VECTOR, self.accumulators.element)
        for slot in rolled(first_slot, int32(first_slot + work.slices)):
            for i in unrolled(len(vectors)):
                arch.shared_load(addend, slots, (slot, i, lane))
                for j in unrolled(_VECTOR):
                    vectors[i, j] += addend[j]
        return True
