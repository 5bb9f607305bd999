"""Playing one block's steps against the units of an SM that it has to itself.

A role stands for all its warps. It moves at the pace of one of them, and gives each unit the work
of them all, which queues there. It is held up only by what a warp really waits for: the data of a
load, a group of asynchronous work, a barrier or an mbarrier.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.sim.errors import UnsupportedError
from cutlass_edu.sim.estimating.constants import SCHEDULERS, Constants
from cutlass_edu.sim.estimating.events import PIPES, Kind, Unit
from cutlass_edu.sim.estimating.pacing import Pace
from cutlass_edu.sim.estimating.steps import Role, Step

_IN_EACH_QUARTER = (Unit.ISSUE, Unit.TENSOR, *PIPES)
_ASYNCHRONOUS = (Kind.CP_ASYNC, Kind.WGMMA, Kind.TMA_LOAD, Kind.TMA_STORE)
_READS = (Kind.LOAD, Kind.CP_ASYNC, Kind.TMA_LOAD)
_NEED_LOADS = (Kind.STORE, Kind.ATOMIC, Kind.SHUFFLE)


def cycles_per_amount(gpu: Constants, hertz: float, busy_sms: int) -> dict[Unit, float]:
    """What each unit takes over one of the things that it counts. Busy SMs share L2 and DRAM."""
    shared = hertz * busy_sms
    return {
        Unit.ISSUE: 1 / SCHEDULERS,
        Unit.FP32: WARP_SIZE / gpu.fp32_lanes,
        Unit.INTEGER: WARP_SIZE / gpu.integer_lanes,
        Unit.FP64: WARP_SIZE / gpu.fp64_lanes,
        Unit.SPECIAL: WARP_SIZE / gpu.special_lanes,
        Unit.TENSOR: 1 / gpu.wgmma_multiply_adds,
        Unit.L1: 1,
        Unit.TMA: 1 / gpu.tma_rows,
        Unit.L2_LOADS: max(shared / gpu.l2_load_bytes_per_second, 1 / gpu.sm_load_bytes),
        Unit.L2_STORES: max(shared / gpu.l2_store_bytes_per_second, 1 / gpu.sm_load_bytes),
        Unit.ATOMICS: gpu.atomic_cycles * busy_sms,
        Unit.DRAM: shared / gpu.dram_bytes_per_second,
    }


class Stretch(NamedTuple):
    """Cycles for which a unit was busy, or, with no unit, for which a role waited."""

    unit: Unit | None
    role: int
    site: int
    start: float
    cycles: float


@dataclass
class _Barrier:
    """A barrier or an mbarrier. A phase ends when its arrivals and its bytes have all come."""

    arrivals: int
    arrived: int = 0
    missing_bytes: int = 0
    phase: int = 0
    latest: float = 0.0  # The last arrival so far.
    ended: float = 0.0  # The end of the phase before.

    def arrive(self, time: float, arrivals: int, announced_bytes: int = 0) -> None:
        self.arrived += arrivals
        self.missing_bytes += announced_bytes
        self.latest = max(self.latest, time)
        if self.arrived >= self.arrivals and self.missing_bytes == 0:
            self.phase, self.arrived, self.ended = self.phase + 1, 0, self.latest


@dataclass
class _Warps:
    """Where a role has got to. Its times leave out the iterations that were cut."""

    number: int
    count: int
    time: float = 0.0  # When its first warp can issue again.
    done: float = 0.0  # When its last warp has finished all that a barrier waits for.
    skipped: float = 0.0  # The cycles of the iterations that were cut.
    loads: float = 0.0  # How many are in flight,
    loads_back: tuple[float, float] = (0.0, 0.0)  # and when the first and last warps have them.
    open_groups: dict[Kind, float] = field(default_factory=lambda: defaultdict(float))
    groups: dict[Kind, deque[float]] = field(default_factory=lambda: defaultdict(deque))

    @property
    def front(self) -> float:
        return max(self.time, self.done)

    def take_loads(self) -> None:
        first, last = self.loads_back
        self.time, self.done, self.loads = max(self.time, first), max(self.done, last), 0


class Replay:
    """One block's run.

    Attributes:
        cycles: How long it takes.
        stretches: What each unit and role was doing when.
    """

    def __init__(
        self,
        roles: list[Role],
        prices: dict[Unit, float],
        pace: Pace,
        l2_crowding: dict[Unit, float],
        gpu: Constants,
    ) -> None:
        """`l2_crowding` is the share of busy SMs that use each side of L2 when this one does."""
        self._l2_crowding = l2_crowding
        self._prices, self._pace, self._gpu = prices, pace, gpu
        self._quarters = min(SCHEDULERS, sum(len(role.warps) for role in roles))
        self._free = dict.fromkeys(Unit, 0.0)
        self._barriers: dict[int, _Barrier] = {}
        self._mbarriers: dict[int, _Barrier] = {}
        self.stretches: list[Stretch] = []
        states = [_Warps(number, len(role.warps)) for number, role in enumerate(roles)]
        self._run(states, [self._play(*each) for each in zip(states, roles, strict=True)])
        self.cycles = max(each.front + each.skipped for each in states)

    def _run(self, states: list[_Warps], players: list[Iterator[bool]]) -> None:
        """Always advance the role that is furthest behind, of those that can go on."""
        ready, blocked = [(0.0, number) for number in range(len(states))], list[int]()
        while ready:
            _, number = heapq.heappop(ready)
            has_moved = next(players[number], None)
            if has_moved is False:
                blocked.append(number)
                if ready:
                    continue
                self._excuse_absent()
            elif has_moved:
                heapq.heappush(ready, (states[number].time, number))
            for each in blocked:
                heapq.heappush(ready, (states[each].time, each))
            blocked.clear()

    def _excuse_absent(self) -> None:
        """Nobody can go on. A barrier does not wait for warps that have exited."""
        if not (waiting := [each for each in self._barriers.values() if each.arrived]):
            raise UnsupportedError(
                "the sampled block waits on an mbarrier for ever",
                [],
                "If ce.sim.run finds no fault, the blocks of a cluster differ in what they send "
                "each other, and an estimate takes them to be alike.",
            )
        waiting[0].arrive(0, waiting[0].arrivals)

    def _play(self, warps: _Warps, role: Role) -> Iterator[bool]:
        """Take each step. Yield True after it, and False while it has to wait for another role."""
        for step in role.steps:
            front = warps.front
            if step.kind in _NEED_LOADS or (
                step.kind is Kind.LOAD and warps.loads >= self._pace.loads_in_flight
            ):
                warps.take_loads()
            self._note_wait(warps, step, front)
            self._execute(warps, step)
            issued = warps.front
            yield from self._synchronise(warps, step)
            self._note_wait(warps, step, issued)
            warps.skipped += (step.weight - 1) * (warps.front - front)
            yield True

    def _note_wait(self, warps: _Warps, step: Step, since: float) -> None:
        if (cycles := step.weight * (warps.front - since)) > 0:
            self.stretches.append(
                Stretch(None, warps.number, step.site, since + warps.skipped, cycles)
            )

    def _occupy(self, warps: _Warps, step: Step) -> tuple[float, float]:
        """Queue a step's work, and say when the first warp's share is over, and the last's."""
        # Asynchronous work uses the registers and the shared memory that earlier steps have filled.
        first = last = time = warps.front if step.kind in _ASYNCHRONOUS[1:] else warps.time
        for unit, amount in step.work.items():
            if not (cycles := amount * warps.count * self._prices[unit]):
                continue
            start = max(self._free[unit], time)
            self.stretches.append(
                Stretch(unit, warps.number, step.site, start + warps.skipped, cycles * step.weight)
            )
            if unit is Unit.DRAM and step.kind not in _READS:
                continue  # L2 writes lines back later, and nobody waits for that.
            if unit in _IN_EACH_QUARTER:
                cycles *= SCHEDULERS / self._quarters
            elif unit in self._l2_crowding:
                fewest = amount * warps.count / self._gpu.sm_load_bytes
                cycles = max(cycles * self._l2_crowding[unit], fewest)
            self._free[unit] = start + cycles
            first, last = max(first, start + cycles / warps.count), max(last, start + cycles)
        return first, last

    def _execute(self, warps: _Warps, step: Step) -> None:
        first, last = self._occupy(warps, step)
        warps.time += self._pace.cycles * step.work[Unit.ISSUE]
        gpu = self._gpu
        match step.kind:
            case Kind.LOAD:
                first_back, last_back = warps.loads_back
                warps.loads += 1
                warps.loads_back = (
                    max(first_back, first + step.latency),
                    max(last_back, last + step.latency),
                )
            case Kind.TMA_LOAD:
                _, nbytes, _, mbarrier, receivers = step.operands
                landed = receivers * nbytes * step.lanes * warps.count
                self._mbarriers[mbarrier].arrive(last + step.latency, 0, -landed)
            case Kind.CP_ASYNC | Kind.TMA_STORE | Kind.WGMMA:
                latency = step.latency or gpu.shared_cycles + gpu.mma_cycles
                warps.open_groups[step.kind] = max(warps.open_groups[step.kind], last + latency)
            case Kind.SHARED_STORE if step.work[Unit.ISSUE]:
                # The compiler moves later loads above it, so only a barrier waits for its data.
                warps.done = max(warps.done, last, warps.loads_back[1] + last - first)
            case _:
                warps.done = max(warps.done, last)

    def _synchronise(self, warps: _Warps, step: Step) -> Iterator[bool]:
        threads = step.lanes * warps.count
        match step.kind, step.operands:
            case Kind.COMMIT, (kind,):
                warps.groups[kind].append(warps.open_groups[kind])
            case Kind.WAIT_GROUP, (kind, pending):
                while len(warps.groups[kind]) > pending:
                    warps.time = max(warps.time, warps.groups[kind].popleft())
            case Kind.BARRIER, (name, size, waits):
                barrier = self._barriers.setdefault(name, _Barrier(size))
                barrier.arrivals, phase = size, barrier.phase
                barrier.arrive(warps.front, WARP_SIZE * warps.count)
                while waits and barrier.phase == phase:
                    yield False
                if waits:
                    warps.time = barrier.ended + self._gpu.barrier_cycles
                    warps.loads *= warps.time < warps.loads_back[1]
            case Kind.MBARRIER_INIT, (address, arrivals):
                self._mbarriers[address] = _Barrier(arrivals)
            case Kind.MBARRIER_ARRIVE, (address, nbytes):
                self._mbarriers[address].arrive(warps.front, threads, threads * nbytes)
            case Kind.MBARRIER_WAIT, (address, parity):
                while self._mbarriers[address].phase % 2 == parity:
                    yield False
                warps.time = max(
                    warps.time, self._mbarriers[address].ended + self._gpu.shared_cycles
                )
