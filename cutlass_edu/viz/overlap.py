"""A sketch of how a mainloop's waits for global memory can lie beside its arithmetic."""

from cutlass_edu.viz.charts import footnote
from cutlass_edu.viz.style import A_COLOUR, D_COLOUR, Picture, drawing, tint


def overlap_sketch(tiles: int, fetch: float, multiply: float) -> Picture:
    """Lay out a block's fetches and multiplications in time, with one buffer and with two.

    Args:
        tiles: How many steps along K to draw.
        fetch: How long a tile takes to arrive, in any unit.
        multiply: How long its arithmetic takes.
    """
    periods = {"One after the other": fetch + multiply, "Fetching ahead": max(fetch, multiply)}
    accounts = []
    with drawing(8, 2.9) as figure:
        for place, (name, period) in enumerate(periods.items(), start=1):
            accounts.append(f"{name}: the arithmetic is busy {multiply / period:.0%} of the time")
            axes = figure.add_subplot(2, 1, place, title=accounts[-1], xticks=[], ylim=(1.5, -0.5))
            for tile in range(tiles):
                used = fetch + tile * period
                asked = used - fetch if period > multiply or tile == 0 else used - multiply
                spans = ((asked, fetch, A_COLOUR), (used, multiply, D_COLOUR))
                for y, (start, length, colour) in enumerate(spans):
                    axes.barh(y, length, 0.8, start, color=tint(colour, 0.45), edgecolor="w")
                    axes.text(start + length / 2, y, f"tile {tile}", ha="center", va="center")
            axes.set_yticks((0, 1), ("on its way", "multiplying"))
            axes.tick_params(length=0)
            axes.set_xlim(0, tiles * (fetch + multiply))
        footnote(figure, "Time runs to the right. A sketch, not a measurement.")
    return Picture(figure, f"Two timelines of a mainloop. {'. '.join(accounts)}.")
