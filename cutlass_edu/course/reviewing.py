"""Mark a build exercise as a reviewer would: results, races, traffic, registers and speed."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cutlass_edu import sim, timing
from cutlass_edu.course import estimates, launching
from cutlass_edu.course.blanks import PACKAGE, is_readers
from cutlass_edu.course.judging import WrongAnswerError, expect, trying
from cutlass_edu.course.listings import Listing, has_compiler
from cutlass_edu.ladder import Rung, climbing
from cutlass_edu.runtime import Backend, CompiledKernel, Launch, resolve_backend
from cutlass_edu.runtime.backend import by_default
from cutlass_edu.runtime.launcher import observing
from cutlass_edu.thread import Part
from cutlass_edu.timing.arrays import on_device
from cutlass_edu.timing.exact import Shape, WrongResultError
from cutlass_edu.timing.racing import figures
from cutlass_edu.timing.yardstick import CUBLAS

PASSED, FAILED, SKIPPED = "✓", "✗", "–"
ASSEMBLED = ("warp", "threadblock", "epilogue", "kernel", "device")  # what a rung may not call
SM_COUNT = 2
MOST_REGISTERS = 255
ATTEMPTS = 3  # at a speed, since a dip of the clock in one race should not fail a kernel
VERIFIED_ON_GPU = (1001, 2103, 777)  # rounded up to the rung's multiples: many tiles, all ragged
NOT_AN_ANSWER = (
    "That runs the library's code, and the exercise is to write your own. "
    "Launch a kernel that is defined in your notebook."
)


class Review:
    """The marks of one answer. Each method adds one, and a mark that fails ends the review.

    Args:
        rung: The rung that the answer is a version of, if it is a whole GEMM.
        backend: Where the lesson runs. Only `speed` uses it: all else is simulated.

    The reader's host code is told that the simulated H100 has `SM_COUNT` multiprocessors, so that
    a persistent block gets several tiles of a small problem.
    """

    def __init__(self, rung: Rung | None, backend: Backend) -> None:
        self._rung, self._backend = rung, backend
        self._simulator = replace(resolve_backend("sim"), sm_count=SM_COUNT)
        self._marks: list[tuple[str, str, str]] = []
        self._cases, self._is_exact = 0, True
        self._launch: Launch | None = None
        self._gemm: Callable[..., object] | None = None

    def summary(self) -> str:
        """The marks so far, a line each."""
        marks = self._marks
        if self._cases and not any(sign == FAILED and not text for sign, _, text in marks):
            agreement = "exact" if self._is_exact else "within rounding"
            cases = f"{agreement} in {self._cases} case{'s' * (self._cases > 1)}"
            marks = [(PASSED, "correct", cases), (PASSED, "races", "none"), *marks]
        return "".join(f"{sign} {name:12} {text}".rstrip() + "\n" for sign, name, text in marks)

    @contextlib.contextmanager
    def case(self, description: str, *, exact: bool = True) -> Iterator[None]:
        """Try one case in this block, and say which it was if the answer fails it.

        If the block compares with a tolerance, the case is not `exact`, and the marks say so.
        """
        self._is_exact &= exact
        with trying(description):
            try:
                yield
            except (sim.RaceError, sim.DeadlockError, sim.BarrierError):
                self._marks.append((FAILED, "races", ""))
                raise
            except Exception:
                self._marks.append((FAILED, "correct", ""))
                raise
        self._cases += 1

    def run(self, kernel: Any, grid: Any, block: Any, *args: Any, **options: Any) -> sim.Report:
        """Simulate a kernel, as `sim.run` does, and remember the launch for `registers`."""
        shared_bytes, cluster = options.get("shared_bytes", 0), options.get("cluster", 1)
        self._launch = Launch(kernel, grid, block, args, shared_bytes, cluster)
        return sim.run(kernel, grid, block, *args, **options)

    def call(self, function: Callable[..., object], *args: Any) -> sim.Report:
        """Call a host function of the reader's, simulate its launches, and report on the last."""
        return self._reports(function, *args)[-1]

    def _reports(self, function: Callable[..., object], *args: Any) -> list[sim.Report]:
        expect(
            not hasattr(function, "py_func"),
            "Give the checker the Python function that launches your kernel, not the kernel.",
        )
        self._launch = None
        with (
            launching.launching_on(self._simulator),
            by_default(self._simulator),
            observing(self._notice),
            sim.reports() as reports,
        ):
            function(*args)
        expect(
            self._launch,
            "It launches no kernel. Start yours with kernel[grid, block](...) or ce.launch(...).",
        )
        return reports

    @contextlib.contextmanager
    def _notice(self, launch: Launch, _: Backend) -> Iterator[None]:
        expect(any(map(_is_readers_code, (launch.kernel, *launch.args))), NOT_AN_ANSWER)
        self._launch = launch
        yield

    def gemm(self, gemm: Callable[..., object], *shapes: Shape) -> sim.Report:
        """Verify ``gemm(a, b, d)`` exactly at each M, N and K, and report on the last launch."""
        assert self._rung is not None
        self._gemm = gemm
        reports: list[sim.Report] = []
        stored: list[bool] = []

        def simulated(a: Any, b: Any, d: Any) -> None:
            reports[:] = self._reports(gemm, a, b, d)
            files = {Path(line.file) for report in reports for line in report.lines}
            is_assembled = any(x.is_relative_to(PACKAGE / y) for x in files for y in ASSEMBLED)
            expect(not is_assembled, NOT_AN_ANSWER)
            stored[:] = [sum(report.global_bytes_written for report in reports) >= d.nbytes]

        for shape in shapes:
            with self.case("M, N, K = {}, {}, {}".format(*shape)):
                expect_exact(self._rung, shape, self._simulator, simulated)
                expect(all(stored), "D is right, but it was not your kernel that wrote it.")
        return reports[-1]

    def require(self, mark: str, holds: object, passed: str, advice: str) -> None:
        """Add any mark: `passed` says what holds, and `advice` what to do if it does not."""
        if not holds:
            self._fail(mark, "not yet", advice)
        self._marks.append((PASSED, mark, passed))

    def _fail(self, mark: str, found: str, advice: str) -> None:
        self._marks.append((FAILED, mark, found))
        raise WrongAnswerError(advice)

    def at_most(self, report: sim.Report, count: str, limit: float, advice: str) -> None:
        """Bound one of a report's counts. Too much names the line that is most to blame."""
        total, name = getattr(report, count), count.replace("_", " ")
        found = f"{name}: {total:,} (at most {limit:,.0f})"
        if total > limit:
            lines = [line for line in report.lines if getattr(line, count)]
            worst = max(lines, key=lambda line: (is_readers(line.file), getattr(line, count)))
            blame = f"{getattr(worst, count):,} of them come from {worst.place}:\n  {worst.source}"
            self._fail("traffic", found, f"{blame}\n{advice}")
        self._marks.append((PASSED, "traffic", found))

    def _compile(self) -> CompiledKernel:
        assert self._launch is not None
        try:
            return launching.compiled(self._launch, self._simulator)
        except Exception:
            self._marks.append((FAILED, "compiles", "it runs on the simulator, but not on a GPU"))
            raise

    def compiled(self) -> Listing | None:
        """The last launch's machine code for an H100, or None if there is no compiler here."""
        return Listing.of(self._compile()) if has_compiler() else None

    def in_fp32(self, listing: Listing) -> None:
        """Require that a compiled kernel does no arithmetic in FP64."""
        self.require(
            "arithmetic", not listing.ptx.count(r"\.f64"), "all in FP32",
            "Some of it is FP64, which is slow. A bare 0.0 or 1 widens whatever it touches, so "
            "write float32(0) and float32(1).",
        )  # fmt: skip

    def registers(self, limit: int = MOST_REGISTERS, advice: str = "") -> None:
        """Compile the last launch: it must fit so many registers, with no local memory."""
        if not has_compiler():
            self._marks.append((SKIPPED, "registers", "not marked: there is no compiler here"))
            return
        kernel = self._compile()
        if kernel.stack_bytes:
            cause = (
                "It needs more registers than a thread may have, so some are spilled."
                if kernel.spill_bytes
                else "A fragment is indexed by a value that is not known when it is compiled. "
                "Each loop that indexes a fragment must be `unrolled`."
            )
            found = f"{kernel.stack_bytes} bytes of local memory"
            self._fail("registers", found, f"{cause} {advice}")
        bound = f" (at most {limit})" if limit < MOST_REGISTERS else ""
        found = f"{kernel.registers}{bound}, and no local memory"
        if kernel.registers > limit:
            self._fail("registers", found, advice or "Keep fewer values alive at once.")
        self._marks.append((PASSED, "registers", found))

    def speed(self, share: float = 0.8, advice: str = "", *, of_cublas: bool = False) -> None:
        """Time the GEMM that `gemm` verified: it must reach a share of our rung's speed.

        Our rung is timed in the same run, so the mark means the same on every GPU. With
        `of_cublas`, the share is of cuBLAS's speed, where that can be reached.
        """
        rung, gemm, backend = self._rung, self._gemm, self._backend
        assert rung is not None and gemm is not None
        if backend.is_simulated or not rung.runs_on(backend):
            reason = "there is no GPU here" if backend.is_simulated else "this GPU cannot run it"
            remark = estimates.remark_on_gemm(rung, gemm) if estimates.are_wanted() else ""
            self._marks.append((SKIPPED, "speed", f"not marked: {reason}{remark}"))
            return
        m, n, k = rung.padded(VERIFIED_ON_GPU)
        with self.case(f"M, N, K = {m}, {n}, {k}, on the GPU"):
            expect_exact(rung, (m, n, k), backend, gemm)

        def attempt() -> tuple[float, str]:
            time.sleep(climbing.REST_SECONDS)
            times = timing.race_cublas(
                {"yours": gemm, "ours": functools.partial(rung.gemm, backend=backend)},
                climbing.TIMED_SHAPE, rung.dtype, out_dtype=rung.out_dtype, b_order=rung.b_order,
            )  # fmt: skip
            yours, peer = times["yours"], CUBLAS if of_cublas and CUBLAS in times else "ours"
            shares = {name: each.seconds / yours.seconds for name, each in times.items()}
            found = f"{figures(yours.tflops(*climbing.TIMED_SHAPE))} TFLOP/s"
            for name in (name for name in ("ours", CUBLAS) if name in times):
                bound = f" (at least {share:.0%})" if name == peer else ""
                found += f", {shares[name]:.0%} of {name}{bound}"
            return shares[peer], found

        default = "Compare your mainloop's machine code with ours, as lesson 05 shows."
        self._mark_speed(attempt, share, advice or default)

    def race(
        self,
        yours: Callable[..., object],
        ours: Callable[..., object],
        operands: Callable[[], Sequence[Any]],
        share: float = 0.8,
        advice: str = "",
    ) -> None:
        """The speed mark of a kernel that is no rung: it must reach a share of our own's speed.

        Args:
            yours: Launches the reader's kernel on the operands.
            ours: Launches ours.
            operands: Makes full-size NumPy arrays, for the GPU or for an estimate.
            share: The least that passes.
            advice: What to try if it is too slow.
        """
        if self._backend.is_simulated:
            remark = (
                estimates.remark_on_race(yours, ours, operands) if estimates.are_wanted() else ""
            )
            self._marks.append((SKIPPED, "speed", f"not marked: there is no GPU here{remark}"))
            return

        def attempt() -> tuple[float, str]:
            arrays = [on_device(x) if isinstance(x, np.ndarray) else x for x in operands()]
            times = timing.race({"yours": yours, "ours": ours}, [arrays])
            reached = times["ours"].seconds / times["yours"].seconds
            microseconds = figures(1e6 * times["yours"].seconds)
            return reached, f"{microseconds} µs, {reached:.0%} of our speed (at least {share:.0%})"

        self._mark_speed(attempt, share, advice or "Compare its machine code with ours.")

    def _mark_speed(
        self, attempt: Callable[[], tuple[float, str]], share: float, advice: str
    ) -> None:
        """Pass if any race reaches `share`. `attempt` gives the share reached, and it in words."""
        if os.environ.get("CUTLASS_EDU_UNTIMED"):  # for tests, which share their GPU
            self._marks.append((SKIPPED, "speed", "not marked: CUTLASS_EDU_UNTIMED is set"))
            return
        for _ in range(ATTEMPTS):
            reached, found = attempt()
            if reached >= share:
                self._marks.append((PASSED, "speed", found))
                return
        self._fail("speed", found, advice)


def expect_exact(rung: Rung, shape: Shape, backend: Backend, gemm: Callable[..., object]) -> None:
    """Reject a GEMM of a rung's types unless each element that it gives is exact."""
    try:
        rung.trial(shape, backend).check(gemm, "")
    except WrongResultError as fault:
        raise WrongAnswerError(str(fault).partition(": ")[2]) from None


def _is_readers_code(value: Any) -> bool:
    if isinstance(value, Part):
        return not type(value).__module__.startswith("cutlass_edu.")
    return hasattr(value, "py_func") and is_readers(value.py_func.__code__.co_filename)
