"""The simulator against an H100: instructions' results, Nsight Compute's counts, cuBLAS's bits."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cutlass_edu as ce
from tests.sim.probes import PROBES
from tests.sim.traffic import KERNELS

DATA = Path(__file__).parents[1] / "data"
RESULTS = np.load(DATA / "h100_simulator_results.npz")
PRODUCTS = np.load(DATA / "h100_products.npz")
NSIGHT = json.loads((DATA / "h100_simulator_counts.json").read_text())


@pytest.mark.parametrize("name", PROBES)
def test_an_instruction_gives_what_it_gave_on_an_h100(name, backend):
    if backend == "gpu" and ce.runtime.resolve_backend("gpu").sm != 90:
        pytest.skip("needs Hopper")
    np.testing.assert_array_equal(PROBES[name](backend), RESULTS[name])


def counts_of(name):
    with ce.sim.reports() as reports:
        KERNELS[name]("sim")
    ours = {count: sum(getattr(each, count) for each in reports) for count in NSIGHT["metrics"]}
    return ours, dict(zip(NSIGHT["metrics"], NSIGHT["counts"][name], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NSIGHT["counts"].keys() - {"ladder, tiled"}))
def test_counts_equal_nsight_computes(name):
    ours, theirs = counts_of(name)
    assert ours == theirs, "if the kernel changed, record again: scripts/record_simulator.py"


def test_the_tiled_rung_differs_only_by_the_loads_that_the_compiler_merges():
    """Each warp's 32 loads along a row of A's tile become 8 of 16 bytes, at 2 wavefronts each."""
    ours, theirs = counts_of("ladder, tiled")
    warps = 32 * 64 // 32
    ours["shared_load_wavefronts"] -= warps * (32 - 8 * 2)
    assert ours == theirs


TYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("key", [key for key in PRODUCTS if key[-2:] not in ("/a", "/b")])
def test_gemm_equals_cublas_in_every_bit(key):
    case, result = key.rsplit("/", 1)
    a_type, *_, b_type = 2 * case.split("/")[0].split("_")
    a, b = PRODUCTS[f"{case}/a"].view(TYPES[a_type]), PRODUCTS[f"{case}/b"].view(TYPES[b_type])
    options = {} if result == "d" else {"accumulate": result}
    d = ce.gemm(a, b.T, out_dtype=np.float32, split_k=1, backend="sim", **options)
    np.testing.assert_array_equal(d.view(np.uint32), PRODUCTS[key].view(np.uint32))
