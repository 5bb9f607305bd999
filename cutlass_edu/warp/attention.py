"""Attention's two products, for warpgroups: ``Q @ K.T``, and ``P @ V`` with P in registers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numba import cuda

from cutlass_edu import arch
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.dtypes import ElementType
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.layout import Layout, Swizzle, composition
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.warp.shared_operand import ATOM_ROWS, TILE_K_BYTES, SharedOperand
from cutlass_edu.warp.tiled_mma import TiledMma
from cutlass_edu.warp.warpgroup import WarpgroupMma

BOX_DEPTH = 64
"""The 16-bit elements in a row of the widest swizzle."""

KEYS_PER_WGMMA = 16
"""The K of one 16-bit wgmma."""


class AttentionFragments(NamedTuple):
    """A thread's shares of Q, S and O. The first takes no registers unless Q is held there."""

    queries: Any
    scores: Any
    outputs: Any


@dataclass(frozen=True)
class AttentionMma(Part):
    """``S = Q @ K.T`` and ``O += P @ V``, for one tile of queries and one of keys.

    Q, K and V lie in shared memory alike: as ``depth // 64`` swizzled boxes, one after another,
    each with 128 bytes of every row. The first product sums along those rows, so it reads Q and K
    as K-major. The second sums down them, so it reads V as MN-major, and nothing is transposed.

    Attributes:
        element: The type of Q, K, V and P: f16 or bf16.
        queries: The rows of Q's tile. Each warpgroup has 64 of them.
        keys: The rows of K's tile and of V's: a multiple of 16.
        depth: The length of a row: a multiple of 64.
        holds_queries: Whether Q is copied to registers once, and not read from shared memory
            again for every tile of keys.
    """

    element: ElementType
    queries: int
    keys: int
    depth: int
    holds_queries: bool = False

    @cached_property
    def warpgroups(self) -> int:
        """How many warpgroups share the queries."""
        return self.queries // WGMMA_M

    @cached_property
    def box_mma(self) -> WarpgroupMma:
        """The product of one box of Q and one box of K."""
        q_box, k_box = (SharedOperand(self.element, rows) for rows in (self.queries, self.keys))
        return WarpgroupMma(q_box, k_box, self.warpgroups)

    @cached_property
    def scores(self) -> Accumulators:
        """Which thread holds which element of S, and so of P."""
        return self.box_mma.accumulators

    @cached_property
    def outputs(self) -> Accumulators:
        """Which thread holds which element of O. It has the same rows as it has of S."""
        atom = arch.Wgmma(self.depth, self.element, self.element)
        return TiledMma(atom, self.queries, self.depth, (self.warpgroups, 1)).accumulators

    @cached_property
    def query_place(self) -> Any:
        """Maps (row, column) of Q's tile to a byte of its stage."""
        columns = (BOX_DEPTH, self.depth // BOX_DEPTH), (self.element.bytes, self.box_mma.a.nbytes)
        boxes = Layout((self.queries, columns[0]), (TILE_K_BYTES, columns[1]))
        return composition(Swizzle(3, 4, 3), boxes)

    @device_function
    def load_queries(self, q_frags: Any, stages: Any, stage: int) -> None:
        """Copy this warp's 16 rows of Q from a stage to registers: an A for each 16 columns."""
        warp, lane = cuda.threadIdx.x // WARP_SIZE, cuda.threadIdx.x % WARP_SIZE
        for step in unrolled(len(q_frags)):
            place = self.query_place(16 * warp + lane % 16, 16 * step + lane // 16 * 8)
            arch.ldmatrix(q_frags[step], stages, (stage, place))
        cuda.syncwarp()  # Every lane has read its rows before one of them releases the stage.

    @device_function
    def start_scores(
        self, frags: AttentionFragments, q_smem: int, k_smem: int, warpgroup: int
    ) -> None:
        """Start ``S = Q @ K.T`` as one group, given each tile's `shared_address`."""
        mma, scores, element = self.box_mma, frags.scores, self.element
        q, k = mma.descriptors(q_smem, k_smem, warpgroup)
        q_frags = frags.queries.reshape(self.depth // BOX_DEPTH, -1, 8)
        arch.wgmma_fence()
        for box in unrolled(self.depth // BOX_DEPTH):  # A descriptor counts units of 16 bytes.
            q_box, k_box = q + box * mma.a.nbytes // 16, k + box * mma.b.nbytes // 16
            if self.holds_queries:
                for step in unrolled(len(q_frags[box])):
                    keys, adds = mma.b.advance(k_box, 0, step), box + step > 0
                    arch.wgmma_rs(scores, q_frags[box, step], keys, adds, element, element)
            else:
                mma.multiply_strip(scores, q_box, k_box, 0, box > 0)
        arch.wgmma_commit()

    @device_function
    def start_outputs(self, acc: Any, weights: Any, v_smem: int) -> None:
        """Start ``acc += P @ V`` as one group. Leave `weights`, which is P, alone until it ends."""
        atom_bytes = ATOM_ROWS * TILE_K_BYTES
        v = arch.matrix_descriptor(v_smem, self.keys * TILE_K_BYTES, atom_bytes, TILE_K_BYTES)
        # A thread's 8 accumulators for 16 keys are the very elements that it must give as A.
        p_frags = weights.reshape(self.keys // KEYS_PER_WGMMA, 8)
        arch.wgmma_fence(acc, weights)
        for step in unrolled(len(p_frags)):
            v_rows = v + step * KEYS_PER_WGMMA * TILE_K_BYTES // 16
            arch.wgmma_rs(acc, p_frags[step], v_rows, True, self.element, self.element, True)
        arch.wgmma_commit()
