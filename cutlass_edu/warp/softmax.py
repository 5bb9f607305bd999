"""Online softmax: the softmax of rows that arrive in registers, one tile of columns at a time."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32, int32

from cutlass_edu import arch
from cutlass_edu.thread import Accumulators, Fragment, Part, device_function, unrolled

_LOWEST = float(np.finfo(np.float32).min)

_ALL_LANES = 0xFFFFFFFF

_SLACK = 8.0
"""How far a scaled score may exceed its row's `maxima`. Weights of up to 256 are safe in f16."""

_HUGE = 2.0**12
"""Below this, rounding a scaled score to float32 changes its weight by at most 1 in 10,000."""


class RowState(NamedTuple):
    """What the softmax keeps between tiles: three fragments, with a float32 for each row.

    Attributes:
        maxima: The largest scaled score so far, or an earlier one that is at most 8 less.
        sums: The sum of this thread's weights so far, relative to that maximum.
        corrections: What the maximum's last move multiplies all earlier weights by.
    """

    maxima: Any
    sums: Any
    corrections: Any


@dataclass(frozen=True)
class OnlineSoftmax(Part):
    """Turns tiles of scores into weights, ``2 ** (scale * score - maximum)``, in place.

    The maximum is only there to keep the weights in range, and it cancels in the end. So it is
    left where it is until a score exceeds it by 8, as in FlashAttention-4. Only then is whatever
    was summed with the earlier weights corrected, which after a row's first tile is rare. The base
    is 2 because the GPU's instruction is ``ex2``: the caller's `scale` includes log2(e).

    Attributes:
        scores: Who holds which score. Each row lies within one warp.
        outputs: Who holds which accumulator of the weighted sums. Its rows are shared out alike.
        folds_scale: Whether one fma scales a score and subtracts the maximum. The scale must
            then be positive, so that the largest score is also the largest once it is scaled.
    """

    scores: Accumulators
    outputs: Accumulators
    folds_scale: bool = True

    @device_function
    def start(self, state: RowState) -> None:
        """Begin new rows."""
        state.maxima.fill(_LOWEST)  # Not -inf, which a score of -inf would turn into NaN.
        state.sums.fill(0)

    @device_function
    def prepare(self, scores: Any, scale: float) -> float:
        """Scale a new tile unless the scale is folded, and give the factor left for `update`."""
        if self.folds_scale:
            return scale
        scores *= scale
        return float32(1)

    @device_function
    def mask(self, scores: Any, columns: int, diagonal: int | None) -> None:
        """Hide all but the first `columns`, and where ``column > row + diagonal`` if it is given.

        Rows and columns are counted from the tile's corner.
        """
        tile, thread = self.scores, cuda.threadIdx.x
        limits = Fragment(tile.rows_per_thread, np.int32)
        for slot in unrolled(tile.rows_per_thread):
            limit = columns
            if diagonal is not None:
                limit = min(columns, int32(tile.thread_rows(thread, slot) + diagonal + 1))
            # With the thread's part of the column taken out, each test is against a constant.
            limits[slot] = limit - tile.column(thread, 0)
        for i in unrolled(tile.count):
            is_seen = tile.column(0, i) < limits[tile.slot(i)]
            scores[i] = scores[i] if is_seen else float32(-math.inf)

    @device_function
    def update(self, state: RowState, scores: Any, scale: float) -> bool:
        """Turn a tile's scores into weights, with a whole warp, and add them to the sums.

        Returns:
            Whether a maximum of this warp may have moved, so that `correct` is due.
        """
        tile = self.scores
        totals, is_due = Fragment(tile.rows_per_thread, np.float32), False
        tile.reduce_registers(totals, scores, max)
        for slot in unrolled(tile.rows_per_thread):
            is_due |= arch.mul(totals[slot], scale) - state.maxima[slot] > float32(_SLACK)
            is_due |= abs(state.maxima[slot]) > float32(_HUGE)
        is_due = cuda.any_sync(_ALL_LANES, is_due)
        if is_due:
            scale = self._move_maxima(state, scores, totals, scale)

        for i in unrolled(tile.count):
            scores[i] = arch.ex2_approx(arch.fma(scores[i], scale, -state.maxima[tile.slot(i)]))
        # Each lane keeps its own part of a row's sum, and `finish` adds the parts up.
        tile.reduce_registers(totals, scores, arch.add)
        for slot in unrolled(tile.rows_per_thread):
            state.sums[slot] += totals[slot]
        return is_due

    @device_function
    def _move_maxima(self, state: RowState, scores: Any, tops: Any, scale: float) -> float:
        """Given each lane's largest scores, move the maxima that lag, and give the scale left."""
        tile, largest = self.scores, float32(0)
        tile.reduce_lanes(tops, max)
        for slot in unrolled(tile.rows_per_thread):
            old, top = state.maxima[slot], arch.mul(tops[slot], scale)
            new = top if top - old > float32(_SLACK) else old
            state.corrections[slot] = arch.ex2_approx(old - new)
            state.sums[slot] = arch.mul(state.sums[slot], state.corrections[slot])
            state.maxima[slot], largest = new, max(largest, abs(new))

        # The maximum was rounded, and the fma's product is not. For huge scores the two differ by
        # enough to overflow a weight, so those are rounded too. Models' scores never come here.
        if self.folds_scale and largest > float32(_HUGE):
            for i in unrolled(tile.count):
                scores[i] = arch.mul(scores[i], scale)
            scale = float32(1)
        return scale

    @device_function
    def correct(self, state: RowState, acc: Any) -> None:
        """Bring the weighted sums of the earlier tiles to the newest maxima."""
        for i in unrolled(self.outputs.count):
            acc[i] *= state.corrections[self.outputs.slot(i)]

    @device_function
    def finish(self, state: RowState, acc: Any) -> None:
        """Divide the weighted sums by the sums of the weights. A row with no weight stays zero."""
        self.scores.reduce_lanes(state.sums, arch.add)
        for slot in unrolled(self.scores.rows_per_thread):
            total = state.sums[slot]
            state.corrections[slot] = arch.rcp_approx(total) if total > float32(0) else total
        self.correct(state, acc)
