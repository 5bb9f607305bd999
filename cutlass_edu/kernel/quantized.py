"""The families for a quantized B, and the choice of their tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from cutlass_edu.dtypes import BF16, F16, ElementType
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.kernel.cluster_split import ClusterReduction, ClusterSplitK
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.kernel.family import FAMILIES, Description, Family
from cutlass_edu.kernel.fitting import interned
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.schedulers import Scheduler, TileOrder
from cutlass_edu.kernel.stores import choose_epilogue
from cutlass_edu.kernel.streaming import streaming_gemm
from cutlass_edu.kernel.warp_specialized import Roles, warp_specialized_gemm
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.runtime.tensor_map import ALIGNMENT, MAX_STRIDE
from cutlass_edu.thread.packing import BLOCK_K, STEP_K, Packing
from cutlass_edu.thread.unpacking import Unpacker
from cutlass_edu.threadblock import SharedStorage
from cutlass_edu.threadblock.quantized_mma_sync import QuantizedMmaSyncMainloop
from cutlass_edu.threadblock.quantized_wgmma import QuantizedWgmmaMainloop
from cutlass_edu.warp.transposed_tile import TransposedTile

# For each width of a tile: its warpgroups, and the strips of 64 columns that each has.
_WIDTHS = {64: (1, 1), 128: (2, 1), 192: (3, 1), 256: (2, 2)}
_MOST_STAGES = 16
_UNPACKING_ROWS = 16  # On an H100, a tile takes as long as if it had so many more rows.
_TILE_COST = 1  # Filling the pipeline, and the epilogue: a guess, in the time of one K tile.
_ADDING_COST = 6  # Likewise, for a second kernel that adds the slices of K.
_STREAMING_WARPGROUPS = 4  # The consumers that share a multiprocessor, in one block or several.
_STREAMING_WAIT = 0.7  # Their wait for a K tile, over the time that one takes to unpack it.
_CLUSTER_REACH = 0.85  # The share of the multiprocessors that clusters of 3 to 8 are sure to fill.


class QuantizedFamily(Family):
    """What the families share. A tile is (rows of A, columns of B, 128).

    Attributes:
        heights: The rows of the tiles that `gemm` chooses among. They are few, since each is a
            kernel to compile.
        slice_counts: The numbers of slices of K that it chooses among.
        split_schedule: The schedule for more than one slice.
    """

    heights: tuple[int, ...]
    slice_counts: Sequence[int] = range(1, 17)
    split_schedule = "split_k_parallel"

    def supports(self, a_type: ElementType, b_type: ElementType, backend: Backend) -> bool:
        """Whether A is of 16 bits and B is quantized."""
        return a_type in (F16, BF16) and isinstance(b_type, Packing)

    def can_read(self, view: View, element: ElementType) -> bool:
        """A must have aligned rows along K. A quantized matrix is always in the kernel's order."""
        is_readable = view.has_aligned_rows(ALIGNMENT) and max(view.strides) < MAX_STRIDE
        return is_readable or isinstance(element, Packing)

    def check(self, config: GemmConfig) -> None:
        """Refuse a tile that is not made of whole blocks."""
        super().check(config)
        m, n, k = config.tile
        if m % 8 or m > 256 or n not in _WIDTHS or k != BLOCK_K or config.warps:
            raise ValueError(
                f"a {self.name} tile has a multiple of 8 rows up to 256, {tuple(_WIDTHS)} columns "
                f"and a depth of {BLOCK_K}, and decides the warps; unlike {config}"
            )

    def candidates(self, problem: Problem, backend: Backend) -> list[GemmConfig]:
        """The lowest tile that covers M. Beside the highest, there is one of twice its size."""
        m = next((m for m in self.heights if problem.shape[1] <= m), self.heights[-1])
        tiles = [(m, 128)]
        if m == self.heights[-1] and problem.is_simple:
            tiles.insert(0, self.largest_tile(problem))
        return [_config(self.name, *tile, self.schedule, 1) for tile in tiles]

    def largest_tile(self, problem: Problem) -> tuple[int, int]:
        """The rows and the columns of the tile for a large product."""
        return self.heights[-1], 256

    def blocks_per_sm(self, config: GemmConfig) -> int:
        """How many of its blocks a multiprocessor runs at once."""
        return 1

    def useful_slices(self, config: GemmConfig, tiles: int, sm_count: int) -> list[int]:
        """The numbers of slices of K that are worth estimating, if D has so many tiles."""
        workers = sm_count * self.blocks_per_sm(config)
        most = 2 * workers // tiles if tiles < workers else 1
        return [x for x in self.slice_counts if x <= most]

    def cost(
        self, config: GemmConfig, blocks: int, slices: int, depth: int, sm_count: int
    ) -> float:
        """The busiest multiprocessor's time, in no unit, for blocks that take `depth` K tiles."""
        (m, n, _), waves = config.tile, ceil_div(blocks, sm_count * self.blocks_per_sm(config))
        k_tiles = waves * (depth + _TILE_COST) + _ADDING_COST * (slices > 1)
        return k_tiles * n * (m + _UNPACKING_ROWS)

    def describe(self, mainloop: Any, backend: Backend) -> Description:
        """Say how the mainloop is built."""
        warps = 1, mainloop.accumulators.threads // WARP_SIZE
        return Description(mainloop.stages, warps, (16, 8, STEP_K))


class QuantizedWgmma(QuantizedFamily):
    """A producer thread feeds codes to warpgroups, which unpack them as wgmma's A."""

    name = "quantized_wgmma"
    reason = "this GPU has wgmma, which takes unpacked weights from registers"
    needs = "sm_90, A in f16 or bf16, and a QuantizedMatrix"
    schedule = "persistent"
    heights: tuple[int, ...] = 16, 32, 64, 128

    def supports(self, a_type: ElementType, b_type: ElementType, backend: Backend) -> bool:
        """Whether the types are right, and the GPU is Hopper."""
        return backend.sm == 90 and super().supports(a_type, b_type, backend)

    def mainloop(
        self, config: GemmConfig, problem: Problem, backend: Backend
    ) -> QuantizedWgmmaMainloop:
        """Build the mainloop, or say why this configuration cannot work."""
        assert isinstance(problem.b_type, Packing)
        (m, n, _), products = config.tile, len(problem.bs)
        warpgroups, strips = _WIDTHS[n]
        strips *= products
        # A thread has m / 2 accumulators in each strip, and about 56 registers for the rest of it.
        if strips * (m // 2 + 56) > self.most_registers(warpgroups):
            raise ValueError(f"{config} needs more registers than a thread can have")
        unpacker = Unpacker(problem.b_type, problem.a_type, is_shared=True)
        warps = TransposedTile(m, warpgroups, strips)
        # A low tile is chosen only if it covers M. Each weight is then read once, and should not
        # push A, which every block reads, out of L2.
        batch, evict = 4 // strips, "first" if m < self.heights[-1] else "normal"
        loop = interned(QuantizedWgmmaMainloop(unpacker, warps, 1, batch, products, evict))
        room = self.room_for_stages(config, warps, backend)
        stages = config.stages or min(room // loop.shared_bytes, _MOST_STAGES)
        if stages < 2:
            raise ValueError(f"a pipeline has at least 2 stages, and {config} has {stages}")
        return interned(replace(loop, stages=stages))

    def largest_tile(self, problem: Problem) -> tuple[int, int]:
        """A high tile unpacks half as much as a wide one, but has 3 stages only for 4-bit codes."""
        return (256, 128) if problem.b_type.bits == 4 else (128, 256)

    def most_registers(self, warpgroups: int) -> int:
        """The registers that each thread of so many consumers can have."""
        return Roles(warpgroups).consumer_registers

    def room_for_stages(self, config: GemmConfig, warps: TransposedTile, backend: Backend) -> int:
        """The shared memory that the pipeline may take."""
        return backend.shared_bytes_per_block - Roles.shared_bytes

    def for_two_products(self, mainloop: QuantizedWgmmaMainloop) -> QuantizedWgmmaMainloop:
        """It has a strip for each B already."""
        return mainloop

    def kernel(
        self,
        config: GemmConfig,
        mainloop: QuantizedWgmmaMainloop,
        problems: Sequence[Problem],
        backend: Backend,
    ) -> tuple[Launch, Epilogue]:
        """Divide the block's warps between loading and multiplying, and its shared memory."""
        smem, warps = SharedStorage(backend.shared_bytes_per_block), mainloop.warps
        smem.place(mainloop)
        roles = smem.place(Roles(warps.warpgroups, is_grouped=len(problems) > 1))
        epilogue = choose_epilogue(warps.accumulators, problems, warps.threads // WARP_SIZE, smem)
        launch = Launch(warp_specialized_gemm, 1, roles.threads, (roles,), smem.used)
        return replace(launch, dependent=True), epilogue

    def describe(self, mainloop: Any, backend: Backend) -> Description:
        """Say how the mainloop is built."""
        described = super().describe(mainloop, backend)
        return described._replace(instruction=(64, mainloop.tile[0], STEP_K), oldest=90, newest=90)


class QuantizedStreaming(QuantizedWgmma):
    """The same mainloop for a few rows, in a kernel that is quick to start and to end.

    Each block has one slice of one tile, and the slices of a tile are a cluster.
    """

    name = "quantized_streaming"
    reason = "M is small, so the time goes on reading the weights once"
    schedule = "data_parallel"
    heights = 16, 32
    slice_counts = range(1, 9)  # A cluster has at most 8 blocks.
    split_schedule = "split_k_serial"

    def check(self, config: GemmConfig) -> None:
        """Refuse a schedule that a cluster cannot follow."""
        super().check(config)
        most = self.slice_counts[-1]
        if config.schedule not in (self.schedule, "split_k_serial") or config.split_k > most:
            raise ValueError(
                f"the {self.name} family's schedule is {self.schedule}, or split_k_serial with at "
                f"most {most} slices; unlike {config}"
            )

    def candidates(self, problem: Problem, backend: Backend) -> list[GemmConfig]:
        """The lowest tile that covers M.

        Narrow tiles share the work out more evenly. But four blocks then share a multiprocessor's
        shared memory, which leaves too few stages for 8-bit codes or a second B.
        """
        config = super().candidates(problem, backend)[-1]
        is_narrow = problem.b_type.bits == 4 and len(problem.bs) == 1
        return [_config(self.name, config.tile[0], 64, self.schedule, 1) if is_narrow else config]

    def blocks_per_sm(self, config: GemmConfig) -> int:
        """Several, if the tile is small."""
        return self._sharers(TransposedTile(config.tile[0], *_WIDTHS[config.tile[1]]))

    def useful_slices(self, config: GemmConfig, tiles: int, sm_count: int) -> list[int]:
        """Those that let all the blocks run at once."""
        room = self.blocks_per_sm(config)
        return [x for x in self.slice_counts if x == 1 or _crowd(tiles * x, x, sm_count) <= room]

    def cost(
        self, config: GemmConfig, blocks: int, slices: int, depth: int, sm_count: int
    ) -> float:
        """A multiprocessor's warpgroups take turns to unpack, but wait for memory together."""
        warpgroups = _crowd(blocks, slices, sm_count) * _WIDTHS[config.tile[1]][0]
        return depth * (warpgroups + _STREAMING_WAIT)

    def scheduler(self, config: GemmConfig, order: TileOrder) -> Scheduler:
        """One block for each slice."""
        return ClusterSplitK(order)

    def most_registers(self, warpgroups: int) -> int:
        """The producer keeps its equal share, and each of the four schedulers may get that warp."""
        return min(512 // (warpgroups + 1), 255) // 8 * 8

    def room_for_stages(self, config: GemmConfig, warps: TransposedTile, backend: Backend) -> int:
        """A block's share of shared memory, less what adding the slices takes."""
        reserved = backend.shared_bytes_per_sm - backend.shared_bytes_per_block  # By the GPU.
        share = backend.shared_bytes_per_sm // self._sharers(warps) - reserved
        return share - self._reduction(warps).shared_bytes

    def kernel(
        self,
        config: GemmConfig,
        mainloop: QuantizedWgmmaMainloop,
        problems: Sequence[Problem],
        backend: Backend,
    ) -> tuple[Launch, Epilogue]:
        """Give the consumers one more warp, to load for them."""
        if len(problems) > 1:
            raise ValueError(f"a group runs in one persistent launch, which {config} is not")
        smem, warps = SharedStorage(backend.shared_bytes_per_block), mainloop.warps
        smem.place(mainloop)
        reduction = smem.place(self._reduction(warps))
        epilogue = choose_epilogue(warps.accumulators, problems, warps.threads // WARP_SIZE, smem)
        launch = Launch(
            streaming_gemm, 1, warps.threads + WARP_SIZE, (reduction,), smem.used,
            cluster=min(config.split_k, ceil_div(problems[0].shape[3], BLOCK_K)),
            blocks_per_sm=self._sharers(warps), dependent=True,
        )  # fmt: skip
        return launch, epilogue

    def _sharers(self, warps: TransposedTile) -> int:
        """How many blocks share a multiprocessor: only one, unless they need few registers."""
        is_small = warps.m <= 32 and warps.strips == 1
        return _STREAMING_WARPGROUPS // warps.warpgroups if is_small else 1

    def _reduction(self, warps: TransposedTile) -> ClusterReduction:
        """It has room for any number of slices, so that they all share one kernel."""
        count = warps.threads // WARP_SIZE
        slots = max(ClusterReduction.slots_for(count, x) for x in self.slice_counts)
        return ClusterReduction(warps.accumulators, slots)


def _crowd(blocks: int, cluster: int, sm_count: int) -> int:
    """The blocks on the busiest multiprocessor. A cluster lies within one group of those."""
    return math.ceil(blocks / (sm_count * (_CLUSTER_REACH if cluster > 2 else 1)))


class QuantizedMmaSync(QuantizedFamily):
    """Each warp loads its own codes, and unpacks them for ``mma.sync``."""

    name = "quantized_mma_sync"
    reason = "this GPU has mma.sync, and no wgmma, for unpacked weights"
    needs = "A in f16 or bf16, and a QuantizedMatrix"
    heights = 16, 32, 64

    def blocks_per_sm(self, config: GemmConfig) -> int:
        """Two for a small tile, so that twice as many loads are in flight."""
        return 2 if config.tile[0] <= 32 and config.tile[1] <= 128 else 1

    def mainloop(
        self, config: GemmConfig, problem: Problem, backend: Backend
    ) -> QuantizedMmaSyncMainloop:
        """Build the mainloop, or say why this configuration cannot work."""
        assert isinstance(problem.b_type, Packing)
        m, n, _ = config.tile
        if m not in (16, 32, 64, 128) or n == 192 or config.stages not in (None, 2):
            raise ValueError(
                f"the {self.name} family has 2 stages, and tiles of 16 to 128 rows whose sides "
                f"are powers of two; unlike {config}"
            )
        unpacker, warps = Unpacker(problem.b_type, problem.a_type), TransposedTile(m, *_WIDTHS[n])
        return interned(QuantizedMmaSyncMainloop(unpacker, warps, self.blocks_per_sm(config)))


QUANTIZED_WGMMA = QuantizedWgmma()
QUANTIZED_STREAMING = QuantizedStreaming()
QUANTIZED_MMA_SYNC = QuantizedMmaSync()


def check_family(config: GemmConfig, b_type: ElementType) -> None:
    """Refuse to give a quantized matrix to a family that would read it as plain numbers."""
    if isinstance(b_type, Packing) and not isinstance(FAMILIES[config.family], QuantizedFamily):
        raise ValueError(
            f"the {config.family} family cannot read a QuantizedMatrix; those that can are "
            f"{QUANTIZED_WGMMA.name}, {QUANTIZED_STREAMING.name} and {QUANTIZED_MMA_SYNC.name}"
        )


def choose_quantized(
    problems: Sequence[Problem], backend: Backend, split_k: int | str | None = None
) -> tuple[GemmConfig, str]:
    """Choose the tile and the slices of K that leave the busiest multiprocessor least to do."""
    family = _family(problems, backend, split_k)
    shapes = [problem.shape for problem in problems]
    k_tiles = max(ceil_div(shape[3], BLOCK_K) for shape in shapes)
    # A group runs in one launch, so it has no second kernel to add its slices up.
    split = "split_k_serial" if len(problems) > 1 else family.split_schedule
    options = []
    for config in family.candidates(max(problems, key=lambda x: x.shape[1]), backend):
        (m, n, _), sm_count = config.tile, backend.sm_count
        tiles = sum(b * ceil_div(rows, m) * ceil_div(cols, n) for b, rows, cols, _ in shapes)
        asked = 1 if split_k == "stream" else split_k
        counts = family.useful_slices(config, tiles, sm_count) if asked is None else [int(asked)]
        for slices in counts:
            cost = family.cost(config, tiles * slices, slices, ceil_div(k_tiles, slices), sm_count)
            options.append((cost, slices, -n, m, tiles))
    _, slices, minus_n, m, tiles = min(options)  # Of equals: fewer slices, then the wider tile.
    schedule = "stream_k" if split_k == "stream" else split if slices > 1 else family.schedule
    return _config(family.name, m, -minus_n, schedule, slices), (
        f"{family.reason}; this is estimated fastest, with {tiles * slices} pieces of work for "
        f"{backend.sm_count} multiprocessors"
    )


def _family(
    problems: Sequence[Problem], backend: Backend, split_k: int | str | None
) -> QuantizedFamily:
    if backend.sm != 90:
        return QUANTIZED_MMA_SYNC
    has_few_rows = len(problems) == 1 and problems[0].shape[1] <= QUANTIZED_STREAMING.heights[-1]
    fits_a_cluster = split_k is None or split_k in QUANTIZED_STREAMING.slice_counts
    return QUANTIZED_STREAMING if has_few_rows and fits_a_cluster else QUANTIZED_WGMMA


@lru_cache(maxsize=256)
def _config(family: str, m: int, n: int, schedule: str, slices: int) -> GemmConfig:
    return GemmConfig(family, (m, n, BLOCK_K), schedule=schedule, split_k=slices)
