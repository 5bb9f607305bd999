"""Inputs of the kinds that have broken other GEMM libraries, on every kernel family.

Small integers make equality exact. Shapes in comments are M x N x K.
"""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_array_equal

import cutlass_edu as ce
from cutlass_edu import GemmConfig
from cutlass_edu.runtime import resolve_backend

pytestmark = pytest.mark.timeout(300)

SMALL = {
    "hopper": GemmConfig("hopper", (64, 64, 64), stages=3),
    "multistage": GemmConfig("multistage", (32, 32, 32), stages=3),
    "simt": GemmConfig("simt", (32, 32, 8), stages=2),
}
SHIFT = 1

# The simt family takes the simulator longest, so `make test` leaves its larger cases out.
LARGER = pytest.mark.parametrize(
    "config",
    [
        pytest.param("hopper", marks=pytest.mark.slow),
        pytest.param("multistage", marks=pytest.mark.slow),
        pytest.param("simt", marks=pytest.mark.exhaustive),
    ],
    indirect=True,
)


@pytest.fixture(params=SMALL)
def config(request, backend):
    """Each family's kernel for 16-bit inputs, with a tile that small problems cross."""
    return for_backend(SMALL[request.param], backend)


def for_backend(config, backend):
    sm = resolve_backend(backend).sm
    if config.family == "hopper" and sm != 90:
        pytest.skip("needs sm_90")
    return config if sm >= 80 else replace(config, stages=2)


def for_bytes(config):
    """The same kernel for 8-bit inputs."""
    m, n, k = config.tile
    return replace(config, tile=(m, n, 2 * k))


@pytest.fixture
def gemm(gemm, config):
    return functools.partial(gemm, config=config)


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def nans(*shape):
    return np.full(shape, np.nan, np.float16)


def exact(a, b):
    return np.matmul(a, b, dtype=np.float64)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (4, 4, 4), (17, 33, 5)])
def test_tiny_or_ragged_shape(gemm, integers, m, n, k):
    a, b = integers(m, k), integers(k, n)
    assert_array_equal(gemm(a, b, out=nans(m, n)), exact(a, b))


@LARGER
@pytest.mark.slow
def test_one_past_a_power_of_two(gemm, integers):
    test_tiny_or_ragged_shape(gemm, integers, 129, 257, 65)


@pytest.mark.slow
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "unaligned"])
def test_nothing_past_the_edge_is_used_or_written(gemm, margin):
    a, b, border = nans(56, 56), nans(56, 56), 7 * ones(56, 56)
    inside = np.s_[margin:, margin:]
    a, b, out = a[inside][:33, :37], b[inside][:37, :35], border[inside][:33, :35]
    a[...] = b[...] = 1
    assert (gemm(a, b, out=out) == 37).all()
    assert (border == 7).sum() == border.size - out.size


def test_empty_dimensions(gemm):
    for beta, expected in (0, 0), (2, 6):
        d = gemm(ones(5, 0), ones(0, 9), 3 * ones(5, 9), beta=beta, out=nans(5, 9))
        assert (d == expected).all()
    assert gemm(ones(0, 4), ones(4, 9)).shape == (0, 9)
    assert gemm(ones(5, 4), ones(4, 0)).shape == (5, 0)


@LARGER
@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
def test_a_misaligned_pointer_right_after_an_aligned_one(gemm, integers, name):
    arrays = {each: integers(64, 64) for each in ("a", "b", "c", "out")}
    aligned = gemm(**arrays).copy()
    shifted = nans(4097)[1:].reshape(64, 64)
    if name != "out":
        shifted[...] = arrays[name]
    assert_array_equal(aligned, exact(arrays["a"], arrays["b"]) + arrays["c"])
    assert_array_equal(gemm(**arrays | {"out": nans(64, 64), name: shifted}), aligned)


@pytest.mark.slow
def test_pitch_against_vector_width(gemm):
    for b in ones(64, 80)[:, :65], ones(64, 65)[:, :64]:
        assert (gemm(ones(8, 64), b) == 64).all()


def test_a_bulk_store_stops_at_the_last_column(gemm):
    buffer = 7 * ones(16, 64)
    gemm(ones(16, 8), ones(8, 35), out=buffer[:, :35])
    assert (buffer[:, :35] == 8).all() and (buffer[:, 35:] == 7).all()


@LARGER
@pytest.mark.parametrize("split_k", [None, 2, "stream"])
def test_zero_times_nan(gemm, split_k):
    a, b = ones(8, 128), ones(128, 16)
    assert (gemm(a, b, nans(8, 16), beta=0, split_k=split_k) == 128).all()
    assert (gemm(a, b, nans(8, 16), beta=np.float32([0]), split_k=split_k) == 128).all()
    assert (gemm(nans(8, 128), b, ones(8, 16), alpha=0, split_k=split_k) == 1).all()


@LARGER
@pytest.mark.parametrize("schedule", ["split_k_serial", "split_k_parallel", "stream_k"])
def test_the_epilogue_runs_once_and_not_for_each_slice(gemm, config, schedule):
    config = replace(config, schedule=schedule, split_k=1 if schedule == "stream_k" else 2)
    a, b = ones(4, 1024), np.repeat(np.float16([[-1] * 8, [2] * 8]), 512, axis=0)
    assert (gemm(a, b, activation="relu", config=config) == 512).all()
    assert (gemm(a, b, activation=lambda x: x + 1, config=config) == 513).all()
    assert (gemm(a, b, 10 * ones(4, 8), config=config) == 522).all()


@pytest.mark.parametrize("config", [None, *SMALL.values()], ids=["chosen", *SMALL])
def test_bad_slice_counts(gemm, backend, config):
    config = config and for_backend(config, backend)
    for slices in 0, -1:
        with pytest.raises(ValueError, match=f"split_k .* {slices}"):
            gemm(ones(4, 40), ones(40, 8), split_k=slices, config=config)
    for slices in 3, 64:
        assert (gemm(ones(4, 40), ones(40, 8), split_k=slices, config=config) == 40).all()


@LARGER
@pytest.mark.parametrize("split_k", [None, 2])
def test_an_integer_never_passes_through_a_float(gemm, config, split_k):
    a = np.full((2, 1041), 127, np.int8)
    d = gemm(a, a.T, config=for_bytes(config), split_k=split_k)
    assert (d == 16_790_289).all()
    assert (gemm(a, a.T, d, bias=np.int32([1, 1]), config=for_bytes(config)) == 33_580_579).all()


def test_saturation(gemm, config):
    d = gemm(np.int8([[100], [-100]]), np.int8([[2]]), out_dtype=np.int8, config=for_bytes(config))
    assert d.tolist() == [[127], [-128]]
    assert gemm(16 * ones(1, 1), 32 * ones(1, 1), out_dtype=float8_e4m3fn).item() == 448


@LARGER
@pytest.mark.parametrize(
    "out_of",
    [lambda buffer: buffer[:72], lambda buffer: buffer[:72].T, lambda buffer: buffer[8:]],
    ids=["the same", "transposed", "shifted"],
)
def test_out_may_overlap_an_input(gemm, integers, out_of):
    buffer = integers(80, 72)
    x = buffer[:72]
    expected = exact(x, x) + x
    assert_array_equal(gemm(x, x, x, out=out_of(buffer)), expected)


@pytest.mark.slow
def test_out_may_be_c_or_hold_the_bias(gemm, integers):
    a, b, c = integers(72, 16), integers(16, 8), integers(72, 8)
    for keywords in {"c": c, "split_k": 2}, {"c": c[::-1]}, {"bias": c[0]}:
        expected = exact(a, b) + keywords.get("c", c[0])
        assert_array_equal(gemm(a, b, out=c, **keywords), expected)


ODD = {
    "backwards": ((16, 32), lambda x: x[::-1, ::-2]),
    "transposed": ((16, 16), lambda x: x.T),
    "sparse": ((32, 48), lambda x: x[::2, ::3]),
}


@pytest.mark.slow
@pytest.mark.parametrize("strides", ODD)
def test_odd_strides(gemm, integers, strides):
    shape, take = ODD[strides]
    for name in "a", "b", "c", "out":
        buffer = integers(*shape)
        arrays = {each: integers(16, 16) for each in ("a", "b", "c", "out")} | {name: take(buffer)}
        product, expected = exact(arrays["a"], arrays["b"]) + arrays["c"], buffer.copy()
        if name == "out":
            take(expected)[...] = product
        assert_array_equal(gemm(**arrays), product)
        assert_array_equal(buffer, expected)


def test_empty_groups(grouped_gemm, config):
    depths = 0, 8, 8, 0, 16
    results = grouped_gemm(
        [ones(3, k) for k in depths], [ones(k, 8) for k in depths], config=config
    )
    assert [np.unique(d).tolist() for d in results] == [[k] for k in depths]
    heights = 0, 2, 0, 3, 0
    results = grouped_gemm([ones(m, 8) for m in heights], [ones(8, 8)] * 5, config=config)
    assert [d.tolist() for d in results] == [[[8] * 8] * m for m in heights]
    assert grouped_gemm([], [], config=config) == []
    assert grouped_gemm([ones(0, 8)], [ones(8, 8)], config=config)[0].shape == (0, 8)


@pytest.mark.slow
@pytest.mark.parametrize("config", [SMALL["hopper"]], ids=["hopper"])
@pytest.mark.parametrize("schedule", ["data_parallel", "persistent", "stream_k"])
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2)], ids=["2x1", "1x2"])
def test_clusters_never_wait_for_ever(
    gemm, grouped_gemm, backend, integers, config, schedule, cluster
):
    config = replace(for_backend(config, backend), cluster=cluster, schedule=schedule)
    a, b = [integers(136, 64), integers(8, 200)], [integers(64, 8), integers(200, 136)]
    assert_array_equal(gemm(a[0], b[0], config=config), exact(a[0], b[0]))  # Three tiles, one deep.
    for d, x, y in zip(grouped_gemm(a, b, config=config), a, b, strict=True):
        assert_array_equal(d, exact(x, y))


def test_an_activation_sees_the_global_that_it_reads_change(gemm, monkeypatch):
    def shifted(x):
        return x + SHIFT

    for shift in 1, 5:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert (gemm(ones(2, 8), ones(8, 8), activation=shifted) == 8 + shift).all()


@pytest.mark.parametrize("config", [None])
def test_the_shared_memory_limit(gemm, backend):
    a, b, gpu = ones(8, 64), ones(64, 8), resolve_backend(backend)
    for kib, tile in (48, (64, 128, 64)), (64, (128, 128, 64)):
        config = GemmConfig("multistage", tile, stages=2)
        launch = ce.plan(a, b, config=config, backend=backend).launches[-1]
        assert launch.shared_bytes == kib * 1024
        assert (gemm(a, b, config=config) == 64).all()
    with pytest.raises(ValueError, match=f"{256 * 1024} bytes.* has {gpu.shared_bytes_per_block}"):
        gemm(a, b, config=GemmConfig("multistage", (128, 128, 256), stages=2))


def test_a_hopper_kernel_is_refused_on_sm_80(backend):
    if resolve_backend(backend).sm < 80:
        pytest.skip("needs sm_80")
    with pytest.raises(ValueError, match=r"sm_80.*needs sm_90"):
        ce.gemm(ones(8, 8), ones(8, 8), config=SMALL["hopper"], backend=f"{backend}:sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gpu"])
class TestAtFullSize:
    """What takes a real GPU's memory, grid or timing to show."""

    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.mark.parametrize("offset", [0, 1], ids=["in place", "repacked"])
    def test_offsets_past_32_bits(self, torch, config, offset):
        gemm = functools.partial(ce.gemm, config=for_bytes(config))
        memory = torch.empty(2**32 + 2048, dtype=torch.int8, device="cuda")
        a = memory[offset:].as_strided((5, 64), (2**30, 1))
        a[:] = torch.arange(1, 6)[:, None]
        far = memory[1024:].view(torch.int32)[offset:].as_strided((5, 64), (2**28, 1))
        b, expected = (
            torch.ones_like(memory[:4096]).view(64, 64).T,
            [[64 * i] * 64 for i in range(1, 6)],
        )
        assert gemm(a, b).tolist() == expected
        assert gemm(b, a.T).T.tolist() == expected
        assert gemm(a.contiguous(), b, out=far.zero_()).tolist() == expected
        assert gemm(a, 0 * b, far).tolist() == expected
        batched = gemm(a[:, None], b.repeat(5, 1, 1), out=far.zero_()[:, None])
        assert batched[:, 0].tolist() == expected

    @pytest.mark.parametrize("axis", ["batch", "M", "N"])
    def test_more_than_65535_tiles(self, torch, config, axis):
        long = 65537 * 64
        shapes = {"batch": [(65537, 2, 2)] * 2, "M": [(long, 2), (2, 2)], "N": [(2, 2), (2, long)]}
        a, b = (torch.randint(-3, 4, shape, device="cuda").half() for shape in shapes[axis])
        expected = (a[..., None] * b[..., None, :, :]).sum(-2)
        assert torch.equal(ce.gemm(a, b, config=config), expected)

    @pytest.mark.parametrize("schedule", ["data_parallel", "persistent", "stream_k", "chosen"])
    def test_the_pipeline_has_no_race(self, torch, config, schedule):
        chosen = None if schedule == "chosen" else replace(config, schedule=schedule)
        for tiles in range(1, 2 * (config.stages if chosen else 6) + 2):
            k = tiles * config.tile[2]
            inputs = torch.randint(-1, 2, (2, 2, 2176, k), device="cuda").half()
            runs = [(a, b.T, (a.double() @ b.double().T).half()) for a, b in inputs]
            wrong = 0
            for a, b, expected in itertools.islice(itertools.cycle(runs), 200):
                wrong += (ce.gemm(a, b, config=chosen) != expected).sum()
            assert wrong == 0

    @pytest.mark.parametrize("split_k", [5, "stream"])
    def test_repeated_calls_give_the_same_bits(self, torch, config, split_k):
        a, b = torch.randn(2, 200, 8192, device="cuda").half()
        keywords = {"split_k": split_k, "config": config, "out_dtype": torch.float32}
        results = torch.stack([ce.gemm(a, b.T, **keywords) for _ in range(50)])
        assert (results == results[0]).all()
