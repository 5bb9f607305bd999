"""`grouped_gemm` with offsets, held to float64."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.epilogue import formulas
from cutlass_edu.kernel import TileOrder
from cutlass_edu.kernel.ragged import Ragged
from cutlass_edu.models import grouped, ragged_call
from cutlass_edu.runtime import View, resolve_backend
from cutlass_edu.runtime.arrays import host_buffer
from cutlass_edu.timing.exact import small_integers

F16, BF16 = np.float16, ml_dtypes.bfloat16
HOPPER = ce.GemmConfig("hopper", (64, 32, 64), stages=2, schedule="persistent")
MULTISTAGE = ce.GemmConfig("multistage", (16, 32, 32), stages=2, warps=(1, 1))
SIMT = ce.GemmConfig("simt", (16, 32, 8), warps=(1, 1), schedule="persistent")
CONFIGS = {
    "hopper": HOPPER,
    "multistage": MULTISTAGE,
    "simt": SIMT,
    "cluster along M": replace(HOPPER, cluster=(2, 1)),
    "cluster along N": replace(HOPPER, cluster=(1, 2)),
    "a block a tile": replace(HOPPER, cluster=(1, 2), schedule="data_parallel"),
    "ping-pong": replace(HOPPER, pingpong=True),
    "transposed": replace(HOPPER, tile=(16, 64, 64), transposed=True),
}
SIZES = st.lists(st.sampled_from([0, 0, 1, 2, 15, 16, 17, 40, 64, 65]), min_size=1, max_size=4)


def few_examples(count):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def small(backend, config=None):
    """A simulated GPU so small that each worker gets several tiles."""
    if backend == "gpu":
        if config and config.family == "hopper" and resolve_backend("gpu").sm != 90:
            pytest.skip("needs Hopper")
        return backend
    return replace(
        resolve_backend(backend), sm_count=2 * math.prod(config.cluster if config else ())
    )


def ranges(ends):
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def cut_rows(a, b, ends, function=lambda x, group, rows: x):
    d = np.zeros((len(a), b.shape[2]))
    for group, rows in enumerate(ranges(ends)):
        d[rows] = function(np.float64(a[rows]) @ np.float64(b[group]), group, rows)
    return d


def cut_k(a, b, ends):
    return np.array([np.float64(a[:, ks]) @ np.float64(b[ks]) for ks in ranges(ends)])


def operands(m, n, k, groups, dtype=F16):
    b = small_integers(groups * n, k, dtype=dtype, seed=1).reshape(groups, n, k)
    return small_integers(m, k, dtype=dtype), b.swapaxes(1, 2)


def k_operands(m, n, k, dtype=F16):
    return small_integers(k, m, dtype=dtype).T, small_integers(k, n, dtype=dtype, seed=1)


def in_frame(*shape, dtype=F16):
    """An array of 7s inside a larger one, and a check that nothing around it has changed."""
    frame = np.full([extent + 16 for extent in shape], 7, dtype)
    inside = tuple(slice(8, 8 + extent) for extent in shape)

    def is_untouched():
        outside = frame.copy()
        outside[inside] = 7
        return (outside == 7).all()

    return frame[inside], is_untouched


# The scheduler alone.


@cuda.jit
def note_tiles(scheduler, schedule, notes):
    for turn in range(scheduler.count(schedule)):
        work = scheduler.work(schedule, turn)
        notes[cuda.blockIdx.x, turn, 0] = work.batch
        notes[cuda.blockIdx.x, turn, 1] = work.row
        notes[cuda.blockIdx.x, turn, 2] = work.column
        notes[cuda.blockIdx.x, turn, 3] = work.end


@pytest.mark.slow
@few_examples(15)
@given(
    ends=st.lists(st.integers(-5, 60) | st.sampled_from([-(2**31), 2**31 - 1]), max_size=6),
    is_sorted=st.booleans(),
    cluster=st.sampled_from([(1, 1), (2, 1), (1, 2)]),
    band=st.integers(1, 4),
)
@example(ends=[i // 6 for i in range(300)], is_sorted=True, cluster=(1, 1), band=2)
def test_each_tile_is_given_out_once_whatever_the_offsets(ends, is_sorted, cluster, band):
    ends, rows, workers = np.int32(sorted(ends) if is_sorted else ends), 50, 3
    scheduler = Ragged(TileOrder((4, 8, 8), cluster, band))
    schedule = scheduler.schedule((len(ends), rows, 30, 8))
    schedule = scheduler.with_tables(schedule, len(ends), host_buffer)
    scheduler.listing(schedule, View.of_numpy(ends), [], 1).bind("sim")()
    notes = np.full((workers * math.prod(cluster), 100, 4), -1, np.int32)
    ce.launch(note_tiles, len(notes), 1, scheduler, schedule, notes, backend="sim")

    wanted = [
        [group, row, column, own.stop]
        for group, own in enumerate(ranges(np.maximum.accumulate(ends.clip(0, rows))))
        for top in range(own.start, own.stop, scheduler.height)
        for row in range(top, top + scheduler.height, 4)
        for column in range(0, 32, 8)
    ]
    assert sorted(notes[notes[..., 0] >= 0].tolist()) == wanted
    assert np.ptp((notes[..., 0] >= 0).sum(axis=1)) <= 1
    assert len(wanted) <= schedule.pieces * math.prod(cluster)


# Offsets that cut the rows.


def some_slow(names, quick):
    marks = [pytest.mark.slow], [pytest.mark.exhaustive]
    return [pytest.param(name, marks=marks[name not in quick]) for name in sorted(names)]


@pytest.mark.parametrize("name", some_slow(CONFIGS, ["hopper", "multistage"]))
@few_examples(4)
@given(sizes=SIZES, spare=st.sampled_from([0, 1, 20]), n=st.sampled_from([8, 27, 40]))
@example(sizes=[0, 70, 1, 0, 17], spare=3, n=24)
def test_groups_of_rows_are_exact(backend, name, sizes, spare, n):
    config, ends = CONFIGS[name], np.cumsum(sizes, dtype=np.int32)
    a, b = operands(ends[-1] + spare, n, 24, len(ends))
    a[ends[-1] :] = np.nan
    out, is_untouched = in_frame(len(a), n)
    ce.grouped_gemm(a, b, offsets=ends, out=out, config=config, backend=small(backend, config))
    np.testing.assert_array_equal(out, cut_rows(a, b, ends))
    assert is_untouched()


@pytest.mark.parametrize("name", some_slow(["hopper", "multistage", "simt"], ["hopper"]))
@pytest.mark.parametrize("k", [1, 32])
def test_a_group_starts_at_any_row_of_a_column_major_a(backend, name, k):
    config, ends = CONFIGS[name], np.int32([3, 32])
    a, b = operands(32, 8, k, 2)
    keywords = {"offsets": ends, "config": config, "backend": small(backend, config)}
    d = ce.grouped_gemm(np.asfortranarray(a), b, **keywords)
    np.testing.assert_array_equal(d, cut_rows(a, b, ends))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simt", "cluster along M", "a block a tile"])
def test_other_kernels_cut_both_axes(backend, name):
    config, ends = CONFIGS[name], np.int32([1, 1, 19] if name == "simt" else [1, 1, 131])
    keywords = {"offsets": ends, "config": config, "backend": small(backend, config)}
    a, b = operands(ends[-1] + 2, 24, 8, 3)
    np.testing.assert_array_equal(ce.grouped_gemm(a, b, **keywords), cut_rows(a, b, ends))
    a, b = k_operands(16, 24, ends[-1] + 2)
    np.testing.assert_array_equal(ce.grouped_gemm(a, b, **keywords), cut_k(a, b, ends))


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        pytest.param(75, F16, marks=pytest.mark.slow),
        pytest.param(90, ml_dtypes.float8_e4m3fn, marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [(80, BF16), (90, np.int8), (90, np.float32), (90, np.float64)]
        ),
    ],
)
def test_the_chosen_kernel_suits_the_type_and_the_gpu(backend, arch, dtype):
    ends, keywords = np.int32([3, 9]), {"backend": f"{backend}:sm_{arch}"}
    if backend == "gpu" and resolve_backend("gpu").sm < arch:
        pytest.skip(f"needs sm_{arch}")
    a, b = operands(10, 5, 7, 2, dtype)
    d = ce.grouped_gemm(a, b, offsets=ends, **keywords)
    np.testing.assert_array_equal(np.float64(d), cut_rows(a, b, ends))
    a, b = small_integers(7, 10, dtype=dtype), small_integers(10, 5, dtype=dtype)  # A is K-major.
    d = ce.grouped_gemm(a, b, offsets=ends, **keywords)
    np.testing.assert_array_equal(np.float64(d), cut_k(a, b, ends))


@pytest.mark.parametrize(
    ("rows", "n", "is_wide"), [(16384, 1408, True), (1024, 1408, False), (16384, 384, False)]
)
def test_only_large_groups_that_fill_it_get_the_wide_tile(rows, n, is_wide):
    a, b = np.empty((rows, 256), F16), np.empty((64, 256, n), F16)
    planned = grouped.plan_with_offsets(a, b, np.zeros(64, np.int32), backend="sim")
    assert (planned.config.tile == (128, 256, 64)) == is_wide


def test_whole_chunks_go_by_tma_and_a_groups_last_does_not():
    a, b = operands(64, 32, 8, 2)
    stores = {}
    for name, ends in {"whole": [32, 64], "ragged": [35, 64]}.items():
        with pytest.MonkeyPatch.context() as patch:
            sent, send = stores.setdefault(name, []), ce.arch.tma_store.meaning
            note = lambda *args, sent=sent, send=send: sent.append(args[1][1]) or send(*args)  # noqa: E731
            patch.setattr(ce.arch.tma_store, "meaning", note)
            ce.grouped_gemm(a, b, offsets=np.int32(ends), config=HOPPER, backend="sim")
    assert sorted(stores["whole"]) == [0, 16, 32, 48]
    assert sorted(stores["ragged"]) == [0, 16, 35]


@pytest.mark.slow
def test_keywords_reach_each_group_and_not_the_rows_after(backend):
    ends, (a, b) = np.int32([5, 5, 22]), operands(25, 16, 8, 3)
    bias, scale = small_integers(3, 16, dtype=F16), small_integers(3, 16, dtype=np.float32, seed=2)
    c = small_integers(25, 16, dtype=F16, seed=3)
    wanted = cut_rows(
        a, b, ends, lambda x, g, rows: np.maximum(2 * x * scale[g] + c[rows] + bias[g], 0)
    )
    ce.grouped_gemm(
        a, b, c, offsets=ends, alpha=2, bias=bias, scale_b=scale, activation="relu", out=c,
        backend=backend,
    )  # fmt: skip
    np.testing.assert_array_equal(c, wanted)


REDUCTIONS = {"rows": ("row", "max"), "columns": ("column", "sum"), "largest": ("all", "max")}


@ce.epilogue.custom(outputs=["d", "gate"], reductions=REDUCTIONS)
def gated(gate, up, weight, shift):
    x = max(gate, 0) * up * weight + shift
    return x, gate, x, x, x


@pytest.mark.parametrize(
    "name", some_slow(CONFIGS.keys() - {"transposed"}, ["hopper", "multistage"])
)
def test_a_custom_epilogue_with_two_bs_and_reductions(backend, name):
    config = CONFIGS[name]
    height = config.tile[0] * config.cluster[0]
    ends = np.int32([3, 3, height + 5])
    a, both = operands(height + 8, 48, 8, 3)
    gate, up = both[..., :24], both[..., 24:]
    weight, shift = small_integers(len(a), 1, dtype=F16), small_integers(3, 24, dtype=F16)[:, None]
    found = ce.grouped_gemm(
        a, (gate, up), offsets=ends, epilogue=gated, inputs={"weight": weight, "shift": shift},
        out_dtype=np.float32, config=config, backend=small(backend, config),
    )  # fmt: skip
    before = cut_rows(a, gate, ends)
    d = cut_rows(a, up, ends, lambda x, g, r: before[r].clip(0) * x * weight[r] + shift[g])
    groups = [d[rows] for rows in ranges(ends)]
    columns, largest = [x.sum(0) for x in groups], [x.max(initial=-np.inf) for x in groups]
    for result, wanted in zip(found, [d, before, d.max(1), columns, largest], strict=True):
        np.testing.assert_array_equal(result, wanted)
        assert result.shape == np.shape(wanted)


@pytest.mark.parametrize("shape", [(0, 8, 8, 2), (5, 0, 8, 2), (5, 8, 0, 2), (5, 8, 8, 0)])
@pytest.mark.parametrize("for_each_group", [False, True])
def test_empty_shapes(backend, shape, for_each_group):
    m, n, k, groups = shape
    (a, b), bias = operands(*shape), np.ones((groups, n) if for_each_group else n, F16)
    ends, out = np.int32([min(m, 1), min(m, 3)][:groups]), np.full((m, n), 7, F16)
    ce.grouped_gemm(a, b, offsets=ends, bias=bias, out=out, backend=backend)
    np.testing.assert_array_equal(out, cut_rows(a, b, ends, lambda x, *_: x + 1))
    a, b = k_operands(m, n, k)
    d = ce.grouped_gemm(a, b, offsets=np.int32([0, k][:groups]), backend=backend)
    assert d.shape == (groups, m, n)
    np.testing.assert_array_equal(d, cut_k(a, b, [0, k][:groups]).reshape(d.shape))


# Offsets that cut K.


@pytest.mark.parametrize("name", some_slow(CONFIGS, ["hopper", "multistage"]))
@few_examples(4)
@given(sizes=SIZES, spare=st.sampled_from([0, 1, 130]), n=st.sampled_from([8, 27]))
@example(sizes=[0, 3, 60, 1, 0, 65], spare=0, n=24)
def test_groups_along_k_are_exact_and_keep_to_themselves(backend, name, sizes, spare, n):
    config, ends = CONFIGS[name], np.cumsum(sizes, dtype=np.int32)
    a, b = k_operands(16, n, ends[-1] + spare)
    for poisoned in ranges(ends)[len(ends) // 2], slice(ends[-1], None):
        a[:, poisoned] = b[poisoned] = np.nan
    d = ce.grouped_gemm(a, b, offsets=ends, config=config, backend=small(backend, config))
    np.testing.assert_array_equal(d, cut_k(a, b, ends))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper", "multistage"])
def test_groups_along_k_take_two_bs(backend, name):
    ends, (a, both), config = np.int32([0, 9]), k_operands(8, 16, 12), CONFIGS[name]
    first, second = both[:, :8], both[:, 8:]
    d = ce.grouped_gemm(
        a, (first, second), offsets=ends, epilogue=ce.epilogue.custom(lambda x, y: x - 2 * y),
        config=config, backend=small(backend, config),
    )  # fmt: skip
    np.testing.assert_array_equal(d, cut_k(a, first, ends) - 2 * cut_k(a, second, ends))


# New routing, and wrong arguments.


def test_groups_in_a_list_share_one_epilogue(monkeypatch):
    fused, fuse = [], formulas.Keywords.fuse
    monkeypatch.setattr(formulas.Keywords, "fuse", lambda *x: fused.append(x) or fuse(*x))
    a, b = operands(11, 8, 8, 3)
    results = ce.grouped_gemm(np.split(a, [1, 4]), list(b), alpha=[1, 0, 1], backend="sim")
    assert len(fused) == 2
    wanted = cut_rows(a, b, [1, 4, 11], lambda x, group, _: x * (group != 1))
    np.testing.assert_array_equal(np.vstack(results), wanted)


def test_new_routing_plans_nothing(monkeypatch):
    a, b = operands(9, 8, 8, 2)
    ce.grouped_gemm(a, b, offsets=np.int32([4, 9]), backend="sim")
    monkeypatch.setattr(ragged_call, "RaggedPlanner", None)
    monkeypatch.setattr(ragged_call, "check_product", None)
    d = ce.grouped_gemm(a, b, offsets=np.int32([0, 2]), backend="sim")
    np.testing.assert_array_equal(d, cut_rows(a, b, [0, 2]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper", "multistage"])
@pytest.mark.parametrize("ends", [[12, -4, 2**31 - 1], [-(2**31), 19, 3]])
def test_bad_offsets_that_the_host_cannot_see_touch_nothing_else(backend, name, ends, monkeypatch):
    """The simulator reports any access outside an array, and any two writes of one element."""
    monkeypatch.setattr(grouped, "_check_on_host", lambda *arguments: None)
    ends, config = np.int32(ends), CONFIGS[name]
    keywords = {"offsets": ends, "config": config, "backend": small(backend, config)}
    (a, b), (out, is_untouched) = operands(20, 8, 8, 3), in_frame(20, 8)
    ce.grouped_gemm(a, b, out=out, **keywords)
    np.testing.assert_array_equal(out, cut_rows(a, b, np.maximum.accumulate(ends.clip(0, 20))))
    assert is_untouched()
    (a, b), (out, is_untouched) = k_operands(8, 8, 20), in_frame(3, 8, 8)
    ce.grouped_gemm(a, b, out=out, **keywords)
    assert np.isfinite(out).all() and is_untouched()


A, B = operands(6, 8, 4, 2)
STREAM_K = replace(HOPPER, schedule="stream_k")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"offsets": np.int32([4, 3])}, ValueError, r"offsets\[0\] is 4 and offsets\[1\] is 3"),
        ({"offsets": np.int32([-1, 3])}, ValueError, r"starts at 0 and offsets\[0\] is -1"),
        ({"offsets": np.int32([4, 7])}, ValueError, r"offsets\[1\] is 7, but a has only 6 rows"),
        ({"b": B[0], "out": None}, ValueError, r"offsets\[1\] is 6, but a has only 4 columns"),
        ({"offsets": np.int64([4, 6])}, TypeError, "offsets has type int64"),
        ({"offsets": [4, 6]}, TypeError, "array of int32, not list"),
        ({"offsets": np.int32([[4, 6]])}, ValueError, r"not shape \(1, 2\)"),
        ({"offsets": np.int32([0, 4, 6])}, ValueError, "b has 2 groups, but offsets has 3"),
        ({"a": A[None]}, ValueError, r"a has shape \(1, 6, 4\)"),
        ({"a": A[:, :3]}, ValueError, "inner extents 3 and 4"),
        ({"a": [A, A]}, TypeError, "not lists"),
        ({"b": np.float32(B)}, TypeError, "cast one"),
        ({"out": np.ones((2, 6, 8), F16)}, ValueError, r"the result's is \(6, 8\)"),
        ({"bias": np.ones((3, 8), F16)}, ValueError, "bias must have one value per column"),
        ({"b": ce.quantize(B[0], "int8", group=None)}, TypeError, "cannot be a QuantizedMatrix"),
        ({"split_k": 2}, ValueError, "split_k cannot be 2"),
        ({"config": replace(HOPPER, clipped=True)}, ValueError, "cannot have clipped=True"),
        ({"config": STREAM_K}, ValueError, "not 'stream_k'"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(changes, error, message):
    out = np.full((6, 8), 7, F16)
    arguments = {"a": A, "b": B, "offsets": np.int32([4, 6]), "out": out, "backend": "sim"}
    with pytest.raises(error, match=message):
        ce.grouped_gemm(**arguments | changes)
    assert (out == 7).all()


# Machine code, and a real GPU.


@pytest.mark.parametrize(
    ("arch", "axis"),
    [
        pytest.param(90, "m", marks=pytest.mark.slow),
        pytest.param(90, "k", marks=pytest.mark.slow),
        *(pytest.param(sm, x, marks=pytest.mark.exhaustive) for sm in (75, 80) for x in "mk"),
    ],
)
def test_a_large_product_assembles_with_no_warning_and_no_spill_of_its_own(arch, axis):
    x, backend = np.empty((8192, 1024), F16), resolve_backend(f"sim:sm_{arch}")
    a, b = (x, np.empty((8, 2048, 1024), F16).swapaxes(1, 2)) if axis == "m" else (x.T, x)
    planned = grouped.plan_with_offsets(a, b, np.zeros(8, np.int32), backend=backend)
    assert not planned.copies
    spilled = 0
    if (arch, axis) == (80, "m"):  # This tile spills with no offsets too, in its loop for edges.
        spilled = ce.plan(a, b[0], config=planned.config, backend=backend).compile()[0].stack_bytes
    for launch in planned.program.launches:
        compiled = launch.compile(backend)
        assert compiled.stack_bytes <= spilled
        assert "C75" not in compiled.log


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [8, 300])
def test_a_graph_follows_new_routing_at_full_size(groups):
    torch = pytest.importorskip("torch")
    random, (m, n, k) = np.random.default_rng(0), (8200, 1032, 520)
    x, dy = (torch.randint(-2, 3, (m, extent), device="cuda").half() for extent in (k, n))
    weight = torch.randint(-2, 3, (groups, n, k), device="cuda").half()
    offsets = torch.zeros(groups, dtype=torch.int32, device="cuda")

    def both():
        y = ce.grouped_gemm(x, weight.mT, offsets=offsets)
        return y, ce.grouped_gemm(dy.T, x, offsets=offsets, out_dtype=torch.float32)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, to_weight = both()
    for spare in 0, 1, 700:
        ends = random.multinomial(m - spare, random.dirichlet(np.full(groups, 0.3))).cumsum()
        offsets.copy_(torch.from_numpy(ends))
        graph.replay()
        assert not y[ends[-1] :].any()
        for g, rows in enumerate(ranges(ends)):
            assert torch.equal(y[rows], (x[rows].double() @ weight[g].double().T).half())
            assert torch.equal(to_weight[g].double(), dy[rows].double().T @ x[rows].double())
