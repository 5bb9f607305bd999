"""Block-scaled fp8: each form and order of scales, on each family. Powers of two keep it exact."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import cutlass_edu as ce
from cutlass_edu.runtime import View, resolve_backend


def hopper(m, n, **choices):
    return ce.GemmConfig("hopper", (m, n, 128), **{"schedule": "persistent", "stages": 2} | choices)


def values(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(float8_e4m3fn)


def scales(*shape, order="C", seed=0):
    """Padded, as TMA needs, so that the lines of either order start on multiples of 16 bytes."""
    *batch, rows, columns = shape if order == "C" else (*shape[:-2], shape[-1], shape[-2])
    exponents = np.random.default_rng(seed).integers(-2, 3, (*batch, rows, columns + -columns % 4))
    padded = np.exp2(exponents).astype(np.float32)[..., :columns]
    return padded if order == "C" else padded.swapaxes(-1, -2)


def reference(a, b, scale_a, scale_b):
    k, n = b.shape[-2:]
    scale_a, scale_b = np.float64(scale_a), np.float64(scale_b)
    by_column = scale_b if scale_b.shape[-1] == n else scale_b.repeat(128, -1)[..., :n]
    a = np.float64(a) * scale_a.repeat(128, -1)[..., :k]
    return a @ (np.float64(b) * by_column.repeat(128, -2)[..., :k, :])


def check(gemm, config, shape, by_column, order="C", batch=()):
    m, n, k = shape
    blocks = -(-k // 128)
    a, b = values(*batch, m, k), values(n, k, seed=1).T
    scale_a = scales(*batch, m, blocks, order=order)
    scale_b = scales(*batch, blocks, n if by_column else -(-n // 128), order=order, seed=1)
    d = gemm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=np.float32, config=config)
    np.testing.assert_array_equal(d, reference(a, b, scale_a, scale_b))


FAMILIES = [
    hopper(64, 64),
    ce.GemmConfig("multistage", (16, 64, 64), warps=(1, 1)),
    ce.GemmConfig("simt", (16, 32, 32), warps=(1, 1)),
]


@pytest.mark.slow
@pytest.mark.parametrize("by_column", [False, True], ids=["blocks", "columns"])
@pytest.mark.parametrize("config", FAMILIES, ids=lambda config: config.family)
def test_each_product_of_a_batch_has_its_own_scales(gemm, config, by_column):
    check(gemm, config, (5, 24, 144), by_column, batch=(2,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "shape", "by_column", "order"),
    [
        (hopper(64, 128, tma_scales=True), (70, 136, 144), False, "F"),
        (hopper(64, 32, tma_scales=True, clipped=True), (9, 24, 656), False, "C"),
        (hopper(64, 24, tma_scales=True, cluster=(2, 1)), (70, 24, 144), True, "C"),
        (hopper(24, 64, tma_scales=True, transposed=True), (27, 40, 144), True, "F"),
        pytest.param(
            hopper(256, 16, tma_scales=True, schedule="stream_k"), (200, 8, 144), True, "F",
            marks=pytest.mark.exhaustive,
        ),
        (hopper(24, 64, transposed=True), (20, 136, 144), False, "C"),
    ],
    ids=str,
)  # fmt: skip
def test_hoppers_ways_of_fetching_them(gemm, config, shape, by_column, order):
    check(gemm, config, shape, by_column, order)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("config", "by_column"),
    [
        (None, False),
        (None, True),
        (hopper(256, 128, stages=None, tma_scales=True, cluster=(1, 2)), False),
        (hopper(128, 128, stages=None, tma_scales=True, clipped=True), True),
        (hopper(104, 128, stages=None, tma_scales=True, transposed=True), False),
    ],
    ids=str,
)
def test_full_size(on, config, by_column, order):
    check(on(ce.gemm, "gpu"), config, (1000, 2112, 1552), by_column, order, batch=(2,))


@pytest.mark.slow
def test_a_slice_that_starts_and_ends_inside_four_k_tiles(gemm):
    config = hopper(64, 8, tma_scales=True, schedule="split_k_serial", split_k=2)
    check(gemm, config, (3, 8, 10 * 128), by_column=False, order="C")


@pytest.mark.slow
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_tile_finds_bs_scale_in_a_box_of_four(gemm, order):
    check(gemm, hopper(64, 128, tma_scales=True), (1, 5 * 128 + 8, 144), False, order)


def test_narrow_scales_whose_batch_axes_broadcast(gemm):
    a, b = values(2, 2, 3, 144), values(144, 8, seed=1)
    scale_a, scale_b = scales(2, 1, 3, 2).astype(bfloat16), scales(2, 2, 8).astype(bfloat16)
    d = gemm(a, b, scale_a=scale_a, scale_b=scale_b, config=hopper(64, 8))
    np.testing.assert_array_equal(d, reference(a, b, scale_a, scale_b).astype(bfloat16))


@pytest.mark.parametrize("order", ["C", "F"])
def test_each_expert_has_its_own_scales(grouped_gemm, order):
    a, b, ends = values(9, 144), values(2, 8, 144, seed=1).swapaxes(1, 2), np.int32([3, 9])
    scale_a, scale_b = scales(9, 2, order=order), scales(2, 2, 8, order=order)
    d = grouped_gemm(a, b, offsets=ends, scale_a=scale_a, scale_b=scale_b, out_dtype=np.float32)
    first, second = reference(a, b, scale_a, scale_b)
    np.testing.assert_array_equal(d, np.concatenate([first[:3], second[3:]]))


def test_a_group_may_mix_the_forms(grouped_gemm):
    a, b, scale_a = values(3, 144), values(8, 144, seed=1).T, scales(3, 2)
    forms = [scales(2, 1), scales(2, 8)]
    ds = grouped_gemm([a, a], [b, b], scale_a=[scale_a] * 2, scale_b=forms, out_dtype=np.float32)
    for d, scale_b in zip(ds, forms, strict=True):
        np.testing.assert_array_equal(d, reference(a, b, scale_a, scale_b))


def test_two_bs_share_the_scales_of_their_columns(gemm):
    a, bs = values(3, 144), (values(24, 144, seed=1).T, values(24, 144, seed=2).T)
    given = {"scale_a": scales(3, 2), "scale_b": scales(2, 24)}
    difference, config = ce.epilogue.custom(lambda x, y: x - y), hopper(64, 32, tma_scales=True)
    d = gemm(a, bs, epilogue=difference, out_dtype=np.float32, config=config, **given)
    first, second = (reference(a, b, **given) for b in bs)
    np.testing.assert_array_equal(d, first - second)


def test_batch_axes_that_do_not_fit_are_named():
    with pytest.raises(
        ValueError, match=r"scale_a has shape \(3, 4, 2\), whose batch axes .*\(2,\)"
    ):
        ce.gemm(values(2, 4, 144), values(144, 8), scale_a=scales(3, 4, 2), backend="sim")


def planned(config, k_blocks, order):
    """The launch of a large product, whose scales are dense in one order."""
    a = View.placeholder((4096, 128 * k_blocks), float8_e4m3fn)
    shape = (4096, k_blocks) if order == "C" else (k_blocks, 4096)
    scale_a, scale_b = (View.placeholder(x, np.float32) for x in (shape, (k_blocks, 32)))
    scale_a = scale_a if order == "C" else scale_a.T
    return ce.plan(a, a.T, scale_a=scale_a, scale_b=scale_b, config=config, backend="sim").launches[
        0
    ]


@pytest.mark.parametrize(
    ("k_blocks", "order", "expected"),
    [(56, "C", None), (56, "F", "mn"), (5, "F", "mn"), (5, "C", None)],
)
def test_tma_fetches_the_scales_that_it_can(k_blocks, order, expected):
    assert planned(hopper(128, 128, tma_scales=True), k_blocks, order).args[2].a_order == expected


@pytest.mark.parametrize(
    ("shape", "split_k", "tile", "schedule"),
    [
        ((4096, 4096, 7168), None, (256, 128), "persistent"),
        ((4096, 2112, 7168), None, (192, 128), "persistent"),  # 256 would leave a third wave.
        ((128, 7168, 2048), None, (128, 64), "persistent"),
        ((16, 256, 16384), None, (64, 32), "split_k_parallel"),
        ((4096, 4096, 7168), "stream", (256, 128), "stream_k"),
    ],
)
def test_the_chosen_kernel_fills_the_gpu(shape, split_k, tile, schedule):
    m, n, k = shape
    a, b = (View.placeholder((rows, k), float8_e4m3fn) for rows in (m, n))
    scale_a = View.placeholder((m, k // 128), np.float32)
    config = ce.plan(a, b.T, scale_a=scale_a, split_k=split_k, backend="sim").config
    assert (config.tile[:2], config.schedule, config.tma_scales) == (tile, schedule, True)


@pytest.mark.slow
def test_no_scale_comes_from_global_memory():
    launch = planned(hopper(256, 128, stages=None, tma_scales=True, cluster=(1, 2)), 56, "F")
    compiled = launch.compile(resolve_backend("sim"))
    assert not re.search(r"C75(0[4-9]|1[0-5])", compiled.log), compiled.log
    assert compiled.spill_bytes == 0
    assert not re.findall(r"\bLDG?\.E\b", compiled.sass())
    assert launch.args[2].stages == 4


@pytest.mark.slow
def test_row_major_scales_cost_no_spill_and_no_stage():
    launch = planned(hopper(256, 128, stages=None, tma_scales=True, cluster=(1, 2)), 56, "C")
    compiled = launch.compile(resolve_backend("sim"))
    assert not re.search(r"C75(0[4-9]|1[0-5])", compiled.log), compiled.log
    assert (compiled.spill_bytes, launch.args[2].stages) == (0, 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("config", FAMILIES[:2], ids=lambda config: config.family)
def test_batches_and_columns_compile(config):
    a = View.placeholder((2, 256, 256), float8_e4m3fn)
    scale_a = View.placeholder((2, 256, 2), np.float32)
    scale_b = scale_a.T if config.family == "multistage" else scale_a[:, :2]
    plan = ce.plan(a, a.T, scale_a=scale_a, scale_b=scale_b, config=config, backend="sim")
    assert "__local_depot" not in plan.compile()[0].ptx


@pytest.mark.slow
@pytest.mark.parametrize("second", ["unpadded", "other order"])
def test_a_list_whose_scales_lie_differently(backend, second):
    if resolve_backend(backend).sm != 90:
        pytest.skip("needs sm_90")
    a, bs = values(8, 256), [values(n, 256, seed=1).T for n in (8, 7)]
    scale_a, other = scales(8, 2, order="F"), scales(2, 7, order="F", seed=1)
    scale_b = [scales(2, 8), np.ascontiguousarray(other) if second == "unpadded" else other]
    found = ce.grouped_gemm(
        [a, a], bs, scale_a=scale_a, scale_b=scale_b, out_dtype=np.float32,
        config=hopper(64, 64, tma_scales=True), backend=backend,
    )  # fmt: skip
    for d, b, own in zip(found, bs, scale_b, strict=True):
        np.testing.assert_array_equal(d, reference(a, b, scale_a, own))
