"""The configurations worth estimating for a problem: tiles, crossed with schedules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from cutlass_edu.dtypes import ElementType
from cutlass_edu.kernel import fitted_tiles
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.family import Family, best_family
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.workload import KernelTable, Shape
from cutlass_edu.runtime.backend import Backend


def shapes_of(problems: Sequence[Problem]) -> list[Shape]:
    """Each one's (batch, M, N, K), where two Bs count as one that is twice as wide."""
    return [(*x.shape[:2], x.shape[2] * len(x.bs), x.shape[3]) for x in problems]


def candidates(
    problems: Sequence[Problem], backend: Backend, split_k: int | str | None = None
) -> list[GemmConfig]:
    """What `candidate_table` offers, as a list."""
    table = candidate_table(problems, backend, split_k)
    slices = table.useful_slices(shapes_of(problems)) if split_k is None else table.split_k
    configs = [table.config(row, count) for row, count in enumerate(slices) if count]
    if table.is_fitted:
        return [fitted_tiles.unclipped_if_whole(config, problems[0]) for config in configs]
    return configs


def candidate_table(
    problems: Sequence[Problem], backend: Backend, split_k: int | str | None = None
) -> KernelTable:
    """Cross the tiles of the best family for these types with the schedules that suit each.

    Args:
        problems: What one launch is to compute.
        backend: The GPU, real or simulated.
        split_k: As for `gemm`: None, a number of slices, or "stream".
    """
    first, is_grouped = problems[0], len(problems) > 1
    family = best_family(first, backend)
    table, kind = None, (first.a_type, first.promote, backend.sm_count)
    if family is HOPPER and not is_grouped and split_k in (None, 1) and fitted_tiles.suit(first):
        product, may_transpose = fitted_tiles.product_of(first), fitted_tiles.may_transpose(first)
        table = _fitted_table(product, may_transpose, split_k is None, *kind)
    if table is None:
        tiles = family.candidates(first, backend)
        if first.block_scales and family is HOPPER and not is_grouped:
            tiles = [replace(config, tma_scales=True) for config in tiles]
        table = _crossed_table(family, tuple(tiles), is_grouped, split_k, *kind)
    return table


@lru_cache(maxsize=256)
def _fitted_table(
    product: str,
    may_transpose: bool,
    may_split: bool,
    element: ElementType,
    promotes: bool,
    sm_count: int,
) -> KernelTable | None:
    """Those of a product's fitted kernels that may run, unless none of them suits every shape."""
    paces = {
        config: pace
        for config, pace in fitted_tiles.paces(product).items()
        if config.cluster[0] * config.cluster[1] <= sm_count
        and (may_transpose or not config.transposed)
        and (may_split or config.schedule == HOPPER.schedule)
    }
    if not any(config.schedule == HOPPER.schedule for config in paces):
        return None
    return KernelTable(list(paces), element, promotes, sm_count, list(paces.values()))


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
