"""From a configuration and some problems to launches: choose the parts, and put them together."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue import Acc, Epilogue, Map, Store, Tree, plain
from cutlass_edu.epilogue.reducing import ReductionSink
from cutlass_edu.epilogue.tree_store import Destinations, TreeStore
from cutlass_edu.kernel.combining import combining_launch
from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.division import ceil_div
from cutlass_edu.kernel.family import FAMILIES, Family
from cutlass_edu.kernel.hopper import Hopper
from cutlass_edu.kernel.multistage import Multistage
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.reduction import (
    Allocate,
    LastArrival,
    SliceStore,
    SumSlices,
    workspace_array,
)
from cutlass_edu.kernel.remembered import BY_KERNEL
from cutlass_edu.kernel.schedulers import DataParallel, Persistent, Scheduler, TileOrder
from cutlass_edu.kernel.simt import Simt
from cutlass_edu.kernel.stores import choose_epilogue, kind_of_results
from cutlass_edu.kernel.tiled import Task, tiled_gemm
from cutlass_edu.runtime.arguments import ArgumentTable
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.compiling.fingerprint import Survey
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.thread import device_function
from cutlass_edu.thread.packing import Packing
from cutlass_edu.threadblock import SharedStorage
from cutlass_edu.threadblock.operands import block_scale_shapes
from cutlass_edu.threadblock.scale_loaders import tma_order
from cutlass_edu.threadblock.two_products import Twice

_BAND_ROWS = 2048  # With 132 tiles in flight, a band of about this height makes them a square.
_RESIDENT: BoundedCache[int] = BoundedCache(1024)

# Their `kernel` only hands the problems on to `choose_epilogue`. Any other's may look at a shape.
_SAME_FOR_ANY_SHAPE = Hopper, Multistage, Simt


@dataclass
class _Kernel:
    """What the launches of one kernel share, whatever the extents of their problems.

    Attributes:
        block: A launch of one block, whose arguments are the parts: all but the tasks.
        scheduler: It makes each task's schedule.
        mainloop: It makes each task's operands.
        reduction: It makes each task's workspace, if slices meet in the kernel.
        epilogue: It makes each task's output.
        workers: How many fit on the GPU at once, or 0 until that has been asked.
    """

    block: Launch
    scheduler: Scheduler
    mainloop: Any
    reduction: LastArrival | None
    epilogue: Epilogue
    workers: int = 0

    def launch(self, grid: int, tasks: Any) -> Launch:
        return replace(self.block, grid=grid, args=(*self.block.args, tasks))


def can_read(config: GemmConfig, view: View, element: ElementType) -> bool:
    """Whether a kernel can take an operand of shape (batch, M or N, K) as it lies in memory."""
    return FAMILIES[config.family].can_read(view, element)


def build_launches(
    config: GemmConfig, problems: Sequence[Problem], backend: Backend, allocate: Allocate
) -> list[Launch]:
    """Make the launches that compute some problems.

    That is one launch, then one more for parallel split-K, and one for each reduction.

    Args:
        config: The kernel's choices. One that cannot run here is a ValueError.
        problems: One, or a group that agree in their types, fusion and memory orders.
        backend: The GPU, real or simulated.
        allocate: ``allocate(nbytes, zeroed=False)`` gives workspace.
    """
    first, family = problems[0], supporting_family(config, problems[0], backend)
    example = next((problem for problem in problems if problem.shape[3]), None)
    problems = [p if p.shape[3] else of_zeros(p, example, allocate) for p in problems]
    if config.tma_scales and len(problems) > 1 and len(set(map(_orders_of_scales, problems))) > 1:
        config = replace(config, tma_scales=False)  # One loader must read every group's scales.
    tallest = max(problems, key=lambda problem: problem.shape[1])
    mainloop = family.mainloop(config, tallest, backend)
    if first.second_b is not None:
        mainloop = family.for_two_products(mainloop)
    if config.schedule != "split_k_parallel":
        return _launches(config, mainloop, problems, backend, allocate)
    if len(problems) > 1:
        raise ValueError("a group runs in one launch: use split_k_serial, not split_k_parallel")
    return _parallel_split(config, mainloop, problems[0], backend, allocate)


def _orders_of_scales(problem: Problem) -> tuple[str | None, ...]:
    if problem.block_scales is None:
        return ()
    a_scales, b_scales = problem.block_scales
    return tma_order(a_scales, 1), tma_order(b_scales.T, 1)


def supporting_family(config: GemmConfig, problem: Problem, backend: Backend) -> Family:
    """The configuration's family, or a ValueError if that cannot multiply these types here."""
    family = FAMILIES[config.family]
    if not family.supports(problem.a_type, problem.b_type, backend):
        why = f"; it needs {family.needs}" if family.needs else ""
        raise ValueError(
            f"the {family.name} family cannot multiply {problem.a_type} by {problem.b_type} on "
            f"the {backend}{why}"
        )
    return family


def tile_order(config: GemmConfig, tile: tuple[int, int, int]) -> TileOrder:
    """The order in which a configuration visits its mainloop's tiles."""
    band = config.band or 2 ** round(math.log2(_BAND_ROWS / (config.tile[0] * config.cluster[0])))
    return TileOrder(tile, config.cluster, band)


def of_zeros(problem: Problem, example: Problem | None, allocate: Allocate) -> Problem:
    """Stand in for an empty sum with one product of zeros, so that no mainloop is ever empty."""
    batch, m, n, _ = problem.shape
    size = problem.a.itemsize

    def zeros(extent: int, like: View | None) -> View:
        along_mn = like is not None and not like.has_aligned_rows(16)  # A group has one order.
        row = workspace_array(
            allocate, (extent + 16 if along_mn else 16,), problem.a.dtype, zeroed=True
        )
        return row.restride((batch, extent, 2), (0, size, 0) if along_mn else (0, 0, size))

    a, b = zeros(m, example.a if example else None), zeros(n, example.b if example else None)
    if isinstance(problem.b_type, Packing):
        blocks = workspace_array(allocate, problem.b_type.shape(2, n), "uint8", zeroed=True)
        b = blocks.restride(b.shape, (0, 0, 0))
    problem = problem.with_operands(a, *[b] * len(problem.bs))
    if problem.block_scales is None:
        return problem
    zero = workspace_array(allocate, (1, 1), problem.block_scales[0].dtype, zeroed=True)
    a_scales, b_scales = map(zero.broadcast_to, block_scale_shapes(m, n, 1))
    return replace(problem, block_scales=(a_scales, b_scales))


@device_function
def _both(x: Any, y: Any) -> tuple[Any, Any]:
    return x, y


def _parallel_split(
    config: GemmConfig, mainloop: Any, problem: Problem, backend: Backend, allocate: Allocate
) -> list[Launch]:
    """One kernel writes each slice's accumulators, and a second adds them and runs the epilogue."""
    (batch, m, n, k), element = problem.shape, mainloop.accumulators.element
    slices = min(config.split_k, ceil_div(k, mainloop.tile[2]))
    shape = (batch * slices, m, ceil_div(n, 4) * 4)
    first, *second = (workspace_array(allocate, shape, element.storage)[:] for _ in problem.bs)
    adder: Any = SumSlices(element)
    tree: Tree
    tree, arguments = plain(element, element)
    if second:
        accs = Acc(0, element, type=element), Acc(1, element, type=element)
        stores = Store("first", element), Store("second", element)
        tree, adder = Tree(Map(_both, accs, 2, type=element), stores), Twice(adder)
        arguments = tree.bind({})
    unfused = replace(problem, d=first, more_results=(*second,), fusion=tree, arguments=arguments)

    kernel = _remembered(partial(_adding_kernel, adder, problem), adder, problem, backend)
    schedule = kernel.scheduler.schedule((batch, m, n, slices))
    output, combining = epilogue_output(kernel.epilogue, problem, allocate)
    task = Task(schedule, (first, *second) if second else first, output)
    adding = kernel.launch(int(schedule.pieces), (task,))
    return [*_launches(config, mainloop, [unfused], backend, allocate), adding, *combining]


def _adding_kernel(adder: Any, problem: Problem) -> _Kernel:
    scheduler, threads = DataParallel(TileOrder(adder.tile, band=1)), adder.accumulators.threads
    epilogue = choose_epilogue(adder.accumulators, [problem], 1, SharedStorage(0))
    parts = scheduler, adder, None, epilogue
    block = Launch(tiled_gemm, 1, threads, parts, blocks_per_sm=adder.blocks_per_sm, dependent=True)
    return _Kernel(block, scheduler, adder, None, epilogue)


def _launches(
    config: GemmConfig,
    mainloop: Any,
    problems: Sequence[Problem],
    backend: Backend,
    allocate: Allocate,
) -> list[Launch]:
    first, is_grouped = problems[0], len(problems) > 1
    assemble = partial(_multiplying_kernel, config, mainloop, problems, backend)
    if is_grouped or type(FAMILIES[config.family]) not in _SAME_FOR_ANY_SHAPE:
        kernel = assemble()
    else:
        choices = config, mainloop, first.block_scales is None
        kernel = _remembered(assemble, choices, first, backend)
    scheduler, reduction, blocks = kernel.scheduler, kernel.reduction, math.prod(config.cluster)

    def with_tasks(workers: int, allocate: Allocate) -> list[Launch]:
        tasks, combining, pieces = [], [], 0
        for problem in problems:
            schedule = scheduler.schedule(problem.shape, workers, config.split_k, pieces % workers)
            pieces += int(schedule.pieces)
            b = problem.b if problem.second_b is None else problem.bs
            operands = kernel.mainloop.operands(problem.a, b, problem.block_scales)
            workspace = reduction and reduction.workspace(schedule.slots, allocate)
            output, launches = epilogue_output(kernel.epilogue, problem, allocate)
            tasks.append(Task(schedule, operands, output, workspace))
            combining += launches
        table = ArgumentTable(tasks) if is_grouped else tuple(tasks)
        grid = scheduler.workers(pieces, workers) * blocks
        return [kernel.launch(grid, table), *combining]

    if scheduler.is_persistent and not kernel.workers:
        # How many workers fit depends on the compiled kernel, and so on its arguments' types.
        key = kernel.block.args, backend, is_grouped, first.block_scales is None
        kernel.workers = remembered_workers(
            key, lambda: with_tasks(1, _nowhere)[0].resident_clusters(backend)
        )
    workers = kernel.workers if scheduler.is_persistent else 1
    if not workers or blocks > backend.sm_count:
        raise ValueError(f"the {backend} has no room for a cluster of {blocks} in {config}")
    return with_tasks(workers, allocate)


def _multiplying_kernel(
    config: GemmConfig, mainloop: Any, problems: Sequence[Problem], backend: Backend
) -> _Kernel:
    family, order = FAMILIES[config.family], tile_order(config, mainloop.tile)
    scheduler, is_grouped = family.scheduler(config, order), len(problems) > 1
    if is_grouped and type(scheduler) is DataParallel:
        scheduler = Persistent(order)
    if is_grouped and not scheduler.is_persistent:
        raise ValueError(f"a group needs a persistent scheduler, which {config.schedule} is not")
    stores_slices = config.schedule == "split_k_parallel"
    adds_slices = scheduler.splits_tiles and not stores_slices
    reduction = LastArrival(mainloop.accumulators, order.blocks) if adds_slices else None
    block, epilogue = family.kernel(config, mainloop, problems, backend)
    parts = (*block.args, scheduler, mainloop, reduction)
    parts += (SliceStore(epilogue) if stores_slices else epilogue,)
    return _Kernel(replace(block, args=parts), scheduler, mainloop, reduction, epilogue)


def _remembered(
    assemble: Callable[[], _Kernel], choices: Hashable, problem: Problem, backend: Backend
) -> _Kernel:
    """The kernel of an earlier problem with the same choices, tree and kind of results, if any."""
    key = choices, problem.fusion, kind_of_results(problem, backend), backend
    try:
        known = BY_KERNEL.get(key)
    except TypeError:  # A user's node may not be hashable.
        return assemble()
    if known is not None:
        return assemble() if known is False else known
    kernel = assemble()
    # A user's code can change, and two of its parts can be equal and yet compile differently.
    is_ours = Survey((kernel.scheduler, problem.fusion), into_library=False).is_constant
    BY_KERNEL.put(key, kernel if is_ours else False)
    return kernel


def _nowhere(nbytes: int, zeroed: bool = False) -> View:
    return View.placeholder((nbytes,), "uint8")


def remembered_workers(key: Hashable, count: Callable[[], int]) -> int:
    """How many workers fit, which is asked of the driver only once for each kernel."""
    try:
        known = _RESIDENT.get(key)
    except TypeError:  # A user's part may not be hashable.
        return count()
    return known or _RESIDENT.put(key, count())


def epilogue_output(
    epilogue: Epilogue, problem: Problem, allocate: Allocate
) -> tuple[Any, list[Launch]]:
    """The epilogue's argument for one problem, and the launches that finish its reductions."""
    if not isinstance(epilogue, TreeStore):
        return epilogue.output(problem.d, problem.arguments), []
    arrays, launches = list(problem.results), []
    for index, (sink, result) in enumerate(zip(epilogue.sinks, problem.results, strict=True)):
        if isinstance(sink, ReductionSink):
            arrays[index] = sink.partials(problem.shape[:3], partial(workspace_array, allocate))
            launches.append(combining_launch(sink.reduce, arrays[index], result))
    destinations = Destinations(tuple(arrays), *problem.shape[1:3])
    return epilogue.output(destinations, problem.arguments), launches
