"""Attention's mainloop: a tile of queries stays in shared memory while keys and values pass by.

The softmax runs on the ordinary cores, and takes from half to all of the time of the two products.
Two overlaps, both from FlashAttention-3, keep the tensor cores busy meanwhile: one between
warpgroups (`PingPong`), and one within each (`AttentionMainloop.overlaps`). A third hides the
store: each work tile's first product is started by the work tile before.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import int32

from cutlass_edu import arch
from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.dtypes import F32
from cutlass_edu.hardware import WARPGROUP_SIZE
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime.arrays import View
from cutlass_edu.thread import Fragment, Part, device_function, rolled
from cutlass_edu.threadblock.head_copy import HeadCopy
from cutlass_edu.threadblock.pipeline import PipelineState
from cutlass_edu.warp.attention import AttentionFragments, AttentionMma
from cutlass_edu.warp.softmax import OnlineSoftmax, RowState


class QueryTile(NamedTuple):
    """A work tile: some queries of one head, and the keys that they see.

    Attributes:
        batch: Which sequence.
        head: Which of its query heads.
        key_head: The head of K and V that goes with it.
        row: The tile's first query.
        key_tiles: How many tiles of keys to visit, from the first: at least one.
    """

    batch: int
    head: int
    key_head: int
    row: int
    key_tiles: int


class AttentionOperands(NamedTuple):
    """The three tensor maps, the number of keys, and the scale times log2(e)."""

    q: Any
    k: Any
    v: Any
    keys: Any
    scale: Any


class Positions(NamedTuple):
    """Where one side is in Q's pipeline, and in those of K and V, which move in step."""

    q: PipelineState
    kv: PipelineState


@dataclass(frozen=True)
class PingPong(Part):
    """Makes warpgroups take turns to start their products, so that their softmaxes take turns too.

    Left alone they start together, share the tensor cores, finish together, and then all leave
    them idle. Warpgroup w waits at named barrier ``1 + w``, where the one before it arrives.

    Attributes:
        warpgroups: How many take turns. With 1 there are no turns, and no barriers.
    """

    warpgroups: int

    @device_function
    def start(self, warpgroup: int) -> None:
        """Give the first turn to warpgroup 0."""
        if warpgroup == self.warpgroups - 1:
            self.pass_turn(warpgroup)

    @device_function
    def await_turn(self, warpgroup: int) -> None:
        """Wait until the warpgroup before this one has started its products."""
        if self.warpgroups > 1:
            arch.named_barrier_sync(1 + warpgroup, 2 * WARPGROUP_SIZE)

    @device_function
    def pass_turn(self, warpgroup: int) -> None:
        """Let the next warpgroup start its products."""
        if self.warpgroups > 1:
            following = 0 if warpgroup == self.warpgroups - 1 else warpgroup + 1
            arch.named_barrier_arrive(1 + following, 2 * WARPGROUP_SIZE)

    @device_function
    def finish(self, warpgroup: int) -> None:
        """Take the turn that was passed last, so that the block leaves no barrier half reached."""
        if warpgroup == 0:
            self.await_turn(warpgroup)


@dataclass(frozen=True)
class AttentionMainloop(Part):
    """The two halves of the loop over keys. K and V have a pipeline each, as K is freed sooner.

    Attributes:
        mma: The two products.
        softmax: What lies between them.
        q, k, v: How each is fetched. K and V have equally many stages.
        turns: The overlap between warpgroups.
        overlaps: Whether one tile's softmax starts during the tile before's ``P @ V``. That keeps
            both tiles in registers, the earlier one in 16 bits.
        causal: Whether query i sees only keys 0 to i.
    """

    mma: AttentionMma
    softmax: OnlineSoftmax
    q: HeadCopy
    k: HeadCopy
    v: HeadCopy
    turns: PingPong
    overlaps: bool = True
    causal: bool = False

    @cached_property
    def to_weights(self) -> Converter:
        """Rounds weights to the type that the tensor cores take."""
        return Converter(F32, self.mma.element)

    def operands(self, q: View, k: View, v: View, scale: Any) -> AttentionOperands:
        """Describe arrays of shape (batch, heads, length, depth), and a float32, to the kernel."""
        maps = self.q.bind(q), self.k.bind(k), self.v.bind(v)
        return AttentionOperands(*maps, np.int32(k.shape[2]), scale)

    @device_function
    def set_up(self, operands: AttentionOperands) -> None:
        """Initialise the barriers and fetch the tensor maps, from one thread."""
        self.q.pipeline.set_up()
        self.k.pipeline.set_up()
        self.v.pipeline.set_up()
        arch.tensor_map_prefetch(operands.q)
        arch.tensor_map_prefetch(operands.k)
        arch.tensor_map_prefetch(operands.v)

    @device_function
    def start(self) -> Positions:
        """The first positions."""
        return Positions(self.q.pipeline.start(), self.k.pipeline.start())

    @device_function
    def produce(self, at: Positions, operands: AttentionOperands, work: QueryTile) -> Positions:
        """Fetch a work tile's operands in the order of their use: K is one tile ahead of V."""
        batch, head, keys = work.batch, work.key_head, self.mma.keys
        k_at = self.k.load(at.kv, operands.k, batch, head, 0)  # Its stage is free before Q's is.
        q_at, v_at = self.q.load(at.q, operands.q, batch, work.head, work.row), at.kv
        for tile in rolled(0, work.key_tiles):
            if tile + 1 < work.key_tiles:
                k_at = self.k.load(k_at, operands.k, batch, head, (tile + 1) * keys)
            v_at = self.v.load(v_at, operands.v, batch, head, tile * keys)
        return Positions(q_at, v_at)

    @device_function
    def start_work(self, frags: AttentionFragments, at: Positions, warpgroup: int) -> None:
        """Start a work tile's first ``Q @ K.T``."""
        q_smem = self.q.pipeline.wait(at.q)
        if self.mma.holds_queries:
            self.mma.load_queries(frags.queries, self.q.pipeline.ring().stages, at.q.stage)
        self.mma.start_scores(frags, q_smem, self.k.pipeline.wait(at.kv), warpgroup)

    @device_function
    def consume(
        self,
        frags: AttentionFragments,
        at: Positions,
        operands: AttentionOperands,
        work: QueryTile,
        warpgroup: int,
        is_last: bool,
    ) -> Positions:
        """Given a work tile's first scores, leave its result in `frags`, and start on the next."""
        mma, softmax, rows = self.mma, self.softmax, self.mma.scores.rows_per_thread
        scores, acc, weights = frags.scores, frags.outputs, Fragment(mma.scores.count, mma.element)
        state = RowState(Fragment(rows, F32), Fragment(rows, F32), Fragment(rows, F32))
        softmax.start(state)

        q_smem, position = arch.shared_address(self.q.pipeline.ring().stages, at.q.stage), at.kv
        if mma.holds_queries:
            self.q.pipeline.release(at.q)
        self.k.pipeline.release(position)
        self._weigh(state, scores, operands, work, int32(0), warpgroup)
        self.to_weights.fragment(weights, scores)
        acc.fill(0)

        # Each step starts Q @ K.T for one tile, and P @ V for the tile before.
        for tile in rolled(1, work.key_tiles):
            previous, position = position, self.k.pipeline.next(position)
            k_smem = self.k.pipeline.wait(position)
            self.turns.await_turn(warpgroup)
            if self.overlaps:
                mma.start_scores(frags, q_smem, k_smem, warpgroup)
                mma.start_outputs(acc, weights, self.v.pipeline.wait(previous))
            else:
                mma.start_outputs(acc, weights, self.v.pipeline.wait(previous))
                self._await_outputs(acc, previous)
                mma.start_scores(frags, q_smem, k_smem, warpgroup)
            self.turns.pass_turn(warpgroup)

            arch.wgmma_wait(1 if self.overlaps else 0, scores)
            self.k.pipeline.release(position)
            moved = self._weigh(state, scores, operands, work, int32(tile * mma.keys), warpgroup)
            # ptxas moves this wait above most of the exponentials, and then hides the conversions
            # among them. That is faster than pinning the whole softmax above the wait.
            if self.overlaps:
                self._await_outputs(acc, previous)
            self.to_weights.fragment(weights, scores)
            if moved:
                softmax.correct(state, acc)

        if not mma.holds_queries:
            self.q.pipeline.release(at.q)
        # The last P @ V shares a turn with the next work tile's first Q @ K.T. With no next one, it
        # repeats its own last, whose stages nobody refills: ptxas serialises a wgmma under an `if`.
        following = Positions(self.q.pipeline.next(at.q), self.k.pipeline.next(position))
        self.turns.await_turn(warpgroup)
        mma.start_outputs(acc, weights, self.v.pipeline.wait(position))
        if not self.overlaps:
            self._await_outputs(acc, position)
        self.start_work(frags, Positions(at.q, position) if is_last else following, warpgroup)
        self.turns.pass_turn(warpgroup)
        if self.overlaps:
            arch.wgmma_wait(1, acc)
            self.v.pipeline.release(position)
        softmax.finish(state, acc)
        return following

    @device_function
    def _await_outputs(self, acc: Any, position: PipelineState) -> None:
        """Wait for ``P @ V``, which frees V's stage, the weights and the accumulators."""
        arch.wgmma_wait(0, acc)
        self.v.pipeline.release(position)

    @device_function
    def _weigh(
        self,
        state: RowState,
        scores: Any,
        operands: AttentionOperands,
        work: QueryTile,
        first_key: int,
        warpgroup: int,
    ) -> bool:
        """Mask a tile if it lies on an edge, and give it to `OnlineSoftmax.update`."""
        scale = self.softmax.prepare(scores, operands.scale)
        columns, diagonal = int32(operands.keys - first_key), int32(work.row - first_key)
        if self.causal:
            seen_by_all = min(columns, int32(diagonal + warpgroup * WGMMA_M + 1))
            if seen_by_all < self.mma.keys:
                self.softmax.mask(scores, columns, diagonal)
        elif columns < self.mma.keys:
            self.softmax.mask(scores, columns, None)
        return self.softmax.update(state, scores, scale)
