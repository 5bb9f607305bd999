"""The choices that shape an attention kernel, and putting one together from them."""

import functools
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from cutlass_edu.dtypes import F32, ElementType, element_type
from cutlass_edu.epilogue import TmaStore, plain
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.kernel.attention import fused_attention
from cutlass_edu.kernel.attention_scheduler import AttentionScheduler
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.kernel.warp_specialized import Roles
from cutlass_edu.runtime.arrays import View, kernel_dtype
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.threadblock import Pipeline, SharedStorage
from cutlass_edu.threadblock.attention import AttentionMainloop, PingPong
from cutlass_edu.threadblock.head_copy import HeadCopy
from cutlass_edu.warp.attention import BOX_DEPTH, KEYS_PER_WGMMA, AttentionMma
from cutlass_edu.warp.softmax import OnlineSoftmax

_SPARE_REGISTERS = 24
"""What a consumer needs beside its tiles: addresses, counters and the state of the softmax."""


@dataclass(frozen=True)
class AttentionConfig:
    """One attention kernel. `attention` chooses one unless it is given one.

    Attributes:
        tile: The queries that a block works on, and the keys that it takes at a time. The queries
            are 64, 128 or 192: 64 for each consumer warpgroup. The keys are a multiple of 16 up
            to 256. The tile must fit in the registers and in shared memory.
        stages: The depth of K's pipeline, and of V's.
        query_stages: The depth of Q's. With 2, the next work tile's queries arrive in time for
            its first product, which starts early. With 1, that takes `hold_queries`.
        cluster: 1, or 2 for pairs of blocks that share each load of K and V.
        pingpong: Whether the warpgroups take turns at the tensor cores, so that one's softmax
            runs during another's products.
        overlap: Whether each warpgroup's softmax also starts during its own ``P @ V``.
        l2_share: For a causal mask: the share of L2 that the keys and values of the heads in
            progress may take. More balances the blocks better, and less reads less memory.
        hold_queries: Whether Q stays in registers. That saves reading it from shared memory for
            every tile of keys, and frees its stage for the next work tile at once.

    Example:
        >>> AttentionConfig((128, 128), pingpong=False).overlap
        True
    """

    tile: tuple[int, int]
    stages: int = 2
    query_stages: int = 1
    cluster: int = 1
    pingpong: bool = True
    overlap: bool = True
    l2_share: float = 0.5
    hold_queries: bool = False

    def __post_init__(self) -> None:
        tile = tuple(self.tile) if isinstance(self.tile, list | tuple) else ()
        if len(tile) != 2 or not all(isinstance(extent, Integral) for extent in tile):
            raise TypeError(f"tile must be two integers, (queries, keys), not {self.tile!r}")
        object.__setattr__(self, "tile", (int(tile[0]), int(tile[1])))
        if tile[0] not in (64, 128, 192) or tile[1] not in range(16, 257, KEYS_PER_WGMMA):
            raise ValueError(
                "tile must have 64, 128 or 192 queries, and a multiple of 16 keys up to 256, "
                f"not {self.tile}"
            )
        for name, most in ("stages", 8), ("query_stages", 2), ("cluster", 2):
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                raise ValueError(f"{name} must be an integer from 1 to {most}, not {value!r}")
        if not 0 <= self.l2_share <= 1:
            raise ValueError(f"l2_share must be from 0 to 1, not {self.l2_share!r}")


def choose_attention(queries: int, depth: int, causal: bool) -> AttentionConfig:
    """The kernel for so many queries a head.

    Each holds Q in registers or has two stages of it, because the next work tile's first product
    starts before this one is stored.
    """
    if queries <= 64:  # More warpgroups would have no rows.
        return AttentionConfig((64, 128), hold_queries=True)
    if depth == 64:  # The softmax takes as long as the products, so a third warpgroup helps.
        return AttentionConfig((192, 128), query_stages=2)
    # Under a causal mask, a pair's first block would visit keys that only its second sees.
    is_paired = not causal and ceil_div(queries, 128) % 2 == 0
    return AttentionConfig((128, 128), cluster=2 if is_paired else 1, hold_queries=True)


_RESIDENT: BoundedCache[int] = BoundedCache(256)


def attention_launch(
    config: AttentionConfig,
    arrays: tuple[View, View, View, View],
    scale: Any,
    backend: Backend,
    *,
    causal: bool,
    folds_scale: bool = True,
) -> Launch:
    """Put a kernel together.

    Args:
        config: Which kernel.
        arrays: Q, K, V and the result: (batch, heads, length, depth), with rows that start on
            multiples of 16 bytes. The result is dense, and none is empty.
        scale: The scores' scale times log2(e), as a float32 or a blank for one.
        backend: A Hopper GPU, real or simulated.
        causal: Whether query i sees only keys 0 to i.
        folds_scale: As for `OnlineSoftmax`. The scale must then be positive.
    """
    element = element_type(arrays[0].dtype)
    q, k, v, o = (array.view(kernel_dtype(array.dtype)) for array in arrays)
    choices = config, element, q.shape[3], causal, folds_scale, backend
    roles, scheduler, mainloop, epilogue = parts = _parts(*choices)
    matrices = o.merge_leading(2)
    assert matrices is not None
    operands = mainloop.operands(q, k, v, scale)
    output = epilogue.output(matrices, plain(F32, element)[1])

    def launch_for(workers: int) -> Launch:
        section_bytes = int(config.l2_share * backend.l2_bytes)
        schedule = scheduler.schedule(q.shape, k.shape, workers, section_bytes)
        return Launch(
            fused_attention, int(schedule.workers.value) * config.cluster, roles.threads,
            (*parts, schedule, operands, output), epilogue.shared_end, config.cluster,
            dependent=True,
        )  # fmt: skip

    # How many clusters fit depends on the compiled kernel, so the driver is asked once for each.
    workers = _RESIDENT.get(choices)
    workers = workers or _RESIDENT.put(choices, launch_for(1).resident_clusters(backend))
    if not workers:
        raise ValueError(f"the {backend} has no room for a cluster of {config.cluster} in {config}")
    return launch_for(workers)


@functools.lru_cache(maxsize=256)
def _parts(
    config: AttentionConfig,
    element: ElementType,
    depth: int,
    causal: bool,
    folds_scale: bool,
    backend: Backend,
) -> tuple[Roles, AttentionScheduler, AttentionMainloop, TmaStore]:
    queries, keys = config.tile
    mma = AttentionMma(element, queries, keys, depth, config.hold_queries)
    roles, warps = Roles(mma.warpgroups), mma.scores.threads // WARP_SIZE
    weights = mma.scores.count // 2 if config.overlap else 0  # Or they take the scores' place.
    held = depth // 4 if config.hold_queries else 0
    registers = held + mma.scores.count + weights + mma.outputs.count + _SPARE_REGISTERS
    if registers > roles.consumer_registers:
        raise ValueError(
            f"at depth {depth}, {config} needs about {registers} registers a thread, and its "
            f"warpgroups have {roles.consumer_registers}; use a smaller tile"
        )

    smem = SharedStorage(backend.shared_bytes_per_block)

    def copy(rows: int, stages: int, blocks: int) -> HeadCopy:
        pipeline = Pipeline(stages, rows * depth * element.bytes, warps, blocks)
        return HeadCopy(smem.place(pipeline), rows)

    mainloop = AttentionMainloop(
        mma,
        OnlineSoftmax(mma.scores, mma.outputs, folds_scale),
        q=copy(queries, config.query_stages, 1),
        k=copy(keys, config.stages, config.cluster),
        v=copy(keys, config.stages, config.cluster),
        turns=PingPong(mma.warpgroups if config.pingpong else 1),
        overlaps=config.overlap,
        causal=causal,
    )
    store = TmaStore(mma.outputs, plain(F32, element)[0], BOX_DEPTH, warps)
    if smem.room() >= store.shared_bytes * (chunks := depth // BOX_DEPTH):
        store = replace(store, buffers=chunks)  # No chunk then waits for the one before.
    scheduler = AttentionScheduler(queries, keys, causal, config.cluster)
    return roles, scheduler, mainloop, smem.place(store)
