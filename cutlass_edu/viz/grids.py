"""A matrix drawn as cells: the piece that most of the course's diagrams are made of."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cutlass_edu.viz.style import FAINT, INK, PALETTE, tint


def sheet(figure: Figure, *position: Any, title: str = "") -> Axes:
    """Add bare axes for a diagram: square units, and y running down as a matrix's rows do."""
    axes = figure.add_subplot(*position, aspect="equal", title=title)
    axes.invert_yaxis()
    axes.set_axis_off()
    axes.margins(0.01)
    return axes


def cells(
    axes: Axes,
    shape: tuple[int, int],
    fill: Callable[[int, int], str] = lambda row, column: FAINT,
    label: Callable[[int, int], object] | None = None,
    *,
    at: tuple[float, float] = (0, 0),
    name: str = "",
    size: float = 8,
) -> None:
    """Draw a grid of unit squares.

    Args:
        axes: A `sheet`.
        shape: Its rows and columns.
        fill: The colour of each cell. Use a `tint` under a label.
        label: The text of each cell, or None for no text.
        at: The x and y of its top left corner.
        name: A heading, written above it.
        size: The labels' font size.
    """
    places = [(row, column) for row in range(shape[0]) for column in range(shape[1])]
    squares = [Rectangle((at[0] + column, at[1] + row), 1, 1) for row, column in places]
    colours = [fill(*place) for place in places]
    axes.add_collection(PatchCollection(squares, facecolor=colours, edgecolor="w", linewidth=0.6))
    for row, column in places:
        if label and (text := label(row, column)) is not None:
            x, y = at[0] + column + 0.5, at[1] + row + 0.5
            axes.text(x, y, str(text), ha="center", va="center_baseline", fontsize=size)
    if name:
        axes.annotate(name, at, (0, 4), textcoords="offset points", annotation_clip=False)
    axes.autoscale_view()


def outline(
    axes: Axes, at: tuple[float, float], shape: tuple[float, float], colour: str = INK
) -> None:
    """Draw a frame around some rows and columns of cells, from the x and y of its corner."""
    frame = Rectangle(at, shape[1], shape[0], fill=False, edgecolor=colour, linewidth=1.5)
    axes.add_patch(frame).set_clip_on(False)


def group_colour(group: int, strength: float = 0.4) -> str:
    """A fill for the nth lane, warp or tile. There are eight, so label the cells too."""
    return tint(PALETTE[group % len(PALETTE)], strength)
