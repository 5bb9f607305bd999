"""The estimate of a launch's time: what it sees, what it refuses, and how close it comes."""

import itertools
import json
import math

import numpy as np
import pytest
from numba import cuda, float32

import cutlass_edu as ce
from cutlass_edu import arch, recorded
from cutlass_edu.dtypes import F32
from cutlass_edu.ladder import RUNGS, climbing
from cutlass_edu.runtime.arguments import arrays_in
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.sim.estimating import constants, machine_code, pacing, sampling, sass
from cutlass_edu.sim.estimating.events import Kind, Unit
from cutlass_edu.thread import Fragment, rolled, unrolled
from cutlass_edu.timing.estimates import blank_operands, estimate_launch, launches_of

GPU = constants.load()
needs_compiler = pytest.mark.skipif(not toolchain.is_installed(), reason="there is no compiler")


def estimate(*args, **options):
    return ce.sim.estimate(*args, compile=False, **options)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@cuda.jit
def gather(out, x, stride):
    i = cuda.grid(1)
    out[i] = x[i * stride]


@cuda.jit
def sum_of_a_column(out, stride, count):
    smem = cuda.shared.array(32 * 33, float32)
    total = float32(0)
    for i in range(count):
        total += smem[cuda.laneid * stride + i % 32]
    out[cuda.grid(1)] = total


@cuda.jit
def naive(a, b, d):
    column, row = cuda.grid(2)
    total = float32(0)
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    d[row, column] = total


def staged_sum(stages):
    @cuda.jit
    def kernel(out, x, tiles):
        smem, t = arch.shared_buffer((stages, 128), F32), cuda.threadIdx.x
        acc, a = Fragment((8, 8), F32), Fragment(8, F32)
        for tile in unrolled(stages - 1):
            arch.cp_async(smem, (tile, 4 * t), x, (cuda.blockIdx.x, tile, 4 * t))
            arch.cp_async_commit()
        for tile in rolled(0, tiles):
            ahead = tile + stages - 1
            arch.cp_async(smem, (ahead % stages, 4 * t), x, (cuda.blockIdx.x, ahead, 4 * t))
            arch.cp_async_commit()
            arch.cp_async_wait(stages - 1)
            cuda.syncthreads()
            for _ in unrolled(8):
                arch.outer_product(acc, a, a)
            cuda.syncthreads()
        out[cuda.grid(1)] = acc[0, 0]

    return kernel


def test_a_copy_takes_about_the_time_of_its_bytes():
    found = estimate(gather, 2**14, 256, zeros(2**22), zeros(2**22), 1)
    least = GPU.launch_seconds + 8 * 2**22 / GPU.dram_bytes_per_second
    assert found.limit == "DRAM" and least <= found.seconds < 1.4 * least
    assert (found.resident_blocks, found.registers) == (8, None)
    assert found.waves == pytest.approx(2**14 / 8 / 132)


def test_an_uncoalesced_load_is_slower():
    together, apart = (estimate(gather, 2**13, 256, zeros(2**21), zeros(2**24), n) for n in (1, 8))
    assert apart.seconds > 2.5 * together.seconds


def test_a_bank_conflict_is_slower_and_its_line_is_blamed():
    padded, plain = (estimate(sum_of_a_column, 1056, 256, zeros(2**19), n, 64) for n in (33, 32))
    assert plain.seconds > 10 * padded.seconds
    assert plain.limit == "L1 and shared memory"
    site, share = plain.lines[0]
    assert "total += smem" in site.source and share > 0.95


@pytest.mark.slow
def test_a_missing_stage_is_slower():
    args = zeros(132 * 32), zeros(132, 68, 128), 64
    one, two = (estimate(staged_sum(n), 132, 32, *args, shared_bytes=1024) for n in (1, 2))
    assert one.seconds > 1.4 * two.seconds
    assert one.limit == "latency" and "cp_async_wait" in one.lines[0][0].source


@pytest.mark.slow
def test_a_loop_that_is_cut_short_gives_the_time_of_the_whole(monkeypatch):
    launch = sum_of_a_column, 1056, 32, zeros(2**16), 2, 2000
    cut = estimate(*launch)
    monkeypatch.setattr(sampling, "_LINES_BEFORE_A_CUT", math.inf)
    assert cut.seconds == pytest.approx(estimate(*launch).seconds, rel=0.01)


def test_a_billion_iterations_are_not_run():
    short, long = (estimate(sum_of_a_column, 132, 32, zeros(2**13), 32, n) for n in (10**6, 10**9))
    assert long.seconds == pytest.approx(1000 * short.seconds, rel=0.01)


def test_blocks_share_what_fits_in_l2():
    found = estimate(naive, (16, 64), (32, 8), zeros(512, 64), zeros(64, 512), zeros(512, 512))
    busy_seconds = found.units["DRAM"] * (found.seconds - GPU.launch_seconds)
    each_array_once = 4 * (2 * 512 * 64 + 512 * 512) / GPU.dram_bytes_per_second
    assert busy_seconds == pytest.approx(each_array_once, rel=0.05)


def test_a_last_wave_costs_as_much_as_a_full_one():
    full, over = (estimate(sum_of_a_column, n, 32, zeros(2**13), 32, 999) for n in (132, 133))
    assert over.seconds > 1.6 * full.seconds


def test_lanes_that_part_ways_take_both_paths():
    @cuda.jit
    def branch(x, group):
        value = x[cuda.grid(1)]
        if cuda.threadIdx.x // group % 2:
            for _ in range(500):
                value = value * value + value
        else:
            for _ in range(500):
                value = value * value - value
        x[cuda.grid(1)] = value

    divided, whole = (estimate(branch, 2**14, 64, zeros(2**20), group) for group in (1, 32))
    assert divided.seconds / whole.seconds == pytest.approx(2, rel=0.1)


def test_atomics_on_one_address_are_slower_and_the_data_decides():
    @cuda.jit
    def count(bins, keys):
        cuda.atomic.add(bins, keys[cuda.grid(1)], 1)

    bins, keys = zeros(2**16, dtype=np.int32), np.arange(2**18, dtype=np.int32) % 2**16
    spread, together = (estimate(count, 2**10, 256, bins, each) for each in (keys, 0 * keys))
    assert together.limit == "L2 atomics" and together.seconds > 10 * spread.seconds
    assert not bins.any()


def test_warps_that_have_left_do_not_hold_a_barrier_up():
    @cuda.jit
    def early(out):
        if cuda.threadIdx.x >= 32:
            return
        cuda.syncthreads()
        out[cuda.threadIdx.x] = cuda.shfl_down_sync(-1, 1, 1)

    assert estimate(early, 1, 70, zeros(32)).limit == "the launch"


def test_a_kernel_that_does_nothing():
    found = estimate(cuda.jit(lambda: None), 2**20, 1)
    assert found.limit == "block starts" and "block starts" in repr(found)


def test_a_huge_array_is_not_copied(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_COPIED_BYTES", 1024)
    found = estimate(gather, 1, 32, zeros(32), np.ones(1024, np.float32), 1)
    assert found.notes[-1].endswith(": x.")


def test_it_prints_as_an_estimate():
    found = estimate(sum_of_a_column, 1056, 64, zeros(2**17), 32, 32)
    for text in (repr(found), found._repr_html_()):
        assert "Estimate, not a measurement: sum_of_a_column takes about" in text
        assert "total += smem" in text and "was not compiled" in text
    assert max(map(len, repr(found).splitlines()[1:])) <= 100
    assert all(0 <= busy <= 1 for row in found.timeline.values() for busy in row)


def test_a_fault_of_a_sampled_thread_is_reported():
    with pytest.raises(ce.sim.OutOfBoundsError, match=r"x.* is outside the array"):
        estimate(gather, 4, 32, zeros(128), zeros(16), 1)
    assert ce.sim.run(gather, 1, 32, zeros(32), zeros(32), 1).global_load_sectors == 4


def test_a_spin_is_refused(monkeypatch):
    @cuda.jit
    def wait(flag):
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass

    monkeypatch.setattr(sampling, "MOST_LINES", 1000)
    with pytest.raises(ce.sim.TooLargeError, match="must not spin"):
        estimate(wait, 2, 32, zeros(1, dtype=np.int32))


def test_an_mbarrier_that_nobody_completes_is_refused():
    @cuda.jit
    def stuck():
        barrier = arch.shared_buffer(1, np.uint64)
        arch.mbarrier_init(barrier, 0, 1)
        arch.mbarrier_wait(barrier, 0, 0)

    with pytest.raises(ce.sim.UnsupportedError, match="waits on an mbarrier for ever"):
        estimate(stuck, 1, 1, shared_bytes=8)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("gather", 1, 32), TypeError, "must be a @cuda.jit function, not 'gather'"),
        ((gather, 0, 32), ValueError, "grid must be from"),
        ((gather, 1, 2048), ValueError, "block must be from"),
        ((gather, 1, 32, zeros(32)), TypeError, "cannot take 1 arguments"),
        ((gather, 1, 32, [0], zeros(32), 1), TypeError, "out is a list"),
    ],
)
def test_bad_input_is_named(args, error, message):
    with pytest.raises(error, match=message):
        estimate(*args)


def test_each_constant_says_where_it_came_from(tmp_path):
    stored = json.loads(constants.FILE.read_text(encoding="utf-8"))
    for entry in stored["constants"].values():
        assert entry["status"] in ("measured", "recorded", "published", "assumed")
        assert entry["source"] and entry["value"] > 0
    (later := tmp_path / "later.json").write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(ValueError, match="is in format 2"):
        constants.load(later)


def test_an_unrolled_loop_gets_the_trips_and_its_remainder_does_not():
    def loop(label, loads):
        body = ["LDG.E R2, [R4.64]"] * loads + ["FADD R0, R0, R2", f"@P0 BRA `({label})"]
        return f"{label}:\n" + "".join(f"  /*0000*/ {each} ;\n" for each in body)

    bodies = sass.bodies_of(loop(".L_x_0", 8) + loop(".L_x_1", 1) + "  /*0000*/ EXIT ;\n")
    contents = [machine_code._contents(body) for body in bodies]
    assert [each[Unit.ISSUE] for each in contents] == [1, 10, 3]
    found = dict.fromkeys(Kind, 0) | {Kind.LOAD: 4 * 8000}
    assert machine_code._trips(contents, found, 1)[1] == pytest.approx(1000, rel=0.01)


def test_without_a_compiler_it_says_so(monkeypatch):
    def missing():
        raise toolchain.SetupError("there is no ptxas")

    monkeypatch.setattr(toolchain, "require", missing)
    found = ce.sim.estimate(gather, 1, 32, zeros(32), zeros(32), 1)
    assert found.registers is None and "not compiled" in found.notes[0]


@pytest.mark.slow
@needs_compiler
def test_loads_that_the_compiler_merges_are_counted_once():
    @cuda.jit
    def outer_products(out, count):
        smem, acc = cuda.shared.array(1024, float32), cuda.local.array((4, 4), float32)
        acc[:] = 0
        for k in range(count):
            smem[cuda.threadIdx.x] = k
            cuda.syncthreads()
            for i in range(4):
                for j in range(4):
                    acc[i, j] += smem[i] * smem[4 * cuda.threadIdx.x + j]
            cuda.syncthreads()
        for i in range(4):
            for j in range(4):
                out[i, j, cuda.grid(1)] = acc[i, j]

    launch = outer_products, 132, 32, zeros(4, 4, 132 * 32), 1000
    for is_compiled, wavefronts in ((False, 1 + 16 * (1 + 4)), (True, 1 + 2 + 4)):
        found = ce.sim.estimate(*launch, compile=is_compiled)
        cycles = (found.seconds - GPU.launch_seconds) * GPU.clock_hertz
        assert found.units["L1 and shared memory"] * cycles == pytest.approx(
            1000 * wavefronts, rel=0.02
        )


@pytest.mark.slow
@needs_compiler
def test_loads_that_repeat_only_at_run_time_are_all_counted():
    @cuda.jit
    def follow_links(out, stride):
        links, at = cuda.shared.array(1024, np.int32), cuda.threadIdx.x * stride
        links[at] = at
        cuda.syncthreads()
        for _ in range(1000):
            at = links[at]
        out[cuda.grid(1)] = at

    found = ce.sim.estimate(follow_links, 132, 32, zeros(132 * 32), 32)
    assert (found.seconds - GPU.launch_seconds) * GPU.clock_hertz >= 1000 * 32


def test_a_warp_waits_for_a_result_only_where_it_needs_it():
    def pace(*loop):
        code = [sass.Instruction(*line.split(" ", 1)) for line in loop]
        return pacing.pace_of([[], code], np.array([1, 1000]), GPU)

    chain, apart = pace("DADD R2, R2, R8", "DADD R2, R2, R8"), pace("DADD R2, R4, R8")
    assert chain.cycles == pytest.approx(GPU.fp64_cycles) and apart.cycles < GPU.fp64_cycles / 2
    together = pace("LDG.E R2, [R8.64]", "LDG.E R3, [R8.64+0x4]", "FADD R0, R2, R3")
    indirect = pace("LDG.E.64 R2, [R8.64]", "LDG.E R4, [R2.64]", "FADD R0, R0, R4")
    assert (together.loads_in_flight, indirect.loads_in_flight) == (2, 1)


def test_what_only_the_last_block_does_is_counted_once():
    @cuda.jit
    def finish(out, x, arrivals):
        if cuda.atomic.add(arrivals, 0, 1) == cuda.gridDim.x - 1:
            for i in range(x.size):
                out[i] = x[32 * i % x.size]

    few, many = (
        estimate(finish, blocks, 1, zeros(999), zeros(999), zeros(1, dtype=np.int32))
        for blocks in (100, 20000)
    )
    assert few.block_cycles > 999 * GPU.l1_cycles and "out[i]" in few.lines[0][0].source
    assert many.seconds < 2 * few.seconds


@pytest.mark.slow
@needs_compiler
def test_a_counter_that_gives_out_places_is_not_taken_for_arrivals():
    @cuda.jit
    def compact(out, count):
        if cuda.blockIdx.x % 100 == 18:  # So is the first block that is sampled.
            out[cuda.atomic.add(count, 0, 1)] = 1

    found = ce.sim.estimate(compact, 1000, 1, zeros(10), zeros(1, dtype=np.int32))
    assert "uses an atomic's result" in found.notes[0]


def test_a_launch_outlives_the_workspace_of_its_call():
    def split(a, b, d):
        ce.gemm(a, b, out=d, split_k=8)

    launches = launches_of(split, *blank_operands((64, 64, 4096), "f16"))
    arrays = [array for launch in launches for array in arrays_in(launch.args)]
    assert len(arrays) > 3  # A, B, D and the workspace
    for array in arrays:
        assert array.owner.span[0] <= array.span[0] <= array.span[1] <= array.owner.span[1]


def errors_of(rungs):
    """Each rung's estimated seconds, and its error against the recording."""
    speeds, shape = climbing.speeds_in(recorded.load("ladder")), climbing.TIMED_SHAPE
    for rung in rungs:
        operands = blank_operands(shape, rung.dtype, rung.out_dtype, b_order=rung.b_order)
        (launch,) = launches_of(rung.gemm, *operands)
        seconds = estimate_launch(launch).seconds
        yield seconds, seconds * speeds[rung.name].tflops / (2e-12 * math.prod(shape)) - 1


@pytest.mark.slow
@needs_compiler
def test_a_plain_rung_and_a_pipelined_one_are_near_their_recordings():
    rungs = [rung for rung in RUNGS if rung.name in ("coalesced", "TMA + wgmma")]
    assert [abs(error) <= 0.2 for _, error in errors_of(rungs)] == [True, True]


@pytest.mark.exhaustive
@needs_compiler
def test_it_orders_the_ladder():
    seconds, errors = zip(*errors_of(RUNGS), strict=True)
    assert np.median(np.abs(errors)) <= 0.2
    assert all(lower > higher for lower, higher in itertools.pairwise(seconds))
