"""A run of the benchmark as tables of text, for the terminal and the documentation alike.

A run is a `Recording` whose values hold the "method", and each part's figures by name.
"""

import json
import math
import statistics
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.profiler.benchmark.random_shapes import KINDS, RandomShape
from cutlass_edu.profiler.benchmark.rows import PARTS, ROWS, SUSTAINED, Row
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS, WorkloadRow
from cutlass_edu.recorded import Recording, checked
from cutlass_edu.timing.case import Case
from cutlass_edu.timing.racing import figures

Result = dict[str, Any]
_MIB = 2**20


class Table(NamedTuple):
    """Headings, and rows of as many cells. Backquotes mark code."""

    headings: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        """The table in Markdown."""
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def read_run(path: Path) -> Recording:
    """Read what ``cutlass-edu benchmark --record`` wrote."""
    try:
        run = Recording(**checked(json.loads(path.read_text(encoding="utf-8")), path))
        if "method" in run.values:
            return run
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, AttributeError):
        pass
    raise ValueError(f"{path} is not a record of the benchmark, or is damaged")


def faults(run: Recording) -> list[str]:
    """Every part or case that was wrong or could not run, and why."""
    titles, found = {row.name: row.work for row in (*ROWS, *WORKLOAD_ROWS)}, []
    for part in PARTS:
        for name, result in run.values.get(part, {}).items():
            if name == "fault":
                found.append(f"{part}: {result}")
            elif isinstance(result, dict) and "fault" in result:
                found.append(f"{titles.get(part, part)}, {name}: {result['fault']}")
    return found


def _figures_of(run: Recording, part: str) -> dict[str, Any]:
    return {name: x for name, x in run.values.get(part, {}).items() if name != "fault"}


def ratio(result: Result, contender: str = "ours") -> float:
    """A contender's speed over the peer's in one case; NaN if it was not timed."""
    return result.get("ratio", {}).get(contender, math.nan)


def is_complete(run: Recording, row: Row | WorkloadRow) -> bool:
    """Whether every shape of a row was run."""
    return run.values.get(row.name, {}).keys() == row.cases.keys()


def _rounded_down(value: float) -> str:
    """So that a ratio just short of 1 never reads as a tie."""
    return "-" if math.isnan(value) else f"{math.floor(round(value * 1000, 6)) / 1000:.3f}"


def _mean(results: Collection[Result], contender: str = "ours") -> str:
    return _rounded_down(statistics.geometric_mean(ratio(x, contender) for x in results))


def _slowness(result: Result) -> float:
    """Sorts the worst first, and before them any that failed."""
    return result.get("ratio", {}).get("ours", 0)


def speed_table(run: Recording) -> Table:
    """Each complete row's geometric mean, and its worst shape."""
    lines = []
    for row in filter(lambda row: is_complete(run, row), ROWS):
        results = run.values[row.name]
        means = _mean(results.values(), "triton"), _mean(results.values())
        lines.append([row.work, row.peer, *means, _worst(results)])
    return Table(["work", "peer", "Triton", "ours", "our worst shape"], lines)


def _worst(results: dict[str, Result]) -> str:
    name, worst = min(results.items(), key=lambda item: _slowness(item[1]))
    return f"{_rounded_down(ratio(worst))} ({name})" if len(results) > 1 else "-"


def workload_table(run: Recording) -> Table:
    """The same for the kernels of models."""
    lines = []
    for row in filter(lambda row: is_complete(run, row), WORKLOAD_ROWS):
        results = run.values[row.name]
        lines.append([row.work, row.peer, _mean(results.values()), _worst(results)])
    return Table(["work", "peer", "geometric mean", "worst shape"], lines)


def workload_shape_table(run: Recording, row: WorkloadRow) -> Table:
    """One of those rows, shape by shape."""
    lines = [
        [name, *(figures(1e6 * result["seconds"][x]) for x in ("ours", "peer")), *_outcome(result)]
        for name, result in _figures_of(run, row.name).items()
        if "fault" not in result
    ]
    return Table(["shape", "ours, µs", "peer, µs", "ratio", "spread", "error"], lines)


def random_table(run: Recording) -> Table:
    """Our speed over cuBLAS's on the random shapes: all of them, then each kind."""
    results = list(_figures_of(run, "random").values())
    kinds = {kind: [x for x in results if x["shape"]["kind"] == kind] for kind in KINDS}
    lines = []
    for kind, some in ({"all": results} | kinds).items():
        if some:
            lows = np.percentile([ratio(x) for x in some], (5, 0))
            lines.append([kind, str(len(some)), _mean(some), *map(_rounded_down, lows)])
    return Table(["random shapes", "count", "geometric mean", "5th percentile", "worst"], lines)


def random_shape_table(run: Recording, most: int | None = None) -> Table:
    """The random shapes one by one, from the worst."""
    lines = []
    for result in sorted(_figures_of(run, "random").values(), key=_slowness):
        if "fault" not in result:
            shape = RandomShape(**result["shape"])
            cells = _cells(shape.case, result, ("ours", "peer"))
            lines.append([f"{shape.kind}, `{shape.product}`", *cells])
    return Table(_shape_headings(["ours", "peer"]), lines[:most])


def program_table(run: Recording) -> Table:
    """Whole models, serving and the host's time for a call, against stock PyTorch."""
    calls = _figures_of(run, "calls")
    if host := _figures_of(run, "host"):
        calls = {"`gemm`": host} | calls
    groups = [
        ("Llama, {}", _figures_of(run, "model"), 1e-3, "ms"),
        ("Llama from an empty cache, {}", _figures_of(run, "serving"), 1, "s"),
        ("host time of {}", calls, 1e-6, "µs"),
    ]
    lines = [
        [
            work.format(name),
            *(f"{figures(times[x] / unit)} {symbol}" for x in ("ours", "peer")),
            _rounded_down(times["peer"] / times["ours"]),
        ]
        for work, results, unit, symbol in groups
        for name, times in results.items()
    ]
    return Table(["work", "ours", "PyTorch", "our speed over PyTorch's"], lines)


def cost_table(run: Recording) -> Table:
    """The first call, and workspace."""
    lines = []
    if first := _figures_of(run, "first-call"):
        lines.append(["first call, compiling", f"{first['cold']:.2f} s"])
        lines.append(["first call, from the disk cache", f"{first['cached']:.2f} s"])
    parts = *(row.name for row in ROWS), "random"
    if used := [x.get("workspace", 0) for part in parts for x in _figures_of(run, part).values()]:
        lines.append(["most workspace, beyond repacked operands", f"{max(used) / _MIB:.1f} MiB"])
    return Table(["cost", "ours"], lines)


def _teraflops(case: Case, result: Result) -> Callable[[str], str]:
    seconds = result.get("seconds", {})
    return lambda name: figures(case.flops / seconds[name] / 1e12) if name in seconds else "-"


def headline_table(run: Recording) -> Table:
    """The headline shapes in TFLOP/s, in bursts and sustained."""
    lines = []
    for name, case in SUSTAINED.cases.items():
        for part, load in (ROWS[0].name, "bursts"), (SUSTAINED.name, "sustained"):
            if SUSTAINED.name in run.values and (result := run.values.get(part, {}).get(name)):
                speeds = map(_teraflops(case, result), ("ours", "peer", "triton"))
                lines.append([f"bf16, {case}", load, *speeds, _rounded_down(ratio(result))])
    return Table(["TFLOP/s", "load", "ours", "cuBLAS", "Triton", "ours / cuBLAS"], lines)


def shape_table(run: Recording, row: Row) -> Table:
    """One row, shape by shape."""
    names = ("ours", "peer", "triton")[: 2 + row.has_triton]
    lines = [
        [name, *_cells(case, result, names)]
        for name, result in run.values.get(row.name, {}).items()
        if (case := row.cases.get(name)) and "fault" not in result
    ]
    return Table(_shape_headings(["ours", "peer", "Triton"][: len(names)]), lines)


def _shape_headings(speeds: list[str]) -> list[str]:
    return ["shape", "M x N x K", *speeds, "ratio", "spread", "error", "kernel"]


def _cells(case: Case, result: Result, contenders: tuple[str, ...]) -> list[str]:
    speeds, kernel = map(_teraflops(case, result), contenders), result["kernel"]
    return [str(case), *speeds, *_outcome(result), kernel and f"`{kernel}`"]


def _outcome(result: Result) -> list[str]:
    """The ratio, the spread and the error."""
    spread = max(result["spread"][x] for x in ("ours", "peer"))
    return [_rounded_down(ratio(result)), f"{spread:.1%}", f"{result['error']['ours']:.1e}"]
