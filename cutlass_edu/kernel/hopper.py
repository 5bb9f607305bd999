"""The Hopper family: TMA loads, wgmma multiplies, and each has warps of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

from cutlass_edu.arch.warpgroup_mma import WGMMA_K_BYTES, WGMMA_M
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, S8, TF32, U8, ElementType
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.epilogue.nodes import Load
from cutlass_edu.hardware import WARP_SIZE, WARPGROUP_SIZE
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.family import Description, Family
from cutlass_edu.kernel.fitting import interned, promotes
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.stores import by_warpgroups, choose_epilogue, least_staging_bytes
from cutlass_edu.kernel.warp_specialized import Roles, warp_specialized_gemm
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.runtime.tensor_map import ALIGNMENT, MAX_STRIDE
from cutlass_edu.threadblock import (
    BlockScaledMainloop,
    PromotingMainloop,
    SharedStorage,
    WarpSpecializedMainloop,
)
from cutlass_edu.threadblock.operands import SCALE_BLOCK
from cutlass_edu.threadblock.scale_loaders import tma_order
from cutlass_edu.threadblock.storage import SWIZZLE_ALIGNMENT
from cutlass_edu.threadblock.two_products import HalvedOperand
from cutlass_edu.warp.shared_operand import ATOM_ROWS, TILE_K_BYTES, SharedOperand
from cutlass_edu.warp.warpgroup import WarpgroupMma

_OTHER_REGISTERS = 24  # The fewest that a consumer needs beside its accumulators.
_TREE_REGISTERS = 64  # What it needs beside them to visit a tree that has several results.
_SHRINKING_TREE_REGISTERS = 48
_ENOUGH_STAGES, _MOST_STAGES = 4, 32
_WARPS_IN_WARPGROUP = WARPGROUP_SIZE // WARP_SIZE

# Factors on the time of the multiplications, fitted with the cost model's constants.
_SHARED_TILE = 1.01  # For warpgroups that multiply at once, and not in turn.
_PROMOTING = 1.1  # Fewer than three warpgroups cannot hide all their fp8 promotions.


class Hopper(Family):
    """One producer thread feeds a pipeline, and one to three warpgroups consume it."""

    name = "hopper"
    reason = "this GPU has wgmma for {}"
    rank = 30
    needs = "sm_90, and 8 to 32 bits"
    has_clusters = True
    schedule = "persistent"

    def supports(self, a_type: ElementType, b_type: ElementType, backend: Backend) -> bool:
        """Whether this GPU has a wgmma for these types."""
        return backend.sm == 90 and a_type in (F16, BF16, TF32, E4M3, E5M2, S8, U8)

    def can_read(self, view: View, element: ElementType) -> bool:
        """Whether TMA can describe an operand (batch, M or N, K), in an order that wgmma takes."""
        is_readable = view.has_aligned_rows(ALIGNMENT) or _is_mn_major(view, element)
        return is_readable and max(view.strides) < MAX_STRIDE

    def check(self, config: GemmConfig) -> None:
        """Refuse a choice of warps, or a chunk that does not divide the tile."""
        if config.warps:
            raise ValueError(f"the hopper family's warps follow from its tile, not {config.warps}")
        length = _wgmma_tile(config)[1]
        if config.chunk and (config.chunk % 8 or length % config.chunk or config.chunk > 256):
            raise ValueError(
                f"chunk must be a multiple of 8 up to 256 that divides {length}, not {config.chunk}"
            )

    def candidates(self, problem: Problem, backend: Backend) -> list[GemmConfig]:
        """The tiles worth trying, the best for large problems first."""
        configs = usual_tiles(8 * TILE_K_BYTES // problem.a_type.bits, promotes(problem))
        if problem.has_column_scales:
            configs = [config for config in configs if _holds_column_scales(config)]
        elif problem.block_scales:
            configs = [config for config in configs if SCALE_BLOCK % config.tile[1] == 0]
        if not problem.is_simple:
            configs = _tree_tiles(configs, problem)
        return [config for config in configs if not has_slim_boxes(config, problem)]

    def mainloop(
        self, config: GemmConfig, problem: Problem, backend: Backend
    ) -> WarpSpecializedMainloop:
        """Build the mainloop, or say why this configuration cannot work."""
        m, n, _ = config.tile
        if problem.block_scales and not problem.has_column_scales and SCALE_BLOCK % n:
            raise ValueError(f"with block scales a tile's n must divide {SCALE_BLOCK}, unlike {n}")
        if config.transposed and problem.second_b is not None:
            raise ValueError(f"two Bs must share wgmma's N, so {config} cannot be transposed")
        a = problem.a_type, _is_mn_major(problem.a, problem.a_type)
        b = problem.b_type, _is_mn_major(problem.b, problem.b_type)
        a_rows = m if a[1] else rows_to_fetch(config, problem.shape[1])
        kind, fields = _kind_of_mainloop(config, problem)
        room = _room_for_stages(config, problem.d.itemsize, backend.shared_bytes_per_block)
        return _mainloop(config, a, b, room, kind, a_rows, **fields)

    def for_two_products(self, mainloop: WarpSpecializedMainloop) -> WarpSpecializedMainloop:
        """Fill half of B's tile from each B, so that one wgmma multiplies by both."""
        b = mainloop.mma.b
        mma = replace(mainloop.mma, b=HalvedOperand(b.element, b.extent, b.mn_major))
        return interned(replace(mainloop, mma=mma))

    def kernel(
        self,
        config: GemmConfig,
        mainloop: WarpSpecializedMainloop,
        problems: Sequence[Problem],
        backend: Backend,
    ) -> tuple[Launch, Epilogue]:
        """Divide the block's warps between loading and multiplying, and its shared memory."""
        smem = SharedStorage(backend.shared_bytes_per_block)
        smem.place(mainloop)
        roles = smem.place(Roles(consumers(config), config.pingpong, is_grouped=len(problems) > 1))
        warps = consumers(config) * _WARPS_IN_WARPGROUP
        tile = mainloop.accumulators
        epilogue = choose_epilogue(tile, problems, warps, smem, backend, config.chunk)
        # Where slices meet in the kernel, each warp of a tile may be stored by another block.
        if config.schedule in ("data_parallel", "persistent"):
            epilogue = by_warpgroups(epilogue)
        launch = Launch(
            warp_specialized_gemm, 1, roles.threads, (roles,), smem.used,
            cluster=math.prod(config.cluster), dependent=True,
        )  # fmt: skip
        return launch, epilogue

    def multiply_cycles(self, config: GemmConfig, element: ElementType, promotes: bool) -> float:
        """The cycles that a block's wgmmas take for one K tile."""
        m, n = _wgmma_tile(config)
        factor = 1 if config.pingpong else _SHARED_TILE
        if promotes and consumers(config) < 3:
            factor *= _PROMOTING
        # For narrow tiles the limit is shared memory, which each wgmma reads its A and B from.
        return max(m * n / 32, m / WGMMA_M * (WGMMA_M + n)) * factor

    def describe(self, mainloop: WarpSpecializedMainloop, backend: Backend) -> Description:
        """Say how the mainloop is built."""
        mma = mainloop.mma
        instruction = WGMMA_M, mma.width, 8 * WGMMA_K_BYTES // mma.a.element.bits
        count = _WARPS_IN_WARPGROUP * mma.warpgroups
        warps = (1, count) if mma.transposed else (count, 1)
        return Description(mainloop.stages, warps, instruction, oldest=90, newest=90)


HOPPER = Hopper()


@cache
def usual_tiles(k: int, promotes: bool) -> list[GemmConfig]:
    """The tiles of depth `k` that `gemm` always considers, largest first."""

    def config(
        m: int, n: int, cluster: tuple[int, int] = (1, 1), pingpong: bool = False
    ) -> GemmConfig:
        return GemmConfig(Hopper.name, (m, n, k), cluster=cluster, pingpong=pingpong)

    pair = 2, 1
    large = [config(192, 128, (1, 2)), config(256, 128, (1, 2)), config(256, 128)]
    if not promotes:  # Promotion's partial accumulators need the registers.
        large = [
            config(128, 256, pair), config(128, 256), config(256, 128, (1, 2)),
            config(192, 192, pair), config(192, 192), config(128, 192, pair), config(128, 192),
            config(128, 208, pair, pingpong=True), config(128, 192, pair, pingpong=True),
            config(128, 192, pingpong=True),
        ]  # fmt: skip
    small = [config(128, 128), config(128, 64), *(config(64, n) for n in (128, 96, 64, 48, 32))]
    return large + small


def has_slim_boxes(config: GemmConfig, problem: Problem) -> bool:
    """Whether TMA would be slow, since an MN-major tile's rows would be under 64 bytes long."""
    m, n, _ = config.tile
    if m % 32 and _is_mn_major(problem.a, problem.a_type):
        return True
    return n % 32 > 0 and (problem.second_b is not None or _is_mn_major(problem.b, problem.b_type))


def _is_mn_major(view: View, element: ElementType) -> bool:
    """Whether an operand is read along M or N, as only 16-bit ones can be."""
    is_along_k = element.bits != 16 or view.has_aligned_rows(ALIGNMENT)
    return not is_along_k and view.T.has_aligned_rows(ALIGNMENT)


@lru_cache(maxsize=1024)  # Each new shape asks for one, and few differ.
def _mainloop(
    config: GemmConfig,
    a: tuple[ElementType, bool],
    b: tuple[ElementType, bool],
    room: int,
    kind: Callable[..., WarpSpecializedMainloop],
    a_rows: int,
    **fields: Any,
) -> WarpSpecializedMainloop:
    """`a` and `b` are each operand's type, and whether it is MN-major. Stages fill the `room`."""
    m, n, k = config.tile
    tiles = SharedOperand(a[0], m, a[1]), SharedOperand(b[0], n, b[1])
    if k != (depth := tiles[0].depth):
        raise ValueError(f"a hopper tile of {a[0]} is {depth} deep (128 bytes), not {k}")
    mma = WarpgroupMma(*tiles, 1 if config.pingpong else consumers(config), config.transposed)
    loop = interned(kind(mma, 2, config.cluster, a_rows, clipped=config.clipped, **fields))
    stages = config.stages or _stages_in(room, loop.stage_bytes, config)
    if not 2 <= stages <= _MOST_STAGES:
        raise ValueError(f"a hopper pipeline has 2 to {_MOST_STAGES} stages, not {stages}")
    loop = interned(replace(loop, stages=stages))
    needed, available = loop.registers + _OTHER_REGISTERS, _consumer_registers(config)
    if needed > available:
        raise ValueError(f"{config} needs {needed} registers a thread, and can have {available}")
    return loop


def _stages_in(room: int, stage_bytes: int, config: GemmConfig) -> int:
    """As many as fit. Three hide too little, so a fourth may take half of the epilogue's share."""
    warps = consumers(config) * _WARPS_IN_WARPGROUP
    spare = 0 if config.chunk else least_staging_bytes(warps) // 2
    stages = max(room // stage_bytes, min((room + spare) // stage_bytes, _ENOUGH_STAGES))
    return min(max(stages, 2), _MOST_STAGES)


def ring_and_staging(config: GemmConfig, shared_bytes: int) -> tuple[int, int]:
    """A plain kernel's stages, and the bytes that they leave each consumer for its epilogue.

    This builds no mainloop, so a cost model can ask it of hundreds of kernels.
    """
    (m, n, _), (down, across) = config.tile, config.cluster
    stage_bytes = (m + -m % (ATOM_ROWS * across) + n + -n % (ATOM_ROWS * down)) * TILE_K_BYTES
    stages = _stages_in(_room_for_stages(config, 2, shared_bytes), stage_bytes, config)
    return stages, (shared_bytes - SWIZZLE_ALIGNMENT - stages * stage_bytes) // consumers(config)


def _kind_of_mainloop(
    config: GemmConfig, problem: Problem
) -> tuple[Callable[..., WarpSpecializedMainloop], dict[str, Any]]:
    """The simplest that can apply any block scales as `config` asks, and its fields for them."""
    by_column = problem.has_column_scales
    if problem.block_scales is None or not (by_column or config.transposed or config.tma_scales):
        return PromotingMainloop if promotes(problem) else WarpSpecializedMainloop, {}
    (a_scales, b_scales), (m, n, _) = problem.block_scales, config.tile
    a_order = tma_order(a_scales, m) if config.tma_scales else None
    return BlockScaledMainloop, {
        # Along K, each row is a request of its own. `QuadScales` makes a quarter as many.
        "a_order": None if a_order == "k" and not config.transposed else a_order,
        "b_order": tma_order(b_scales.T, n if by_column else 1) if config.tma_scales else None,
        "b_span": 1 if by_column else SCALE_BLOCK,
    }


def _wgmma_tile(config: GemmConfig) -> tuple[int, int]:
    """The tile's extents along wgmma's own M and N."""
    m, n, _ = config.tile
    return (n, m) if config.transposed else (m, n)


def consumers(config: GemmConfig) -> int:
    """How many warpgroups multiply: one for each 64 rows, or for each 128."""
    atoms = max(_wgmma_tile(config)[0] // WGMMA_M, 1)
    return 2 if config.pingpong or atoms > 3 else atoms


def _consumer_registers(config: GemmConfig) -> int:
    return Roles(consumers(config)).consumer_registers


def _tree_tiles(usual: list[GemmConfig], problem: Problem) -> list[GemmConfig]:
    """The tiles for a tree that has two Bs or several results."""
    configs = list(usual)
    if problem.a_type.bits == 16:
        paired = partial(GemmConfig, Hopper.name, cluster=(2, 1))
        # Ping-pong hides a long epilogue, and these leave it the registers for several results.
        configs += [paired((128, n, 64), pingpong=True) for n in (160, 128)]
        if problem.second_b is not None:  # Many models' hidden units number a multiple of 112.
            configs.append(paired((128, 224, 64)))
    return [config for config in configs if _holds_results(config, problem)] or usual[-1:]


def _holds_results(config: GemmConfig, problem: Problem) -> bool:
    """Whether a consumer's registers can hold every output of a tile at once, without spilling."""
    m, n, _ = config.tile
    accumulators = m * n // (WARPGROUP_SIZE * (1 if config.pingpong else consumers(config)))
    outputs = accumulators // len(problem.bs) * problem.output_bytes // 4
    # Small outputs free registers as the visit goes on, unless loads or reductions take those.
    loads = any(isinstance(node, Load) for node in problem.fusion.root.nodes())
    shrinks = problem.fusion.is_elementwise and not loads and 2 * outputs <= accumulators
    others = _SHRINKING_TREE_REGISTERS if shrinks else _TREE_REGISTERS
    return max(accumulators, outputs) + others <= _consumer_registers(config)


def _holds_column_scales(config: GemmConfig) -> bool:
    """Whether a consumer has registers for its partial sums, and for its n / 4 columns' scales."""
    m, n, _ = config.tile
    strips = m // (WGMMA_M * consumers(config))
    accumulators, scales = (strips + 1) * n // 2, 2 * strips + n // 4
    return accumulators + scales + _OTHER_REGISTERS <= _consumer_registers(config)


def rows_to_fetch(config: GemmConfig, rows: int) -> int:
    """How many rows of a K-major A each stage needs, when M is `rows`.

    Each number is a kernel of its own. A clipped kernel needs no other, since it fetches only M.
    """
    m, n, _ = config.tile
    if m > WGMMA_M or config.cluster[1] > 1 or config.transposed or config.clipped:
        return m
    return next((few for few in (8, 16, 32) if rows <= few and few + n >= m), m)


@lru_cache(maxsize=1024)
def _room_for_stages(config: GemmConfig, output_bytes: int, shared_bytes: int) -> int:
    """The shared memory that is left once the barriers and the epilogue have their share."""
    smem = SharedStorage(shared_bytes)
    smem.reserve(SWIZZLE_ALIGNMENT)  # The barriers fit in the padding before the epilogue.
    warps = consumers(config) * _WARPS_IN_WARPGROUP
    smem.reserve(least_staging_bytes(warps, config.chunk, min(output_bytes, 2)))
    return smem.room()
