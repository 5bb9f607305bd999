"""Choosing an epilogue: the fastest that can write every result, in the shared memory left."""

from collections.abc import Hashable, Sequence
from dataclasses import fields
from typing import Any

from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue.direct import DirectStore
from cutlass_edu.epilogue.reducing import ReductionSink
from cutlass_edu.epilogue.staged import (
    CHUNK_ROWS,
    StagedStore,
    TmaStore,
    WarpgroupStore,
    can_stage,
    chunk_widths,
)
from cutlass_edu.epilogue.store import TileStore, vector_length
from cutlass_edu.epilogue.tree import Store, copying
from cutlass_edu.epilogue.tree_store import OutputSink, TreeStore, one_product
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.tensor_map import MAX_STRIDE
from cutlass_edu.thread import Accumulators
from cutlass_edu.threadblock import SharedStorage
from cutlass_edu.threadblock.storage import SWIZZLE_ALIGNMENT

_WIDEST_ROW_BYTES = 128
_MOST_BUFFERS = 8


def least_staging_bytes(warps: int, chunk: int | None = None, element_bytes: int = 2) -> int:
    """The shared memory that a mainloop should leave free: one wide chunk for each warp."""
    nbytes = warps * CHUNK_ROWS * max(_WIDEST_ROW_BYTES, (chunk or 0) * element_bytes)
    return nbytes + -nbytes % SWIZZLE_ALIGNMENT


def choose_epilogue(
    accumulators: Accumulators,
    problems: Sequence[Problem],
    warps: int,
    smem: SharedStorage,
    tma_backend: Backend | None = None,
    chunk: int | None = None,
) -> Any:
    """Build the epilogue for some problems, and reserve its shared memory.

    Args:
        accumulators: The mainloop's.
        problems: One, or a group with the same tree.
        warps: How many warps store tiles.
        smem: What is left of the block's shared memory.
        tma_backend: The GPU, if TMA may write the outputs.
        chunk: The `columns` to stage at a time, for each output whose type and room allow it.
    """
    tree = problems[0].fusion
    if problems[0].is_simple:
        outputs = [problem.d for problem in problems]
        room = smem.room()
        return _tile_store(accumulators, tree, outputs, warps, smem, room, tma_backend, chunk)

    tile, _ = one_product(accumulators, tree.products)
    by_type: dict[ElementType, list[View]] = {}
    for problem in problems:
        for result, view in zip(tree.results, problem.results, strict=True):
            if isinstance(result, Store):
                by_type.setdefault(result.type, []).append(view)
    # Outputs of one type go through the same buffers, one after another.
    room = smem.room() // max(len(by_type), 1) // SWIZZLE_ALIGNMENT * SWIZZLE_ALIGNMENT
    stores = {
        kind: _tile_store(tile, copying(kind), outputs, warps, smem, room, tma_backend, chunk)
        for kind, outputs in by_type.items()
    }
    sinks = (
        OutputSink(stores[x.type]) if isinstance(x, Store) else ReductionSink(x, tile)
        for x in tree.results
    )
    return TreeStore(accumulators, tree, tuple(sinks))


def kind_of_results(problem: Problem, backend: Backend) -> Hashable:
    """All that `choose_epilogue` asks about a problem's results. Many shapes answer alike."""
    rows = [
        (d.itemsize, vector_length(d), d.has_aligned_rows(d.itemsize), max(d.strides) < MAX_STRIDE)
        for d in problem.results
    ]
    bytes_in_l2 = backend.l2_bytes // max([d.size for d in problem.results])  # for each element
    return *rows, min(bytes_in_l2, problem.output_bytes)


def by_warpgroups(epilogue: Any) -> Any:
    """A `WarpgroupStore` in the same shared memory, in place of a store whose rows it lengthens."""
    if type(epilogue) is TmaStore and epilogue.transposed and epilogue.fusion.output.bytes == 2:
        return WarpgroupStore(**{x.name: getattr(epilogue, x.name) for x in fields(epilogue)})
    return epilogue


def _tile_store(
    tile: Accumulators,
    tree: Any,
    outputs: Sequence[View],
    warps: int,
    smem: SharedStorage,
    room: int,
    tma_backend: Backend | None,
    chunk: int | None,
) -> TileStore:
    size, vector = tree.output.bytes, min(map(vector_length, outputs))
    asked = [chunk] if chunk and can_stage(tile, chunk, size) else []
    buffers = {n: room // (warps * CHUNK_ROWS * n * size) for n in asked + chunk_widths(tile, size)}
    widths = [n for n in asked if buffers[n]] or [n for n in buffers if buffers[n]]
    if not widths or not all(d.has_aligned_rows(size) for d in outputs):
        return DirectStore(tile, tree, min(vector_length(d, tile.run) for d in outputs))
    if not tma_backend or vector * size < 16 or any(max(d.strides) >= MAX_STRIDE for d in outputs):
        return smem.place(StagedStore(tile, tree, widths[0], warps, vector=vector))
    # With two buffers or more, staging one chunk overlaps the sending of the last.
    columns = next((n for n in widths if buffers[n] > 1), widths[0])
    count = min(buffers[columns], tile.count * 2 // columns, _MOST_BUFFERS)
    # A D that cannot stay in L2 should not push A and B out of it either.
    evict = "first" if sum(d.size for d in outputs) * size > tma_backend.l2_bytes else "normal"
    return smem.place(TmaStore(tile, tree, columns, warps, buffers=count, evict=evict))
