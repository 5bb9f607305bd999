"""The faults that the simulator reports."""

import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cutlass_edu.sim.source import Site, call_stack
from cutlass_edu.sim.state import now


@dataclass(frozen=True)
class Witness:
    """One thread's part in a fault.

    Attributes:
        site: Where it was in the source.
        thread: Its ``threadIdx``, as (x, y, z).
        block: Its ``blockIdx``, likewise.
        remark: Who it is and what it did, in words.
        callers: The lines that called that one, innermost first, where they are known.
    """

    site: Site
    thread: tuple[int, int, int]
    block: tuple[int, int, int]
    remark: str
    callers: tuple[Site, ...] = ()

    @property
    def line(self) -> int:
        """The number of the line."""
        return self.site.line

    def __str__(self) -> str:
        callers = [f"      = called from {site.place}, in {site.function}" for site in self.callers]
        return "\n".join([self.site.quote(self.remark), *callers])


class KernelError(Exception):
    """A fault in a kernel. Its text quotes the lines, and says what usually mends it.

    Attributes:
        summary: What went wrong, in a line.
        witnesses: The threads that took part: for a race, its two accesses.
        cure: What usually mends it.
    """

    def __init__(self, summary: str, witnesses: Sequence[Witness] = (), cure: str = "") -> None:
        super().__init__(summary, witnesses, cure)
        self.summary, self.witnesses, self.cure = summary, tuple(witnesses), cure

    def __str__(self) -> str:
        cure = textwrap.wrap(self.cure, 96, initial_indent="  help: ", subsequent_indent=" " * 8)
        return "\n".join([self.summary, *map(str, self.witnesses), *cure])

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through the simulator."""
        return [f"{type(self).__name__}: {self}"]


class RaceError(KernelError):
    """Two accesses to one place, at least one a write, with nothing to say which comes first."""


class DeadlockError(KernelError):
    """Threads wait for something that will never happen."""


class DivergenceError(DeadlockError):
    """A barrier or a collective instruction that only some of its threads reach."""


class BarrierError(KernelError):
    """A barrier used against its rules: too many arrivals, or a wrong count of bytes."""


class OutOfBoundsError(KernelError):
    """An index or an address outside its array."""


class UninitializedError(KernelError):
    """A read of shared memory that nobody has written."""


class MisalignedError(KernelError):
    """An address that is not a multiple of what its instruction needs."""


class UnsupportedError(KernelError):
    """Something that the simulator does not model, or that the simulated GPU lacks."""


class TooLargeError(ValueError):
    """More work than ``ce.sim.limits`` allows."""


Fault = TypeVar("Fault", bound=KernelError)


def fault(kind: type[Fault], summary: str, deed: str, cure: str, *others: Witness) -> Fault:
    """An error that points at the running thread's line, and says what it did there."""
    site, *callers = call_stack(sys._getframe())
    return kind(summary, [now.thread.witness(site, deed, callers), *others], cure)


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers briefly.

    >>> ranges([0, 1, 2, 3, 8])
    '0-3, 8'
    """
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(words if len(words) <= 5 else [*words[:3], "...", words[-1]])
