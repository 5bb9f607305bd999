"""The object that a notebook's first cell makes: where kernels run, and how they are measured."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from cutlass_edu import recorded, timing
from cutlass_edu.course import launching, marking, my_kernels, notebook, progress
from cutlass_edu.course.exercises import Verdict, exercises_of
from cutlass_edu.course.listings import Listing, has_compiler
from cutlass_edu.course.results import Measurement, Speeds, Sweep
from cutlass_edu.course.syllabus import entry
from cutlass_edu.course.transcript import needed_by, statements_of
from cutlass_edu.dtypes import element_type
from cutlass_edu.ladder import climbing
from cutlass_edu.ladder.rung import has_instructions
from cutlass_edu.runtime import (
    Backend,
    GpuTooOldError,
    SimulatorNotice,
    compile_kernel,
    resolve_backend,
)
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.runtime.launcher import observing
from cutlass_edu.timing.arrays import on_device
from cutlass_edu.timing.exact import ExactTrial, Shape
from cutlass_edu.timing.yardstick import CUBLAS
from cutlass_edu.viz.style import Picture

Contenders = Mapping[str, Callable[..., object]]
T = TypeVar("T")

ON_GPU = "Kernels run on your GPU"
CODE = "code"  # in a recording: the digests of the notebook's statements
LONGEST_K_TILE = 128
MOST_VERIFIED = 4096**3  # multiply-adds: beyond this, NumPy's product takes too long to wait for

_session = contextlib.ExitStack()


def start(number: str | int) -> "Lesson":
    """Begin a lesson: choose the GPU or the simulator, and say which.

    From here on ``kernel[grid, block](...)``, `launch` and `gemm` all run there. The variable
    ``CUTLASS_EDU_BACKEND`` overrides the choice. A broken CUDA set-up is an error, with its cure.

    Args:
        number: Which lesson: its notebook's name without the digits, such as "shared_memory".
            A notebook that gives an integer gets the exercises that it was written with.
    """
    needs = entry(number).needs
    _session.close()
    try:
        with warnings.catch_warnings(action="ignore", category=SimulatorNotice):
            found = resolve_backend()
    except GpuTooOldError:
        print("Your GPU is older than sm_75 (a T4), which is the oldest that can run the lessons.")
        found = resolve_backend("sim")
    backend = found if has_instructions(found, needs) else resolve_backend("sim")
    _session.enter_context(launching.launching_on(backend))
    _session.enter_context(notebook.attached())
    marking.log(lesson=number)
    if os.environ.get("CUTLASS_EDU_COMPILE_TOO"):
        _session.enter_context(observing(launching.compiling_too))
    if backend is not found:
        print(f"This lesson needs the instructions of sm_{needs}, which the {found} lacks.")
    if backend.is_simulated:
        print(f"Kernels run on your CPU, in a {backend}, at small sizes.")
        print("Timings are recordings from a real GPU, and say so.")
    else:
        print(f"{ON_GPU}: {backend}, with {backend.sm_count} multiprocessors.")
    return Lesson(number, backend)


class Lesson:
    """One lesson's checkers and instruments.

    Attributes:
        number: Its place in the course.
        backend: Where its kernels run.
    """

    def __init__(self, number: str | int, backend: Backend) -> None:
        self._started_as, self._entry, self.backend = number, entry(number), backend
        is_numbered = isinstance(number, int)
        self.number = int(number) if is_numbered else self._entry.number
        # Its recordings, within the folder of all of them.
        self._name = f"numbered/lesson_{number:02}" if is_numbered else f"{self._entry.key}/timings"
        self._listings = f"{self._name}_" if is_numbered else f"{self._entry.key}/"
        self._measured: dict[str, Any] = {}

    @property
    def on_gpu(self) -> bool:
        """Whether kernels run on a real GPU."""
        return not self.backend.is_simulated

    def size(self, *, gpu: T, sim: T) -> T:
        """Choose between a size that a GPU deserves and one that the simulator can finish."""
        return gpu if self.on_gpu else sim

    def check(self, exercise: str, *answers: Any) -> Verdict:
        """Judge the answer to an exercise. A wrong or missing one never stops the notebook.

        A rung that is built rightly is kept in the folder ``my_kernels``, and never overwritten.
        """
        known = exercises_of(self._started_as)
        if exercise not in known:
            raise ValueError(f"this lesson's exercises are {', '.join(known)}; not {exercise!r}")
        verdict = known[exercise].judge(*answers, backend=self.backend)
        rung, folder = known[exercise].rung, my_kernels.folder()
        if verdict.status == "solved" and rung and folder:
            kept = my_kernels.keep(rung, answers[0], folder)
            verdict = replace(verdict, message=f"{verdict.message}\n{kept}")
        marking.log(exercise=exercise, status=verdict.status, message=verdict.message)
        notebook.verdicts.append(verdict)
        return verdict

    @contextlib.contextmanager
    def expecting(self, fault: type[Exception]) -> Iterator[list[Any]]:
        """Print the error that a block raises, and go on; it is an error if there is none.

        The list that this gives holds the exception afterwards.
        """
        caught: list[Any] = []
        try:
            yield caught
        except fault as error:
            caught.append(error)
            print(f"{type(error).__name__}: {error}")
        else:
            raise AssertionError(f"expected {fault.__name__}, and nothing went wrong")

    def measure(self, name: str, function: Callable[[], Any], *, missing: Any) -> Measurement:
        """Call a function if there is a GPU, and otherwise look up what it gave on one.

        Args:
            name: What the recording calls it.
            function: Returns numbers and strings, in lists and dictionaries.
            missing: The value if there is no recording either: the same shape, full of NaN.
        """
        return self._measure(name, launching.whole_turn()(function), missing)

    def _measure(self, name: str, function: Callable[[], Any], missing: Any) -> Measurement:
        if not self.on_gpu:
            recording = recorded.load(self._name)
            if name not in recording.values:
                return Measurement(missing, recorded.NOT_RECORDED)
            return Measurement(recording.values[name], recording.origin + self._caveat())
        # Through JSON and back, so that a live value is just like a recorded one.
        self._measured[name] = json.loads(json.dumps(function(), default=lambda x: x.tolist()))
        recording = recorded.Recording(timing.machine(), None, self._measured)
        if folder := recorded.recording_folder():
            recording.save(folder / f"{self._name}.json")
        return Measurement(self._measured[name], recording.origin)

    def _edits(self) -> list[str]:
        """What the running cell uses that is not as it was when the timings were recorded."""
        digests = recorded.load(self._name).values.get(CODE)
        if not digests or not notebook.cells:
            return []
        *earlier, cell = notebook.cells
        used = [*needed_by(cell, statements_of(earlier)), *statements_of([cell])]
        changed = [x for x in used if x.digest not in digests and not x.is_import]
        return list(dict.fromkeys(", ".join(sorted(x.binds)) or "this cell" for x in changed))

    def _caveat(self) -> str:
        if edits := self._edits():
            return (
                f".\nYou have changed {', '.join(edits)}: "
                "the recording is of the lesson's code, and not of yours"
            )
        return ""

    def benchmark(
        self,
        name: str,
        contenders: Contenders,
        shape: Shape = climbing.TIMED_SHAPE,
        dtype: Any = "f32",
        *,
        small: Shape,
        epilogue: Callable[[np.ndarray], np.ndarray] = np.asarray,
        **formats: Any,
    ) -> Speeds:
        """Verify GEMMs against NumPy, then time them against cuBLAS.

        Args:
            name: What the recording calls it.
            contenders: Functions of ``(a, b, d)``, by name. They get NumPy arrays on the
                simulator, and on a GPU Views, which have the same shape, slices, T and view.
            shape: M, N and K on a GPU.
            dtype: The type of A and B.
            small: M, N and K on the simulator, where the contenders are verified but not timed.
            epilogue: What they make of the product, as a NumPy function. It must be exact.
            **formats: ``out_dtype``, ``a_order`` and ``b_order``, as for `timing.race_cublas`.
        """
        checked = shape if self.on_gpu and math.prod(shape) <= MOST_VERIFIED else small
        self._verify(contenders, checked, dtype, epilogue=epilogue, **formats)
        return self._race(name, contenders, shape, dtype, formats)

    race = benchmark

    def sweep(
        self,
        name: str,
        contenders: Contenders,
        shapes: Mapping[Any, Shape],
        dtype: Any = "f32",
        *,
        over: str,
        small: Shape,
        epilogue: Callable[[np.ndarray], np.ndarray] = np.asarray,
        **formats: Any,
    ) -> Sweep:
        """`benchmark` at several shapes, given by their labels; ``over`` says what those are.

        The contenders are verified once, at the small shape.
        """
        self._verify(contenders, small, dtype, epilogue=epilogue, **formats)
        races = {
            label: self._race(f"{name}, {label}", contenders, shape, dtype, formats)
            for label, shape in shapes.items()
        }
        return Sweep(f"{name}, {element_type(dtype)}", races, over)

    def _verify(self, contenders: Contenders, shape: Shape, dtype: Any, **options: Any) -> None:
        (m, n, k), shapes = shape, [shape]
        if not self.on_gpu and k <= LONGEST_K_TILE and self._edits():
            # A small K may be one step, in which a missing barrier cannot show.
            shapes.append((m, n, k * (LONGEST_K_TILE // k + 1)))
        for each in shapes:
            trial = ExactTrial(each, dtype, self.backend, **options)
            for name, gemm in contenders.items():
                trial.check(gemm, name)

    def _race(
        self, name: str, contenders: Contenders, shape: Shape, dtype: Any, formats: dict[str, Any]
    ) -> Speeds:
        title = f"{element_type(dtype)} at M × N × K = {' × '.join(map(str, shape))}"
        seconds, origin = self._seconds(
            name, title, contenders, lambda: timing.race_cublas(contenders, shape, dtype, **formats)
        )
        return Speeds(title, seconds, 2e-12 * math.prod(shape), "TFLOP/s", origin)

    def time(
        self,
        name: str,
        contenders: Contenders,
        operands: Callable[[T], Sequence[Any]],
        *,
        size: T,
        small: T,
        gigabytes: float | None = None,
        teraflops: float | None = None,
    ) -> Speeds:
        """Time any kernels against one another. Check their results yourself, beforehand.

        Args:
            name: The table's title, and what the recording calls it.
            contenders: Functions of the operands, by name.
            operands: Makes NumPy arrays for a size. A GPU gets Views of copies of them.
            size: The size on a GPU. It should outgrow the L2 cache, as there is one set of arrays.
            small: The size on the simulator, where the contenders are run but not timed.
            gigabytes: What one call moves at ``size``, to show GB/s.
            teraflops: What it computes, to show TFLOP/s.
        """
        if not self.on_gpu:
            for contender in contenders.values():
                contender(*operands(small))

        def race() -> dict[str, timing.Timing]:
            arrays = [on_device(x) if isinstance(x, np.ndarray) else x for x in operands(size)]
            return timing.race(contenders, [arrays])

        seconds, origin = self._seconds(name, str(size), contenders, race)
        unit = "GB/s" if gigabytes else "TFLOP/s" if teraflops else "µs"
        return Speeds(name, seconds, gigabytes or teraflops, unit, origin)

    def _seconds(
        self,
        name: str,
        problem: str,
        contenders: Contenders,
        race: Callable[[], dict[str, timing.Timing]],
    ) -> tuple[dict[str, float], str]:
        """Each contender's time. A reader who changes the problem is not shown the old one's."""
        found = self._measure(
            f"{name} ({problem})", lambda: {n: t.seconds for n, t in race().items()}, missing={}
        )
        names = [*contenders, CUBLAS] if CUBLAS in found.value else contenders
        return {each: found.value.get(each, math.nan) for each in names}, found.origin

    def ladder(self) -> Picture:
        """Chart the rungs so far against cuBLAS, with those that you have built beside ours."""
        return progress.chart(self._entry.number, self.backend)

    def compiled(
        self, name: str, kernel: Any, *args: Any, arch: str = "sm_90a", threads: int | None = None
    ) -> Listing:
        """Compile a kernel to read its code; with no compiler here, look the code up.

        Args:
            name: What the recording calls it: letters, digits and underscores.
            kernel: A ``@cuda.jit`` function, or any function that returns a `CompiledKernel`.
            *args: Arguments as for a launch. Only their types matter.
            arch: The architecture to compile for, whatever the GPU.
            threads: The most threads in a block, which bounds the registers.
        """
        file = f"{self._listings}{name}.json.gz"
        if not has_compiler() and (recorded.FOLDER / file).exists():
            return Listing.load(recorded.FOLDER / file, self._caveat())
        toolchain.require()
        is_kernel = hasattr(kernel, "py_func")
        listing = Listing.of(compile_kernel(kernel, args, arch, threads) if is_kernel else kernel())
        if folder := recorded.recording_folder():
            listing.save(folder / file)
        return listing

    def __repr__(self) -> str:
        return f"lesson {self.number:02}, on the {self.backend}"
