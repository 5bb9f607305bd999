"""Charts of measurements. Each carries the label that says where its figures came from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from cutlass_edu.ladder import RUNGS
from cutlass_edu.ladder.climbing import TIMED_SHAPE, speeds_in
from cutlass_edu.recorded import Recording
from cutlass_edu.timing.racing import figures
from cutlass_edu.timing.yardstick import CUBLAS
from cutlass_edu.viz.style import BLUE, GREY, INK, ORANGE, PALETTE, Picture, drawing, tint

MARKERS = "osD^vP*X"


def footnote(figure: Figure, text: str) -> None:
    """Write where the figures came from, under a chart."""
    figure.supxlabel(text, x=0.99, ha="right", fontsize=8, color=tint(INK, 0.7))


def bars(values: Mapping[str, float], unit: str, title: str = "", origin: str = "") -> Picture:
    """A bar for each name, top to bottom. One called "cuBLAS..." is grey."""
    with drawing(7.5, 1.2 + 0.34 * len(values)) as figure:
        axes = figure.add_subplot(title=title, xlabel=unit)
        colours = [GREY if name.startswith(CUBLAS) else BLUE for name in values]
        lengths = [0 if math.isnan(value) else value for value in values.values()]
        drawn = axes.barh(list(values), lengths, 0.65, color=colours)
        axes.bar_label(drawn, [figures(value) for value in values.values()], padding=4)
        axes.set_xlim(0, 1.1 * max(lengths) or 1)
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        footnote(figure, origin)
    listed = "; ".join(f"{name} {figures(value)}" for name, value in values.items())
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


def ladder_chart(recording: Recording, lesson: int | None = None) -> Picture:
    """The rungs' speeds on a logarithmic scale, each beside cuBLAS's for its type.

    Args:
        recording: Measurements of the ladder, live or recorded.
        lesson: Pick out this lesson's rungs, and leave the later ones empty.
    """
    speeds = speeds_in(recording)
    shape = " × ".join(map(str, recording.values.get("shape", TIMED_SHAPE)))
    known = [v for speed in speeds.values() for v in (speed.tflops, speed.cublas_tflops) if v]
    left, right = min(known, default=1) / 2, max(known, default=1000) * 1.3
    described = []
    with drawing(8, 1.5 + 0.32 * len(RUNGS)) as figure:
        axes = figure.add_subplot(xscale="log", xlim=(left, right), ylim=(len(RUNGS) - 0.4, -0.7))
        for y, rung in enumerate(RUNGS):
            speed = speeds.get(rung.name)
            if speed is None or (lesson is not None and rung.lesson > lesson):
                axes.text(left * 1.1, y, f"lesson {rung.lesson:02}", va="center", color=GREY)
                continue
            axes.barh(y, speed.tflops, 0.65, color=ORANGE if rung.lesson == lesson else BLUE)
            share = "" if speed.ratio is None else f" ({speed.ratio:.0%})"
            text = f"{figures(speed.tflops)}{share}"
            axes.text(1.01, y, text, va="center", transform=axes.get_yaxis_transform())
            if speed.cublas_tflops:
                axes.vlines(speed.cublas_tflops, y - 0.5, y + 0.5, INK, linewidth=2)
            described.append(f"{rung.name} {text}")
        axes.set_yticks(range(len(RUNGS)), [f"{rung.name} ({rung.dtype})" for rung in RUNGS])
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("TFLOP/s (each grid line is ten times the last)")
        axes.set_title(f"The ladder at {shape}. The black line is cuBLAS, 100%")
        axes.grid(axis="x")
        footnote(figure, recording.origin)
    alt = f"Bar chart of TFLOP/s at {shape}, with the share of cuBLAS: {'; '.join(described)}."
    return Picture(figure, f"{alt} {recording.origin}.")
