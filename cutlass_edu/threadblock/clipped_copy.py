"""Copying a tile that may reach past the edge of A or B, without fetching what is not there.

TMA takes longer to fill a row with zeros than to fetch one. But a row of A makes only its own row
of D, and a column of B only its own column, and those past the edge are never stored. So they need
no zeros: shared memory may keep whatever it held.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numba import int32

from cutlass_edu import arch
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.tensor_map import ALIGNMENT
from cutlass_edu.thread import device_function, unrolled
from cutlass_edu.threadblock.pipeline import Pipeline
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.warp.shared_operand import TILE_K_BYTES


class ClippedMaps(NamedTuple):
    """An operand, for a `ClippedCopy`.

    Attributes:
        whole: Its tensor map.
        short: Another, for the box at the edge and for any box that lies wholly past it.
        short_start: Where along M or N that box starts.
        short_extent: How far it reaches.
        extent: The operand's M or N.
    """

    whole: Any
    short: Any
    short_start: Any
    short_extent: Any
    extent: Any


@dataclass(frozen=True)
class ClippedCopy(TmaCopy):
    """A `TmaCopy` that fetches a shorter box at the edge.

    A box's size is in its tensor map and not in the kernel, so one kernel serves any edge.

    Attributes:
        step: The distance along M or N from one tile to the next, if its tile is padded.
    """

    step: int | None = None

    def bind(self, operand: View) -> ClippedMaps:
        """Describe an `operand` of shape (batch, M or N, K), and the box at its edge."""
        extent, whole = operand.shape[1], self.tensor_map(operand)
        if self.tile.mn_major:
            # The short box's rows are cut to whole 16 bytes. They still lie one swizzle apart.
            inside = (extent - 1) % self.box_extent + 1
            length = inside + -inside % (ALIGNMENT // operand.itemsize)
            short = replace(whole, box=(*whole.box[:2], length))
            return ClippedMaps(whole, short, *map(np.int32, (extent - inside, length, extent)))
        rows = (extent - 1) % (self.step or self.tile.extent) % self.box_rows + 1
        short = self.tensor_map(operand, rows)
        return ClippedMaps(whole, short, *map(np.int32, (extent - rows, rows, extent)))

    @device_function
    def prefetch(self, maps: ClippedMaps) -> None:
        """Fetch both tensor maps ahead of their first use."""
        arch.tensor_map_prefetch(maps.whole)
        arch.tensor_map_prefetch(maps.short)

    @device_function
    def acquire(self, maps: ClippedMaps) -> None:
        """Make TMA read both tensor maps afresh."""
        arch.tensor_map_acquire(maps.whole)
        arch.tensor_map_acquire(maps.short)

    @device_function
    def is_short(self, maps: ClippedMaps, mn: int) -> bool:
        """Whether the box that starts at `mn` is the one at the edge, or lies wholly past it."""
        return (mn == maps.short_start) | (mn >= maps.extent)

    @device_function
    def unfilled_bytes(self, maps: ClippedMaps, mn: int) -> int:
        """How much of the tile that starts at `mn` no block of the cluster will fetch."""
        short_boxes = 0
        for box in unrolled(self.tile.extent // self.box_extent):
            short_boxes += self.is_short(maps, mn + box * self.box_extent)
        return int32(short_boxes * (self.box_extent - maps.short_extent) * TILE_K_BYTES)

    @device_function
    def start_box(
        self, pipeline: Pipeline, stage: int, place: int, maps: Any, corner: Any, share: int
    ) -> None:
        """Start copying the box at `corner`, or the short box in its place.

        A block whose box is past the edge still sends one. Its peers then wait for it in every
        stage, and so none can get a whole lap of the ring ahead of it.
        """
        batch, mn, k = corner
        if self.is_short(maps, mn):
            self._load(pipeline, stage, place, maps.short, (batch, maps.short_start, k), share)
        else:
            self._load(pipeline, stage, place, maps.whole, corner, share)
