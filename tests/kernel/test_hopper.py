"""Each way of putting the Hopper kernel together gives the exact product of small integers."""

import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.dtypes import F16
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.warp import SharedOperand, WarpgroupMma

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def hopper(m, n, k=64, **choices):
    return GemmConfig("hopper", (m, n, k), **{"schedule": "persistent"} | choices)


def small_integers(shape, dtype, order="C", seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype, order=order)


def assert_exact(config, shape, backend, dtype=BF16, orders="CF", **options):
    m, n, k = shape
    a, b = small_integers((m, k), dtype, orders[0]), small_integers((k, n), dtype, orders[1], 1)
    d = ce.gemm(a, b, config=config, backend=backend, **options)
    np.testing.assert_array_equal(d, (a.astype(float) @ b.astype(float)).astype(d.dtype))


@pytest.fixture
def few_multiprocessors(backend):
    """A GPU so small that each block gets several tiles even of a small problem."""

    return replace(ce.runtime.resolve_backend(backend), sm_count=4) if backend == "sim" else backend


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        hopper(64, 32, stages=2),
        hopper(128, 64, cluster=(2, 1), stages=3),
        hopper(64, 48, cluster=(2, 2), stages=2),
        hopper(64, 64, pingpong=True, stages=3),
        hopper(64, 32, pingpong=True, cluster=(1, 2), schedule="stream_k"),
        hopper(64, 64, schedule="split_k_serial", split_k=3, cluster=(2, 1)),
        hopper(128, 32, schedule="split_k_parallel", split_k=2),
        hopper(192, 32, schedule="data_parallel"),
        hopper(256, 32, schedule="stream_k"),
    ],
    ids=str,
)
def test_ragged_shapes_under_each_schedule(config, few_multiprocessors):
    assert_exact(config, (200, 72, 136), few_multiprocessors)


@pytest.mark.slow
@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
@pytest.mark.parametrize("n", [48, 96, 128])  # MN-major, these take the three swizzles.
def test_each_memory_order_with_multicast(orders, n, backend):
    assert_exact(hopper(64, n, cluster=(2, 2)), (72, 136, 80), backend, np.float16, orders)


@pytest.mark.slow
@pytest.mark.parametrize("config", [hopper(128, 192), hopper(128, 208, pingpong=True)], ids=str)
def test_an_odd_number_of_chunks_does_not_race_across_tiles(config, few_multiprocessors):
    assert_exact(config, (40, 5 * config.tile[1], 16), few_multiprocessors)


@pytest.mark.parametrize("columns", [40, 36, 35], ids=["tma", "vectors", "elements"])
@pytest.mark.parametrize("out_dtype", [BF16, np.float32, E4M3])
def test_each_way_of_storing(columns, out_dtype, backend):
    assert_exact(hopper(64, 64), (20, columns, 16), backend, out_dtype=out_dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.int8, {}),
        (np.float32, {"tf32": True}),
        (E4M3, {"accumulate": "fast"}),
        (E4M3, {"accumulate": "promoted"}),
    ],
)
def test_each_type(dtype, options, backend):
    config = hopper(256, 32, 128 // np.dtype(dtype).itemsize)
    assert_exact(config, (200, 40, 272), backend, dtype, **options)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (hopper(128, 256, stages=5), r"needs \d+ bytes of shared memory, and the .* has 232448"),
        (hopper(256, 256), "needs 280 registers a thread, and can have 240"),
        (hopper(96, 64), "whole strips of 64 rows"),
        (hopper(64, 64, 32), "64 deep"),
        (hopper(64, 8, cluster=(2, 1)), "2 blocks cannot share a tile of 8"),
        (hopper(64, 64, stages=1), "2 to 32 stages"),
    ],
)
def test_a_configuration_that_cannot_run_says_why(config, message):
    with pytest.raises(ValueError, match=message):
        assert_exact(config, (8, 8, 8), "sim")


def test_the_accumulator_layout_is_cutes():
    golden = json.loads((Path(__file__).parents[1] / "data/mma_layouts.json").read_text())
    (case,) = (case for case in golden["cases"] if case["instruction"].startswith("wgmma"))
    sums = WarpgroupMma(SharedOperand(F16, 64), SharedOperand(F16, case["cols"])).accumulators
    places = np.indices((case["threads"], case["values"]))
    assert np.stack([sums.row(*places), sums.column(*places)], -1).tolist() == case["table"]
    assert (ce.arch.wgmma_accumulator_layout(case["cols"])(*places) == sums.layout(*places)).all()


@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33])
def test_a_short_a_leaves_no_trace_of_the_rows_that_it_lacks(rows, backend):
    config = hopper(64, 64, schedule="split_k_serial", split_k=2)
    assert_exact(config, (rows, 72, 136), backend)


def test_a_group_fetches_rows_enough_for_its_tallest(backend):
    a = [small_integers((m, k), BF16) for m, k in ((3, 16), (30, 0), (12, 24))]
    b = [small_integers((each.shape[1], 40), BF16) for each in a]
    products = ce.grouped_gemm(a, b, config=hopper(64, 64), backend=backend)
    for left, right, d in zip(a, b, products, strict=True):
        np.testing.assert_array_equal(d.astype(float), left.astype(float) @ right.astype(float))
