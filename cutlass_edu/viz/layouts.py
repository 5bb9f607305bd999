"""A layout's coordinates, linked to the places in memory that they name."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from cutlass_edu.layout import Layout
from cutlass_edu.viz.grids import group_colour
from cutlass_edu.viz.interactive import Canvas, Interactive
from cutlass_edu.viz.style import FAINT, GREY

__all__ = ["layout_explorer"]

WIDTH, MARGIN = 760, 24
CELL = 30
PLACE_WIDTH, PLACE_HEIGHT, PLACES_IN_A_LINE = 22, 26, 32
MOST_COLUMNS, MOST_PLACES = 24, 1024


def layout_explorer(layouts: Mapping[str, Layout]) -> Interactive:
    """Show two-mode layouts above the memory that they cover, with a slider to go between them.

    Pointing at an element lights its place, and works out its offset.
    """
    for layout in layouts.values():
        if (
            len(layout.modes) != 2
            or layout.modes[1].size > MOST_COLUMNS
            or max(layout.size, layout.cosize) > MOST_PLACES
            or min(stride for _, stride in layout.flat_modes) < 0
        ):
            raise ValueError(
                f"cannot draw {layout}: it needs two modes, no negative stride, and at most "
                f"{MOST_COLUMNS} columns and {MOST_PLACES} elements and offsets"
            )
    rows = max(layout.modes[0].size for layout in layouts.values())
    lines = -(-max(layout.cosize for layout in layouts.values()) // PLACES_IN_A_LINE)
    memory_top = 84 + CELL * rows
    height = memory_top + lines * (PLACE_HEIGHT + 18)
    frames = {name: _frame(layout, memory_top, height) for name, layout in layouts.items()}
    listed = "; ".join(f"{name}, {layout}" for name, layout in layouts.items())
    alt = (
        f"A matrix of offsets, above a strip of memory that shows what is in each place: {listed}."
    )
    return Interactive(frames, alt, slider="layout")


def _frame(layout: Layout, memory_top: int, height: int) -> Canvas:
    canvas = Canvas(WIDTH, height, "Point at an element, or at a place in memory.")
    rows, columns = (mode.size for mode in layout.modes)
    canvas.text(0, 10, f"The offset of each (row, column) under {layout}", bold=True)
    tenants = defaultdict(list)
    for row, column in np.ndindex(rows, columns):
        offset = layout(row, column)
        tenants[offset].append((row, column))
        canvas.box(
            MARGIN + CELL * column, 42 + CELL * row, CELL, CELL, group_colour(row), label=offset,
            size=13, keys=[f"o{offset}"], note=_working(layout, row, column),
        )  # fmt: skip
    for row in range(rows):
        canvas.text(MARGIN - 8, 42 + CELL * (row + 0.5), row, size=11, anchor="end", colour=GREY)
    for column in range(columns):
        x = MARGIN + CELL * (column + 0.5)
        canvas.text(x, 32, column, size=11, anchor="middle", colour=GREY)

    canvas.text(0, memory_top - 16, "Memory: the row,column that each offset holds", bold=True)
    for offset in range(layout.cosize):
        line, place = divmod(offset, PLACES_IN_A_LINE)
        x, y = MARGIN + PLACE_WIDTH * place, memory_top + line * (PLACE_HEIGHT + 18)
        held = tenants[offset]
        label = "{},{}".format(*held[0]) if len(held) == 1 else f"×{len(held)}" if held else None
        canvas.box(
            x, y, PLACE_WIDTH, PLACE_HEIGHT, group_colour(held[0][0]) if len(held) == 1 else FAINT,
            label=label, keys=[f"o{offset}"],
            note=f"Offset {offset} holds {', '.join(map(str, held)) or 'nothing: it is a gap'}.",
        )  # fmt: skip
        canvas.text(
            x + PLACE_WIDTH / 2, y + PLACE_HEIGHT + 8, offset, size=10, anchor="middle", colour=GREY
        )
    return canvas


def _working(layout: Layout, row: int, column: int) -> str:
    """The sum that gives an offset, after splitting any nested mode's index into its digits."""
    splits, terms = [], []
    for name, index, mode in zip(("Row", "Column"), (row, column), layout.modes, strict=True):
        extents, strides = zip(*mode.flat_modes, strict=True)
        digits = tuple(map(int, np.unravel_index(index, extents, order="F")))
        terms += [f"{digit} × {stride}" for digit, stride in zip(digits, strides, strict=True)]
        splits += [f"{name} {index} splits into {digits}. "] * (len(digits) > 1)
    return f"{''.join(splits)}({row}, {column}) is at {' + '.join(terms)} = {layout(row, column)}."
