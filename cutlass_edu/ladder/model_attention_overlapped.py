"""Attention's loop again, with each softmax hidden behind products on the tensor cores."""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from cutlass_edu import arch
from cutlass_edu.dtypes import F16, F32
from cutlass_edu.ladder.model_attention import (
    ROW_BYTES,
    Rows,
    Tiling,
    scale_rows,
    start_outputs,
    start_scores,
)
from cutlass_edu.ladder.rung08_wgmma import TO_F16
from cutlass_edu.thread import Fragment, device_function, rolled


@dataclass(frozen=True)
class OverlappedTiling(Tiling):
    """Also says whether the two warpgroups take turns to start their products."""

    pingpong: bool = True

    def __post_init__(self) -> None:
        if self.stages < 3:
            raise ValueError(f"{self} needs 3 stages: for the last V, this K and the next K")


@device_function
def await_turn(is_first: bool) -> None:
    """Wait until the other warpgroup has passed the turn. Warpgroup 0 has the very first."""
    warpgroup = cuda.threadIdx.x // 128
    if not (is_first and warpgroup == 0):
        arch.named_barrier_sync(1 + warpgroup, 256)


@device_function
def pass_turn(is_last: bool) -> None:
    """Let the other warpgroup go on, without waiting. Nobody awaits warpgroup 1's last pass."""
    warpgroup = cuda.threadIdx.x // 128
    if not (is_last and warpgroup == 1):
        arch.named_barrier_arrive(2 - warpgroup, 256)


@device_function
def attend_overlapped(
    tiling: OverlappedTiling, softmax: Any, acc: Any, rows: Rows, q_smem: int, keys: int
) -> None:
    """As `attend`, but each tile's softmax runs during the tile before's ``P @ V``."""
    pipeline, position, bn = tiling.pipeline, tiling.pipeline.start(), tiling.bn
    scores, weights = Fragment(bn // 2, F32), Fragment(bn // 2, F16)
    tiles = (keys + bn - 1) // bn

    k_smem = pipeline.wait(position)
    start_scores(scores, q_smem, k_smem)
    arch.wgmma_wait(0, scores)  # the first tile has nothing to overlap with
    softmax(scores, rows, keys)
    TO_F16.fragment(weights, scores)

    for tile in rolled(1, tiles):
        previous, position, v_smem = position, pipeline.next(position), k_smem + bn * ROW_BYTES
        k_smem = pipeline.wait(position)
        if tiling.pingpong:
            await_turn(tile == 1)
        start_scores(scores, q_smem, k_smem)
        start_outputs(acc, weights, v_smem)  # of the tile before
        if tiling.pingpong:
            pass_turn(tile == tiles - 1)
        arch.wgmma_wait(1, scores)  # the scores are done, and P @ V is still running
        softmax(scores, rows, keys - tile * bn)
        arch.compute_here(scores)  # NVVM may not move the softmax below this line,
        if tile + 1 < tiles:  # nor ptxas below this branch
            pipeline.wait(pipeline.next(position))
        arch.wgmma_wait(0, acc)  # now acc, the weights and the previous stage are free
        pipeline.release(previous)
        scale_rows(acc, rows.corrections)
        TO_F16.fragment(weights, scores)

    start_outputs(acc, weights, k_smem + bn * ROW_BYTES)
    arch.wgmma_wait(0, acc)  # the last tile's product is done, so acc may be read
