"""How one operand's block scales get into a consumer's registers, once for each K tile."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numba import cuda, float32, int32, uint8

from cutlass_edu import arch
from cutlass_edu.arch import TensorMap
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.layout import Layout
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.tensor_map import ALIGNMENT, MAX_BOX_EXTENT, MAX_STRIDE
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.threadblock.operands import SCALE_BLOCK
from cutlass_edu.threadblock.pipeline import Pipeline

BOX_ALIGNMENT = 128
_ALL_LANES = 2**WARP_SIZE - 1
_QUAD = 4
_SCALE_BYTES = 4
_SHORTEST_ROW = ALIGNMENT // _SCALE_BYTES  # Of a box, which must also start on a multiple of it.


def tma_order(scales: View, extent: int) -> str | None:
    """The contiguous axis, "mn" or "k", along which TMA can fetch a tile's scales; or None.

    Args:
        scales: Of shape (..., M or N, K / 128).
        extent: How many of them a K tile has.
    """
    if extent > MAX_BOX_EXTENT or max(scales.strides) >= MAX_STRIDE:
        return None
    if scales.T.has_aligned_rows(ALIGNMENT):
        return "mn"
    return "k" if scales.has_aligned_rows(ALIGNMENT) else None


@dataclass(frozen=True)
class GlobalScales(Part):
    """The `Loader` that loads nothing: consumers read these scales from global memory.

    Attributes:
        lines: The accumulators, turned so that each row has one scale: transposed, for B.
        extent: The tile's rows or columns. With two Bs, `lines` has each of them twice.
        span: How many of those share a scale: 1, or 128, so that the whole tile has only one.
    """

    lines: Accumulators
    extent: int
    span: int = 1

    nbytes = pitch = 0

    @cached_property
    def count(self) -> int:
        """How many scales a thread needs for a K tile."""
        return self.lines.rows_per_thread if self.span == 1 else 1

    @cached_property
    def registers(self) -> int:
        """How many registers it keeps scales in. The present K tile's come first."""
        return self.count

    @cached_property
    def slot(self) -> Layout:
        """Maps an accumulator's register to the one of those that scales it."""
        return self.lines.slot if self.span == 1 else Layout(self.lines.count, 0)

    def bind(self, scales: View) -> Any:
        """Its run-time argument, from `scales` of shape (batch, M or N over `span`, K / 128)."""
        return scales

    @device_function
    def prefetch(self, scales: Any) -> None:
        """Do nothing: it has no tensor map."""

    @device_function
    def acquire(self, scales: Any) -> None:
        """Do nothing: it has no tensor map."""

    @device_function
    def start(
        self, pipeline: Pipeline, stage: int, scales: Any, batch: int, mn: int, k: int
    ) -> None:
        """Do nothing: the producer has no part in it."""

    @device_function
    def line(self, slot: int) -> int:
        """Which of the tile's scales is in one of this thread's slots."""
        if self.span > 1:
            return 0
        rows, thread = self.lines.thread_rows, cuda.threadIdx.x % self.lines.threads
        return rows(thread, 0) + rows(0, slot) % self.extent

    @device_function
    def load(self, out: Any, scales: Any, batch: int, mn: int, k_tile: int) -> None:
        """Fill `out` with this thread's scales for one K tile, from global memory."""
        each, last_line = out.reshape(-1, 1), int32(scales.shape[1] - 1)
        for slot in unrolled(self.count):
            line = min(int32(mn // self.span + self.line(slot)), last_line)
            arch.global_load(each[slot], scales, (batch, line, k_tile))

    @device_function
    def begin(self, out: Any, scales: Any, corner: Any) -> None:
        """Prepare `out` for the work tile whose `corner` is this (batch, mn, first K tile)."""
        out.fill(0)

    @device_function
    def read(self, out: Any, stage: int, scales: Any, corner: Any, step: int) -> None:
        """Fill the start of `out` with this thread's scales, `step` K tiles after `corner`."""
        self.load(out, scales, corner[0], corner[1], int32(corner[2] + step))


@dataclass(frozen=True)
class QuadScales(GlobalScales):
    """Loads from global memory four K tiles ahead, so that no load is waited for.

    The four lanes of a quad hold accumulators of the same rows. So each loads the scales of one K
    tile in four, and they pass them round by shuffles. `suits` says whether they can.
    """

    @staticmethod
    def suits(lines: Accumulators, span: int) -> bool:
        """Whether the lanes of a quad need the same scales."""
        return span > 1 or lines.thread_rows(_QUAD - 1, 0) == 0

    @cached_property
    def registers(self) -> int:
        """The present K tile's scales; this lane's share of these four; and of the next four."""
        return 3 * self.count

    @device_function
    def load_share(self, out: Any, scales: Any, corner: Any, step: int) -> None:
        """Start loading this lane's share of the four K tiles from `step` on."""
        k_tile = min(int32(corner[2] + step + cuda.threadIdx.x % _QUAD), int32(scales.shape[2] - 1))
        self.load(out.reshape(3, -1)[2], scales, corner[0], corner[1], k_tile)

    @device_function
    def begin(self, out: Any, scales: Any, corner: Any) -> None:
        """Start loading for the work tile whose `corner` is this (batch, mn, first K tile)."""
        out.fill(0)
        self.load_share(out, scales, corner, int32(0))

    @device_function
    def read(self, out: Any, stage: int, scales: Any, corner: Any, step: int) -> None:
        """Fill the start of `out` with this thread's scales, `step` K tiles after `corner`."""
        rows = out.reshape(3, -1)
        present, share, next_share = rows[0], rows[1], rows[2]
        if step % _QUAD == 0:
            for slot in unrolled(self.count):
                share[slot] = next_share[slot]
            self.load_share(out, scales, corner, int32(step + _QUAD))
        holder = int32(cuda.threadIdx.x % WARP_SIZE // _QUAD * _QUAD + step % _QUAD)
        for slot in unrolled(self.count):
            present[slot] = cuda.shfl_sync(_ALL_LANES, share[slot], holder)


@dataclass(frozen=True)
class TmaScales(GlobalScales):
    """The `Loader` that fetches a K tile's scales with the tile, under the same stage's barrier.

    A row of a box is at least 16 bytes, which is four scales. So scales that are contiguous along
    K come for four K tiles at once, and a stage uses one of the four.

    Attributes:
        order: The contiguous axis of the scales: "mn" or "k".
        offset: Where in shared memory those of the first stage go. The other stages' follow.
        stages: How many the pipeline has.
    """

    order: str = "mn"
    offset: int = 0
    stages: int = 2

    @cached_property
    def box(self) -> tuple[int, int]:
        """How many scales it fetches along M or N, and along K."""
        lines = self.extent if self.span == 1 else 1
        return (max(lines, _SHORTEST_ROW), 1) if self.order == "mn" else (lines, _SHORTEST_ROW)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """What it writes for each stage."""
        return self.box[0] * self.box[1] * _SCALE_BYTES

    @property
    def pitch(self) -> int:  # type: ignore[override]
        """The bytes from one stage's scales to the next's."""
        return self.nbytes + -self.nbytes % BOX_ALIGNMENT

    def bind(self, scales: View) -> TensorMap:
        """A tensor map of `scales`, which have the shape (batch, M or N over `span`, K / 128)."""
        if self.order == "mn":
            return TensorMap(scales.T, (1, 1, self.box[0]), swizzle=0)
        return TensorMap(scales, (1, *self.box), swizzle=0)

    @device_function
    def prefetch(self, scales: Any) -> None:
        """Fetch the tensor map ahead of its first use."""
        arch.tensor_map_prefetch(scales)

    @device_function
    def acquire(self, scales: Any) -> None:
        """Make TMA read afresh a tensor map that lies in global memory."""
        arch.tensor_map_acquire(scales)

    @device_function
    def in_box(self, mn: int, k_tile: int) -> tuple[int, int]:
        """Where in its box a tile's first scale is: along M or N, and along K."""
        return 0 if self.span == 1 else mn // self.span % self.box[0], k_tile % self.box[1]

    @device_function
    def start(
        self, pipeline: Pipeline, stage: int, scales: Any, batch: int, mn: int, k: int
    ) -> None:
        """Start copying the scales of the tile whose first element is (batch, mn, k)."""
        k_tile = k // SCALE_BLOCK
        down, along = self.in_box(mn, k_tile)
        line, block = mn // self.span - down, k_tile - along
        corner = (batch, block, line) if self.order == "mn" else (batch, line, block)
        boxes = arch.shared_buffer((self.stages, self.pitch), uint8, self.offset)
        arch.tma_load(boxes, (stage, 0), scales, corner, pipeline.ring().full, stage)

    @device_function
    def read(self, out: Any, stage: int, scales: Any, corner: Any, step: int) -> None:
        """Fill `out` with this thread's scales, from a stage that is full."""
        shape = self.stages, self.pitch // _SCALE_BYTES
        boxes = arch.shared_buffer(shape, float32, self.offset)
        (down, along), each = self.in_box(corner[1], corner[2] + step), out.reshape(-1, 1)
        for slot in unrolled(self.count):
            place = (down + self.line(slot)) * self.box[1] + along
            arch.shared_load(each[slot], boxes, (stage, place))
        cuda.syncwarp()  # Every lane has read its scales before one lane releases the stage.
