"""Each kind of bug in a plain kernel is reported, with its lines, threads and address."""

import pickle
import re
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda, float32, int32, uint8, uint32

from cutlass_edu import arch, sim
from cutlass_edu.thread import Fragment


def fault_of(kind, kernel, grid, block, *args, **options):
    with pytest.raises(sim.KernelError) as caught:
        sim.run(kernel, grid, block, *args, **options)
    assert type(caught.value) is kind, caught.value
    return caught.value


def sources(fault):
    return {witness.site.source.strip() for witness in fault.witnesses}


@cuda.jit
def reverse(values, after_write, after_read):
    tile, i = cuda.shared.array(64, float32), cuda.threadIdx.x
    for row in range(2):
        tile[i] = values[row, i]
        if after_write:
            cuda.syncthreads()
        values[row, i] = tile[63 - i]
        if after_read:
            cuda.syncthreads()


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("barriers", [(False, True), (True, False)])
def test_either_missing_barrier_is_a_race_and_the_next_run_is_clean(barriers, seed):
    values = np.zeros((2, 64), np.float32)
    race = fault_of(sim.RaceError, reverse, 1, 64, values, *barriers, seed=seed)
    assert sources(race) == {"tile[i] = values[row, i]", "values[row, i] = tile[63 - i]"}
    assert sum(witness.thread[0] for witness in race.witnesses) == 63

    values[:] = np.arange(64)
    sim.run(reverse, 1, 64, values, True, True, seed=seed)
    assert values[1].tolist() == list(range(64))[::-1]


def test_a_report_reads_like_a_compilers():
    race = fault_of(sim.RaceError, reverse, 1, 64, np.zeros((2, 64), np.float32), False, True)
    write, read = sorted(witness.line for witness in race.witnesses)
    assert str(race).startswith(textwrap.dedent(f"""\
        race on tile[32] (shared memory, byte 128)
          --> test_faults.py:{read}, in reverse
        {read:5} | values[row, i] = tile[63 - i]
              |                  ^^^^^^^^^^^^ thread 31 of block 0 reads it
          --> test_faults.py:{write}, in reverse
        {write:5} | tile[i] = values[row, i]
              | ^^^^^^^ thread 32 of block 0 writes it
          help: Nothing says which comes first. Put cuda.syncthreads()"""))  # fmt: skip
    assert str(pickle.loads(pickle.dumps(race))) == str(race)


def test_races_can_be_let_through_to_show_what_they_do():
    values = np.ones((2, 64), np.float32)
    sim.run(reverse, 1, 64, values, False, True, check_races=False)
    assert np.isnan(values[0, :32]).all()


def test_blocks_race_in_global_memory_even_through_another_view():
    @cuda.jit
    def kernel(words, octets):
        if cuda.blockIdx.x == 0:
            words[1, 1] = 1
        elif cuda.blockIdx.x == 2:
            octets[1, 7]

    words = np.zeros((2, 2), np.uint32)
    race = fault_of(sim.RaceError, kernel, 3, 1, words, words.view(np.uint8))
    assert race.summary == "race on words[1, 1] (global memory, 12 bytes in)"
    assert [witness.block for witness in race.witnesses] == [(0, 0, 0), (2, 0, 0)]
    assert "Blocks run in any order" in race.cure


def test_neighbouring_bytes_do_not_race():
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array(8, uint8)
        tile[cuda.threadIdx.x] = cuda.threadIdx.x
        cuda.syncthreads()
        out[cuda.threadIdx.x] = tile.view(np.uint32)[1] >> 24

    out = np.zeros(8, np.uint8)
    sim.run(kernel, 1, 8, out)
    assert out.tolist() == [7] * 8


def test_a_shuffle_orders_no_memory_and_syncwarp_only_its_own_warp():
    @cuda.jit
    def kernel(out, distance, synchronize):
        tile, i = cuda.shared.array(64, int32), cuda.threadIdx.x
        tile[i] = cuda.shfl_sync(0xFFFFFFFF, i, 0)
        cuda.shfl_sync(0xFFFFFFFF, i, 0)
        if synchronize:
            cuda.syncwarp()
        out[i] = tile[i ^ distance]

    out = np.zeros(64, np.int32)
    sim.run(kernel, 1, 64, out, 1, True)
    assert "do not run in step" in fault_of(sim.RaceError, kernel, 1, 64, out, 1, False).cure
    fault_of(sim.RaceError, kernel, 1, 64, out, 32, True)


def test_an_atomic_races_with_a_plain_read():
    @cuda.jit
    def kernel(total, out):
        cuda.atomic.add(total, 0, 1)
        if cuda.threadIdx.x == 3:
            out[0] = total[0]

    race = fault_of(sim.RaceError, kernel, 1, 4, np.zeros(1), np.zeros(1))
    assert sources(race) == {"cuda.atomic.add(total, 0, 1)", "out[0] = total[0]"}


@pytest.mark.parametrize("fences", ["gpu gpu", "gpu none", "none gpu", "block gpu", "gpu block"])
def test_handing_data_to_another_block_takes_a_fence_on_each_side(fences):
    scopes = {"gpu": cuda.threadfence, "block": cuda.threadfence_block, "none": lambda: None}
    before, after = (scopes[scope] for scope in fences.split())

    @cuda.jit
    def kernel(values, count):
        values[cuda.blockIdx.x] = 1
        before()
        if cuda.atomic.add(count, 0, 1) == 2:
            after()
            values[3] = values[0] + values[1] + values[2]

    values, count = np.zeros(4, np.int32), np.zeros(1, np.int32)
    if fences == "gpu gpu":
        sim.run(kernel, 3, 1, values, count)
        assert values[3] == 3
    else:
        fault_of(sim.RaceError, kernel, 3, 1, values, count)


STEPS = st.one_of(
    st.just(("barrier", 0, 0)),
    st.just(("syncwarp", 0, 0)),
    st.tuples(st.sampled_from(["read", "write"]), st.sampled_from([0, 1, 32]), st.integers(0, 1)),
)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 2**15])
@given(st.lists(STEPS, min_size=2, max_size=8), st.sampled_from([None, 0]))
def test_races_are_exactly_the_conflicts_that_no_barrier_separates(batch, steps, seed):
    @cuda.jit
    def kernel():
        tile = cuda.shared.array(2, int32)
        if cuda.threadIdx.x == 0:
            tile[:] = 0
        cuda.syncthreads()
        for action, thread, index in steps:
            if action == "barrier":
                cuda.syncthreads()
            elif action == "syncwarp":
                cuda.syncwarp()
            elif cuda.threadIdx.x == thread and action == "write":
                tile[index] = 1
            elif cuda.threadIdx.x == thread:
                tile[index]

    def is_race(i, j):
        (first, one, index), (second, other, other_index) = steps[i], steps[j]
        between = {step[0] for step in steps[i:j]}
        return (
            {first, second} in ({"write"}, {"read", "write"})
            and index == other_index
            and one != other
            and "barrier" not in between
            and not ("syncwarp" in between and one // 32 == other // 32)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cutlass_edu.sim.checking.trace.BATCH", batch)
        if any(is_race(i, j) for j in range(len(steps)) for i in range(j)):
            fault_of(sim.RaceError, kernel, 1, 33, seed=seed)
        else:
            sim.run(kernel, 1, 33, seed=seed)


def test_a_race_is_reported_in_place_of_the_crash_that_it_causes():
    @cuda.jit
    def kernel(out):
        where = cuda.shared.array(1, int32)
        if cuda.threadIdx.x == 0:
            where[0] = 0
        cuda.syncthreads()
        where[0] += 1
        out[where[0]] = 1

    fault_of(sim.RaceError, kernel, 1, 8, np.zeros(4))


def test_unwritten_shared_memory():
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array((2, 4), float32)
        if cuda.threadIdx.x < 3:
            tile[1, cuda.threadIdx.x] = 1
        cuda.syncthreads()
        out[cuda.threadIdx.x] = tile[1, cuda.threadIdx.x]

    fault = fault_of(sim.UninitializedError, kernel, 1, 4, np.zeros(4))
    assert fault.summary == "nobody has written tile[1, 3] (shared memory, byte 28)"
    assert fault.witnesses[0].thread == (3, 0, 0)


@pytest.mark.parametrize("shape", [(5,), (5, 5), (5, 5, 5)])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("is_store", [False, True])
def test_out_of_bounds_leaves_the_neighbours_alone(shape, step, is_store):
    rest = (0,) * (len(shape) - 1)

    @cuda.jit(device=True)
    def touch(array, i):
        if is_store:
            array[(*rest, i) if rest else i] = 1
        else:
            array[(*rest, i) if rest else i]

    @cuda.jit
    def kernel(array):
        touch(array, step * cuda.grid(1))

    whole = np.zeros(tuple(n + 2 for n in shape))
    fault = fault_of(sim.OutOfBoundsError, kernel, 2, 4, whole[(slice(1, -1),) * len(shape)])
    (witness,) = fault.witnesses
    assert re.fullmatch(rf"array\[(0, )*{5 if step > 0 else -1}\] is outside .*", fault.summary)
    assert (witness.block[0], witness.thread[0]) == ((1, 1) if step > 0 else (0, 1))
    assert (witness.site.function, witness.callers[0].function) == ("touch", "kernel")
    assert whole.sum() == is_store * (5 if step > 0 else 1)


def test_out_of_bounds_in_a_local_array():
    @cuda.jit
    def kernel():
        cuda.local.array(2, float32)[cuda.threadIdx.x] = 0

    assert fault_of(sim.OutOfBoundsError, kernel, 1, 3).witnesses[0].thread == (2, 0, 0)


@cuda.jit
def wide_load(source, start):
    arch.global_load(Fragment(4, uint32), source, start)


def test_a_wide_access_must_be_aligned_and_whole():
    source = np.zeros(12, np.uint32)
    sim.run(wide_load, 1, 1, source[1:], 4)
    assert "8 bytes past" in fault_of(sim.MisalignedError, wide_load, 1, 1, source, 2).summary
    fault_of(sim.MisalignedError, wide_load, 1, 1, source[1:], 4, keep_alignment=True)
    assert "past the end" in fault_of(sim.OutOfBoundsError, wide_load, 1, 1, source[:7], 4).summary


def test_a_barrier_that_some_threads_leave_before():
    @cuda.jit
    def kernel():
        if cuda.grid(1) >= 100:
            return
        cuda.syncthreads()

    fault = fault_of(sim.DivergenceError, kernel, 2, 64)
    assert fault.witnesses[0].remark == (
        "threads 0-35 of block 1 wait for syncthreads, which 36 of 64 have reached (36-63 exited)"
    )


def test_a_barrier_in_each_branch():
    @cuda.jit
    def kernel():
        if cuda.threadIdx.x % 2:
            cuda.syncthreads()  # odd
        else:
            cuda.syncthreads()  # even

    assert len(sources(fault_of(sim.DivergenceError, kernel, 1, 2))) == 2


def test_a_lane_outside_its_own_mask():
    kernel = cuda.jit(lambda: cuda.syncwarp(0b1))
    assert "leaves out lane 1" in fault_of(sim.DivergenceError, kernel, 1, 2).summary


@pytest.mark.parametrize("is_atomic", [False, True])
def test_an_endless_spin(is_atomic):
    @cuda.jit
    def kernel(flags):
        if cuda.threadIdx.x == 0:
            while (cuda.atomic.add(flags, 1, 0) if is_atomic else flags[1]) == 0:
                pass
        cuda.syncthreads()

    fault = fault_of(sim.DeadlockError, kernel, 2, 8, np.zeros(2, np.int32))
    assert fault.summary == "endless spin"
    assert "thread 0 of blocks 0-1 wait for a change in flags[1]" in fault.witnesses[0].remark
    assert "threads 1-7" in fault.witnesses[1].remark


def test_an_endless_spin_that_counts(monkeypatch):
    @cuda.jit
    def kernel(flags):
        tries = 0
        while cuda.atomic.add(flags, 0, 0) == 0:
            tries += 1

    monkeypatch.setattr("cutlass_edu.sim.execution.spins.PATIENCE", 100)
    assert fault_of(sim.DeadlockError, kernel, 1, 1, np.zeros(1)).summary == "endless spin"


def test_a_wait_for_more_blocks_than_fit_on_the_gpu():
    @cuda.jit
    def kernel(count):
        cuda.atomic.add(count, 0, 1)
        while cuda.atomic.add(count, 0, 0) < cuda.gridDim.x:
            pass

    one_each = {"arch": "sm_75", "shared_bytes": 64 * 1024}  # On a T4's 40 multiprocessors.
    sim.run(kernel, 40, 1, np.zeros(1, np.int32), **one_each)
    fault = fault_of(sim.DeadlockError, kernel, 41, 1, np.zeros(1, np.int32), **one_each)
    assert "The GPU is full" in fault.cure


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: cuda.bfloat16(x[0]), "does not model .*bfloat16"),
        (lambda x: cuda.libdevice.fast_expf(x[0]), "does not model .*(libdevice|fast_expf)"),
        (lambda x: cuda.atomic.mul(x, 0, 2), "cuda.atomic.mul"),
        (lambda x: np.asarray(x), "NumPy cannot work on the whole of x"),
        (lambda x: arch.cp_async_commit(), "cp_async_commit needs sm_80, and this is sm_75"),
    ],
)
def test_what_is_not_modelled_says_so(kernel, words):
    fault = fault_of(sim.UnsupportedError, cuda.jit(kernel), 1, 1, np.zeros(1), arch="sm_75")
    assert re.search(words, fault.summary)


def test_an_ordinary_exception_names_its_thread():
    kernel = cuda.jit(lambda: 1 // (cuda.threadIdx.y - 1))
    with pytest.raises(ZeroDivisionError) as caught:
        sim.run(kernel, 1, (2, 2))
    assert "thread (0, 1) of block 0 raised it" in caught.value.__notes__[0]


def test_an_instruction_outside_a_kernel_says_so():
    with pytest.raises(RuntimeError, match="only a kernel can run"):
        arch.shared_load(Fragment(1, uint32), np.zeros(1, np.uint32), 0)
