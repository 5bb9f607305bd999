"""A compiled kernel runs while the best one is compiled in another process."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.device import stand_ins
from cutlass_edu.device.planner import Planner
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.dtypes import BF16, E4M3, F16, F32
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.runtime import View, launcher, resolve_backend
from cutlass_edu.runtime.compiling import background, compiler, to_ptx
from cutlass_edu.runtime.program import Program
from cutlass_edu.timing import exclusive

SPARE = ce.GemmConfig("hopper", (64, 64, 64), schedule="persistent")
GENERAL = ce.GemmConfig("hopper", (128, 128, 64), schedule="split_k_serial")


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """From empty caches: the configurations that run, and how often this process compiles."""
    seen = SimpleNamespace(ran=[], compiles=0)
    plan, run, compile_ = Planner.__init__, Program.run, to_ptx.to_ptx

    def planning(planner, *args):
        plan(planner, *args)
        planner.program.config = planner.config

    def compiling(*args):
        seen.compiles += 1
        return compile_(*args)

    monkeypatch.setattr(Planner, "__init__", planning)
    monkeypatch.setattr(Program, "run", lambda x, *args: seen.ran.append(x.config) or run(x, *args))
    monkeypatch.setattr(to_ptx, "to_ptx", compiling)
    monkeypatch.setattr(stand_ins, "_USED", set())
    monkeypatch.setattr(background, "_pools", [background._Pool()])
    monkeypatch.setenv(background.VARIABLE, "on")
    monkeypatch.setenv("CUTLASS_EDU_CACHE", str(tmp_path))
    compiler._COMPILED.clear()
    launcher._BY_OUTLINE.clear()
    forget_plans()
    yield seen
    background._pools[-1].stop()
    forget_plans()


@pytest.fixture
def hopper(backend, monkeypatch):
    """The backend. The simulator is taken for a GPU, whose kernels must be compiled."""
    if backend == "gpu" and resolve_backend(backend).sm != 90:
        pytest.skip("needs Hopper")
    if backend == "sim":
        may = stand_ins.may_stand_in
        monkeypatch.setattr(stand_ins, "may_stand_in", lambda x, b: may(x, replace(b, device=0)))
        monkeypatch.setattr(PreparedCall, "_is_capturing", lambda *_: False)
    return backend


def normal(*shape, element=F16):
    return np.random.default_rng(shape).standard_normal(shape).astype(element.numpy)


@pytest.mark.slow
def test_a_stand_in_runs_until_the_best_kernel_is_there(seen, hopper):
    a, b = normal(40, 128), normal(24, 128).T
    keywords = {"bias": normal(24), "activation": "silu", "backend": hopper}
    ce.plan(a, b, config=SPARE, **keywords).compile()
    early = [ce.gemm(a, b, **keywords) for _ in range(2)]
    assert seen.ran == [SPARE] * 2 and len(background._pools[-1].running) == 1
    ce.finish_compiling()
    late = ce.gemm(a, b, **keywords)
    assert seen.ran[-1] == ce.plan(a, b, **keywords).config != SPARE
    assert seen.compiles == 1 and early[0].tobytes() == early[1].tobytes() == late.tobytes()


@pytest.mark.slow
def test_an_operator_does_not_keep_its_stand_in(seen, hopper, monkeypatch):
    torch = pytest.importorskip("torch")
    from cutlass_edu.torch import linear

    monkeypatch.setenv("CUTLASS_EDU_BACKEND", hopper)
    device = "cuda" if hopper == "gpu" else "cpu"
    x, weight = (torch.from_numpy(normal(rows, 128)).to(device) for rows in (40, 24))
    ce.plan(x, weight.T, config=SPARE).compile()
    results = [linear(x, weight) for _ in range(3)]
    ce.finish_compiling()
    results += [linear(x, weight) for _ in range(2)]
    assert seen.ran == [SPARE] * 3 + [ce.plan(x, weight.T).config] * 2 != [SPARE] * 5
    assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.slow
def test_what_must_have_the_best_kernel_gets_it(seen, hopper, monkeypatch):
    a, b = normal(40, 128), normal(24, 128).T
    ce.plan(a, b, config=SPARE, backend=hopper).compile()
    expected = ce.gemm(a, b, backend=hopper)

    def runs_the_best(**keywords):
        assert ce.gemm(a, b, backend=hopper, **keywords).tobytes() == expected.tobytes()
        return seen.ran[-1] != SPARE

    assert not runs_the_best()
    with exclusive():
        assert runs_the_best()
    if hopper == "gpu":  # There, that has compiled it.
        return
    (worker,) = background._pools[-1].running.values()
    best = seen.ran[-1]
    forget_plans()
    assert runs_the_best(config=best)
    for change in (
        lambda patch: patch.setenv(background.VARIABLE, "off"),
        lambda patch: patch.setattr(PreparedCall, "_is_capturing", lambda *_: True),
    ):
        forget_plans()
        assert not runs_the_best()
        with monkeypatch.context() as patch:
            change(patch)
            assert runs_the_best()

    forget_plans()
    assert not runs_the_best()
    worker._process.kill()
    worker._process.wait()
    background._pools[-1].next_poll = 0
    with pytest.warns(RuntimeWarning, match="exit status was -9"):
        assert runs_the_best()


@pytest.mark.slow
def test_only_the_first_shape_waits_for_the_compiler(seen, hopper, monkeypatch):
    monkeypatch.setattr(background, "submit", lambda *_: True)
    monkeypatch.setattr(background, "is_pending", lambda _: True)
    for m, k, split_k in (40, 128, None), (1, 128, None), (9, 256, 3), (136, 64, None):
        a, b = normal(m, k), normal(24, k).T
        keywords = {"bias": normal(24), "split_k": split_k, "backend": hopper}
        d = ce.gemm(a, b, **keywords)
        assert seen.ran[-1] == replace(GENERAL, split_k=split_k or 1)
        if hopper == "sim":  # A GPU would have to compile the best.
            assert d.tobytes() == ce.plan(a, b, **keywords)(a, b).tobytes()
            assert seen.ran[-1].schedule != GENERAL.schedule
    assert seen.compiles == 1


def test_only_the_same_slices_of_k_are_equivalent(monkeypatch):
    split = replace(SPARE, schedule="split_k_parallel", split_k=4)
    stream, wide = replace(SPARE, schedule="stream_k"), replace(SPARE, tile=(128, 256, 64))
    monkeypatch.setattr(stand_ins, "_USED", set())
    for config in SPARE, split, stream, wide, replace(SPARE, tile=(64, 64, 32)):
        stand_ins.note_use(config)
    assert stand_ins.equivalents(replace(SPARE, tile=(128, 192, 64))) == [GENERAL, wide, SPARE]
    assert stand_ins.equivalents(replace(split, tile=wide.tile, split_k=3)) == [
        replace(GENERAL, split_k=3),
        replace(split, split_k=3),
    ]
    assert stand_ins.equivalents(replace(stream, tile=wide.tile)) == []


def test_a_user_s_function_is_not_sent_to_a_worker(seen):
    a, sim = View.placeholder((64, 64), F16.numpy), resolve_backend("sim")
    (launch,) = ce.plan(a, a.T, activation=lambda x: x * x, backend=sim).launches
    assert background.order([lambda: launch.compile(sim)]) is None
    assert not background._pools[-1].pending()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "split", "tf32", "fp8", "fp8 fast", "block scales"])
def test_equivalent_kernels_give_the_same_bits(kind):
    if resolve_backend("gpu").sm != 90:
        pytest.skip("needs Hopper")
    m, n, k = 300, 520, 4096
    element = BF16 if kind in ("bf16", "split") else F32 if kind == "tf32" else E4M3
    fused = {"c": normal(m, n, element=F32), "alpha": 0.013, "beta": 0.7, "activation": "gelu"}
    scales = {"scale_a": normal(m, 32, element=F32), "scale_b": normal(32, 5, element=F32)}
    keywords = {
        "bf16": fused | {"bias": normal(n, element=F32)},
        "tf32": {"tf32": True},
        "fp8 fast": {"accumulate": "fast"},
        "block scales": scales,
    }.get(kind, {})
    a, b, depth = (
        normal(m, k, element=element),
        normal(n, k, element=element).T,
        1024 // element.bits,
    )
    small = ce.GemmConfig("hopper", (64, 32, depth), schedule="persistent")
    if kind == "split":
        small = replace(small, schedule="split_k_parallel", split_k=5)
    large = replace(small, tile=(192, 128, depth), cluster=(1, 2))
    if kind in ("bf16", "fp8 fast"):
        large = replace(small, tile=(128, 192, depth), cluster=(2, 1), pingpong=True)
    best = ce.plan(a, b, out_dtype=np.float32, split_k=small.split_k, backend="gpu", **keywords)
    turned = replace(small, tile=(104, 64, depth), transposed=True, clipped=True)
    configs = {small, large, turned, best.config, stand_ins.equivalents(small)[0]}
    first, *others = (
        ce.gemm(a, b, out_dtype=np.float32, config=x, backend="gpu", **keywords) for x in configs
    )
    assert np.abs(first).max() > 1 and all(x.tobytes() == first.tobytes() for x in others)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or resolve_backend("gpu").sm != 90:
        pytest.skip("needs PyTorch on Hopper")
    return torch


@pytest.mark.gpu
def test_a_graph_captures_the_best_kernel(seen, torch):
    a, b = torch.randn(2, 2048, 2048, device="cuda").bfloat16()
    ce.gemm(a, b.T, config=SPARE)
    early, graph = ce.gemm(a, b.T), torch.cuda.CUDAGraph()
    assert seen.ran[-1] == SPARE
    with torch.cuda.graph(graph):
        late = ce.gemm(a, b.T)
    graph.replay()
    assert seen.ran[-1] != SPARE and torch.equal(early, late)


@pytest.mark.gpu
def test_a_model_that_was_compiled_ahead_compiles_nothing(seen, torch):
    layer = ce.torch.Linear(256, 512, device="cuda", dtype=torch.bfloat16)
    ce.torch.compile_ahead(layer, [96], training=True)
    assert not seen.ran and layer.weight.grad is None
    x = torch.randn(96, 256, device="cuda").bfloat16().requires_grad_()
    y = layer(x)
    y.backward(torch.ones_like(y))
    assert seen.compiles == 0 and len(seen.ran) >= 3 and not background._pools[-1].pending()
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(y, expected, atol=0.02, rtol=0.02)
