"""Which kernel wins where."""

import math
from collections.abc import Callable, Mapping

from cutlass_edu.viz.charts import footnote
from cutlass_edu.viz.grids import cells, group_colour, sheet
from cutlass_edu.viz.style import FAINT, Picture, drawing

Times = Mapping[tuple[int, int], Mapping[str, float]]


def winners_map(
    times: Times, origin: str, choose: Callable[[int, int], str] | None = None
) -> Picture:
    """Draw a cell for each (M, N), with a kernel's name and its speed as a share of the best.

    Args:
        times: Each kernel's seconds by name, at each (M, N); NaN where they are not known.
        origin: Where the times came from.
        choose: Names a kernel for an M and N. By default the fastest is named, with the share
            that the slowest reaches.
    """
    ms, ns = (sorted({shape[axis] for shape in times}) for axis in (0, 1))
    names = list(next(iter(times.values())))
    named, texts = {}, {}
    for (m, n), seconds in times.items():
        fastest, *_, slowest = sorted(seconds, key=seconds.__getitem__)
        named[m, n] = choose(m, n) if choose else fastest
        share = seconds[fastest] / seconds[named[m, n] if choose else slowest]
        remark = f"{share:.0%} of the best" if choose else f"slowest: {share:.0%}"
        texts[m, n] = "not measured" if math.isnan(share) else f"{named[m, n]}\n{remark}"

    def fill(row: int, column: int) -> str:
        shape = ms[row], ns[column]
        return group_colour(names.index(named[shape])) if "\n" in texts[shape] else FAINT

    title = "What the model chooses" if choose else "The fastest kernel"
    with drawing(7, 1.3 + 0.7 * len(ms)) as figure:
        axes = sheet(figure, title=title)
        axes.set_aspect("auto")
        cells(axes, (len(ms), len(ns)), fill, lambda i, j: texts[ms[i], ns[j]], size=10)
        for row, m in enumerate(ms):
            axes.text(-0.05, row + 0.5, f"M = {m}", ha="right", va="center")
        for column, n in enumerate(ns):
            axes.text(column + 0.5, len(ms) + 0.1, f"N = {n}", ha="center", va="top")
        footnote(figure, origin)
    listed = "; ".join(f"M = {m}, N = {n}: {text}" for (m, n), text in texts.items())
    return Picture(figure, f"{title}, over M and N. {listed}. {origin}.".replace("\n", ", "))
