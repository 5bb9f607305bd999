"""The launches of a product whose groups are given by offsets on the device.

Both kinds run the two kernels that every other product runs, with other parts. A `Problem`
describes the groups as a batch, and an array that they all share has a batch stride of 0.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda, uint32

from cutlass_edu.epilogue import Reduce
from cutlass_edu.epilogue.clipped import clipped
from cutlass_edu.epilogue.reducing import ReductionSink
from cutlass_edu.epilogue.tree_store import Destinations, TreeStore
from cutlass_edu.kernel.assembly import (
    epilogue_output,
    of_zeros,
    remembered_workers,
    supporting_family,
    tile_order,
)
from cutlass_edu.kernel.combining import Combining, combine_partials, combining_launch
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.ragged import Ragged, RaggedK, RaggedSchedule
from cutlass_edu.kernel.reduction import Allocate, workspace_array
from cutlass_edu.kernel.schedulers import Scheduler
from cutlass_edu.kernel.tiled import Task, follow_previous_kernel
from cutlass_edu.runtime.arguments import signature_of
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.thread import device_function
from cutlass_edu.threadblock import BlockScaledMainloop
from cutlass_edu.threadblock.ragged_k import for_ragged_k


def ragged_m_launches(
    config: GemmConfig, problem: Problem, offsets: View, backend: Backend, allocate: Allocate
) -> list[Launch]:
    """List the tiles, multiply, and finish any reductions.

    Args:
        config: The kernel's choices.
        problem: Its batch is the groups, and its M the rows of them all. A result that has D's rows
            has a batch of 1.
        offsets: Each group's end row.
        backend: The GPU, real or simulated.
        allocate: Gives workspace.
    """
    family = supporting_family(config, problem, backend)
    problem = problem if problem.shape[3] else of_zeros(problem, None, allocate)
    mainloop = family.mainloop(config, problem, backend)
    if isinstance(mainloop, BlockScaledMainloop) and mainloop.a_order == "mn":
        mainloop = replace(mainloop, a_order=None)  # A box cannot start at just any row of these.
    if problem.second_b is not None:
        mainloop = family.for_two_products(mainloop)
    block, epilogue = family.kernel(config, mainloop, [problem], backend)
    scheduler = Ragged(tile_order(config, mainloop.tile), config.schedule == "persistent")
    epilogue = clipped(epilogue)

    groups, m, n, _ = problem.shape
    schedule = scheduler.with_tables(scheduler.schedule(problem.shape), groups, allocate)
    arrays, with_rows, combining = [], [], []
    sinks = epilogue.sinks if isinstance(epilogue, TreeStore) else [epilogue]
    for sink, array in zip(sinks, problem.results, strict=True):
        if isinstance(sink, ReductionSink):
            array, launch = _reduction(sink, array, scheduler, schedule, n, allocate)
            combining.append(launch)
        if not isinstance(sink, ReductionSink) or sink.rows.is_kept:
            with_rows.append(array[0])
        arrays.append(array.broadcast_to((groups, *array.shape[1:])))
    d = Destinations(tuple(arrays), m, n) if isinstance(epilogue, TreeStore) else arrays[0]

    task = Task(schedule, _operands(mainloop, problem), epilogue.output(d, problem.arguments))
    return [
        scheduler.listing(schedule, offsets, with_rows, backend.sm_count),
        _launch(block, scheduler, mainloop, epilogue, task, backend),
        *combining,
    ]


def ragged_k_launches(
    config: GemmConfig,
    problem: Problem,
    offsets: View,
    depth: int,
    backend: Backend,
    allocate: Allocate,
) -> list[Launch]:
    """Multiply, and finish any reductions.

    Args:
        config: The kernel's choices.
        problem: Its batch is the groups. A and B are MN-major, and at least two K tiles deep.
        offsets: Each group's end along K.
        depth: The true K. Anything in A and B after that is padding, and is never read.
        backend: The GPU, real or simulated.
        allocate: Gives workspace.
    """
    family = supporting_family(config, problem, backend)
    mainloop = for_ragged_k(family.mainloop(config, problem, backend))
    if problem.second_b is not None:
        mainloop = family.for_two_products(mainloop)
    block, epilogue = family.kernel(config, mainloop, [problem], backend)
    scheduler = RaggedK(tile_order(config, mainloop.tile), config.schedule == "persistent")
    schedule = scheduler.with_offsets((*problem.shape[:3], depth), offsets)
    output, combining = epilogue_output(epilogue, problem, allocate)
    task = Task(schedule, _operands(mainloop, problem), output)
    return [_launch(block, scheduler, mainloop, epilogue, task, backend), *combining]


def _operands(mainloop: Any, problem: Problem) -> Any:
    b = problem.b if problem.second_b is None else problem.bs
    return mainloop.operands(problem.a, b, problem.block_scales)


def _launch(
    block: Launch, scheduler: Scheduler, mainloop: Any, epilogue: Any, task: Task, backend: Backend
) -> Launch:
    """Give a family's block its parts, and a grid that does not depend on the offsets."""
    parts, blocks = (*block.args, scheduler, mainloop, None, epilogue), scheduler.order.blocks
    launch = replace(block, args=(*parts, (task,)))
    key = parts, backend, signature_of(task)
    resident = remembered_workers(key, partial(launch.resident_clusters, backend))
    if not resident or blocks > backend.sm_count:
        raise ValueError(f"the {backend} has no room for a cluster of {blocks}")
    return replace(launch, grid=scheduler.workers(int(task.schedule.pieces), resident) * blocks)


def _reduction(
    sink: ReductionSink,
    result: View,
    scheduler: Ragged,
    schedule: RaggedSchedule,
    n: int,
    allocate: Allocate,
) -> tuple[View, Launch]:
    """Make a reduction's partials, which all groups share, and the launch that combines them."""
    reduce: Reduce = sink.reduce
    if sink.rows.is_kept:
        partials = sink.partials((1, int(schedule.rows), n), partial(workspace_array, allocate))
        return partials, combining_launch(reduce, partials, result)
    row_tiles = schedule.row_tiles.shape[0]
    shape = 1, row_tiles * scheduler.height, n
    partials = sink.partials(shape, partial(workspace_array, allocate))
    for_each_group = partials.broadcast_to((result.shape[0], *partials.shape[1:]))
    whole = combining_launch(reduce, for_each_group, result)
    per_row_tile = np.int32(whole.args[1].shape[2] // row_tiles)
    args = *whole.args, schedule.first_tiles, per_row_tile
    return partials, replace(whole, kernel=combine_groups, args=args)


_combine = device_function(combine_partials.py_func)


@cuda.jit
def combine_groups(
    part: Combining, partials: Any, out: Any, blocks_per_group: int, first_tiles: Any, count: int
) -> None:
    """`combine_partials`, over only the partials of each group's row tiles: `count` for each."""
    follow_previous_kernel()
    group = uint32(cuda.blockIdx.x) // uint32(blocks_per_group)
    own = partials[:, :, first_tiles[group] * count : first_tiles[group + 1] * count]
    _combine(part, own, out, blocks_per_group)
