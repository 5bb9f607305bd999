"""`gemm` with a quantized B, against float64."""

import math
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cutlass_edu as ce
from cutlass_edu.models.unpacking import unpacked
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.timing.exact import small_integers

F16, BF16 = np.float16, ml_dtypes.bfloat16
NAMES = ["int4", "int8", "e4m3", "mxfp4"]
WGMMA, STREAMING, MMA_SYNC = "quantized_wgmma", "quantized_streaming", "quantized_mma_sync"


def small(backend, family=WGMMA, tile=(16, 64), **options):
    """Keywords for a tile that is quick to simulate."""
    if family != MMA_SYNC and resolve_backend(backend).sm != 90:
        pytest.skip("needs Hopper")
    return {"config": ce.GemmConfig(family, (*tile, 128), **options), "backend": backend}


def exact(k, n, dtype=F16, seed=0):
    """A matrix whose products with small integers are exact in float32."""
    random, tables = np.random.default_rng(seed), (-(-k // 64), n)
    codes, zeros = random.integers(0, 16, (k, n)), random.integers(0, 16, tables)
    scales = (2.0 ** random.integers(-2, 1, tables)).astype(dtype)
    return ce.QuantizedMatrix(codes, scales, zeros, group=64)


def product(a, q):
    return np.float64(a) @ np.float64(q.dequantize(np.float32))


def check_random(backend, name, group, a_type, w_type, shape, seed, **keywords):
    (m, n, k), random = shape, np.random.default_rng(seed)
    w = random.normal(0, 0.05, (k, n)) * np.where(random.random((k, n)) < 0.01, 1000, 1)
    w[:128, :1] = 0
    q = ce.quantize(w.astype(w_type), name, 32 if name == "mxfp4" else group)
    a = random.normal(size=(m, k)).astype(a_type)
    d = ce.gemm(a, q, out_dtype=np.float32, backend=backend, **keywords)

    # A weight is rounded to A's type. A scale of another type is rounded to it first.
    is_same = a_type is w_type
    weights = np.float64(q.dequantize(a_type if is_same else np.float32))
    relative = k * 2**-23 + (0 if is_same else 1.01 * float(ml_dtypes.finfo(a_type).eps))
    allowed = abs(np.float64(a)) @ (relative * abs(weights) + 2**-24 * (not is_same)) + 1e-30
    np.testing.assert_array_less(abs(d - np.float64(a) @ weights), allowed)


def random_products(examples):
    @settings(
        max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(
        st.sampled_from(NAMES), st.sampled_from([32, 64, 128, None]), st.sampled_from([F16, BF16]),
        st.sampled_from([F16, BF16, np.float32]), st.sampled_from([None, 2, "stream"]),
        st.booleans(), st.integers(0, 2**32),
    )  # fmt: skip
    def test(backend, name, group, a_type, w_type, split_k, is_older, seed):
        limits = (24, 100, 260) if backend == "sim" else (300, 700, 1500)
        shape = np.random.default_rng(seed).integers(1, limits).tolist()
        older = f"{backend}:sm_80" if is_older and resolve_backend(backend).sm > 80 else backend
        check_random(older, name, group, a_type, w_type, shape, seed, split_k=split_k)

    return test


test_random_products = pytest.mark.slow(random_products(5))
test_many_random_products = pytest.mark.exhaustive(random_products(40))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", NAMES)
def test_every_code_is_unpacked_to_the_bit(backend, name, dtype):
    """This kernel is the mainloops' unpacking, with nothing summed to hide an error."""
    random, levels = np.random.default_rng(0), 16 if name.endswith("4") else 256
    codes = random.permuted(np.arange(128 * 64) % levels).reshape(128, 64)
    scales, zeros = random.normal(0, 0.01, (4, 64)).astype(dtype), None
    if name == "mxfp4":
        scales = random.integers(105, 138, (4, 64)) if dtype is F16 else np.arange(256) % 250
    elif name == "e4m3":
        codes[codes % 128 == 127] = 0
    else:
        zeros = np.arange(256).reshape(4, 64) % levels
    q = ce.QuantizedMatrix(codes, scales.reshape(4, 64), zeros, format=name, group=32)
    result = unpacked(q, ce.dtypes.element_type(dtype), backend)
    np.testing.assert_array_equal(np.float32(result.view(dtype).T), np.float32(q.dequantize(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sm", "dtype"), [(75, F16), pytest.param(75, BF16, marks=pytest.mark.exhaustive), (80, BF16)]
)
def test_older_gpus(backend, sm, dtype):
    if resolve_backend(backend).sm < sm:
        pytest.skip(f"needs sm_{sm}")
    a, q = small_integers(17, 130, dtype=dtype), exact(130, 9, dtype)
    d = ce.gemm(a, q, out_dtype="f4", **small(f"{backend}:sm_{sm}", MMA_SYNC, (32, 64)))
    np.testing.assert_array_equal(d, product(a, q))


@pytest.mark.slow
@pytest.mark.parametrize("family", [WGMMA, MMA_SYNC])
def test_the_widest_tile(backend, family):
    a, q = small_integers(3, 100, dtype=F16), exact(100, 190)
    d = ce.gemm(a, q, out_dtype="f4", **small(backend, family, (16, 256)))
    np.testing.assert_array_equal(d, product(a, q))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slices", "k"),
    [
        pytest.param(7, 1100, marks=pytest.mark.exhaustive),  # Three blocks add nothing up.
        (3, 400),  # Four K tiles, so the slices are uneven; and so are the blocks' shares of warps.
        pytest.param(8, 600, marks=pytest.mark.exhaustive),  # Five blocks, for four warps.
    ],
)
def test_a_cluster_adds_its_slices(backend, slices, k):
    a, q, bias = small_integers(5, k, dtype=F16), exact(k, 60), small_integers(60, dtype="f4")
    keywords = small(backend, STREAMING, schedule="split_k_serial", split_k=slices)
    d = ce.gemm(a, q, bias=bias, out_dtype="f4", **keywords)
    np.testing.assert_array_equal(d, product(a, q) + bias)


@pytest.mark.parametrize(
    "options", [{"schedule": "stream_k"}, {"schedule": "split_k_serial", "split_k": 9}]
)
def test_a_schedule_that_no_cluster_can_follow(options):
    with pytest.raises(ValueError, match="at most 8 slices"):
        ce.GemmConfig(STREAMING, (16, 64, 128), **options)


def test_keywords_and_any_strides(backend):
    a, q = small_integers(2, 70, 3, dtype=F16).swapaxes(1, 2), exact(70, 11)
    c, bias = small_integers(2, 3, 11, dtype="f4"), small_integers(11, dtype="f4")
    out = np.zeros((11, 3, 2), np.float32).T
    ce.gemm(a, q, c, alpha=2, bias=bias, activation="relu", out=out, **small(backend))
    np.testing.assert_array_equal(out, (2 * product(a, q) + c + bias).clip(0))


@pytest.mark.slow
@pytest.mark.parametrize("family", [WGMMA, STREAMING, MMA_SYNC])
def test_a_pair_with_several_results(backend, family):
    gated = ce.epilogue.custom(
        lambda x, y: (x - 2 * y, x, y),
        reductions={"rows": ("row", "sum"), "top": ("column", "max")},
    )
    a, pair = small_integers(5, 40, dtype=F16), (exact(40, 30), exact(40, 30, seed=1))
    d, rows, top = ce.gemm(a, pair, epilogue=gated, out_dtype="f4", **small(backend, family))
    x, y = (product(a, q) for q in pair)
    for result, expected in (d, x - 2 * y), (rows, x.sum(1)), (top, y.max(0)):
        np.testing.assert_array_equal(result, expected)


def test_a_group(backend):
    a, q = [small_integers(m, 9, dtype=F16) for m in (1, 4)], [exact(9, 5), exact(9, 8, seed=1)]
    for i, d in enumerate(ce.grouped_gemm(a, q, out_dtype="f4", **small(backend))):
        np.testing.assert_array_equal(d, product(a[i], q[i]))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 8), (2, 0, 8), (2, 5, 0)])
def test_empty_shapes(backend, m, n, k):
    d = ce.gemm(np.ones((m, k), F16), exact(k, n), bias=np.ones(n, F16), **small(backend))
    np.testing.assert_array_equal(d, np.ones((m, n), F16), strict=True)


@pytest.mark.slow
def test_a_repeated_call_or_a_plan_reads_the_matrix_that_it_is_given(backend):
    torch = pytest.importorskip("torch")
    a = small_integers(8, dtype=F16)
    tensor = torch.tensor(a, device="cpu" if backend == "sim" else "cuda")
    keywords = {"out_dtype": torch.float32, **small(backend)}
    planned = ce.plan(tensor, exact(8, 3).to(tensor), **keywords)
    for q in exact(8, 3), exact(8, 3, seed=1), exact(8, 4):
        np.testing.assert_array_equal(
            ce.gemm(tensor, q.to(tensor), **keywords).cpu(), product(a, q)
        )
    np.testing.assert_array_equal(planned(tensor, q.to(tensor)).cpu(), product(a, q))


A, Q = np.ones((2, 8), F16), exact(8, 3)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "error", "message"),
    [
        (np.float32(A), Q, {}, TypeError, "float16 or bfloat16, not float32"),
        (A[:, :7], Q, {}, ValueError, r"\(2, 7\) and b \(8, 3\)"),
        (Q, A, {}, TypeError, "not QuantizedMatrix"),
        (A, Q, {"accumulate": "fast"}, ValueError, "fp8 only"),
        (A, Q, {"config": ce.GemmConfig("simt", (32, 32, 8))}, ValueError, "cannot read"),
        (A, Q.dequantize(), {"config": ce.GemmConfig(WGMMA, (8, 64, 128))}, ValueError, "needs"),
        (A, Q, {"config": ce.GemmConfig(WGMMA, (256, 256, 128))}, ValueError, "registers"),
        (A, (Q, Q.dequantize()), {"epilogue": ce.epilogue.custom(lambda x, y: x)}, TypeError, "Bs"),
    ],
)
def test_a_wrong_call_touches_nothing(a, b, keywords, error, message):
    out = np.full((2, 3), 7, F16)
    with pytest.raises(error, match=message):
        ce.gemm(a, b, out=out, backend="sim", **keywords)
    assert (out == 7).all()


def planned(m, n=14336, k=4096, name="int4", dtype=BF16, sm=90, config=None):
    """The plan of a large product, whose memory is never touched."""
    q = ce.quantize(np.ones((1, 1), dtype), name)
    vars(q).update(_shape=(k, n), _blocks=np.empty(q._packing.shape(k, n), np.uint8))
    return ce.plan(np.empty((m, k), dtype), q, config=config, backend=f"sim:sm_{sm}")


@pytest.mark.parametrize(("n", "k"), [(14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096)])
def test_any_m_takes_few_kernels_and_a_small_one_fills_the_gpu(n, k):
    plans = [planned(round(1.5**i), n, k) for i in range(23)]
    assert len({replace(plan.config, split_k=1) for plan in plans}) <= 7
    assert math.ceil(n / plans[0].config.tile[1]) * plans[0].config.split_k >= 0.8 * 132


def overwritten_in_flight(sass):
    """The instructions of the mainloop that write weights which a wgmma is still reading."""
    lines = re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(.*?) ;", sass)
    marks = [i for i, line in enumerate(lines) if re.match(r"SYNCS.PHASECHK|.*DEPBAR.*0x1", line)]
    waits = [i for i in marks if "DEPBAR" in lines[i]]
    if not waits:
        return []
    loop = lines[max(i for i in marks if i < waits[0]) : waits[-1] + 1]
    groups, found = [set()], []
    for line in loop * 2:
        if match := re.match(r"HGMMA\S+ R\d+, R(\d+)", line):
            groups[-1] |= set(range(int(match[1]), int(match[1]) + 4))
            groups += [set()] * ("gsb0" in line)
        elif "DEPBAR" in line:
            groups = groups[-2:]
        elif match := re.match(r"(\S+) R(\d+)", line):
            written = range(int(match[2]), int(match[2]) + (4 if ".128" in match[1] else 1))
            found += [line] * any(group.intersection(written) for group in groups)
    return found


def test_that_check_finds_a_write():
    lines = ["SYNCS.PHASECHK", "HMUL2 R9, R1", "HGMMA.64 R24, R8, gsb0", "WARPGROUP.DEPBAR.LE 0x1"]
    assert overwritten_in_flight("".join(f"/*0000*/ {x} ;" for x in lines)) == ["HMUL2 R9, R1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "name", "dtype", "sm", "instruction"),
    [
        (2048, "int4", BF16, 90, "HGMMA.64x256x16"),
        (16, "int4", F16, 75, "HMMA.1688"),
        *(
            pytest.param(m, name, dtype, sm, instruction, marks=pytest.mark.exhaustive)
            for m, sm, instruction in [(16, 90, "HGMMA"), (2048, 90, "HGMMA"), (2048, 80, "HMMA")]
            for name, dtype in zip(NAMES, [F16, BF16, F16, BF16], strict=True)
        ),
        pytest.param(16, "int4", BF16, 75, "FFMA", marks=pytest.mark.exhaustive),
    ],
)
def test_the_machine_code_is_clean(m, name, dtype, sm, instruction):
    check_machine_code(planned(m, name=name, dtype=dtype, sm=sm), instruction)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("int4", BF16),
        *(pytest.param(x, y, marks=pytest.mark.exhaustive) for x in NAMES[1:] for y in (F16, BF16)),
    ],
)
@pytest.mark.parametrize(("width", "blocks"), [(64, 4), (128, 2)])
def test_streaming_blocks_share_a_multiprocessor(name, dtype, width, blocks):
    plan = planned(32, name=name, dtype=dtype, config=ce.GemmConfig(STREAMING, (32, width, 128)))
    assert plan.launches[0].resident_clusters(plan.backend) == blocks * plan.backend.sm_count
    check_machine_code(plan, "HGMMA.64x32x16")


@pytest.mark.parametrize(
    ("n", "k", "slices"), [(4096, 14336, 7), (11008, 4096, 2), (8192, 2048, 2), (28672, 8192, 1)]
)
def test_streaming_leaves_no_cluster_waiting_for_room(n, k, slices):
    """On an H100, one more slice than this is 15 to 25% slower for each of the first three."""
    config = planned(16, n, k).config
    assert (config.family, config.tile[1], config.split_k) == (STREAMING, 64, slices)


def check_machine_code(plan, instruction):
    compiled = plan.compile()[0]
    assert (compiled.spill_bytes, compiled.stack_bytes) == (0, 0)
    assert not re.search(r"C75\d\d", compiled.log)  # Such as "wgmma is serialised".
    assert instruction in compiled.sass()
    assert ".f64" not in compiled.ptx
    assert overwritten_in_flight(compiled.sass()) == []


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 32, 50, 128, 2048])
@pytest.mark.parametrize(
    ("name", "n", "k"), [("int4", 1024, 4096), ("int4", 14336, 640), ("int8", 4100, 1000)]
)
def test_full_sizes(m, name, n, k):
    check_random("gpu", name, 128, BF16, BF16, (m, n, k), seed=m)
