"""`epilogue.custom` through `gemm`. Small integers make equality exact."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import cutlass_edu as ce
from cutlass_edu import GemmConfig
from cutlass_edu.device import prepared
from cutlass_edu.epilogue import Acc, Input, Map, Reduce, Store, Tree, custom
from cutlass_edu.kernel.candidates import candidates
from cutlass_edu.runtime import View, resolve_backend

SMALL = {
    "hopper": GemmConfig("hopper", (64, 32, 64), stages=2),
    "multistage": GemmConfig("multistage", (32, 32, 32), stages=2),
    "simt": GemmConfig("simt", (32, 32, 8), stages=2),
}
SCHEDULES = ["data_parallel", "persistent", "split_k_serial", "split_k_parallel", "stream_k"]
EVERY_REDUCTION = {"rows": ("row", "sum"), "columns": ("column", "max"), "least": ("all", "min")}
INTEGER_REDUCTIONS = {"squares": ("row", "sum"), "largest": ("all", "max")}


@custom(outputs=["d", "before"], reductions={"squares": ("row", "sum")})
def residual(acc, bias, skip):
    x = acc + bias + skip
    return max(x, 0), x, x * x


@custom(outputs=["d"], reductions=EVERY_REDUCTION)
def everything(first, second, shift):
    x = first - 2 * second + shift
    # Padding would win each of these: its accumulators and inputs are 0.
    return x, x + 1, -1 - abs(x), 1 + abs(x)


def expected_of_everything(a, bs, shift):
    x = exact(a, bs[0]) - 2 * exact(a, bs[1]) + shift
    return x, (x + 1).sum(-1), (-1 - abs(x)).max(-2), (1 + abs(x)).min((-2, -1))


def exact(a, b):
    return np.matmul(a.astype(float), b.astype(float))


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert np.shape(result) == np.shape(wanted)
        assert_array_equal(result, wanted)


def usable(config, backend):
    if config.family == "hopper" and resolve_backend(backend).sm != 90:
        pytest.skip("needs sm_90")
    return config


@pytest.fixture
def gemm(backend):
    """Host arrays go to the GPU by themselves, and results come back as NumPy's."""
    return lambda *args, **keywords: ce.gemm(*args, **keywords, backend=backend)


@pytest.mark.slow
def test_two_outputs_and_a_row_sum(gemm, integers):
    a, b, bias, skip = integers(70, 24), integers(24, 40), integers(40), integers(70, 40)
    r = gemm(a, b, epilogue=residual, inputs={"bias": bias, "skip": skip})
    x = exact(a, b) + bias + skip
    assert r._fields == ("d", "before", "squares")
    assert [each.dtype for each in r] == [np.float16, np.float16, np.float32]
    assert_all_equal(r, (np.maximum(x, 0), x, (x * x).sum(1)))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", SMALL)
def test_every_family_and_schedule(gemm, backend, integers, family, schedule):
    slices = 2 if schedule.startswith("split_k") else 1
    config = replace(usable(SMALL[family], backend), schedule=schedule, split_k=slices)
    m, k = config.tile[0] + 3, config.tile[2] + 8
    a, bs, shift = integers(m, k), (integers(k, 40), integers(k, 40)), integers(m, 1)
    r = gemm(a, bs, epilogue=everything, inputs={"shift": shift}, config=config)
    assert_all_equal(r, expected_of_everything(a, bs, shift))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        GemmConfig("hopper", (256, 32, 64), stages=2),
        GemmConfig("hopper", (64, 64, 64), stages=2, cluster=(2, 2), schedule="persistent"),
        GemmConfig("hopper", (64, 32, 64), stages=2, schedule="persistent", pingpong=True),
        GemmConfig("multistage", (64, 32, 32), stages=2, warps=(2, 2)),
    ],
    ids=str,
)
def test_other_arrangements_of_warps(gemm, backend, integers, config):
    a, bs = integers(2, 70, 16), (integers(24, 16).T, integers(24, 16).T)
    r = gemm(a, bs, epilogue=everything, inputs={"shift": 3}, config=usable(config, backend))
    assert_all_equal(r, expected_of_everything(a, bs, 3))


@pytest.mark.parametrize("shape", [(), (12,), (5, 1), (5, 12), (2, 1, 12), (2, 5, 1), (2, 1, 1)])
def test_inputs_broadcast_by_numpys_rules(gemm, integers, shape):
    a, b, x = integers(2, 5, 8), integers(8, 12), integers(*shape, dtype=bfloat16)
    d = gemm(a, b, epilogue=custom(lambda acc, x: acc * 2 + x), inputs={"x": x})
    assert_array_equal(d, 2 * exact(a, b) + x.astype(float))


@pytest.mark.parametrize(("left", "right"), [((8,), (8, 4)), ((3, 8), (8,)), ((8,), (8,))])
def test_vectors_lose_their_axis_in_every_result(gemm, integers, left, right):
    a, bs = integers(*left), (integers(*right), integers(*right))
    wanted = expected_of_everything(np.atleast_2d(a), [b.reshape(8, -1) for b in bs], 0)
    shapes = left[:-1] + right[1:], left[:-1], right[1:], ()
    r = gemm(a, bs, epilogue=everything, inputs={"shift": 0})
    assert_all_equal(r, [x.reshape(shape) for x, shape in zip(wanted, shapes, strict=True)])


@pytest.mark.slow
def test_reductions_alone_and_of_nothing(gemm, integers):
    norms = custom(lambda x: (x * x, x * x, x * x), outputs=[], reductions=EVERY_REDUCTION)
    a, b = integers(5, 8), integers(8, 3)
    x = exact(a, b) ** 2
    assert_all_equal(gemm(a, b, epilogue=norms), (x.sum(1), x.max(0), x.min()))
    assert_all_equal(gemm(a, b[:, :0], epilogue=norms), ([0] * 5, [], math.inf))
    assert_all_equal(gemm(a[:0], b, epilogue=norms), ([], [-math.inf] * 3, math.inf))
    assert_all_equal(gemm(a[:, :0], b[:0], epilogue=norms), ([0] * 5, [0] * 3, 0))
    a[1, 0] = math.nan
    rows, columns, least = gemm(a, b, epilogue=norms)
    assert np.isnan(rows).tolist() == [0, 1, 0, 0, 0] and np.isnan([*columns, least]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "accumulator"), [(np.int8, np.int32), (np.float64, np.float64), (np.float32, "f4")]
)
def test_a_reduction_has_the_accumulators_type(gemm, integers, dtype, accumulator):
    a, bs = integers(5, 16, dtype=dtype), [integers(16, 6, dtype=dtype) for _ in range(2)]
    r = gemm(a, bs, epilogue=everything, inputs={"shift": 1})
    assert {x.dtype for x in r} == {np.dtype(accumulator)}
    assert_all_equal(r, expected_of_everything(a, bs, 1))


def test_out_and_out_dtype_by_name(gemm, integers):
    a, b, bias, skip = integers(20, 8), integers(8, 16), integers(16), integers(20, 16)
    x, squares = exact(a, b) + bias + skip, np.empty(40, np.float32)[::2]
    r = gemm(
        a, b, epilogue=residual, inputs={"bias": bias, "skip": skip},
        out={"before": skip, "squares": squares}, out_dtype={"d": np.float32},
    )  # fmt: skip
    assert r.before is skip and r.squares is squares and r.d.dtype == np.float32
    assert_all_equal(r, (np.maximum(x, 0), x, (x * x).sum(1)))


def test_a_result_may_lie_over_any_input(on, backend, integers):
    a, skip = integers(8, 8), integers(8, 8)
    x = exact(a, a) + skip[0] + skip
    keywords = {"inputs": {"bias": skip[0], "skip": skip}, "out": {"d": a, "before": skip}}
    on(ce.gemm, backend)(a, a, epilogue=residual, **keywords)
    assert_all_equal((a, skip), (np.maximum(x, 0), x))


def test_nothing_is_copied_for_a_residual_in_place_or_for_two_bs():
    a, skip, other = np.empty((3, 64, 64), np.float16)
    inputs = {"bias": other[0], "skip": skip}
    plan = ce.plan(a, a, epilogue=residual, inputs=inputs, out={"before": skip}, backend="sim")
    assert plan.repacked == {}
    for bs in (skip, other), (skip.T, other.T):
        assert ce.plan(a, bs, epilogue=custom(lambda x, y: x * y), backend="sim").repacked == {}


def test_swiglu_of_two_bs_in_different_orders(gemm, integers):
    swiglu = custom(lambda gate, up: gate / (1 + math.exp(-gate)) * up)
    a, gate, up = integers(9, 16), integers(16, 24), integers(24, 16).T
    g = exact(a, gate)
    d = gemm(a, (gate, up), epilogue=swiglu, out_dtype=np.float32)
    assert_allclose(d, g / (1 + np.exp(-g)) * exact(a, up), rtol=1e-5)


def test_scales_multiply_every_accumulator(gemm, integers):
    a, bs = integers(3, 200, dtype=float8_e4m3fn), integers(2, 200, 8, dtype=float8_e4m3fn)
    blocks, columns = 2 ** integers(3, 2, dtype=np.float32), integers(8, dtype=np.float32)
    r = gemm(
        a, tuple(bs), epilogue=everything, inputs={"shift": 1}, scale_a=blocks, scale_b=columns,
        out_dtype=np.float32,
    )  # fmt: skip
    scaled = a.astype(float) * np.repeat(blocks, 128, axis=1)[:, :200]
    assert_all_equal(r, expected_of_everything(scaled, bs.astype(float) * columns, 1))


def test_inputs_may_have_the_names_of_gemms_own_arguments(gemm, integers):
    a, b = integers(3, 8), integers(8, 4)
    named = custom(lambda acc, a, scale_a, d: acc * scale_a + a - d)
    inputs = {"a": b[0], "scale_a": b[1], "d": 2}
    assert_array_equal(gemm(a, b, epilogue=named, inputs=inputs), exact(a, b) * b[1] + b[0] - 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", SMALL)
def test_groups(backend, integers, family):
    shapes = (5, 8, 8), (0, 8, 8), (35, 3, 16), (2, 8, 0)
    a = [integers(m, k) for m, _, k in shapes]
    bs = [(integers(n, k).T, integers(n, k).T) for _, n, k in shapes]
    shifts, config = [1, 2, 3.5, 4], usable(SMALL[family], backend)
    results = ce.grouped_gemm(
        a, bs, epilogue=everything, inputs={"shift": shifts}, config=config, backend=backend
    )
    assert_all_equal(results.pop(1), (np.empty((0, 8)), [], [-math.inf] * 8, math.inf))
    for result, group in zip(results, (0, 2, 3), strict=True):
        assert_all_equal(result, expected_of_everything(a[group], bs[group], shifts[group]))


@pytest.mark.slow
def test_a_new_number_plans_nothing(gemm, integers, monkeypatch):
    a, b, c = integers(3, 8), integers(8, 4), integers(3, 4)
    signed = custom(lambda acc, s: acc * s + math.copysign(1, s))
    gemm(a, b, epilogue=signed, inputs={"s": 7})
    gemm(a, b, c, alpha=7, beta=7, scale_a=7)
    monkeypatch.delattr(prepared, "Planner")
    for s in 0.0, -0.0, 1, -2.5, np.float32(3):
        d = gemm(a, b, epilogue=signed, inputs={"s": s})
        assert_array_equal(d, exact(a, b) * s + math.copysign(1, s))
    for s in 2, -0.5:
        d = gemm(a, b, c, alpha=s, beta=2 * s, scale_a=-4)
        assert_array_equal(d, -4 * s * exact(a, b) + 2 * s * c)


@pytest.mark.slow
def test_a_repeated_call_on_tensors_sees_each_new_number(backend):
    torch = pytest.importorskip("torch")
    x = torch.ones(8, 8, dtype=torch.float16, device="cuda" if backend == "gpu" else "cpu")
    scaled = custom(lambda acc, s: acc * s)
    for s in 2, 3, 0.5, 1, 0, 3:
        assert ce.gemm(x, x, alpha=s, backend=backend)[0, 0] == 8 * s
        assert ce.gemm(x, x, epilogue=scaled, inputs={"s": s}, backend=backend)[0, 0] == 8 * s


def test_a_number_too_large_for_a_float_says_so_on_tensors_too():
    torch = pytest.importorskip("torch")
    x = torch.ones(8, 8)
    ce.gemm(x, x, alpha=2, backend="sim")
    with pytest.raises(OverflowError, match="too large to convert to float"):
        ce.gemm(x, x, alpha=10**400, backend="sim")


def test_a_function_sees_a_captured_value_change(gemm):
    shifted = custom(lambda acc: acc + shift)
    for shift in 1, 5:
        assert (gemm(A, B, epilogue=shifted) == 3 + shift).all()


def test_a_plan_takes_new_inputs(backend, integers):
    a, b = integers(3, 8), integers(8, 4)
    plan = ce.plan(a, b, epilogue=residual, inputs={"bias": 1, "skip": 2}, backend=backend)
    assert_array_equal(plan(-a, b).before, 3 - exact(a, b))
    assert_array_equal(plan(a, b, inputs={"bias": b[0]}).before, exact(a, b) + b[0] + 2)


def test_an_input_with_a_default_may_be_left_out(gemm):
    scaled = custom(lambda acc, factor=2: acc * factor)
    assert (gemm(A, B, epilogue=scaled) == 6).all()
    assert (gemm(A, B, epilogue=scaled, inputs={"factor": 5}) == 15).all()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", ["f8", "f4", bfloat16, float8_e4m3fn, "i1"])
def test_every_candidate_can_be_built(arch, dtype):
    a, backend = View.placeholder((512, 512), dtype), f"sim:{arch}"
    keywords = {"epilogue": everything, "inputs": {"shift": 1}, "backend": backend}
    for b in a, a.T:
        problems = ce.plan(a, (b, b), **keywords).problems
        for config in candidates(problems, resolve_backend(backend)):
            assert len(ce.plan(a, (b, b), config=config, **keywords).launches) > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_75", "f2"), ("sm_75", "i1"), ("sm_80", "f8"), ("sm_89", float8_e4m3fn)]
)
def test_older_tensor_cores(backend, integers, arch, dtype):
    if resolve_backend(backend).sm < int(arch[3:]):
        pytest.skip(f"needs {arch}")
    a, bs = integers(19, 32, dtype=dtype), tuple(integers(2, 32, 35, dtype=dtype))
    r = ce.gemm(a, bs, epilogue=everything, inputs={"shift": 1}, backend=f"{backend}:{arch}")
    assert_all_equal(r, expected_of_everything(a, bs, 1))


def test_a_tree_by_hand_and_the_tree_of_a_function(gemm, integers):
    a, b, gate = integers(3, 8), integers(8, 4), integers(3, 4)
    gated = Map(lambda x, y: x * y, (Acc(), Input("gate")))
    tree = Tree(Map(lambda x: (x, x), (gated,), 2), (Reduce("total", "all"), Store("d", "f32")))
    total, d = gemm(a, b, epilogue=tree, inputs={"gate": gate})
    assert d.dtype == np.float32
    assert_all_equal((total, d), ((exact(a, b) * gate).sum(), exact(a, b) * gate))
    assert [port.name for port in residual.tree().ports] == ["bias", "skip"]
    assert [port.name for port in everything.tree(products=2).ports] == ["shift"]


@pytest.mark.parametrize("family", ["hopper", "multistage"])
def test_an_integer_product_can_be_reduced_in_float32(backend, family):
    squares = custom(lambda x: (x * x, x / 2**16), outputs=[], reductions=INTEGER_REDUCTIONS)
    a, config = np.full((4, 16), 64, np.int8), GemmConfig(family, (64, 32, 128), stages=2)
    keywords = {"epilogue": squares, "config": usable(config, backend), "backend": backend}
    keywords["out_dtype"] = dict.fromkeys(INTEGER_REDUCTIONS, np.float32)
    assert_all_equal(ce.gemm(a, a.T, scale_a=0.75, **keywords), ([2.25 * 2**32] * 4, 0.75))
    assert ce.gemm(a[:0], a.T, **keywords).largest == -np.inf
    ce.plan(a, a.T, **keywords).compile()


A, B = np.ones((2, 3), np.float16), np.ones((3, 4), np.float16)


def test_defaults_serve_each_group_and_no_accumulator():
    scaled = custom(lambda x, y=1.0, factor=2: x * y * factor)
    assert ce.gemm(A, (B, B), epilogue=scaled, backend="sim")[0, 0] == 18
    inputs = [{"y": 5}, {"factor": 1}]
    found = ce.grouped_gemm([A, A], [B, B], epilogue=scaled, inputs=inputs, backend="sim")
    assert [d[0, 0] for d in found] == [30, 3]


def test_groups_cannot_share_an_output():
    with pytest.raises(TypeError, match="out must be a list of arrays"):
        ce.grouped_gemm([A, A], [B, B], epilogue=custom(lambda x: x), out={"d": A @ B})


def test_results_can_be_pickled():
    results = ce.gemm(A, B, epilogue=residual, inputs={"bias": 1, "skip": 1}, backend="sim")
    again = pickle.loads(pickle.dumps(results))
    assert again._fields == ("d", "before", "squares")
    assert_all_equal(again, results)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"inputs": {"bias": 1}}, ValueError, "reads 'skip', which is missing"),
        ({"inputs": {"bias": 1, "skip": 1, "bais": 1}}, ValueError, "inputs has 'bais'"),
        ({"inputs": [1, 1]}, TypeError, "inputs must be a dictionary"),
        ({"inputs": {"bias": A, "skip": 1}}, ValueError, r"bias has shape \(2, 3\)"),
        ({"inputs": {"bias": "1", "skip": 1}}, TypeError, "bias must be a real number"),
        ({"inputs": {"bias": B[0] * 1j, "skip": 1}}, TypeError, "bias has type complex"),
        ({"alpha": 2}, ValueError, "custom epilogue or alpha"),
        ({"bias": B[0]}, ValueError, "custom epilogue or bias"),
        ({"epilogue": None, "out": None}, ValueError, "inputs are for"),
        ({"epilogue": None, "inputs": None, "b": (B, B)}, TypeError, "pair of Bs needs"),
        ({"epilogue": residual.function}, TypeError, "epilogue.custom"),
        ({"b": (B, B, B)}, ValueError, "a pair of arrays"),
        ({"b": (B, B[:, :2]), "inputs": {"skip": 1}}, ValueError, "one shape and type"),
        ({"b": (B, B.astype("f")), "inputs": {"skip": 1}}, TypeError, "one shape and type"),
        ({"out": A @ B}, TypeError, "out must be a dictionary"),
        ({"out": {"e": A @ B}}, ValueError, "out has 'e'"),
        ({"out": dict.fromkeys(["d", "before"], A @ B)}, ValueError, "one array to two results"),
        ({"out": {"squares": np.ones(4, "f")}}, ValueError, r"out\['squares'\] has shape \(4,\)"),
        ({"out_dtype": {"squares": np.float16}}, TypeError, "must have type f32"),
    ],
)
def test_errors_come_before_any_write(keywords, error, message):
    out = np.full((2, 4), 7, np.float16)
    usual = {"a": A, "b": B, "epilogue": residual, "inputs": {"bias": 1, "skip": 1}}
    with pytest.raises(error, match=message):
        ce.gemm(**usual | {"out": {"d": out}, "backend": "sim"} | keywords)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"outputs": []}, ValueError, "at least one"),
        ({"outputs": "d"}, TypeError, "list of names"),
        ({"outputs": None}, TypeError, "list of names"),
        ({"outputs": ["d", "d"]}, ValueError, "two results are called 'd'"),
        ({"outputs": ["max x"]}, ValueError, "could be an attribute"),
        ({"reductions": {"s": ("rows", "sum")}}, ValueError, "not 'rows'"),
        ({"reductions": {"s": ("row", "mean")}}, ValueError, "not 'mean'"),
        ({"reductions": {"s": "row"}}, ValueError, "must be like"),
        ({"function": lambda *x: x}, TypeError, "name each of its inputs"),
        ({"function": "relu"}, TypeError, "Python function"),
    ],
)
def test_custom_refuses(keywords, error, message):
    with pytest.raises(error, match=message):
        custom(**keywords)


def test_a_function_must_return_a_value_for_each_result(gemm):
    with pytest.raises(TypeError, match="2"):
        gemm(A, B, epilogue=custom(lambda x: x, outputs=["d", "e"]))


@pytest.fixture(scope="module")
def large_kernel():
    a, bias = View.placeholder((4096, 4096), bfloat16), View.placeholder((4096,), bfloat16)
    plan = ce.plan(a, a.T, epilogue=residual, inputs={"bias": bias, "skip": a}, backend="sim")
    return plan.compile()[0]


@pytest.mark.slow
def test_a_large_kernel_has_a_clean_mainloop(large_kernel):
    sass = large_kernel.sass()
    mainloop = sass[sass.index("HGMMA") : sass.rindex("HGMMA")]
    assert "LDL" not in mainloop and "STL" not in mainloop
    assert ".f64" not in large_kernel.ptx and "C75" not in large_kernel.log


@pytest.mark.slow
def test_a_large_kernel_keeps_its_results_in_registers(large_kernel):
    assert large_kernel.stack_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("split_k", [None, 3, "stream"])
def test_at_full_size_every_run_gives_the_same_bits(split_k):
    torch = pytest.importorskip("torch")
    a, gate, up = torch.randn(3, 2100, 1000, device="cuda").bfloat16()
    keywords = {"epilogue": everything, "inputs": {"shift": 0.5}, "split_k": split_k}
    first = ce.gemm(a, (gate.T, up.T), **keywords)
    for _ in range(20):
        assert all(map(torch.equal, first, ce.gemm(a, (gate.T, up.T), **keywords)))
    x = a.double() @ (gate.double() - 2 * up.double()).T + 0.5
    assert ((first.d - x).abs() <= x.abs() / 256 + 0.01).all()
    assert ((first.rows - (x + 1).sum(1)).abs() <= 1e-5 * x.abs().sum(1)).all()
    assert ((first.columns + 1 + x.abs().amin(0)).abs() <= 0.01).all()
