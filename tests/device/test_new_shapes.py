"""A new shape reuses the work of earlier ones, and must get what it would have got alone."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.device import prepared
from cutlass_edu.kernel import schedulers
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.runtime import Launch, TensorMap, View, launcher
from cutlass_edu.runtime.arguments import ArgumentTable, leaves_of, outline_of, signature_of
from cutlass_edu.runtime.backend import SIMULATED, by_default
from cutlass_edu.runtime.compiling.fingerprint import fingerprint
from cutlass_edu.runtime.program import Program

torch = pytest.importorskip("torch")
K, N = 1024, 256


def tensor(*shape, dtype=torch.float16, offset=0):
    """Zeros that start `offset` bytes past an aligned address, as on a GPU."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = torch.zeros(size + 512, dtype=torch.uint8)
    return memory[-memory.data_ptr() % 256 + offset :][:size].view(dtype).view(shape)


def described(value):
    if isinstance(value, Launch):
        leaves = [described(leaf) for leaf in leaves_of(value.args)]
        return {**vars(replace(value, args=signature_of(value.args))), "leaves": leaves}
    if isinstance(value, ArgumentTable):
        return [described(leaf) for leaf in leaves_of((*value.rows, value.memory))]
    if isinstance(value, TensorMap):
        return described(value.array), value.box, value.swizzle
    if isinstance(value, View):
        return value.pointer, value.shape, value.strides, value.dtype, value.owner
    return value


@pytest.fixture
def launches(monkeypatch):
    """`gemm`, but it gives its result's shape and all about its launches, and runs none.

    Given lists, it is `grouped_gemm`.
    """
    programs = []
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim")
    monkeypatch.setattr(Program, "run", lambda program, *_: programs.append(program))
    monkeypatch.setattr(prepared.PreparedCall, "check_size", lambda _: None)

    def gemm(a, b, **keywords):
        if isinstance(a, list):
            shape = [d.shape for d in ce.grouped_gemm(a, b, **keywords)]
        else:
            shape = ce.gemm(a, b, **keywords).shape
        return shape, programs[-1].workspace_bytes, [described(x) for x in programs[-1].launches]

    gemm(tensor(1, 1), tensor(1, 1))  # Only from now on is a tensor's type known.
    forget_plans()
    yield gemm
    forget_plans()


def assert_as_if_alone(calls):
    together = [call() for call in calls]
    for call, found in zip(calls, together, strict=True):
        forget_plans()
        assert found == call()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"bias": tensor(N), "activation": "relu"},
        {"c": tensor(N), "alpha": 2.5, "scale_a": tensor(1, dtype=torch.float32)},
        {"scale_b": tensor(N, dtype=torch.float32), "out_dtype": torch.float32},
        {"alpha": 0},
        {"bias": torch.frombuffer(bytearray(2 * N + 1), dtype=torch.float16, offset=1)},
        {"split_k": 3},
        {"split_k": "stream"},
        {"backend": "sim:sm_80"},
        {"backend": replace(SIMULATED[90], l2_bytes=100 * N)},
    ],
    ids=lambda keywords: " ".join(keywords),
)
def test_new_rows_get_the_launches_that_they_would_alone(launches, keywords):
    shapes = (40,), (41,), (50,), (51,), (1,), (0,), (2,), (700,), (1, 43), (3, 20), (5, 1)
    lefts = [tensor(*shape, K) for shape in (*shapes, (2, 2, 9))]
    lefts += tensor(44, K + 8)[:, :K], tensor(45, K, offset=2), tensor(46, K, offset=2)
    lefts += tensor(K, 48).T, tensor(K, 48).T[:32], tensor(3, 20, K)[:, :10], tensor(K)
    b = tensor(N, K).T
    assert_as_if_alone([lambda a=a: launches(a, b, **keywords) for a in lefts])


def test_a_kernel_is_shared_only_by_results_that_suit_it(launches):
    a, b = tensor(64, K), tensor(N, K).T
    outs = tensor(64, N), tensor(64, N, offset=4), tensor(64, N, offset=2), tensor(N, 64).T
    config = ce.GemmConfig("hopper", (64, 64, 64))
    assert_as_if_alone([lambda d=d: launches(a, b, out=d, config=config) for d in outs])


def test_new_rows_are_not_checked_or_assembled_again(launches, monkeypatch):
    b, keywords = tensor(N, K).T, {"bias": tensor(N), "activation": "gelu"}
    launches(tensor(41, K), b, **keywords)
    monkeypatch.delattr(prepared, "check_product")
    monkeypatch.delattr(ce.kernel.hopper, "choose_epilogue")
    assert launches(tensor(42, K), b, **keywords)[0] == (42, N)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("c", tensor(40, N)),
        ("c", tensor(N).expand(40, N)),
        ("out", tensor(40, N)),
        ("scale_a", tensor(40, dtype=torch.float32)),
    ],
)
def test_what_fitted_the_old_rows_is_refused_with_new_ones(launches, name, array):
    b = tensor(N, K).T
    launches(tensor(40, K), b, **{name: array})
    with pytest.raises(ValueError, match=f"{name} has shape"):
        launches(tensor(41, K), b, **{name: array})


def test_a_wrong_a_is_refused_after_a_right_one(launches):
    b = tensor(N, K).T
    launches(tensor(40, K), b)
    for a, message in (
        (tensor(41, K).requires_grad_(), "requires gradients"),
        (tensor(41, K)._neg_view(), "lazily negated"),
        (tensor(41, K, dtype=torch.bfloat16), "cast one"),
        (tensor(41, K)[:, :-8], "inner extents"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            launches(a, b)


@pytest.mark.parametrize(("right", "wrong"), [(1, True), (2, 2.0)])
@pytest.mark.parametrize("rows", [40, 41])
def test_a_wrong_option_is_refused_after_an_equal_one(launches, right, wrong, rows):
    b = tensor(N, K).T
    launches(tensor(40, K), b, split_k=right)
    with pytest.raises(ValueError, match="split_k must be"):
        launches(tensor(rows, K), b, split_k=wrong)


def test_new_rows_follow_the_default_backend(launches):
    b = tensor(N, K).T
    launches(tensor(40, K), b)
    with by_default(SIMULATED[80]):
        assert launches(tensor(41, K), b) == launches(tensor(41, K), b, backend="sim:sm_80")


def test_new_rows_use_the_function_that_they_were_given(launches):
    def scaler(factors):
        return lambda x: factors[0] * x

    b, factors = tensor(8, 16).T, [2]
    launches(tensor(4, 16), b, activation=scaler(factors))
    factors[0], twice = 3, scaler([2])

    def kernel():
        return fingerprint(launches(tensor(5, 16), b, activation=twice)[2][0]["args"])

    assert_as_if_alone([kernel])


def test_a_users_scheduler_is_made_for_each_shape(launches, monkeypatch):
    @dataclass(frozen=True)
    class Mine(schedulers.DataParallel):
        number: int = 0

    numbers = iter(range(2))
    monkeypatch.setitem(schedulers.SCHEDULERS, "mine", lambda order: Mine(order, next(numbers)))
    config, b = ce.GemmConfig("hopper", (64, 64, 64), schedule="mine"), tensor(N, K).T
    for number in range(2):
        (launch,) = launches(tensor(40 + number, K), b, config=config)[2]
        assert [x.number for x in launch["leaves"] if isinstance(x, Mine)] == [number]


def test_new_rows_are_computed_rightly(backend):
    device, generator = "cuda" if backend == "gpu" else "cpu", torch.Generator().manual_seed(0)

    def integers(*shape):
        values = torch.randint(-2, 3, shape, generator=generator)
        return tensor(*shape).copy_(values).to(device)

    b, bias = integers(24, 64).T, integers(24)
    for shape in (5,), (6,), (70,), (3, 4), (2,):
        a = integers(*shape, 64)
        found = ce.gemm(a, b, bias=bias, activation="relu", backend=backend)
        assert torch.equal(found.float(), (a.float() @ b.float() + bias).relu())


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"bias": [tensor(N), None, tensor(N)], "activation": "relu"},
        {"c": tensor(N), "alpha": [2.5, 0, 1], "scale_a": tensor(1, dtype=torch.float32)},
        {"scale_b": tensor(N, dtype=torch.float32), "out_dtype": torch.float32},
        {"split_k": 3},
        {"backend": "sim:sm_80"},
    ],
    ids=lambda keywords: " ".join(keywords),
)
@pytest.mark.parametrize("first", [(40, 3, 70), (0, 1, 0)], ids=str)
def test_a_new_routing_gets_the_launches_that_it_would_alone(launches, keywords, first):
    routings = first, (41, 2, 700), (1, 0, 5), (0, 0, 9), (0, 0, 0), (1, 1, 1)
    lefts = [list(tensor(sum(rows), K).split(rows)) for rows in routings]
    lefts.append([tensor(44, K + 8)[:, :K], tensor(45, K, offset=2), tensor(K, 48).T])
    lefts.append([tensor(K).expand(7, K), tensor(2, 3, K), tensor(K)])
    b = [tensor(N, K).T for _ in range(3)]
    assert_as_if_alone([lambda a=a: launches(a, b, **keywords) for a in lefts])


def test_a_new_routing_is_not_checked_again(launches, monkeypatch):
    b = [tensor(N, K).T, tensor(8, 16).T]
    launches([tensor(0, K), tensor(9, 16)], b, activation="relu")
    monkeypatch.delattr(prepared, "check_product")
    assert launches([tensor(5, K), tensor(0, 16)], b, activation="relu")[0] == [(5, N), (0, 8)]


def test_a_wrong_list_is_refused_after_a_right_one(launches):
    right, b = tensor(40, K), [tensor(N, K).T] * 2
    scales = tensor(40, dtype=torch.float32)
    for keywords in {}, {"scale_a": scales}, {"out": [tensor(40, N), tensor(40, N)]}:
        launches([right, right], b, **keywords)
    for a, keywords, message in (
        (tensor(41, K).requires_grad_(), {}, "requires gradients"),
        (tensor(41, K, dtype=torch.bfloat16), {}, "in group 1, .* cast one"),
        (tensor(41, K - 8), {}, "in group 1, .* inner extents"),
        (tensor(41, K), {"scale_a": scales}, "in group 1, scale_a has shape"),
        (tensor(41, K), {"out": [tensor(40, N), tensor(40, N)]}, "in group 1, out has shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            launches([right, a], b, **keywords)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_new_routing_is_computed_rightly(backend, is_quantized):
    device, generator = "cuda" if backend == "gpu" else "cpu", torch.Generator().manual_seed(0)

    def integers(*shape):
        return torch.randint(-2, 3, shape, generator=generator).to(device, torch.float16)

    b, bias, tokens = [integers(24, 64).T for _ in range(3)], integers(24), integers(20, 64)
    given = [ce.quantize(x, "int8", group=32) for x in b] if is_quantized else b
    b = [x.dequantize() for x in given] if is_quantized else b
    for rows in (0, 1, 19), (5, 6, 9), (19, 0, 1), (2, 18, 0):
        found = ce.grouped_gemm(tokens.split(rows), given, bias=bias, backend=backend)
        for d, x, w in zip(found, tokens.split(rows), b, strict=True):
            torch.testing.assert_close(d, (x.float() @ w.float() + bias).half())


def test_outlines_differ_wherever_signatures_do():
    one, a = np.int32(1), View.placeholder((8, 32), np.float16)
    orders = [schedulers.TileOrder((8, 8, 8), band=band) for band in (1, 2)]
    values = [
        one, np.uint32(1), 1, 2**63, 1.0, None, a, a[0], a.view(np.int16), a.specialized(),
        replace(a, readonly=True), TensorMap(a, (4, 32)), *orders, (), (one,), ((one,),),
        (one, one, one), ce.kernel.division.Divisor(one, one, one), ((), one), (one, ()),
        ((one,), one), (one, (one,)), ((one, one),),
    ]  # fmt: skip
    assert len({outline_of((value,))[1] for value in values}) == len(values)
    assert outline_of((one, a))[1] == outline_of((np.int32(2), a[:3]))[1]


def test_only_a_kernel_that_cannot_change_is_found_by_its_outline(monkeypatch):
    asked = []
    monkeypatch.setattr(launcher, "_BY_OUTLINE", launcher.BoundedCache(8))
    monkeypatch.setattr(launcher, "compile_request", lambda x: asked.append(x) or len(asked))
    monkeypatch.setattr(launcher, "is_settled", lambda request: request.kernel == "ours")
    kinds = ("ours", 32, 90), ("ours", 64, 90), ("ours", 32, 80), ("yours", 32, 90)
    found = [
        Launch(kernel, 1, threads, (np.int32(1),)).compile(SIMULATED[sm])
        for kernel, threads, sm in kinds * 2
    ]
    assert found == [1, 2, 3, 4, 1, 2, 3, 5]
