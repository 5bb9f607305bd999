"""Climb the ladder, printing a row of the table as each rung finishes."""

from rich.console import Console
from rich.text import Text

from cutlass_edu import recorded, sim, timing
from cutlass_edu.ladder import RUNGS, Rung, climbing
from cutlass_edu.ladder.trial import Shape, WrongResultError
from cutlass_edu.runtime import Backend, resolve_backend
from cutlass_edu.timing.racing import figures

ROW = "{:<18} {:>6}  {:<4}  {:<10} {:>9} {:>9} {:>10}"


class Climb:
    """One run of some rungs.

    Attributes:
        faults: What was wrong with each rung that failed.
    """

    def __init__(self, names: list[str] | None, shape: Shape, backend: Backend) -> None:
        known = [rung.name for rung in RUNGS]
        if unknown := [name for name in names or () if name not in known]:
            raise ValueError(f"there is no rung {unknown[0]!r}; they are {', '.join(known)}")
        self.rungs = [rung for rung in RUNGS if not names or rung.name in names]
        self.shape, self.backend = shape, backend
        self.faults: list[str] = []
        self._notes: list[str] = []
        self._speeds = climbing.speeds_in(recorded.load("ladder")) if backend.is_simulated else {}

    def recording(self) -> recorded.Recording:
        """The speeds in the table: this GPU's, or on the simulator the recorded ones."""
        if self.backend.is_simulated:
            return recorded.load("ladder")
        return climbing.as_recording(self._speeds, self.shape)

    def run(self, console: Console) -> None:
        """Verify and measure each rung, and print the table with its notes."""
        simulated = self.backend.is_simulated
        place = "your CPU, in a" if simulated else "your"
        console.print(f"Running {len(self.rungs)} kernels on {place} {self.backend}.\n")
        speeds = ("bytes/FMA", "TFLOP/s*", "of cuBLAS*")
        if not simulated:
            speeds = ("TFLOP/s", "cuBLAS", "of cuBLAS")
        console.print(ROW.format("rung", "lesson", "type", "result", *speeds), style="bold")
        for count, rung in enumerate(self.rungs, start=1):
            with console.status(f"{count} of {len(self.rungs)}: {rung.name}, {rung.idea}"):
                result, *numbers = self._attempt(rung)
            row = Text(
                ROW.format(rung.name, f"{rung.lesson:02}", str(rung.dtype), result, *numbers)
            )
            row.highlight_words(["exact"], "green")
            row.highlight_words(["WRONG"], "bold red")
            console.print(row, soft_wrap=True)
        console.print("", *self._legend(), *self._notes, *self.faults, sep="\n")

    def _attempt(self, rung: Rung) -> tuple[str, ...]:
        try:
            return self._simulate(rung) if self.backend.is_simulated else self._time(rung)
        except (WrongResultError, sim.KernelError) as fault:
            self.faults.append(str(fault))
            return "WRONG", "", "", ""

    def _simulate(self, rung: Rung) -> tuple[str, ...]:
        backend = self.backend if rung.runs_on(self.backend) else resolve_backend("sim")
        if backend is not self.backend:
            self._notes.append(f"{rung.name} needs sm_{rung.needs}, so it ran in a {backend}.")
        tflops, _, share = self._speed_columns(rung)
        return "exact", figures(climbing.traffic(rung, backend)), tflops, share

    def _time(self, rung: Rung) -> tuple[str, ...]:
        if not rung.runs_on(self.backend):
            climbing.verify(rung, rung.sample, resolve_backend("sim"))
            self._notes.append(f"{rung.name} needs sm_{rung.needs}, so it ran on the simulator.")
            return "exact, CPU", "-", "-", "-"
        if not rung.takes(self.shape):
            self._notes.append(f"{rung.name} needs M, N and K in multiples of {rung.multiples}.")
            return "refused", "-", "-", "-"
        climbing.verify(rung, self.shape, self.backend)
        self._speeds[rung.name] = climbing.speed(rung, self.shape, self.backend)
        return "exact", *self._speed_columns(rung)

    def _speed_columns(self, rung: Rung) -> tuple[str, str, str]:
        speed = self._speeds.get(rung.name)
        if speed is None or speed.cublas_tflops is None:
            return figures(speed.tflops) if speed else "-", "-", "-"
        return figures(speed.tflops), figures(speed.cublas_tflops), f"{speed.ratio:.1%}"

    def _legend(self) -> list[str]:
        recording = self.recording()
        shape = " x ".join(map(str, recording.values.get("shape", self.shape)))
        exact = "exact: every element equals NumPy's, on small whole numbers."
        if self.backend.is_simulated:
            return [
                exact,
                "bytes/FMA: global memory asked for per multiply-add, counted on a small problem.",
                f"* At {shape}. {recording.origin}.",
            ]
        method = f"Speeds at {shape}: {climbing.METHOD}."
        if timing.cublas_library() is None:
            method += " To compare with cuBLAS, install PyTorch or CuPy for your CUDA version."
        return [exact, method]
