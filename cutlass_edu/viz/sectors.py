"""Which sectors of global memory a warp's load touches."""

from collections.abc import Mapping, Sequence

import numpy as np

from cutlass_edu.viz.grids import cells, outline, sheet
from cutlass_edu.viz.style import BLUE, FAINT, GREY, ORANGE, Picture, drawing, tint

SECTOR = 8  # float32 elements
SHOWN = 9 * SECTOR


def lanes_over_sectors(patterns: Mapping[str, Sequence[int]]) -> Picture:
    """For each named pattern, join 32 lanes to the float32 elements that they load."""
    accounts = []
    with drawing(8.4, 0.5 + 1.02 * len(patterns)) as figure:
        for place, (name, pattern) in enumerate(patterns.items(), start=1):
            indexes = np.asarray(pattern)
            fetched, used = np.unique(indexes // SECTOR), np.unique(indexes)
            share = len(used) / (SECTOR * len(fetched))
            count = f"{len(fetched)} sector{'s' * (len(fetched) > 1)}"
            accounts.append(f"{name}: {count}, {100 * share:.3g}% of the bytes used")
            axes = sheet(figure, len(patterns), 1, place)
            axes.set_title(accounts[-1], fontsize=10)
            colours = np.full((1, SHOWN), FAINT)
            colours[0, np.isin(np.arange(SHOWN) // SECTOR, fetched)] = tint(ORANGE, 0.6)
            colours[0, used[used < SHOWN]] = BLUE
            cells(axes, colours.shape, colours.item, at=(0, 4.5))
            for start in range(0, SHOWN, SECTOR):
                outline(axes, (start, 4.5), (1, SECTOR), GREY)
            for lane, index in enumerate(indexes):
                x, shown = (lane + 0.5) * SHOWN / len(indexes), index < SHOWN
                axes.text(x, 0.4, str(lane), ha="center", va="center", fontsize=7)
                if shown:
                    axes.plot([x, index + 0.5], [1.1, 4.4], color=BLUE, linewidth=0.6)
            if indexes.max() >= SHOWN:
                axes.text(SHOWN, 2.8, "and so on →", ha="right", va="center", fontsize=8)
            axes.set(xlim=(-0.3, SHOWN + 0.3), ylim=(5.8, -0.4))
        figure.supxlabel(
            "Lanes above, memory below; each frame is a sector. "
            "Dark blue: asked for. Light orange: fetched and not used.",
            fontsize=9,
        )
    return Picture(figure, f"A warp's lanes joined to the memory they load. {'; '.join(accounts)}.")
