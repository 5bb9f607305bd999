"""The trace: every memory access of a launch, checked and counted in batches with NumPy.

Threads only log what they touch. Looking for races afterwards is several times faster than
looking at each access, and finds the same ones whatever order the threads ran in.
"""

from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cutlass_edu.sim.clocks import SLOT_BITS, Clock
from cutlass_edu.sim.state import now

if TYPE_CHECKING:
    from cutlass_edu.sim.threads import Thread

BATCH = 1 << 17
"""How many records gather before they are looked at."""

UNFINISHED = 2**31 - 1
"""The end of asynchronous work that nobody has waited for."""

SEGMENT = np.dtype([
    (name, np.int64)
    for name in ("thread", "start", "fenced", "clock", "round", "agent", "end", "length")
])  # fmt: skip
"""A segment comes after its `thread`'s epoch `start`, and whatever its `clock` knows. It is over
by epoch `end` of its `agent`. For ordinary accesses those are the same thread and epoch."""

_FIELDS = len(SEGMENT)
_END = (SEGMENT.names or ()).index("end")


class Accesses(NamedTuple):
    """Records in an order in which they could have happened, and the segment of each."""

    records: np.ndarray
    segments: np.ndarray

    def where(self, chosen: np.ndarray) -> "Accesses":
        """Those that a mask or an index picks."""
        return Accesses(self.records[chosen], self.segments[chosen])


def concatenate(batches: list[Accesses]) -> Accesses:
    """One batch after another."""
    return Accesses(*map(np.concatenate, zip(*batches, strict=True)))


NOTHING = Accesses(np.empty(0, np.int64), np.empty(0, np.int32))


class Trace:
    """Takes finished segments, and hands their records on in batches."""

    def __init__(self) -> None:
        self.total = 0
        self._records, self._table = array("q"), array("q")
        self._drained = 0
        self._clocks: list[Clock] = []

    def add(
        self, thread: "Thread", log: array, agent: int, end: int, clock: Clock | None = None
    ) -> int:
        """Add a segment and give its number. It has the thread's clock by default."""
        clock = clock or thread.clock
        if clock.number < 0:
            clock.number = len(self._clocks)
            self._clocks.append(clock)
        self._table.extend((
            thread.agent, thread.epoch, thread.fenced, clock.number, thread.round,
            agent, end, len(log),
        ))  # fmt: skip
        self._records += log
        if len(self._records) >= BATCH:
            now.launch.inspect()
        return len(self._table) // _FIELDS - 1

    def finish(self, segment: int, end: int) -> None:
        """Say when an asynchronous segment was known to be over."""
        self._table[segment * _FIELDS + _END] = end

    def segments(self) -> np.ndarray:
        """The table of segments. Nothing can be added while this view of it is alive."""
        return np.frombuffer(self._table, SEGMENT)

    def drain(self) -> Accesses:
        """The records added since the last call."""
        lengths = self.segments()["length"][self._drained :]
        numbers = np.arange(self._drained, self._drained + len(lengths), dtype=np.int32)
        records, self._records = np.frombuffer(self._records, np.int64), array("q")
        self._drained += len(lengths)
        self.total += len(records)
        return Accesses(records, np.repeat(numbers, lengths))

    def ordered(self, first: np.ndarray, second: np.ndarray, row: int) -> np.ndarray:
        """For pairs of segments, whether the first is over before the second begins.

        `row` is the row of the clocks to go by.
        """
        table = self.segments()
        agent, end = table["agent"][first], table["end"][first]
        is_own = agent == table["thread"][second]
        is_ordered = is_own & (end <= table["fenced" if row else "start"][second])
        if len(asked := np.flatnonzero(~is_ordered)):
            clocks = table["clock"][second[asked]]
            is_ordered[asked] = self.epochs_known(clocks, agent[asked], row) >= end[asked]
        return is_ordered

    def epochs_known(self, clocks: np.ndarray, agents: np.ndarray, row: int) -> np.ndarray:
        """For pairs of a clock's number and an agent, the last epoch that the clock knows."""
        groups, slots = agents >> SLOT_BITS, agents & (1 << SLOT_BITS) - 1
        keys, which = np.unique(clocks << 32 | groups, return_inverse=True)
        found = [self._clocks[key >> 32].epochs.get(key & 0xFFFFFFFF) for key in keys.tolist()]
        rows = [np.zeros(1, np.int32) if each is None else each[row] for each in found]
        lengths = np.array([len(each) for each in rows])
        starts = np.cumsum(lengths) - lengths
        return np.concatenate(rows)[starts[which] + np.minimum(slots, lengths[which] - 1)]
