"""The way out for tensor cores, whose threads hold a tile in scattered pairs.

Each warp gathers a *chunk* of its accumulators in shared memory (CUTLASS's epilogue subtile), and
writes it out in whole rows. A chunk is 16 rows of D, or 16 columns if the product is transposed.
Warps have their own buffers, so none waits for another, except in a `WarpgroupStore`.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import cuda

from cutlass_edu import arch
from cutlass_edu.arch import TensorMap
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.epilogue.store import Output, TileStore
from cutlass_edu.hardware import WARP_SIZE, WARPGROUP_SIZE
from cutlass_edu.layout import Layout, Swizzle, coalesce, composition
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.tensor_map import ALIGNMENT, MAX_BOX_EXTENT
from cutlass_edu.thread import Accumulators, Fragment, device_function, unrolled
from cutlass_edu.threadblock.storage import SWIZZLE_ALIGNMENT
from cutlass_edu.threadblock.work import Work

CHUNK_ROWS = 16
_STEP = 8
"""The columns of one matrix instruction's tile, which are 4 registers of each lane."""

_SWIZZLED_ROW_BYTES = (128, 64, 32)


def _is_transposed(tile: Accumulators) -> bool:
    """Whether the two registers of a pair lie down a column of D, and not along a row."""
    return tile.row(0, 1) == 1


@cache
def can_stage(tile: Accumulators, columns: int, element_bytes: int) -> bool:
    """Whether every warp's registers divide into chunks that are laid out as an MMA's are."""
    product = tile.transposed if tile.count > 1 and _is_transposed(tile) else tile
    registers = CHUNK_ROWS * columns // WARP_SIZE
    if tile.threads % WARP_SIZE or columns % _STEP or tile.count % registers:
        return False
    if columns > MAX_BOX_EXTENT or (product is tile and columns * element_bytes % ALIGNMENT):
        return False
    places = product.layout(*np.ogrid[: tile.threads, : tile.count])
    chunks = places.reshape(-1, WARP_SIZE, tile.count // registers, registers).swapaxes(1, 2)
    one_warp = arch.wgmma_accumulator_layout(columns)(*np.ogrid[:WARP_SIZE, :registers])
    column, row = np.divmod(one_warp, WGMMA_M)
    return bool((chunks - chunks[..., :1, :1] == row + product.m * column).all())


@cache
def chunk_widths(tile: Accumulators, element_bytes: int) -> list[int]:
    """List the usual `columns` of a chunk, widest first: none if `tile` cannot be staged."""
    if tile.count > 1 and _is_transposed(tile):  # Its rows in shared memory are always 16 long.
        widths = list(range(tile.m - tile.m % _STEP, 0, -_STEP))
    else:
        widths = [row_bytes // element_bytes for row_bytes in _SWIZZLED_ROW_BYTES]
        widths = [columns for columns in widths if columns >= 2 * _STEP]
    return [columns for columns in widths if can_stage(tile, columns, element_bytes)]


@dataclass(frozen=True)
class StagedStore(TileStore):
    """Applies the fused arithmetic to a tile, and writes it with coalesced stores.

    Attributes:
        columns: A chunk's extent along the instruction's N: a multiple of 8 that divides a warp's
            share. In a transposed product, those are rows of D.
        warps: How many warps, from the block's first, store tiles.
        offset: Where its shared memory starts: a multiple of 1024.
        buffers: How many chunks each warp has room for.
        vector: The elements in one store; see `vector_length`.
    """

    columns: int
    warps: int
    offset: int = 0
    buffers: int = 1
    vector: int = 1

    shared_alignment = SWIZZLE_ALIGNMENT
    sharers = 1
    """How many warps fill one buffer."""

    @cached_property
    def transposed(self) -> bool:
        """Whether the accumulators are those of a transposed product."""
        return _is_transposed(self.accumulators)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns of D in a chunk."""
        rows = self.sharers * CHUNK_ROWS
        return (self.columns, rows) if self.transposed else (rows, self.columns)

    @cached_property
    def registers(self) -> int:
        """The accumulators that a lane holds of a chunk."""
        return CHUNK_ROWS * self.columns // WARP_SIZE

    @cached_property
    def width(self) -> int:
        """The elements in one store: `vector`, unless that would leave some lanes with fewer."""
        return math.gcd(self.vector, self.registers)

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row of a chunk."""
        return self.shape[1] * self.fusion.output.bytes

    @cached_property
    def swizzle(self) -> int:
        """TMA's swizzle for rows of this size, or 0 if it has none.

        An odd multiple of 16 bytes needs none: eight such rows start in eight different banks.
        """
        return self.row_bytes if self.row_bytes in _SWIZZLED_ROW_BYTES else 0

    @property
    def shared_bytes(self) -> int:
        """The shared memory that its buffers take."""
        return self.warps // self.sharers * self.buffers * self.shape[0] * self.row_bytes

    @property
    def shared_end(self) -> int:
        """Where its shared memory ends."""
        return self.offset + self.shared_bytes

    @cached_property
    def chunk(self) -> Any:
        """Maps (row, column) to a place in a buffer."""
        rows = Layout(self.shape, (self.shape[1], 1))
        if not self.swizzle:
            return rows
        in_16_bytes = 16 // self.fusion.output.bytes
        swizzle = Swizzle((self.swizzle // 32).bit_length(), in_16_bytes.bit_length() - 1, 3)
        return composition(swizzle, rows)

    @cached_property
    def held(self) -> tuple[Layout, ...]:
        """Map (lane, register) to the row of a chunk, and to its column."""
        one_warp = Layout(WARP_SIZE), Layout(self.registers)
        return tuple(
            composition(x, one_warp) for x in (self.accumulators.row, self.accumulators.column)
        )

    @cached_property
    def addressed(self) -> tuple[Layout, ...]:
        """Map a lane to the row, and to the column, whose address it gives to `stmatrix`.

        Lane ``8 * i + r`` points at row r of the matrix that is pair i of every lane. That row
        starts with the first register of the pair in lane ``4 * r``. Transposed, it starts with
        register ``r % 2`` of the pair in lane ``r // 2``.
        """
        register, pair = WARP_SIZE, 2 * WARP_SIZE  # As steps of an index into `held`.
        down_columns = Layout((2, 4, 4), (register, 1, pair))
        starts = down_columns if self.transposed else Layout((8, 4), (4, pair))
        return tuple(coalesce(composition(axis, starts)) for axis in self.held)

    @cached_property
    def run(self) -> int:
        """How many registers the tree takes at once: a pair, if that lies along a row.

        A pair down a column will also do for `stmatrix` if the tree only converts.
        """
        if not self.transposed:
            return 2
        return 2 if self.fusion.is_bare and self.fusion.output.bytes == 2 else 1

    @device_function
    def store(self, acc: Any, output: Output, work: Work) -> None:
        """Write the tile of `work`, as far as it lies inside D."""
        tile, state = self.accumulators, self.fusion.begin(output.arguments)
        warp = arch.warp_uniform(cuda.threadIdx.x // WARP_SIZE)
        lane_0 = warp * WARP_SIZE % tile.threads
        shape = (self.warps // self.sharers, self.buffers, self.shape[0] * self.shape[1])
        buffers = arch.shared_buffer(shape, self.fusion.output, self.offset)
        chunks = acc.reshape(-1, self.registers)
        for i in unrolled(len(chunks)):
            register = i * self.registers
            row = work.row + tile.row(lane_0, register)
            column = work.column + tile.column(lane_0, register)
            buffer = buffers[warp // self.sharers, i % self.buffers]
            self.await_buffer(i)
            self.stage(buffer, chunks[i], state, work.batch, row, column)
            self.write(output.d, buffer, work.batch, row, column)

    @device_function
    def await_buffer(self, chunk: int) -> None:
        """Wait until the last chunk in this one's buffer has been read."""
        cuda.syncwarp()

    @device_function
    def place(self, row: int, column: int) -> int:
        """Where in its buffer a warp puts an element of its chunk."""
        return self.chunk(row, column)

    @device_function
    def stage(self, buffer: Any, sums: Any, state: Any, batch: int, row: int, column: int) -> None:
        """Turn a chunk's accumulators into outputs in shared memory, 16 x 16 at a time."""
        corner, outputs = (batch, row, column), Fragment(8, self.fusion.output)
        for square in unrolled(self.registers // 8):
            self.stage_square(buffer, outputs, sums, square, state, corner)
        if self.registers % 8:  # An odd number of steps ends on half a square.
            self.stage_square(buffer, outputs[:4], sums, self.registers // 8, state, corner)

    @device_function
    def stage_square(
        self, buffer: Any, out: Any, sums: Any, square: int, state: Any, corner: Any
    ) -> None:
        """Fill `out` from one 16 x 16 square of a chunk, and store it as matrices of 8 x 8."""
        lane, (batch, row, column) = cuda.threadIdx.x % WARP_SIZE, corner
        (rows, columns), run = self.held, self.run
        top, left = square * rows(0, 8), square * columns(0, 8)
        runs, outs = sums.reshape(-1, run), out.reshape(-1, run)
        for i in unrolled(len(outs)):
            r, c = top + rows(lane, i * run), left + columns(0, i * run) + columns(lane, 0)
            self.fusion.apply(
                state, outs[i], runs[square * (8 // run) + i], batch, row + r, column + c
            )
            if arch.sm_version() < 90 or self.fusion.output.bytes != 2:
                arch.shared_store(buffer, self.place(r, c), outs[i])
        if arch.sm_version() >= 90 and self.fusion.output.bytes == 2:
            own_row = self.place(top + self.addressed[0](lane), left + self.addressed[1](lane))
            arch.stmatrix(buffer, own_row, out, self.transposed)

    @device_function
    def write(self, d: Any, buffer: Any, batch: int, row: int, column: int) -> None:
        """Copy a chunk to D, with neighbouring lanes on neighbouring columns."""
        cuda.syncwarp()  # Each lane reads what others have staged.
        vector, per_row = Fragment(self.width, self.fusion.output), self.shape[1] // self.width
        for i in unrolled(self.registers // self.width):
            index = i * WARP_SIZE + cuda.threadIdx.x % WARP_SIZE
            r, c = index // per_row, index % per_row * self.width
            arch.shared_load(vector, buffer, self.chunk(r, c))
            inside = (row + r < d.shape[1]) & (column + c < d.shape[2])
            arch.global_store(d, (batch, row + r, column + c), vector, inside)


@dataclass(frozen=True)
class TmaStore(StagedStore):
    """A `StagedStore` whose chunks are written by TMA, while the warp goes on to the next.

    D's rows must start on, and be a whole number of, 16 bytes: TMA clips no finer than that.

    Attributes:
        evict: How soon L2 should forget D, as for `tma_store`.
    """

    evict: str = "normal"

    def output(self, d: View, arguments: Any) -> Output:
        """Describe D, of shape (batch, M, N), to the kernel."""
        return Output(TensorMap(d, (1, *self.shape), self.swizzle), arguments)

    @device_function
    def acquire(self, output: Output) -> None:
        """Have the copy engine read D's tensor map afresh."""
        arch.tensor_map_acquire(output.d)

    @device_function
    def await_buffer(self, chunk: int) -> None:
        """Wait until TMA has read the last chunk in this one's buffer."""
        if chunk == 0:  # The last tile may have ended on any buffer.
            arch.tma_store_wait(0)
            cuda.syncwarp()
        elif chunk >= self.buffers:
            arch.tma_store_wait(self.buffers - 1)
            cuda.syncwarp()

    @device_function
    def write(self, d: Any, buffer: Any, batch: int, row: int, column: int) -> None:
        """Hand a chunk to TMA."""
        arch.async_proxy_fence()
        cuda.syncwarp()  # Lane 0 sends what all have staged.
        if arch.elect_one():
            arch.tma_store(d, (batch, row, column), buffer, 0, self.evict)
            arch.tma_store_commit()

    @device_function
    def finish(self) -> None:
        """Keep the block, and so its shared memory, until TMA has read the last chunk."""
        arch.tma_store_wait(0)


@dataclass(frozen=True)
class WarpgroupStore(TmaStore):
    """A `TmaStore` for a transposed product, in which a warpgroup's chunks go out as one.

    A warp holds only 16 columns of D, which make a row of 32 bytes. Four warps' chunks side by
    side make rows of 128 bytes, so TMA and L2 handle a quarter as many. All four warps
    must store the tile, since they wait for each other.
    """

    sharers = WARPGROUP_SIZE // WARP_SIZE

    @device_function
    def place(self, row: int, column: int) -> int:
        """Where in the warpgroup's buffer a warp puts an element of its chunk."""
        return self.chunk(row, column + cuda.threadIdx.x // WARP_SIZE % self.sharers * CHUNK_ROWS)

    @device_function
    def await_buffer(self, chunk: int) -> None:
        """Wait until TMA has read the last chunk in this one's buffer."""
        if chunk == 0:  # The last tile may have ended on any buffer.
            arch.tma_store_wait(0)
            self.sync_warpgroup()  # Only the warp that sent a chunk knows when it has been read.
        elif chunk >= self.buffers:
            arch.tma_store_wait(self.buffers - 1)
            self.sync_warpgroup()  # Likewise.

    @device_function
    def write(self, d: Any, buffer: Any, batch: int, row: int, column: int) -> None:
        """Hand the four chunks to TMA, from the first warp."""
        arch.async_proxy_fence()
        self.sync_warpgroup()  # One lane sends what all four warps have staged.
        if (
            arch.warp_uniform(cuda.threadIdx.x // WARP_SIZE) % self.sharers == 0
            and arch.elect_one()
        ):
            arch.tma_store(d, (batch, row, column), buffer, 0, self.evict)
            arch.tma_store_commit()

    @device_function
    def sync_warpgroup(self) -> None:
        """Wait for the other three warps, on a barrier that is this warpgroup's own."""
        arch.named_barrier_sync(1 + cuda.threadIdx.x // WARPGROUP_SIZE, WARPGROUP_SIZE)
