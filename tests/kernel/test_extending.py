"""An epilogue input, a scheduler, a loader and a family, each added with public names only."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytest
from numba import cuda, float32, int32
from numpy.testing import assert_array_equal

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, F16, F32, ElementType, element_type
from cutlass_edu.epilogue import Acc, Map, Node, Port, TmaStore, Tree, plain
from cutlass_edu.kernel import (
    Family,
    Persistent,
    Roles,
    Scheduler,
    Task,
    TileOrder,
    Turn,
    register_family,
    register_scheduler,
    warp_specialized_gemm,
)
from cutlass_edu.layout import Layout
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime import View, resolve_backend
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.threadblock import Operands, SharedStorage, TmaCopy, WarpSpecializedMainloop, Work
from cutlass_edu.warp import SharedOperand, WarpgroupMma

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float16):
    return RANDOM.integers(-2, 3, shape).astype(dtype)


def needs_hopper(backend):
    if resolve_backend(backend).sm != 90:
        pytest.skip("needs sm_90")


@dataclass(frozen=True)
class RelativeBias(Node):
    """``table[column - row]``, clamped to the table: a position bias for attention scores."""

    convert: Converter | None = None

    def ports(self):
        return (Port("table", axes=None, types=(F32,)),)

    def fit(self, inputs, context):
        convert = Converter(element_type(inputs["table"].dtype), context.compute)
        return replace(self, convert=convert, type=context.compute)

    def bind(self, inputs):
        return inputs["table"]

    @device_function
    def visit(self, out, table, acc, at):
        for i in unrolled(len(out)):
            out[i] = self.convert(table[min(max(at.column + i - at.row, 0), len(table) - 1)])


@pytest.mark.parametrize(("kind", "table_kind"), [(F16, F32), (BF16, BF16)], ids=str)
def test_an_epilogue_input(backend, kind, table_kind):
    a, b = integers(2, 9, 8, dtype=kind.numpy), integers(8, 12, dtype=kind.numpy)
    table = integers(5, dtype=table_kind.numpy)
    tree = Tree(Map(lambda x, bias: x + bias, (Acc(), RelativeBias())))
    d = ce.gemm(a, b, epilogue=tree, inputs={"table": table}, backend=backend)
    assert_array_equal(d, a @ b + table[np.clip(np.arange(12) - np.arange(9)[:, None], 0, 4)])


class Triangle(NamedTuple):
    pieces: Any
    side: Any
    k_tiles: Any


@dataclass(frozen=True)
class LowerTriangle(Scheduler):
    """Visits the tiles on and below the diagonal, and finds each from the one before."""

    is_persistent = True

    def schedule(self, shape, workers=1, slices=1, first_worker=0):
        side, k_tiles = -(-shape[1] // self.order.tile[0]), -(-shape[3] // self.order.tile[2])
        return Triangle(side * (side + 1) // 2, np.int32(side), np.int32(k_tiles))

    def workers(self, pieces, resident):
        return min(pieces, resident, 2)  # So few that each takes several turns.

    @device_function
    def first(self, schedule):
        return self.step(schedule, 0, cuda.blockIdx.x)

    @device_function
    def next(self, schedule, place):
        return self.step(schedule, place[0], place[1] + cuda.gridDim.x)

    @device_function
    def step(self, schedule, row, column):
        while column > row:
            row, column = row + 1, column - row - 1
        return Turn(row < schedule.side, (int32(row), int32(column)))

    @device_function
    def work(self, schedule, place):
        row, column = int32(place[0] * self.order.tile[0]), int32(place[1] * self.order.tile[1])
        return Work(int32(0), row, column, int32(0), schedule.k_tiles, 0, 1, 0)


register_scheduler("lower_triangle", LowerTriangle)


@pytest.mark.parametrize(("family", "tile"), [("simt", (32, 32, 8)), ("hopper", (64, 64, 64))])
def test_a_scheduler(backend, family, tile):
    if family == "hopper":
        needs_hopper(backend)
    size = 2 * tile[0] + 8
    a, out = integers(size, 8), np.full((size, size), 99, np.float16)
    config = ce.GemmConfig(family, tile, stages=2, schedule="lower_triangle")
    on_device = cuda.to_device(out) if backend == "gpu" else out  # So that the 99s get there.
    operands = (cuda.to_device(x) if backend == "gpu" else x for x in (a, a.T))
    ce.gemm(*operands, out=on_device, config=config, backend=backend)
    tiles = np.arange(size) // tile[0]
    expected = np.where(tiles[:, None] >= tiles, a @ a.T, 99)
    assert_array_equal(on_device.copy_to_host() if backend == "gpu" else out, expected)


@dataclass(frozen=True)
class NaiveMainloop(Part):
    """One thread for each element of the tile, reading straight from global memory."""

    tile: tuple[int, int, int]

    shared_bytes = 0
    blocks_per_sm = 1

    @cached_property
    def accumulators(self):
        m, n, _ = self.tile
        return Accumulators(m, n, Layout(((n, m), 1), ((m, 1), 0)), F32)

    def operands(self, a, b, block_scales=None):
        return Operands(a, b)

    @device_function
    def run(self, acc, operands, work):
        a, b, thread, depth = operands.a, operands.b, cuda.threadIdx.x, self.tile[2]
        row = min(work.row + self.accumulators.row(thread, 0), a.shape[1] - 1)
        column = min(work.column + self.accumulators.column(thread, 0), b.shape[1] - 1)
        acc[0] = float32(0)
        for k in range(
            work.first_k * depth, min((work.first_k + work.k_count) * depth, a.shape[2])
        ):
            acc[0] += a[work.batch, row, k] * b[work.batch, column, k]


class Naive(Family):
    name = "naive"

    def supports(self, a_type, b_type, backend):
        return a_type is F32

    def can_read(self, view, element):
        return True

    def candidates(self, problem, backend):
        return [ce.GemmConfig(self.name, (8, 8, 4))]

    def mainloop(self, config, problem, backend):
        return NaiveMainloop(config.tile)


@pytest.fixture
def naive():
    register_family(family := Naive())
    yield family
    ce.kernel.unregister_family("naive")


@pytest.mark.parametrize("split_k", [None, 2, "stream"])
def test_a_family_gets_every_schedule_and_epilogue(naive, backend, split_k):
    a, b, other = (integers(*shape, dtype=np.float32) for shape in ((11, 7), (7, 9), (7, 9)))
    both = ce.epilogue.custom(lambda x, y: (x - y, y), reductions={"total": ("column", "sum")})
    config = ce.GemmConfig("naive", (8, 8, 4))
    plan = ce.plan(a, (b, other), epilogue=both, config=config, split_k=split_k, backend=backend)
    d, total = plan(a, (b, other))
    assert plan.repacked == {}
    assert_array_equal(d, a @ (b - other))
    assert_array_equal(total, (a @ other).sum(0))


def test_gemm_chooses_the_family_of_highest_rank(naive):
    a = integers(3, 3, dtype=np.float32)
    assert ce.plan(a, a, backend="sim").config.family == "simt"
    with pytest.raises(TypeError, match="an instance of a Family"):
        register_family(Naive)
    with pytest.raises(ValueError, match="already a family called 'naive'"):
        register_family(naive)
    ce.kernel.unregister_family("naive")
    naive.rank = 100
    register_family(naive)
    assert ce.plan(a, a, backend="sim").config.family == "naive"
    assert ce.plan(a.astype("f2"), a.astype("f2"), backend="sim").config.family == "hopper"


@dataclass(frozen=True)
class PreviousRow(Part):
    """A loader that gives each row of A the row before it, and the first one zeros."""

    copy: TmaCopy

    @property
    def nbytes(self):
        return self.copy.nbytes

    def bind(self, operand):
        return self.copy.bind(operand)

    @device_function
    def prefetch(self, tensor_map):
        self.copy.prefetch(tensor_map)

    @device_function
    def start(self, pipeline, stage, tensor_map, batch, mn, k):
        self.copy.start(pipeline, stage, tensor_map, batch, mn - 1, k)


@dataclass(frozen=True)
class ShiftedMainloop(WarpSpecializedMainloop):
    @cached_property
    def a_copy(self):
        return PreviousRow(TmaCopy(self.mma.a))


def test_a_loader_in_a_pipeline_that_is_not_at_offset_0(backend):
    needs_hopper(backend)
    a, b, d = integers(1, 70, 72), integers(1, 32, 72), np.empty((1, 70, 32), np.float32)
    mma = WarpgroupMma(SharedOperand(F16, 64), SharedOperand(F16, 32))
    smem, (tree, arguments) = SharedStorage(64 * 1024), plain(F32, F32)
    store = smem.place(TmaStore(mma.accumulators, tree, columns=32, warps=4))
    mainloop = smem.place(ShiftedMainloop(mma, stages=2))
    roles, scheduler = smem.place(Roles(1)), Persistent(TileOrder(mainloop.tile))
    assert 0 == store.offset < mainloop.offset < roles.offset
    operands = mainloop.operands(*(View.of_numpy(x.view(np.uint16)) for x in (a, b)))
    task = Task(scheduler.schedule((1, 70, 32, 72)), operands, store.output(d, arguments))
    parts = roles, scheduler, mainloop, None, store
    ce.launch(
        warp_specialized_gemm, 1, roles.threads, *parts, (task,),
        shared_bytes=smem.used, backend=backend,
    )  # fmt: skip
    assert_array_equal(d[0], np.pad(a[0, :-1] @ b[0].T, ((1, 0), (0, 0))))


@dataclass(frozen=True)
class Listed(Persistent):
    """Takes the tiles in the order of an array, which the kernel before may have written."""

    @device_function
    def tile_index(self, schedule, turn):
        return int32(schedule.streamed[turn])

    @device_function
    def count(self, schedule):
        return len(schedule.streamed)


def test_a_subclass_of_our_scheduler_reads_memory_only_after_the_kernel_before(backend):
    needs_hopper(backend)
    a, b, d = integers(1, 70, 16), integers(1, 32, 16), np.empty((1, 70, 32), np.float32)
    mma = WarpgroupMma(SharedOperand(F16, 64), SharedOperand(F16, 32))
    smem, (tree, arguments) = SharedStorage(64 * 1024), plain(F32, F32)
    mainloop = smem.place(WarpSpecializedMainloop(mma, stages=2))
    store = smem.place(TmaStore(mma.accumulators, tree, columns=32, warps=4))
    roles, scheduler = smem.place(Roles(1)), Listed(TileOrder(mainloop.tile))
    schedule = scheduler.schedule((1, 70, 32, 16))._replace(streamed=np.int32([1, 0]))
    operands = mainloop.operands(*(View.of_numpy(x.view(np.uint16)) for x in (a, b)))
    task = Task(schedule, operands, store.output(d, arguments))
    ce.launch(
        warp_specialized_gemm, 1, roles.threads, roles, scheduler, mainloop, None, store, (task,),
        shared_bytes=smem.used, dependent=True, backend=backend,
    )  # fmt: skip
    assert_array_equal(d[0], a[0] @ b[0].T)


def test_shared_storage_refuses_more_than_it_has():
    smem = SharedStorage(2048)
    assert (smem.reserve(10), smem.reserve(16), smem.room()) == (0, 16, 1024)
    with pytest.raises(ValueError, match=r"needs 2049 bytes .* has 2048"):
        smem.reserve(1025, alignment=1024)


def test_an_element_type_may_be_narrower_than_a_byte():
    s4 = ElementType("s4", np.dtype(np.int8), np.dtype(np.uint8), bits=4)
    assert (F16.bits, F16.bytes, s4.bytes_of(64)) == (16, 2, 32)
    with pytest.raises(ValueError, match="whole bytes"):
        s4.bytes_of(3)


@pytest.mark.slow
def test_they_compile(naive):
    a = View.placeholder((256, 256), np.float32)
    tree = Tree(Map(lambda x, bias: x + bias, (Acc(), RelativeBias())))
    config = ce.GemmConfig("naive", (8, 8, 4), schedule="lower_triangle")
    plan = ce.plan(a, a, epilogue=tree, inputs={"table": a[0]}, config=config, backend="sim")
    assert plan.compile()[0].stack_bytes == 0
