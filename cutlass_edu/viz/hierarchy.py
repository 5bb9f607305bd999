"""How a launch is divided into blocks, warps and lanes, and the machine that runs it."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from cutlass_edu.runtime import Backend
from cutlass_edu.viz.grids import cells, group_colour, outline, sheet
from cutlass_edu.viz.style import BLUE, FAINT, GREEN, GREY, ORANGE, Picture, drawing, tint

WARP = 32


def launch_picture(places: np.ndarray, elements: int) -> Picture:
    """Every thread of a launch, a warp to a row.

    Args:
        places: The block, warp and lane of each thread, as the threads themselves report them.
        elements: How many of them have work to do.
    """
    blocks, warps = int(places[:, 0].max()) + 1, int(places[:, 1].max()) + 1
    index = np.full((blocks, warps, WARP), len(places))
    index[tuple(places.T)] = np.arange(len(places))
    with drawing(8.4, 0.7 + 0.25 * blocks * (warps + 0.5)) as figure:
        axes = sheet(figure, title="One square for each thread, holding its cuda.grid(1)")
        cells(axes, (1, WARP), lambda *_: "white", lambda _, lane: lane, at=(0, -1.1), size=7)
        axes.text(-0.3, -0.6, "lane", ha="right", va="center", fontsize=8)
        for block, threads in enumerate(index):
            top = block * (warps + 0.5)
            colours = np.where(threads < elements, group_colour(block), FAINT)
            cells(axes, threads.shape, colours.item, threads.item, at=(0, top), size=6)
            outline(axes, (0, top), threads.shape)
            axes.text(WARP + 0.3, top + warps / 2, f"block {block}", va="center")
            for warp in range(warps):
                axes.text(-0.3, top + warp + 0.5, f"warp {warp}", ha="right", va="center", size=8)
    return Picture(
        figure,
        f"A grid of {blocks} blocks, each of {warps} warps of 32 lanes. Threads are numbered along "
        f"each warp, and the last {len(places) - elements}, in grey, have no element to work on.",
    )


def _box(axes: Axes, x: float, y: float, width: float, height: float, fill: str, text: str) -> None:
    axes.add_patch(Rectangle((x, y), width, height, facecolor=fill, edgecolor="none"))
    axes.text(x + width / 2, y + height / 2, text, ha="center", va="center", fontsize=9)


def gpu_picture(gpu: Backend) -> Picture:
    """A GPU's multiprocessors and memories, with its own figures."""
    shared, l2 = gpu.shared_bytes_per_sm // 2**10, gpu.l2_bytes // 2**20
    with drawing(8, 3.5) as figure:
        axes = sheet(figure, title=f"{gpu.name}: {gpu.sm_count} multiprocessors")
        for x, number in ((0, 0), (7.4, 1), (17, gpu.sm_count - 1)):
            outline(axes, (x, 0), (5.6, 7), GREY)
            axes.text(x + 3.5, 0.55, f"SM {number}", ha="center", va="center", weight="bold")
            _box(axes, x + 0.2, 1.1, 6.6, 1.3, tint(ORANGE), "arithmetic units\nand tensor cores")
            _box(axes, x + 0.2, 2.6, 6.6, 1.3, tint(GREEN), "registers\n256 KiB")
            _box(
                axes,
                x + 0.2,
                4.1,
                6.6,
                1.3,
                tint(GREEN),
                f"L1 cache, and {shared} KiB\nof shared memory",
            )
            axes.plot([x + 3.5] * 2, [5.6, 6.3], color=GREY, linewidth=3)
        axes.text(15.7, 2.8, "…", ha="center", va="center", fontsize=20)
        _box(axes, 0, 6.3, 24, 1.1, tint(BLUE), f"L2 cache: {l2} MiB, for all of them")
        axes.plot([12, 12], [7.45, 8.05], color=GREY, linewidth=3)
        _box(axes, 0, 8.1, 24, 1.4, tint(BLUE), "global memory: many GiB, where arrays live")
    return Picture(
        figure,
        f"{gpu.sm_count} multiprocessors, each with arithmetic units, registers and {shared} KiB "
        f"of shared memory. All reach global memory through one L2 cache of {l2} MiB.",
    )
