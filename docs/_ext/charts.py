"""The site's charts of the recorded ladder and benchmark, as HTML."""

import html
from collections.abc import Callable
from math import log

from cutlass_edu import recorded
from cutlass_edu.course.syllabus import at
from cutlass_edu.ladder import RUNGS, climbing
from cutlass_edu.profiler.benchmark.random_shapes import KINDS
from cutlass_edu.profiler.benchmark.rows import ROWS
from cutlass_edu.profiler.benchmark.tables import Result, ratio
from cutlass_edu.timing.racing import figures
from cutlass_edu.viz import Canvas, Interactive
from cutlass_edu.viz.style import BLUE, FAINT, INK, PALETTE, RED

RATIO_TICKS = (0.25, 0.5, 0.7, 1, 1.4, 2, 4, 8)
FINE_TICKS = sorted({*RATIO_TICKS, 0.6, 0.8, 0.9, 1.1, 1.2, 1.6})  # For ratios that lie close to 1.


def ladder() -> str:
    """A bar for each rung, which leads to its lesson. It is plain HTML, and so fits any width."""
    recording = recorded.load("ladder")
    speeds, lines, last_type = climbing.speeds_in(recording), [], None
    for rung in RUNGS:
        speed = speeds[rung.name]
        if rung.dtype != last_type:
            kind = "FP32" if rung.dtype.bits == 32 else "FP16, tensor cores"
            peer = f"cuBLAS: {figures(speed.cublas_tflops)} TFLOP/s"
            lines.append(f"<p><b>{kind}</b><span>{peer}</span></p>")
        last_type, side = rung.dtype, "inside" if speed.ratio > 0.5 else "beside"
        lines.append(
            f'<a href="notebooks/{at(rung.lesson).name}.html" title="{html.escape(rung.idea)}">'
            f'<span>{rung.name}</span><span class="track {side}" style="--share:{speed.ratio:.1%}">'
            f"<span>{figures(speed.tflops)}</span></span></a>"
        )
    shape = " × ".join(map(str, recording.values["shape"]))
    caption = f"TFLOP/s at {shape}, on an {recording.machine['gpu']}"
    return f'<figure class="climb">{"".join(lines)}<figcaption>{caption}</figcaption></figure>'


def log_scale(values: list[float], start: float, end: float) -> Callable[[float], float]:
    """Map the least of some values to the pixel `start`, and the greatest to `end`."""
    low, high = min(values), max(values)
    return lambda value: start + (end - start) * log(value / low) / log(high / low)


def verdict(name: str, result: Result, peer: str) -> str:
    """One shape's result in words."""
    ours, theirs = (figures(1e6 * result["seconds"][x]) for x in ("ours", "peer"))
    kernel = f", by {result['kernel']}" if result["kernel"] else ""
    return (
        f"{name}: {ratio(result):.2f} of the speed of {peer} ({ours} against {theirs} µs){kernel}."
    )


def random_shapes() -> str:
    """Every random shape as a point: our speed over cuBLAS's, against cuBLAS's time."""
    results = list(recorded.load("benchmark").values["random"].values())
    ratios, times = [ratio(x) for x in results], [1e6 * x["seconds"]["peer"] for x in results]
    x_of, y_of, frames = log_scale(times, 60, 625), log_scale(ratios, 310, 40), {}
    for chosen in ("all", *KINDS):
        shown = [x for x in results if chosen in ("all", x["shape"]["kind"])]
        ahead = sum(ratio(x) >= 1 for x in shown)
        caption = f"{ahead} of {len(shown)} shapes are at or above cuBLAS. Choose a point."
        frames[chosen] = canvas = Canvas(640, 385, caption)
        canvas.text(0, 12, "our speed over cuBLAS's")
        canvas.text(340, 348, "cuBLAS's time, in µs", anchor="middle")
        for tick in (x for x in FINE_TICKS if min(ratios) <= x <= max(ratios)):
            canvas.line(44, y_of(tick), 636, y_of(tick), INK if tick == 1 else FAINT)
            canvas.text(38, y_of(tick), tick, size=12, anchor="end")
        for tick in (x * 10**power for power in range(6) for x in (1, 3)):
            if min(times) <= tick <= max(times):
                canvas.text(x_of(tick), 328, f"{tick:,}", size=12, anchor="middle")
        for i, kind in enumerate(KINDS):
            canvas.box(44 + 120 * i, 367, 10, 10, PALETTE[i])
            canvas.text(58 + 120 * i, 372, kind, size=12)
        for result in shown:
            name = "{kind}, {product}, {m} × {n} × {k}".format(**result["shape"])
            place = x_of(1e6 * result["seconds"]["peer"]), y_of(ratio(result))
            colour = PALETTE[list(KINDS).index(result["shape"]["kind"])]
            canvas.dot(*place, 5, colour, verdict(name, result, "cuBLAS"))
    alt = f"A point for each of {len(results)} random shapes, from {min(ratios):.2f} to "
    alt += f"{max(ratios):.2f} of cuBLAS's speed. The tables below have their figures."
    return Interactive(frames, alt, slider="kind")._repr_html_()


def fixed_suite() -> str:
    """A line for each kind of work, with a point for each of its shapes."""
    values = recorded.load("benchmark").values
    rows = [row for row in ROWS if row.name in values]
    ratios = [ratio(x) for row in rows for x in values[row.name].values()]
    x_of, bottom = log_scale(ratios, 100, 625), 20 * len(rows) + 10
    canvas = Canvas(640, bottom + 40, "Red is slower than the peer. Choose a point.")
    for tick in (x for x in RATIO_TICKS if min(ratios) <= x <= max(ratios)):
        canvas.line(x_of(tick), 0, x_of(tick), bottom, INK if tick == 1 else FAINT)
        canvas.text(x_of(tick), bottom + 10, tick, size=12, anchor="middle")
    canvas.text(360, bottom + 30, "our speed over the peer's", anchor="middle")
    for i, row in enumerate(rows):
        canvas.text(84, 20 * i + 12, row.name, size=12, anchor="end")
        canvas.line(90, 20 * i + 12, 636, 20 * i + 12, FAINT)
        for name, result in values[row.name].items():
            note = verdict(f"{row.work}; {name}", result, row.peer).replace("`", "")
            canvas.dot(
                x_of(ratio(result)), 20 * i + 12, 5, RED if ratio(result) < 1 else BLUE, note
            )
    alt = "A point for each shape of the fixed suite. The tables below have their figures."
    return Interactive(canvas, alt)._repr_html_()
