"""The Hopper family: what it can multiply, and its parts for a configuration."""

from cutlass_edu.arch.warpgroup_mma import WGMMA_M
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, S8, TF32, U8, ElementType
from cutlass_edu.epilogue.staged import CHUNK_ROWS
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.fitting import promotes
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.warp_specialized import Roles
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.tensor_map import ALIGNMENT, MAX_STRIDE
from cutlass_edu.threadblock.promoting import SCALE_BLOCK, PromotingMainloop
from cutlass_edu.threadblock.warp_specialized import WarpSpecializedMainloop
from cutlass_edu.warp.shared_operand import TILE_K_BYTES, SharedOperand
from cutlass_edu.warp.warpgroup import WARP, WARPGROUP, WarpgroupMma

BARRIER_BYTES = 1024
"""The room for a block's barriers, which keeps what follows aligned for the widest swizzle."""

_OTHER_REGISTERS = 24  # The fewest that a consumer needs beside its sums.
_MOST_STAGES = 32


def supports(a_type: ElementType, b_type: ElementType, backend: Backend) -> bool:
    """Whether this GPU has a wgmma for these types."""
    return backend.sm == 90 and a_type in (F16, BF16, TF32, E4M3, E5M2, S8, U8)


def can_read(view: View, element: ElementType) -> bool:
    """Whether TMA can describe an operand of shape (batch, M or N, K), in an order wgmma takes."""
    is_readable = view.has_aligned_rows(ALIGNMENT) or is_mn_major(view, element)
    return is_readable and max(view.strides) < MAX_STRIDE


def is_mn_major(view: View, element: ElementType) -> bool:
    """Whether an operand is read along M or N, as only 16-bit ones can be."""
    along_mn = element.bytes == 2 and view.T.has_aligned_rows(ALIGNMENT)
    return along_mn and not view.has_aligned_rows(ALIGNMENT)


def consumers(config: GemmConfig) -> int:
    """How many warpgroups multiply: one for each strip of 64 rows, or for each two."""
    strips = max(config.tile[0] // WGMMA_M, 1)
    return 2 if config.pingpong or strips > 3 else strips


def roles(config: GemmConfig, loop: WarpSpecializedMainloop, is_grouped: bool) -> Roles:
    """Divide a block's warps between loading and multiplying."""
    return Roles(consumers(config), config.pingpong, loop.pipeline.shared_bytes, is_grouped)


def mainloop(config: GemmConfig, problem: Problem, backend: Backend) -> WarpSpecializedMainloop:
    """Build the mainloop, or say why this configuration cannot work."""
    m, n, k = config.tile
    a = SharedOperand(problem.a_type, m, is_mn_major(problem.a, problem.a_type))
    b = SharedOperand(problem.b_type, n, is_mn_major(problem.b, problem.b_type))
    if k != a.depth:
        raise ValueError(f"a hopper tile of {a.element} is {a.depth} deep (128 bytes), not {k}")
    if problem.block_scales and SCALE_BLOCK % n:
        raise ValueError(f"with block scales a tile's n must divide {SCALE_BLOCK}, unlike {n}")
    a_rows = m if a.mn_major else rows_to_fetch(config, problem.shape[1])
    mma = WarpgroupMma(a, b, 1 if config.pingpong else consumers(config))
    stages = config.stages or stages_that_fit(config, (a_rows + n) * TILE_K_BYTES, backend)
    if not 2 <= stages <= _MOST_STAGES:
        raise ValueError(f"a hopper pipeline has 2 to {_MOST_STAGES} stages, not {stages}")
    kind = PromotingMainloop if promotes(problem) else WarpSpecializedMainloop
    loop = kind(mma, stages, config.cluster, a_rows)
    needed, available = (
        loop.registers + _OTHER_REGISTERS,
        Roles(consumers(config)).consumer_registers,
    )
    if needed > available:
        raise ValueError(f"{config} needs {needed} registers a thread, and can have {available}")
    return loop


def rows_to_fetch(config: GemmConfig, rows: int) -> int:
    """How many rows a tile of a K-major A needs, if A has so many."""
    m, n, _ = config.tile
    if m > WGMMA_M or config.cluster[1] > 1:
        return m
    return next((few for few in (8, 16, 32) if rows <= few and few + n >= m), m)


def stages_that_fit(config: GemmConfig, stage_bytes: int, backend: Backend) -> int:
    """Fill shared memory with stages, but for the barriers and one chunk of output a warp."""
    staging = consumers(config) * WARPGROUP // WARP * CHUNK_ROWS * 128
    room = backend.shared_bytes_per_block - BARRIER_BYTES - staging
    return min(max(room // stage_bytes, 2), _MOST_STAGES)


def candidates(problem: Problem, backend: Backend) -> list[GemmConfig]:
    """The tiles worth trying, the best for large problems first."""
    k, pair = TILE_K_BYTES // problem.a_type.bytes, (2, 1)

    def config(
        m: int, n: int, cluster: tuple[int, int] = (1, 1), pingpong: bool = False
    ) -> GemmConfig:
        return GemmConfig("hopper", (m, n, k), cluster=cluster, pingpong=pingpong)

    large = [config(192, 128, (1, 2)), config(256, 128, (1, 2)), config(256, 128)]
    if not promotes(problem):  # Its partial sums need the registers.
        large = [
            config(128, 256, pair), config(128, 256), config(256, 128, (1, 2)),
            config(192, 192, pair), config(192, 192), config(128, 192, pair), config(128, 192),
            config(128, 208, pair, pingpong=True), config(128, 192, pair, pingpong=True),
            config(128, 192, pingpong=True),
        ]  # fmt: skip
    small = [config(128, 128), config(128, 64), *(config(64, n) for n in (128, 96, 64, 48, 32))]
    return [found for found in large + small if _suits(found.tile[1], problem)]


def _suits(n: int, problem: Problem) -> bool:
    if problem.block_scales:
        return SCALE_BLOCK % n == 0
    return n % 32 == 0 or not is_mn_major(problem.b, problem.b_type)  # Or TMA's boxes are slim.
