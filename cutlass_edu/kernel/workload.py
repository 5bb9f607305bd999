"""What a cost model is given, and what it gives back.

A call with a new shape must choose among dozens of kernels in about 100 µs. So they are kept as a
table of NumPy arrays, which is built once for each kind of problem, and estimated all at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.family import FAMILIES

_LEAST_K_TILES = 4  # A shorter slice never repays its share of the adding up.

Shape = tuple[int, int, int, int]


class Workload(NamedTuple):
    """What the model needs to know of one problem, or of a group.

    Attributes:
        shapes: Each one's (batch, M, N, K).
        element: The type of A and B.
        output_bytes: The bytes written for each accumulator.
        is_heavy: Whether the epilogue has a costly activation.
        alignments: The largest power of two, up to 128, that divides A's pitch in bytes, and B's.
            Below 128, rows straddle L2's lines.
        promotes: Whether fp8 accumulators are promoted.
        mn_major: Whether A's contiguous axis is M, and whether B's is N.
    """

    shapes: Sequence[Shape]
    element: ElementType
    output_bytes: float
    is_heavy: bool = False
    alignments: tuple[int, int] = (128, 128)
    promotes: bool = False
    mn_major: tuple[bool, bool] = (False, False)


class Estimate(NamedTuple):
    """How a kernel would fare. For a table of kernels, each field is an array.

    Attributes:
        workspace: In bytes.
    """

    cycles: Any
    work_tiles: Any
    workspace: Any


class KernelTable:
    """Configurations side by side. Each attribute but `configs` has one number for each of them.

    Args:
        configs: The rows of the table.
        element: The type of A and B.
        promotes: Whether fp8 accumulators are promoted.
        sm_count: The GPU's multiprocessors.
        paces: For kernels that the model was fitted to one by one, a factor on each one's time.
    """

    def __init__(
        self,
        configs: Sequence[GemmConfig],
        element: ElementType,
        promotes: bool,
        sm_count: int,
        paces: Sequence[float] | None = None,
    ) -> None:
        def column(name: str, kind: type = float) -> np.ndarray:
            return np.array([getattr(config, name) for config in configs], kind).T.copy()

        self.configs, self.sm_count = configs, sm_count
        self.is_fitted, self.pace = paces is not None, np.array(paces or [1.0] * len(configs))
        self.m, self.n, self.k = column("tile")
        self.down, self.across = column("cluster")
        self.split_k, self.pingpong = column("split_k"), column("pingpong", bool)
        self.transposed, self.clipped = column("transposed", bool), column("clipped", bool)
        self.stream_k, self.serial_split, self.parallel_split = (
            np.array([config.schedule == schedule for config in configs])
            for schedule in ("stream_k", "split_k_serial", "split_k_parallel")
        )
        self.multiply_cycles = np.array(
            [FAMILIES[x.family].multiply_cycles(x, element, promotes) for x in configs]
        )
        self.has_last_arrivals = bool((self.stream_k | self.serial_split).any())
        self.area, self.blocks = self.m * self.n, self.down * self.across
        self.workers = np.maximum(sm_count // self.blocks, 1)
        self.height, self.width = self.m * self.down, self.n * self.across  # Of a worker's tile.

    def config(self, row: int, slices: float) -> GemmConfig:
        """One row's configuration, with so many slices of K."""
        config = self.configs[row]
        return config if slices == config.split_k else _sliced(config, int(slices))

    def tiles(self, shape: Shape) -> np.ndarray:
        """How many of each row's workers' tiles cover a D."""
        batch, rows, columns, _ = shape
        return batch * np.ceil(rows / self.height) * np.ceil(columns / self.width)

    def useful_slices(self, shapes: Sequence[Shape]) -> np.ndarray:
        """The slices of K that each row should have for these shapes, or 0 if it is of no use.

        Split-K fills the multiprocessors that whole tiles would leave idle. Where two slices would
        be too many, stream-K may still even out the last wave.
        """
        tiles = reduce(np.add, map(self.tiles, shapes))
        most = np.floor(max(shape[3] for shape in shapes) / _LEAST_K_TILES / self.k)
        slices = np.minimum(np.floor(self.workers / tiles), most)
        can_split = slices > 1
        useful = np.where(self.serial_split | self.parallel_split, slices * can_split, 1)
        if self.has_last_arrivals:
            can_stream = ~can_split & (most > 1) & (np.fmod(tiles, self.workers) > 0)
            return np.where(self.stream_k, can_stream, useful)
        return useful


kernel_table = lru_cache(maxsize=1024)(KernelTable)
"""The `KernelTable` of a tuple of configurations, which is built only once."""


@lru_cache(maxsize=4096)
def _sliced(config: GemmConfig, slices: int) -> GemmConfig:
    return replace(config, split_k=slices)
