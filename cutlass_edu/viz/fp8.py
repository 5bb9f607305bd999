"""Narrow floats: their bits, the adder that sums them, and what their speed costs in error."""

import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.viz.charts import MARKERS, footnote
from cutlass_edu.viz.grids import cells, outline, sheet
from cutlass_edu.viz.style import (
    FAINT,
    GREEN,
    ORANGE,
    PALETTE,
    RED,
    SKY,
    Picture,
    drawing,
    tint,
)


def formats_picture(*elements: ElementType) -> Picture:
    """The sign, exponent and fraction bits of some types, with the range that they give."""
    described = []
    with drawing(8.4, 0.6 + 0.42 * len(elements)) as figure:
        axes = sheet(figure)
        for row, element in enumerate(elements):
            facts, y, left = ml_dtypes.finfo(element.numpy), 1.4 * row, 0
            for letter, bits, colour in (
                ("s", 1, FAINT),
                ("e", facts.nexp, tint(ORANGE, 0.45)),
                ("f", facts.nmant, tint(SKY, 0.45)),
            ):
                cells(axes, (1, bits), lambda *_, c=colour: c, lambda *_, t=letter: t, at=(left, y))
                left += bits
            least, most = float(facts.smallest_normal), float(facts.max)
            reach = f"{least:.2g} to {most:.{5 if most < 1e5 else 2}g}"
            axes.text(-0.3, y + 0.5, element.name, ha="right", va="center")
            axes.text(17, y + 0.5, reach, va="center")
            axes.text(25, y + 0.5, f"1 part in {2 ** (facts.nmant + 1)}", va="center")
            described.append(f"{element} has {facts.nexp} and {facts.nmant}, and runs from {reach}")
        for x, heading in (
            (0, "sign, exponent, fraction"),
            (17, "normal range"),
            (25, "rounds to"),
        ):
            axes.text(x, -0.7, heading, va="center", fontweight="bold")
        axes.set_xlim(0, 30)
    return Picture(figure, f"Exponent and fraction bits: {'; '.join(described)}.")


def adder_picture(terms: Mapping[str, float], kept: int, below: int = 4) -> Picture:
    """Numbers in binary, lined up under the first, and the `kept` bits after its leading one."""
    top = math.frexp(next(iter(terms.values())))[1] - 1
    powers = range(top, top - kept - below - 1, -1)
    with drawing(8.4, 1.1 + 0.36 * len(terms)) as figure:
        axes = sheet(figure)
        for row, (name, value) in enumerate(terms.items()):
            bits = [int(value / 2.0**power) % 2 for power in powers]
            fills = [
                tint(GREEN if place <= kept else RED, 0.5) if bit else FAINT
                for place, bit in enumerate(bits)
            ]
            cells(
                axes, (1, len(bits)), np.array([fills]).item, np.array([bits]).item,
                at=(0, row), size=9,
            )  # fmt: skip
            counted = value - value % 2.0 ** (top - kept)
            axes.text(-0.3, row + 0.5, f"{name} {value:g}", ha="right", va="center")
            axes.text(len(bits) + 0.3, row + 0.5, f"counts as {counted:g}", va="center")
        for place, power in enumerate(powers):
            axes.text(place + 0.5, -0.45, f"$2^{{{power}}}$", ha="center", va="center", fontsize=8)
        outline(axes, (0, 0), (len(terms), kept + 1))
        y = len(terms) + 0.5
        axes.text(kept / 2, y, f"kept: the leading bit and {kept} more", ha="center", va="center")
        axes.text(kept + 1 + below / 2, y, "dropped", ha="center", va="center")
    return Picture(
        figure,
        f"Products lined up in binary under a large sum. The adder keeps {kept} bits after the "
        "sum's leading one, and whatever a product has to the right of those is dropped.",
    )


def tradeoff_picture(
    speeds: Mapping[str, float], errors: Mapping[str, Mapping[str, float]], origin: str
) -> Picture:
    """Each method's error against its TFLOP/s, with a panel for each kind of data."""
    known = [speed for speed in speeds.values() if not math.isnan(speed)]
    every = [error for by_method in errors.values() for error in by_method.values()]
    with drawing(8.4, 3.6) as figure:
        for place, (data, by_method) in enumerate(errors.items()):
            axes = figure.add_subplot(1, len(errors), place + 1, title=data, xlabel="TFLOP/s")
            axes.set(xlim=(0, 1.25 * max(known, default=1000)), yscale="log")
            axes.set(ylim=(min(every) / 4, max(every) * 4), ylabel="" if place else "error")
            for i, (name, error) in enumerate(by_method.items()):
                axes.plot(speeds[name], error, MARKERS[i], color=PALETTE[i], ms=9, label=name)
            axes.grid(axis="y")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        footnote(figure, origin)
    listed = " ".join(
        f"{data}: " + ", ".join(f"{name} {error:.1e}" for name, error in by_method.items()) + "."
        for data, by_method in errors.items()
    )
    rates = ", ".join(f"{name} {speed:.0f}" for name, speed in speeds.items())
    return Picture(figure, f"Error against speed. {listed} TFLOP/s: {rates}. {origin}.")
