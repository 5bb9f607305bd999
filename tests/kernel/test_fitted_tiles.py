"""Tiles that fit a shape: transposed products, any width, large clusters and clipped edges."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.epilogue import DirectStore, StagedStore, TmaStore
from cutlass_edu.epilogue.staged import WarpgroupStore
from cutlass_edu.profiler.selection import config_named
from cutlass_edu.runtime import View

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def hopper(m, n, k=64, **choices):
    return ce.GemmConfig("hopper", (m, n, k), **{"schedule": "persistent"} | choices)


def small_integers(shape, dtype, order="C", seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype, order=order)


def assert_exact(config, shape, backend, dtype=BF16, orders="CF", **options):
    m, n, k = shape
    a, b = small_integers((m, k), dtype, orders[0]), small_integers((k, n), dtype, orders[1], 1)
    d = ce.gemm(a, b, config=config, backend=backend, **options)
    np.testing.assert_array_equal(d, (a.astype(float) @ b.astype(float)).astype(d.dtype))


TRANSPOSED = hopper(24, 64, transposed=True, stages=2)


def small_gpu(backend, config):
    """The simulator with room for one cluster, whose blocks therefore meet several tiles."""
    if backend != "sim":
        return backend
    return replace(ce.runtime.resolve_backend("sim"), sm_count=int(np.prod(config.cluster)))


def planned(config, shape, **options):
    m, n, k = shape
    a, b = View.placeholder((m, k), BF16), View.placeholder((n, k), BF16)
    return ce.plan(a, b.T, config=config, backend="sim", **options).launches[0]


def report_of(config, shape, orders="CF"):
    with ce.sim.reports() as reports:
        assert_exact(config, shape, "sim", orders=orders)
    return reports[0]


CASES = [
    (hopper(40, 64, transposed=True, stages=2), (50, 72, 136), "CF"),
    (hopper(24, 128, transposed=True, clipped=True, chunk=8), (30, 136, 64), "CC"),
    (hopper(48, 64, transposed=True, clipped=True, pingpong=True), (104, 40, 72), "FC"),
    (hopper(320, 64, transposed=True, clipped=True), (200, 24, 16), "CF"),
    (hopper(192, 224, clipped=True), (136, 168, 16), "CC"),
    (hopper(208, 192, transposed=True, clipped=True), (140, 24, 16), "CF"),
    (hopper(64, 288, clipped=True), (20, 200, 16), "CC"),
    (hopper(64, 40, cluster=(2, 1), chunk=40, stages=2), (70, 48, 136), "CF"),
    (hopper(64, 40, cluster=(4, 2), clipped=True, stages=2), (70, 88, 200), "CF"),
    (hopper(40, 64, cluster=(2, 4), transposed=True, clipped=True, stages=2), (43, 72, 200), "CC"),
    (replace(TRANSPOSED, schedule="split_k_serial", split_k=2, clipped=True), (30, 40, 136), "CF"),
    (replace(TRANSPOSED, schedule="split_k_parallel", split_k=2), (30, 40, 136), "CF"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "shape", "orders"), CASES, ids=[str(x[0]) for x in CASES])
def test_each_variant_is_exact(config, shape, orders, backend):
    assert_exact(config, shape, small_gpu(backend, config), orders=orders)


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["CF", "CC", "FC"])
@pytest.mark.parametrize(
    "config",
    [
        hopper(208, 128, transposed=True, clipped=True, cluster=(1, 2)),
        hopper(320, 128, transposed=True, cluster=(2, 4)),
        hopper(80, 64, transposed=True, clipped=True, cluster=(2, 4), schedule="stream_k"),
        hopper(256, 144, clipped=True, chunk=72, cluster=(4, 2)),
        hopper(192, 96, clipped=True, cluster=(2, 2)),
        hopper(192, 224, clipped=True, cluster=(1, 2)),
        hopper(208, 192, transposed=True, clipped=True, cluster=(2, 1)),
    ],
    ids=str,
)
def test_full_size(config, orders):
    assert_exact(config, (2184, 1560, 1000), "gpu", orders=orders, out_dtype=np.float32)
    assert_exact(config, (2184, 1560, 1000), "gpu", orders=orders)


@pytest.mark.parametrize("columns", [40, 36, 35], ids=["tma", "vectors", "elements"])
@pytest.mark.parametrize("out_dtype", [BF16, np.float32, E4M3])
def test_each_way_of_storing_a_transposed_tile(columns, out_dtype, backend):
    columns += 8 * (out_dtype is E4M3 and columns == 40)
    assert_exact(TRANSPOSED, (20, columns, 16), backend, out_dtype=out_dtype)


@pytest.mark.parametrize(
    ("dtype", "options"), [(np.int8, {}), (np.float32, {"tf32": True}), (E4M3, {})]
)
def test_each_type_transposed_and_clipped(dtype, options, backend):
    config = hopper(32, 64, 128 // np.dtype(dtype).itemsize, transposed=True, clipped=True)
    assert_exact(config, (19, 24, 48), backend, dtype, **options)


def test_a_transposed_tile_gets_each_input_of_the_epilogue_in_its_place(backend):
    a, b, c = (small_integers(x, BF16, seed=1) for x in ((20, 16), (16, 40), (20, 40)))
    bias, rows = np.arange(40, dtype=np.float32), np.arange(20, dtype=np.float32) % 3
    expected = rows[:, None] * (np.float32(a) @ np.float32(b)) + 2 * np.float32(c) + bias
    ce.gemm(
        a, b, c, beta=2, bias=bias, scale_a=rows, activation="relu", out=c,
        config=replace(TRANSPOSED, clipped=True), backend=backend,
    )  # fmt: skip
    np.testing.assert_array_equal(c, np.maximum(expected, 0).astype(BF16))


@pytest.mark.slow
@pytest.mark.parametrize("config", [TRANSPOSED, hopper(64, 24, chunk=24)], ids=str)
def test_reductions_see_nothing_of_what_clipping_leaves_unfetched(config, backend):
    reductions = {"rows": ("row", "sum"), "columns": ("column", "max"), "least": ("all", "min")}
    tree = ce.epilogue.custom(lambda x, shift: (x + shift, x, x, x), reductions=reductions)
    a, b = small_integers((29, 16), BF16), small_integers((16, 40), BF16, "F", 1)
    shift, x = small_integers((29, 40), BF16, seed=2), np.float32(a) @ np.float32(b)
    config = replace(config, clipped=True)
    results = ce.gemm(a, b, epilogue=tree, inputs={"shift": shift}, config=config, backend=backend)
    for result, expected in zip(results, (x + shift, x.sum(1), x.max(0), x.min()), strict=True):
        np.testing.assert_array_equal(np.float32(result), expected)


def test_two_bs_are_clipped_alike(backend):
    a, *bs = (small_integers((20, 16), BF16, seed=seed) for seed in range(3))
    difference = ce.epilogue.custom(lambda x, y: x - y)
    config = hopper(64, 64, clipped=True)
    d = ce.gemm(a, (bs[0].T, bs[1].T), epilogue=difference, config=config, backend=backend)
    np.testing.assert_array_equal(np.float32(d), np.float32(a) @ np.float32(bs[0] - bs[1]).T)
    with pytest.raises(ValueError, match=r"two Bs .* cannot be transposed"):
        ce.gemm(a, (a.T, a.T), epilogue=difference, config=TRANSPOSED, backend=backend)


@pytest.mark.slow
def test_each_problem_of_a_group_has_its_own_edges(backend):
    a = [small_integers((m, k), BF16) for m, k in ((3, 16), (30, 0), (25, 24))]
    b = [small_integers((each.shape[1], 40), BF16) for each in a]
    products = ce.grouped_gemm(a, b, config=replace(TRANSPOSED, clipped=True), backend=backend)
    for left, right, d in zip(a, b, products, strict=True):
        np.testing.assert_array_equal(d.astype(float), left.astype(float) @ right.astype(float))


@pytest.mark.slow
@pytest.mark.parametrize("config", [TRANSPOSED, hopper(64, 24, chunk=24)], ids=str)
def test_groups_that_start_on_any_row(config, backend):
    a, b = small_integers((45, 16), BF16), small_integers((2, 32, 16), BF16, seed=1).swapaxes(1, 2)
    d = ce.grouped_gemm(a, b, offsets=np.int32([13, 45]), config=config, backend=backend)
    first, second = np.float32(a) @ np.float32(b)
    np.testing.assert_array_equal(np.float32(d), np.concatenate([first[:13], second[13:]]))


@pytest.mark.parametrize(
    ("config", "rows", "kind", "columns"),
    [
        (hopper(104, 64, transposed=True, chunk=104), 4096, WarpgroupStore, 104),
        (hopper(104, 64, transposed=True, chunk=104, schedule="stream_k"), 4096, TmaStore, 104),
        (hopper(104, 64, transposed=True), 4092, StagedStore, 104),
        (hopper(128, 200, chunk=40), 4096, TmaStore, 40),
        (hopper(128, 200), 4096, DirectStore, None),
    ],
)
def test_the_store_that_a_tile_gets(config, rows, kind, columns):
    store = planned(config, (4096, rows, 4096)).args[-2]
    assert (type(store), getattr(store, "columns", None)) == (kind, columns)


@pytest.mark.parametrize(
    ("config", "stages"),
    [
        (hopper(192, 224), 4),
        (hopper(192, 224, chunk=32), 3),
        (hopper(304, 128, transposed=True), 4),
        (hopper(192, 256), 3),
        (hopper(128, 144), 6),
        (hopper(128, 208), 5),
    ],
    ids=str,
)
def test_only_a_fourth_stage_takes_room_from_the_epilogue(config, stages):
    _, _, mainloop, _, store, _ = planned(config, (4096, 4096, 4096)).args
    assert mainloop.stages == stages and isinstance(store, TmaStore)


@pytest.mark.parametrize("config", [TRANSPOSED, hopper(64, 40, chunk=40)], ids=str)
def test_staging_has_no_bank_conflicts(config):
    report = report_of(config, (24, 40, 16))
    assert report.shared_store_wavefronts > 0 == report.bank_conflicts


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"tile": (320, 128, 64)}, "whole strips of 64 rows"),
        ({"tile": (128, 104, 64), "transposed": True}, "whole strips of 64 columns"),
        ({"tile": (64, 264, 64)}, "multiple of 16, not 264"),
        ({"chunk": 24}, "divides 64, not 24"),
        ({"family": "simt", "clipped": True}, "clipped is for the hopper family"),
    ],
)
def test_what_cannot_work_says_why(choices, message):
    with pytest.raises(ValueError, match=message):
        planned(replace(hopper(64, 64), **choices), (8, 8, 8))


@pytest.mark.parametrize(("k", "order"), [(1, "C"), (32, "F")])
def test_a_plan_takes_an_order_that_its_fitted_tile_cannot(k, order):
    weights = View.placeholder((4096, 4096), np.float16)
    plans = (ce.plan(weights[:m], weights.T, backend="sim") for m in range(8, 4096, 16))
    ready = next(plan for plan in plans if plan.config.tile[0] % 16)
    a, b = small_integers((24, k), np.float16, order), small_integers((k, 16), np.float16, "F")
    np.testing.assert_array_equal(ready(a, b), a @ b)
    with pytest.raises(ValueError, match="an MN-major tile's extent is a multiple of 16"):
        ce.plan(weights[:40], weights.T, config=ready.config, backend="sim")(a, b)


def test_a_name_gives_back_its_configuration():
    config = hopper(104, 64, 128, transposed=True, clipped=True, chunk=104, tma_scales=True)
    assert str(config) == "hopper_104x64x128_persistent_transposed_clipped_104chunk_tmascales"
    assert config_named(str(config)) == config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "store"),
    [
        (hopper(320, 128, transposed=True, clipped=True, cluster=(2, 4)), r"STSM\.16\.MT88\.4"),
        (hopper(192, 224, clipped=True), r"STSM\.16\.M88\.4"),
        pytest.param(
            hopper(128, 200, clipped=True, chunk=40, cluster=(2, 1)),
            r"STSM\.16\.M88\.2",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["transposed", "three wide strips", "odd width"],
)
def test_machine_code(config, store):
    compiled = planned(config, (4096, 4096, 4096)).compile(ce.runtime.resolve_backend("sim"))
    assert not re.search(r"C75(0[4-9]|1[0-5])", compiled.log), compiled.log
    assert "__local_depot" not in compiled.ptx
    assert compiled.spill_bytes == 0
    assert re.search(store, compiled.sass())
    assert "UTMASTG" in compiled.sass()
