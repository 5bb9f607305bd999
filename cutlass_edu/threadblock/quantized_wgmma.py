"""Hopper's mainloop for low-bit weights: TMA brings codes, and consumers unpack them for wgmma."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int32

from cutlass_edu import arch
from cutlass_edu.arch import TensorMap
from cutlass_edu.arch.memory import allow_unwritten_operands
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Accumulators, Fragment, Part, device_function, rolled, unrolled
from cutlass_edu.thread.packing import BLOCK_K, BLOCK_N, LINE_BYTES, STEPS, Packing
from cutlass_edu.thread.unpacking import Unpacker
from cutlass_edu.threadblock.pipeline import Pipeline, PipelineState
from cutlass_edu.threadblock.storage import SWIZZLE_ALIGNMENT
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.threadblock.work import Work
from cutlass_edu.warp.shared_operand import TILE_K_BYTES, SharedOperand
from cutlass_edu.warp.transposed_tile import TransposedTile

_STEPS_IN_BOX = STEPS // 2  # A swizzled box of A is 64 deep, so a K tile has two.


class Operands(NamedTuple):
    """The mainloop's run-time argument.

    Attributes:
        a: A's tensor map.
        b: The tensor map of each B.
        blocks: Each B again, as a row of bytes for each strip.
        absent_rows: How many rows a tile has beyond M, if it is higher than all of A.
    """

    a: Any
    b: Any
    blocks: Any
    absent_rows: Any


@dataclass(frozen=True)
class BlockCopy(Part):
    """Fetches a K tile of some neighbouring blocks with one TMA box: codes, scales and all.

    Attributes:
        packing: The blocks' format.
        count: How many blocks lie side by side in a box.
        evict: How soon L2 should forget them, as for `tma_load`.
    """

    packing: Packing
    count: int
    evict: str = "normal"

    @cached_property
    def lines(self) -> int:
        """The lines in a block."""
        return self.packing.block_bytes // LINE_BYTES

    @cached_property
    def nbytes(self) -> int:
        """The size of a box."""
        return self.count * self.packing.block_bytes

    def bind(self, b: View) -> TensorMap:
        """Describe the blocks of an operand as (strip, line, byte)."""
        blocks = self.packing.as_blocks(b)
        shape = blocks.shape[0], blocks.shape[1] // LINE_BYTES, LINE_BYTES
        lines = blocks.restride(shape, (blocks.strides[0], LINE_BYTES, 1))
        return TensorMap(lines, (self.count, self.lines, LINE_BYTES), swizzle=0)

    @device_function
    def start(
        self, pipeline: Pipeline, stage: int, offset: int, blocks: Any, column: int, k_tile: int
    ) -> None:
        """Start copying the blocks from `column` on, to `offset` in a stage."""
        (stages, full, _), corner = pipeline.ring(), (column // BLOCK_N, k_tile * self.lines, 0)
        arch.tma_load(stages, (stage, offset), blocks, corner, full, stage, self.evict)


@dataclass(frozen=True)
class QuantizedWgmmaMainloop(Part):
    """A `ProducerConsumerMainloop` whose B is a quantized matrix.

    Consumers have two sets of registers for weights. They unpack a *batch* of steps into one set
    while the tensor cores read the other.

    Attributes:
        unpacker: Turns codes into weights.
        warps: The tile, and who holds which part of it.
        stages: The depth of the pipeline.
        batch: The steps of 16 along K in a batch: 1, 2 or 4.
        products: How many Bs there are. With two, each has one of the tile's two strips.
        evict: How soon L2 should forget the weights, as for `tma_load`.
        offset: Where in shared memory its pipeline starts.
    """

    unpacker: Unpacker
    warps: TransposedTile
    stages: int
    batch: int = 4
    products: int = 1
    evict: str = "normal"
    offset: int = 0

    shared_alignment = SWIZZLE_ALIGNMENT

    @cached_property
    def tile(self) -> tuple[int, int, int]:
        """The block's tile of D, and the depth of a K tile: (m, n, k)."""
        return self.warps.m, self.accumulators.n // self.products, BLOCK_K

    @cached_property
    def accumulators(self) -> Accumulators:
        """Which thread holds which accumulator."""
        return self.warps.accumulators

    @cached_property
    def a_box(self) -> SharedOperand:
        """Half of A's tile, which wgmma takes as its second operand."""
        return SharedOperand(self.unpacker.element, self.warps.m)

    @cached_property
    def a_copies(self) -> tuple[TmaCopy, TmaCopy]:
        """The copies of the two halves."""
        return TmaCopy(self.a_box), TmaCopy(self.a_box, self.a_box.nbytes)

    @cached_property
    def b_copy(self) -> BlockCopy:
        """The copy of one strip: a block for each warpgroup."""
        return BlockCopy(self.unpacker.packing, self.warps.warpgroups, self.evict)

    @cached_property
    def padding(self) -> int:
        """The bytes at the end of a stage that keep the next one's boxes aligned."""
        return -self.warps.strips * self.b_copy.nbytes % SWIZZLE_ALIGNMENT

    @cached_property
    def pipeline(self) -> Pipeline:
        """Each stage holds A's two boxes, and then the strips of B."""
        used = 2 * self.a_box.nbytes + self.warps.strips * self.b_copy.nbytes
        readers = self.warps.threads // WARP_SIZE
        return Pipeline(self.stages, used + self.padding, readers, offset=self.offset)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that its pipeline takes."""
        return self.pipeline.shared_bytes

    def operands(self, a: View, b: Any, block_scales: None = None) -> Operands:
        """Describe A, of shape (batch, M, K), and one quantized B or a pair, to the kernel."""
        bs = b if self.products > 1 else (b,)
        # TMA takes longer to fill a row with zeros than to fetch one, so a box ends at M. The rows
        # beyond keep what shared memory held, and make only rows of D that are never stored.
        rows = min(a.shape[1], self.warps.m)
        return Operands(
            self.a_copies[0].tensor_map(a, rows),
            tuple(map(self.b_copy.bind, bs)),
            tuple(self.unpacker.packing.as_blocks(each).specialized() for each in bs),
            np.int32(self.warps.m - rows),
        )

    @device_function
    def prefetch(self, operands: Operands) -> None:
        """Fetch the tensor maps, which are kernel arguments, ahead of their first use."""
        self.a_copies[0].prefetch(operands.a)
        arch.tensor_map_prefetch(operands.b[0])

    @device_function
    def prefetch_weights(self, operands: Operands, work: Work) -> None:
        """Have L2 fetch the first K tile of `work`. A thread does this for each 64 columns.

        More would take bandwidth from the kernel before, which is still running.
        """
        size, strip = self.unpacker.packing.block_bytes, work.column // BLOCK_N + cuda.threadIdx.x
        if cuda.threadIdx.x < self.tile[1] // BLOCK_N and strip < len(operands.blocks[0]):
            for product in unrolled(self.products):
                arch.l2_prefetch(operands.blocks[product], (strip, work.first_k * size), size)

    @device_function
    def acquire(self, operands: Operands) -> None:
        """Make TMA read afresh the tensor maps, which lie in a table in global memory."""
        self.a_copies[0].acquire(operands.a)
        for product in unrolled(self.products):
            arch.tensor_map_acquire(operands.b[product])

    @device_function
    def produce(self, position: PipelineState, operands: Operands, work: Work) -> PipelineState:
        """Fetch each K tile as soon as there is a stage for it. One thread does this."""
        pipeline, (first, second) = self.pipeline, self.a_copies
        unfilled_bytes = int32(self.padding + 2 * operands.absent_rows * TILE_K_BYTES)
        allow_unwritten_operands()
        for k_tile in rolled(work.first_k, int32(work.first_k + work.k_count)):
            stage, k = position.stage, k_tile * BLOCK_K
            pipeline.acquire(position, unfilled_bytes)
            for strip in unrolled(self.warps.strips):
                offset, blocks = self.strip_offset(strip), operands.b[strip % self.products]
                column = work.column + strip // self.products * self.warps.warpgroups * BLOCK_N
                self.b_copy.start(pipeline, stage, offset, blocks, column, k_tile)
            first.start(pipeline, stage, operands.a, work.batch, work.row, k)
            second.start(pipeline, stage, operands.a, work.batch, work.row, k + BLOCK_K // 2)
            position = pipeline.next(position)
        return position

    @device_function
    def consume(
        self, acc: Any, position: PipelineState, operands: Operands, work: Work, warpgroup: int
    ) -> PipelineState:
        """Start every product of `work`, and give the last stage's position for `drain`."""
        unpacker, packing, strips = self.unpacker, self.unpacker.packing, self.warps.strips
        codes = Fragment((strips, packing.words), np.uint32)
        scales = Fragment((strips, packing.groups, 2), packing.scale)
        zeros = Fragment((strips, packing.groups, 2), np.uint8)
        factors = Fragment((strips, 2, 2), np.uint32)
        weights = Fragment((2, self.batch, strips, 4), np.uint32)  # (set, step, strip, register)
        acc.fill(0)
        arch.wgmma_fence(acc)

        stages, previous = self.pipeline.ring().stages, position
        for k_tile in rolled(0, work.k_count):
            a_tile = self.a_box.descriptor(self.pipeline.wait(position))
            for s in unrolled(strips):
                start = self.strip_offset(s) + warpgroup * packing.block_bytes
                unpacker.load(codes[s], scales[s], zeros[s], stages, position.stage, start)
            # Every lane has its codes before lane 0 releases the stage. In the branch beside the
            # release, this barrier would make ptxas wait for each wgmma.
            cuda.syncwarp()
            for batch in unrolled(STEPS // self.batch):
                own, first_step = weights[batch % 2], batch * self.batch
                for i in unrolled(self.batch):
                    for s in unrolled(strips):
                        step = first_step + i
                        unpacker.unpack(own[i, s], factors[s], codes[s], scales[s], zeros[s], step)
                self.multiply(acc, own, a_tile, first_step)
                arch.wgmma_wait(1)  # The batch before is done, so its set may be written again.
                if batch == 0 and k_tile > 0:
                    self.pipeline.release(previous)
            previous, position = position, self.pipeline.next(position)
        return previous

    @device_function
    def strip_offset(self, strip: int) -> int:
        """Where in a stage a strip's blocks start."""
        return 2 * self.a_box.nbytes + strip * self.b_copy.nbytes

    @device_function
    def multiply(self, acc: Any, weights: Any, a_tile: Any, first_step: int) -> None:
        """Start the instructions of one batch, as one group for `wgmma_wait`."""
        element, strips = self.unpacker.element, acc.reshape(self.warps.strips, -1)
        arch.wgmma_fence(None, weights)
        for i in unrolled(self.batch):
            box, step = divmod(first_step + i, _STEPS_IN_BOX)
            rows = self.a_box.advance(a_tile + box * (self.a_box.nbytes // 16), 0, step)
            for s in unrolled(self.warps.strips):
                arch.wgmma_rs(strips[s], weights[i, s], rows, True, element, element)
        arch.wgmma_commit()

    @device_function
    def drain(self, acc: Any, last: PipelineState) -> None:
        """Wait for the last product, after which `acc` may be read."""
        arch.wgmma_wait(0, acc)
        self.pipeline.release(last)
        self.warps.transpose(acc)
