"""Charts of measurements. Each carries the label that says where its figures came from."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from cutlass_edu.dtypes import F32
from cutlass_edu.ladder import RUNGS, Rung
from cutlass_edu.ladder.climbing import TIMED_SHAPE, EstimatedSpeed, Speed, speeds_in
from cutlass_edu.recorded import Recording
from cutlass_edu.timing.racing import figures
from cutlass_edu.timing.yardstick import CUBLAS
from cutlass_edu.viz.style import BLUE, GREEN, GREY, INK, ORANGE, PALETTE, Picture, drawing, tint

MARKERS = "osD^vP*X"
ON_WHITE = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def footnote(figure: Figure, text: str) -> None:
    """Write where the figures came from, under a chart."""
    figure.supxlabel(text, x=0.99, ha="right", fontsize=8, color=tint(INK, 0.7))


def bars(values: Mapping[str, float], unit: str, title: str = "", origin: str = "") -> Picture:
    """A bar for each name, top to bottom. One called "cuBLAS..." is grey."""
    # A count is exact, so it has no significant figures to round to.
    labels = {name: f"{x:,}" if isinstance(x, int) else figures(x) for name, x in values.items()}
    with drawing(7.5, 1.2 + 0.34 * len(values)) as figure:
        axes = figure.add_subplot(title=title, xlabel=unit)
        colours = [GREY if name.startswith(CUBLAS) else BLUE for name in values]
        lengths = [0 if math.isnan(value) else value for value in values.values()]
        drawn = axes.barh(list(values), lengths, 0.65, color=colours)
        axes.bar_label(drawn, list(labels.values()), padding=4)
        axes.set_xlim(0, 1.1 * max(lengths) or 1)
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        footnote(figure, origin)
    listed = "; ".join(f"{name} {label}" for name, label in labels.items())
    return Picture(figure, f"Bar chart. {title}, in {unit}: {listed}. {origin}.")


def curves(
    points: Sequence[object],
    series: Mapping[str, Sequence[float]],
    x_label: str,
    y_label: str,
    title: str = "",
    origin: str = "",
    *,
    log_y: bool = False,
) -> Picture:
    """A line for each series, over evenly spaced, labelled points."""
    with drawing(7.5, 3.8) as figure:
        axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label)
        for i, (name, values) in enumerate(series.items()):
            look: dict[str, Any] = {"color": PALETTE[i % 8], "marker": MARKERS[i % 8]}
            if name.startswith(CUBLAS):
                look |= {"color": GREY, "linestyle": "--"}
            axes.plot(values, label=name, markersize=5, **look)
        axes.set_xticks(range(len(points)), [str(point) for point in points])
        if log_y and any(value > 0 for values in series.values() for value in values):
            axes.set_yscale("log")
        else:
            axes.set_ylim(bottom=0)
        axes.grid(axis="y")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        footnote(figure, origin)
    ends = "; ".join(f"{n} from {figures(v[0])} to {figures(v[-1])}" for n, v in series.items())
    span = f"as {x_label} goes from {points[0]} to {points[-1]}"
    return Picture(figure, f"Line chart. {title}: {y_label} {span}: {ends}. {origin}.")


def ladder_chart(
    recording: Recording,
    lesson: int | None = None,
    yours: Mapping[Rung, Speed | None] | None = None,
) -> Picture:
    """The rungs' speeds in per cent of cuBLAS's, in one panel for FP32 and one for tensor cores.

    Args:
        recording: Measurements of the ladder, live or recorded.
        lesson: Pick out this lesson's rungs, and leave the later ones empty.
        yours: The reader's own rungs, to draw under ours; None for one that was not timed.
    """
    yours = yours or {}
    ours = {
        rung: speed
        for rung in RUNGS
        if (speed := speeds_in(recording).get(rung.name)) and (lesson or math.inf) >= rung.lesson
    }
    rungs = [*RUNGS, *(rung for rung in yours if rung not in RUNGS)]
    panels = {
        "FP32": [rung for rung in rungs if rung.dtype is F32],
        "16 bits, on tensor cores": [rung for rung in rungs if rung.dtype is not F32],
    }
    shape = " × ".join(map(str, recording.values.get("shape", TIMED_SHAPE)))
    with drawing(8, 1.9 + (0.42 if yours else 0.28) * len(rungs)) as figure:
        grid = figure.subplots(2, sharex=True, height_ratios=[len(x) for x in panels.values()])
        for axes, (title, shown) in zip(grid, panels.items(), strict=True):
            peer = _ladder_panel(axes, shown, ours, yours, lesson)
            axes.set_title(f"{title}: {peer}")
        grid[-1].set_xlabel(f"Speed at {shape}")
        footnote(figure, recording.origin)
    described = [f"{rung.name} {_label(speed)}" for rung, speed in ours.items()]
    described += [f"your {rung.name} {_label(speed)}" for rung, speed in yours.items()]
    alt = f"Bar chart of speed at {shape}, in per cent of cuBLAS's: {'; '.join(described)}."
    return Picture(figure, f"{alt} {recording.origin}.")


def _ladder_panel(
    axes: Any,
    rungs: Sequence[Rung],
    ours: Mapping[Rung, Speed],
    yours: Mapping[Rung, Speed | None],
    lesson: int | None,
) -> str:
    """Draw some rungs, and say what 100% stands for."""
    speeds = [x for rung in rungs for x in (ours.get(rung), yours.get(rung)) if x]
    cublas = [speed.cublas_tflops for speed in speeds if speed.cublas_tflops]
    fastest = max((speed.tflops for speed in speeds), default=1.0)

    def bar(y: float, height: float, speed: Speed | None, colour: str, prefix: str = "") -> None:
        share = 0.0 if speed is None else 100 * (speed.ratio or speed.tflops / fastest)
        is_estimate = isinstance(speed, EstimatedSpeed)
        look: dict[str, Any] = {"hatch": "////", "edgecolor": "white"} if is_estimate else {}
        axes.barh(y, share, height, facecolor=colour, **look)
        axes.text(share + 1, y, prefix + _label(speed), va="center", fontsize=9, bbox=ON_WHITE)

    for y, rung in enumerate(rungs):
        shift, height = (0.22, 0.4) if rung in yours and rung in ours else (0, 0.6)
        if rung in ours:
            bar(y - shift, height, ours[rung], ORANGE if rung.lesson == lesson else BLUE)
        if rung in yours:
            bar(y + shift, height, yours[rung], GREEN, "yours: ")
        elif rung not in ours:
            axes.text(1, y, f"lesson {rung.lesson:02}", va="center", fontsize=9, color=GREY)
    axes.axvline(100, color=INK, linewidth=1.5, zorder=0.9)
    axes.set(xlim=(0, 132), ylim=(len(rungs) - 0.4, -0.6))
    axes.set_xticks(range(0, 101, 20), [f"{share}%" for share in range(0, 101, 20)])
    axes.set_yticks(range(len(rungs)), [rung.name for rung in rungs])
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    if cublas:
        return f"100% is cuBLAS, at {figures(statistics.median(cublas))} TFLOP/s"
    return "cuBLAS is not installed, so 100% is the fastest rung" if speeds else "still to come"


def _label(speed: Speed | None) -> str:
    if speed is None:
        return "built, and not timed without a GPU for it"
    share = "" if speed.ratio is None else f"{speed.ratio:.0%}, "
    if isinstance(speed, EstimatedSpeed):
        return f"estimate, {figures(speed.tflops)} TFLOP/s"
    return f"{share}{figures(speed.tflops)} TFLOP/s"
