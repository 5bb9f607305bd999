"""What `plan` picks."""

from dataclasses import replace

import pytest

import cutlass_edu as ce
from cutlass_edu import recorded
from cutlass_edu.dtypes import BF16, E4M3
from cutlass_edu.profiler.benchmark.rows import ROWS
from cutlass_edu.runtime import View, resolve_backend

BENCHMARK = recorded.load("benchmark").values
TIMED = [row for row in ROWS if row.name in BENCHMARK and row.name != "grouped"]


def square(element, size=4096):
    return View.placeholder((size, size), element.numpy)


@pytest.mark.parametrize("row", TIMED, ids=lambda row: row.name)
def test_the_kernels_are_those_that_the_benchmark_timed(row):
    backend = row.backend.replace("gpu", "sim")
    if ":" in backend:  # An H100 that is held to older instructions.
        backend = replace(resolve_backend(backend), sm_count=resolve_backend("sim").sm_count)
    picked = {name: str(case.plan(backend=backend).config) for name, case in row.cases.items()}
    assert picked == {name: found["kernel"] for name, found in BENCHMARK[row.name].items()}


@pytest.mark.parametrize("sm_count", [1, 2, 3])
def test_a_gpu_with_very_few_multiprocessors(sm_count):
    backend = replace(resolve_backend("sim"), sm_count=sm_count)
    (launch,) = ce.plan(square(BF16), square(BF16).T, backend=backend).launches
    assert 1 <= launch.grid <= sm_count


def test_a_cluster_that_the_gpu_cannot_hold_is_refused():
    backend = replace(resolve_backend("sim"), sm_count=1)
    config = ce.GemmConfig("hopper", (128, 128, 64), cluster=(2, 1), schedule="persistent")
    with pytest.raises(ValueError, match="no room for a cluster of 2"):
        ce.plan(square(BF16), square(BF16).T, config=config, backend=backend)


@pytest.mark.parametrize(
    ("sm", "hardware_sm", "is_native"),
    [
        (103, None, False),
        (107, None, False),
        (110, None, False),
        (89, 90, False),
        (121, None, True),
    ],
)
def test_fp8_tiles_are_smaller_where_mma_sync_is_emulated(sm, hardware_sm, is_native):
    def tile(backend):
        return ce.plan(square(E4M3), square(E4M3).T, backend=backend).config.tile

    b200 = resolve_backend("sim:sm_100")
    assert (tile(replace(b200, sm=sm, hardware_sm=hardware_sm)) != tile(b200)) == is_native


def test_there_is_one_limit_on_an_extent():
    def plan(rows):
        a, b = View.placeholder((rows, 8), BF16.numpy), View.placeholder((8, 8), BF16.numpy)
        return ce.plan(a, b, backend="sim")

    largest = 2**31 - 4096
    assert plan(largest).config
    for rows in largest + 1, 2**31:
        with pytest.raises(ValueError, match=f"at most {largest:,}"):
            plan(rows)


def test_a_batch_is_not_folded_into_more_rows_than_the_limit():
    a, b = View.placeholder((2, 2**30 - 8, 8), BF16.numpy), View.placeholder((8, 8), BF16.numpy)
    assert ce.plan(a, b, backend="sim").problems[0].shape[0] == 2


@pytest.mark.parametrize("shape", [(2, 24, 16), (16, 24, 16)])
def test_a_batch_that_was_transposed_whole_is_told_what_to_write(shape):
    x, weights = (View.placeholder(s, BF16.numpy) for s in ((shape[0], 8, 16), shape))
    with pytest.raises(ValueError, match=r"b\.mT"):
        ce.plan(x[..., :15] if shape[0] == 16 else x, weights.transpose(2, 1, 0), backend="sim")
