"""Running any one thread of a launch by itself, and logging what it does.

A thread that runs alone never waits: a barrier lets it through, and a shuffle gives it its own
value back. Its results are wrong, but its path and its addresses are right in nearly every kernel.
As nothing waits for it, a long loop can be cut short, and a few iterations made to stand for all.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cutlass_edu.hardware import Dim3, Geometry
from cutlass_edu.sim import launch, source
from cutlass_edu.sim.checking.clocks import Clock
from cutlass_edu.sim.checking.records import MAX_BLOCKS, site_of
from cutlass_edu.sim.errors import KernelError, TooLargeError
from cutlass_edu.sim.estimating.arithmetic import instructions_of
from cutlass_edu.sim.estimating.events import Event, Kind
from cutlass_edu.sim.estimating.stand_ins import stand_in
from cutlass_edu.sim.execution.meetings import Meeting
from cutlass_edu.sim.execution.scheduler import Options, Scheduler
from cutlass_edu.sim.execution.threads import Block, Cluster, Thread
from cutlass_edu.sim.language.dialects import dialect_for
from cutlass_edu.sim.language.loops import LoopWatcher
from cutlass_edu.sim.language.rebind import Rebinder
from cutlass_edu.sim.language.survey import Survey
from cutlass_edu.sim.memory import arguments
from cutlass_edu.sim.memory.regions import GlobalMemory, SharedMemory
from cutlass_edu.sim.memory.registers import Registers
from cutlass_edu.sim.state import now

MOST_LINES = 2_000_000
"""How many lines of Python one thread may execute."""

MOST_COPIED_BYTES = 256 * 2**20
"""A larger array is taken to hold zeros."""

_FIRST_WINDOW = 4  # iterations
_LINES_BEFORE_A_CUT = 512
_MBARRIERS = (Kind.MBARRIER_WAIT, Kind.MBARRIER_ARRIVE)


class _LoneThread(Thread):
    def end_segment(self) -> None:
        """Races are not looked for, so the log is only set aside."""
        self.kept += self.log
        self.log.clear()

    kept: list[int]


class Sampler(Scheduler):
    """A launch whose threads are run one at a time, on request.

    A log holds the simulator's records of accesses, and ``~i`` for `events` [i].

    Attributes:
        events: Every distinct event so far.
        has_cut_a_pipeline: Whether a loop that uses mbarriers has been cut short.
        fragment_registers: The most registers that any thread has held in local arrays.
        preset: An array of counters, and the value that every thread is to find in them.
    """

    kernel: Callable[[], None]

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.events: list[Event] = []
        self.has_cut_a_pipeline, self.fragment_registers = False, 0
        self.preset: tuple[np.ndarray, int] | None = None
        self._entries: dict[tuple[Any, ...], int] = {}
        self._arithmetic: dict[tuple[int, int], tuple[int, int | None]] = {}
        self._windows: dict[int, int] = {}  # By a loop's site: where it is cut, in every thread.
        self._measured: set[CodeType] = set()
        self._blocks: dict[int, Block] = {}
        self._lines = self._mbarrier_uses = 0
        self._weight, self._cuts_pipelines = 1.0, True

    def log_of(self, block: int, thread: int, cut_pipelines: bool = True) -> np.ndarray:
        """Run a thread. Loops that use mbarriers run in full unless `cut_pipelines`."""
        if block not in self._blocks:
            shared = SharedMemory(block % MAX_BLOCKS, self.shared_plan)
            shared.data[:] = 0  # What other threads should have written is then a valid index.
            index, shape = self.grid.position(block), self.geometry.cluster
            self._blocks[block] = Block(index, Cluster(), shared)
            self._blocks[block].rank = shape.number(Dim3(*map(operator.mod, index, shape)))
        if self.preset:
            np.copyto(*self.preset, casting="unsafe")
        lone = _LoneThread(self._blocks[block], thread, Clock({}), 0)
        now.thread, now.log, now.frame, lone.kept = lone, lone.log, None, []
        self._lines, self._weight, self._cuts_pipelines = 0, 1.0, cut_pipelines
        tracer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            self.kernel()
        finally:
            sys.settrace(tracer)
        return np.array(lone.kept + lone.log, np.int64)

    def work_of(self, block: int, thread: int) -> float:
        """A rough measure of how much a thread does: its steps, with those of cut loops."""
        work, weight = 1.0, 1.0
        for entry in self.log_of(block, thread).tolist():
            if entry < 0 and self.events[~entry].kind is Kind.WEIGHT:
                weight = self.events[~entry].operands[0]
            work += weight
        return work

    def note(self, kind: Kind, site: int, *operands: Any) -> None:
        """Log an event of the running thread."""
        self._mbarrier_uses += kind in _MBARRIERS
        now.log.append(self._entry(kind, site, operands))

    def _entry(self, kind: Kind, site: int, operands: tuple[Any, ...]) -> int:
        entry = self._entries.setdefault((id(kind), site, operands), ~len(self.events))
        if ~entry == len(self.events):
            self.events.append(Event(kind, site_of(site), operands))
        return entry

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._on_line if id(frame.f_code) in source.kernel_code else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._lines += 1
            if self._lines > MOST_LINES:
                raise _too_long(frame)
            key = id(frame.f_code), frame.f_lineno
            start, entry = self._arithmetic.get(key) or self._first_visit(key, frame)
            if entry and frame.f_lasti == start:  # A long statement comes back to its first line.
                now.log.append(entry)
        elif event == "return" and now.thread.lane == 0 and frame.f_code not in self._measured:
            self._measured.add(frame.f_code)
            self.fragment_registers = max(self.fragment_registers, _registers_of(frame))
        return self._on_line

    def _first_visit(self, key: tuple[int, int], frame: FrameType) -> tuple[int, int | None]:
        # The library's integer arithmetic is nearly all on constants, and is compiled away.
        counts = instructions_of(frame, with_integers=self.options.dialect.is_typed)
        entry = self._entry(Kind.ARITHMETIC, source.here(), counts) if counts else None
        return self._arithmetic.setdefault(key, (frame.f_lasti, entry))

    def iterate(self, values: range, site: int) -> Iterator[int]:
        """Go through a loop's values, or through enough of them.

        A loop is cut after the first 4, 8, 16... iterations that take `_LINES_BEFORE_A_CUT` lines.
        As many again stand for all the rest but the last, which may be special and is run.
        """
        first_line, mbarrier_uses = self._lines, self._mbarrier_uses
        done, window = 0, _FIRST_WINDOW
        while 4 * window <= len(values):
            yield from values[done:window]
            done, is_pipeline = window, self._mbarrier_uses > mbarrier_uses
            if is_pipeline or self._lines - first_line >= _LINES_BEFORE_A_CUT:
                self._windows.setdefault(site, window)
            if self._windows.get(site) == window and (self._cuts_pipelines or not is_pipeline):
                self.has_cut_a_pipeline |= is_pipeline
                with self._weighted((len(values) - window - 1) / window, site):
                    yield from values[window : 2 * window]
                yield values[-1]
                return
            window *= 2
        self._windows.setdefault(site, window)
        yield from values[done:]

    @contextlib.contextmanager
    def _weighted(self, factor: float, site: int) -> Iterator[None]:
        outer, log = self._weight, now.log
        self._weight *= factor
        log.append(self._entry(Kind.WEIGHT, site, (self._weight,)))
        try:
            yield
        finally:
            self._weight = outer
            log.append(self._entry(Kind.WEIGHT, site, (outer,)))

    def sleep(self, thread: Thread, reason: Meeting) -> None:
        """End a meeting at once, as if every member had brought what this thread did."""
        reason.team.meetings.pop(reason.key, None)
        if reason._combine is not None:
            operands = dict.fromkeys(reason.team.threads, reason.operands[thread])
            reason.result = reason._combine(operands)
        if reason.team is thread.block or reason.team is thread.block.cluster:
            self.note(Kind.BARRIER, reason.site, 0, self.block.size, True)
        else:
            self.note(Kind.SHUFFLE, reason.site)

    def wake(self, threads: list[Thread]) -> None:
        """Nobody sleeps."""

    def poll(self, record: int, count: int, is_tight: bool) -> None:
        """There is nobody to give way to. `MOST_LINES` ends a spin."""

    def check_for_spin(self) -> None:
        """Only keep the log short, since accesses are slower when it is long."""
        now.thread.end_segment()


def _registers_of(frame: FrameType) -> int:
    arrays = (each for each in frame.f_locals.values() if isinstance(each, Registers))
    return sum(each.nbytes for each in arrays if each.flags.writeable) // 4


def _too_long(frame: FrameType) -> TooLargeError:
    where = source.site_at(frame, frame.f_lasti).quote("it was here")
    return TooLargeError(
        f"one thread ran for {MOST_LINES:,} lines, which is too long for an estimate\n{where}\n"
        "  help: Only `for` loops are cut short, and a thread must not spin on another's store."
    )


class _Loop:
    """A long ``range``, which the sampler may cut short when it is iterated over."""

    def __init__(self, values: range, sampler: Sampler) -> None:
        self._values, self._sampler = values, sampler

    def __iter__(self) -> Iterator[int]:
        return self._sampler.iterate(self._values, source.here())

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, position: int) -> int:
        return self._values[position]


class _Rebinder(Rebinder):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__(LoopWatcher(), None)
        plain = self._builtins["range"]

        def loop(*bounds: int) -> range | _Loop:
            values: range = plain(*bounds)
            return values if len(values) < 4 * _FIRST_WINDOW else _Loop(values, sampler)

        self._builtins = {**self._builtins, "range": loop}

    def _make(self, value: Any, sized: bool) -> Any:
        is_rolled = type(value).__name__ == "Builtin" and value.__name__ == "rolled"
        return self._builtins["range"] if is_rolled else super()._make(value, sized)

    def _instruction(self, instruction: Any) -> Callable[..., Any]:
        return stand_in(instruction, super()._instruction(instruction))


def scratch_copies(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with other memory behind each array, so that the caller's are not written."""
    copies: dict[Any, np.ndarray] = {}

    def copy(name: str, value: Any) -> Any:
        if isinstance(value, np.generic) or (array := arguments._as_numpy(value)) is None:
            return value
        (low, high), first = byte_bounds(array), array.__array_interface__["data"][0]
        key = first, array.shape, array.strides, array.dtype
        if key not in copies and array.size and not array.dtype.hasobject:
            memory = np.zeros(high - low, np.uint8)  # The system supplies only the pages in use.
            copies[key] = np.ndarray(array.shape, array.dtype, memory, first - low, array.strides)
            if high - low <= MOST_COPIED_BYTES:
                copies[key][...] = array
        return copies.get(key, array)

    return tuple(arguments.map_leaves("", each, copy) for each in args)


@contextlib.contextmanager
def sampling(
    function: FunctionType, geometry: Geometry, args: tuple[Any, ...]
) -> Iterator[Sampler]:
    """Set a launch up for its threads to be sampled in this block."""
    names, copies = launch._argument_names(function, args), scratch_copies(args)
    memory = GlobalMemory(arguments.arrays_in(copies), keep_alignment=False)
    options = Options(None, False, False, False, True, dialect_for(Survey([function, args])), set())
    settings = function.__name__, geometry, memory, options
    with launch._one_at_a_time, launch._running(*settings), np.errstate(all="ignore"):
        sampler = now.launch = Sampler(*settings)
        rebind = _Rebinder(sampler)
        place = functools.partial(arguments.for_kernel, memory=memory, rebind=rebind)
        with rebind._loops.watching():
            values = [arguments.map_leaves(*x, place) for x in zip(names, copies, strict=True)]
            sampler.kernel = functools.partial(rebind.kernel(function), *values)
            try:
                yield sampler
            except KernelError as fault:
                raise fault.with_traceback(None) from None
            except Exception as error:
                launch._blame_thread(error, rebind.instructions)
                raise
