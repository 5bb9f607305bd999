"""The configurations worth estimating for a problem: tiles, crossed with schedules.

A call with a new shape must choose among dozens of them in about 100 µs. So they are kept as a
table of NumPy arrays, which is built once for each kind of problem.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np

from cutlass_edu.dtypes import ElementType
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.family import FAMILIES, Family
from cutlass_edu.kernel.fitted_tiles import fitted_tiles
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.runtime.backend import Backend

TMA_SCALES = False
"""Whether a single problem's block scales come through the pipeline, which has not been timed."""

_LEAST_K_TILES = 4  # A shorter slice never repays its share of the adding up.

Shape = tuple[int, int, int, int]


class KernelTable:
    """Configurations side by side. Each attribute but `configs` has one number for each of them.

    Args:
        configs: The rows of the table.
        element: The type of A and B.
        promotes: Whether fp8 accumulators are promoted.
        sm_count: The GPU's multiprocessors.
    """

    def __init__(
        self, configs: Sequence[GemmConfig], element: ElementType, promotes: bool, sm_count: int
    ) -> None:
        def column(name: str, kind: type = float) -> np.ndarray:
            return np.array([getattr(config, name) for config in configs], kind).T.copy()

        self.configs, self.sm_count = configs, sm_count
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


def shapes_of(problems: Sequence[Problem]) -> list[Shape]:
    """Each one's (batch, M, N, K), where two Bs count as one that is twice as wide."""
    return [(*x.shape[:2], x.shape[2] * len(x.bs), x.shape[3]) for x in problems]


def candidates(
    problems: Sequence[Problem],
    backend: Backend,
    split_k: int | str | None = None,
    fitted: Sequence[str] = (),
) -> list[GemmConfig]:
    """What `candidate_table` offers, as a list."""
    table, slices = candidate_table(problems, backend, split_k, fitted)
    return [table.config(row, count) for row, count in enumerate(slices) if count]


def candidate_table(
    problems: Sequence[Problem],
    backend: Backend,
    split_k: int | str | None = None,
    fitted: Sequence[str] = (),
) -> tuple[KernelTable, np.ndarray]:
    """Cross the tiles of the best family for these types with the schedules that suit each.

    Args:
        problems: What one launch is to compute.
        backend: The GPU, real or simulated.
        split_k: As for `gemm`: None, a number of slices, or "stream".
        fitted: The names of any `FITTED_TILES` that may join Hopper's own, for a single problem.

    Returns:
        The table, and each row's slices of K. A row with 0 slices is no candidate.
    """
    first, is_grouped = problems[0], len(problems) > 1
    family = next(f for f in FAMILIES.values() if f.supports(first.a_type, first.b_type, backend))
    tiles = family.candidates(first, backend)
    if family is HOPPER and len(problems) == 1:
        tiles = [*tiles, *fitted_tiles(first, fitted)]
        if TMA_SCALES and first.block_scales:
            tiles = [replace(config, tma_scales=True) for config in tiles]
    kind = first.a_type, first.promote, backend.sm_count
    table = _crossed_table(family, tuple(tiles), is_grouped, split_k, *kind)
    return table, table.useful_slices(shapes_of(problems)) if split_k is None else table.split_k


@lru_cache(maxsize=256)
def _crossed_table(
    family: Family,
    tiles: tuple[GemmConfig, ...],
    is_grouped: bool,
    split_k: int | str | None,
    element: ElementType,
    promotes: bool,
    sm_count: int,
) -> KernelTable:
    fitting = [tile for tile in tiles if tile.cluster[0] * tile.cluster[1] <= sm_count]
    configs = [x for tile in fitting for x in _schedules(tile, family, is_grouped, split_k)]
    return KernelTable(configs, element, promotes, sm_count)


def _schedules(
    tile: GemmConfig, family: Family, is_grouped: bool, split_k: int | str | None
) -> Iterator[GemmConfig]:
    """A tile under the schedule that was asked for, or else under each that may help."""
    # A group runs in one launch, so it has no second kernel to add its slices up.
    split = "split_k_serial" if is_grouped else "split_k_parallel"
    if split_k == "stream":
        yield replace(tile, schedule="stream_k", split_k=1)
    elif split_k in (None, 1):
        yield replace(tile, schedule=family.schedule, split_k=1)
    else:
        yield replace(tile, schedule=split, split_k=int(split_k))
    if split_k is None and not tile.pingpong:
        yield replace(tile, schedule=split)
        if not is_grouped:
            yield replace(tile, schedule="stream_k", split_k=1)


@lru_cache(maxsize=4096)
def _sliced(config: GemmConfig, slices: int) -> GemmConfig:
    return replace(config, split_k=slices)
