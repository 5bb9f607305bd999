"""Fused MLPs: both passes against float64, the kernels that they take, and PyTorch's tools."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import cutlass_edu as ce  # noqa: E402
from cutlass_edu import torch as ours  # noqa: E402
from cutlass_edu.dtypes import BF16  # noqa: E402
from cutlass_edu.epilogue.activations import quick_slope  # noqa: E402
from cutlass_edu.kernel.remembered import forget_plans  # noqa: E402
from cutlass_edu.torch import kernels, repeating  # noqa: E402
from cutlass_edu.torch.activations import activation_named, version_of  # noqa: E402

# Ours and its definition, each of (activation, x, gate, up, down, up's bias, down's bias); and the
# products of both passes, by the results of each one's tree.
BLOCKS = {
    "linear": (
        lambda a, x, g, u, d, b, c: ours.linear(x, u, b, a),
        lambda f, x, g, u, d, b, c: f(x @ u.T + b),
        ["hidden before", None, None],
    ),
    "gated_linear": (
        lambda a, x, g, u, d, b, c: ours.gated_linear(x, g, u, a),
        lambda f, x, g, u, d, b, c: f(x @ g.T) * (x @ u.T),
        ["hidden gate up", "at_gate at_up", None, "total", None, None],
    ),
    "mlp": (
        lambda a, x, g, u, d, b, c: ours.mlp(x, u, d, a, up_bias=b, down_bias=c),
        lambda f, x, g, u, d, b, c: f(x @ u.T + b) @ d.T + c,
        ["hidden before", None, "at_before at_bias", None, None, None],
    ),
    "gated_mlp": (
        lambda a, x, g, u, d, b, c: ours.mlp(x, u, d, a, gate_weight=g, down_bias=c),
        lambda f, x, g, u, d, b, c: (f(x @ g.T) * (x @ u.T)) @ d.T + c,
        ["hidden gate up", None, "at_gate at_up", None, "total", None, None, None],
    ),
}
each_block = pytest.mark.parametrize("name", BLOCKS)


def leaves(device, dtype=torch.float64, rows=(2, 3), k=4, h=6):
    torch.manual_seed(0)
    shapes = (*rows, k), (h, k), (h, k), (k, h), (h,), (k,)
    scales = 1, *(max(x, 1) ** -0.5 for x in (k, k, h)), 1, 1
    drawn = (torch.randn(shape) * scale for shape, scale in zip(shapes, scales, strict=True))
    return [x.to(device, dtype).requires_grad_() for x in drawn]


def both_passes(function, activation, inputs):
    y = function(activation, *inputs)
    seed = (torch.arange(y.numel(), device=y.device) % 5 - 2).to(y.dtype).reshape(y.shape)
    wanted = [x for x in inputs if x.requires_grad]
    return y, *torch.autograd.grad(y, wanted, seed, materialize_grads=True)


def by_definition(name, activation, inputs):
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    return both_passes(BLOCKS[name][1], activation_named(activation).on_tensors, exact)


def assert_near_float64(name, activation, inputs):
    found = both_passes(BLOCKS[name][0], activation, inputs)
    for actual, expected in zip(found, by_definition(name, activation, inputs), strict=True):
        # Three roundings lie on the longest path, and a sum's terms are as large as its largest.
        unit = torch.finfo(actual.dtype).eps
        scale = float(expected.detach().abs().max()) if expected.numel() else 0
        assert_close(actual.double(), expected, rtol=2 * unit, atol=2 * unit * scale)


@pytest.fixture
def device(backend, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", backend)
    return "cuda" if backend == "gpu" else "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "activation", "dtype"),
    [
        ("gated_linear", "gelu_tanh", torch.float16),
        ("mlp", "gelu", torch.bfloat16),
        ("gated_mlp", "silu", torch.bfloat16),
    ],
)
def test_the_kernels_of_both_passes(name, activation, dtype, device):
    assert_near_float64(name, activation, leaves(device, dtype, k=8, h=24))


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("activation", ["gelu", "silu"])
@pytest.mark.parametrize("rows", [(1,), (3, 333), (4096,)], ids=str)
def test_at_full_size(name, activation, rows):
    assert_near_float64(name, activation, leaves("cuda", torch.bfloat16, rows, k=2048, h=5632))


@np.errstate(over="ignore")
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_a_quick_slope_is_finer_than_16_bits(name):
    x = torch.cat([torch.linspace(-8, 8, 161), torch.tensor([-6e4, -100, 100, 6e4])])
    expected = activation_named(name).backward_on_tensors(x.double(), torch.ones(len(x)).double())
    found = [float(quick_slope(name, BF16)(each, np.float32(1))) for each in x.numpy()]
    assert_close(torch.tensor(found).double(), expected, rtol=2**-13, atol=2**-17)


@pytest.mark.exhaustive
def test_the_widest_epilogue_assembles_without_spills():
    x, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16) for rows in (4096, 4096))
    saved = torch.empty(4096, 4096, dtype=torch.bfloat16)
    variant = "through_gate", version_of("silu"), 1
    plan = ce.plan(**kernels._fused_product(variant, x, weight, saved, saved), backend="sim")
    (kernel,) = plan.compile()
    assert " 0 bytes spill stores" in kernel.log and ".f64" not in kernel.ptx


@each_block
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_every_activation(name, activation, products):
    inputs = leaves(products.device)
    found = both_passes(BLOCKS[name][0], activation, inputs)
    assert_close(found, by_definition(name, activation, inputs))


@each_block
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_product_is_computed_twice(name, compiled, products):
    function, _, calls = BLOCKS[name]
    if compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = leaves(products.device)
    assert_close(both_passes(function, "gelu", inputs), by_definition(name, "gelu", inputs))
    assert products.calls == calls


@each_block
def test_flops_are_those_of_the_definition(name, products):
    counts = []
    for function, activation in zip(BLOCKS[name][:2], ("silu", functional.silu), strict=True):
        with FlopCounterMode(display=False) as counter:
            function(activation, *leaves(products.device)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@each_block
@pytest.mark.parametrize("sizes", [((), 4, 6), ((0,), 4, 6), ((3,), 0, 6), ((3,), 4, 0)], ids=str)
def test_vectors_and_empty_shapes(name, sizes, products):
    inputs = leaves(products.device, torch.float64, *sizes)
    assert_close(both_passes(BLOCKS[name][0], "silu", inputs), by_definition(name, "silu", inputs))


@each_block
@pytest.mark.parametrize("frozen", [(0,), (1, 3), (0, 1, 3, 4, 5)], ids=str)
def test_some_inputs_frozen(name, frozen, products):
    inputs = [x.requires_grad_(i not in frozen) for i, x in enumerate(leaves(products.device))]
    assert_close(both_passes(BLOCKS[name][0], "silu", inputs), by_definition(name, "silu", inputs))


def test_sparse_tensors_and_lazy_views(draw):
    x, gate, up = draw((3, 4), (6, 4), (6, 4))
    expected = functional.silu(x @ gate.T) * (x @ up.T)
    assert_close(ours.gated_linear(x.to_sparse(), gate, up), expected)
    assert_close(ours.gated_linear(x, gate, up.to_sparse()), expected)
    assert_close(ours.gated_linear(x, gate, up._neg_view()), -expected)
    assert ours.gated_linear(*(each.to("meta") for each in (x, gate, up))).shape == (3, 6)


def test_inference_saves_nothing(products):
    inputs = leaves(products.device)
    with torch.inference_mode():
        for function, definition, _ in BLOCKS.values():
            assert_close(function("silu", *inputs), definition(functional.silu, *inputs))
    assert products.calls == ["silu", "hidden", "silu", None, "hidden", None]


@each_block
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast(name, compiled, products):
    function, inputs = BLOCKS[name][0], leaves(products.device, torch.float32)
    expected = both_passes(function, "silu", [x.bfloat16() for x in inputs])

    def mixed(*arguments):
        with torch.autocast(products.device, torch.bfloat16):
            return function(*arguments)

    if compiled:
        torch.compiler.reset()
        mixed = torch.compile(mixed, backend="aot_eager", fullgraph=True)
    y, *gradients = both_passes(mixed, "silu", inputs)
    assert_close((y, *gradients), (expected[0], *(x.float() for x in expected[1:])))


@pytest.mark.gpu
@each_block
def test_inductor_and_graphs(name):
    inputs = leaves("cuda", rows=(40,), k=64, h=72)
    compiled = torch.compile(BLOCKS[name][0], fullgraph=True)
    assert_close(both_passes(compiled, "silu", inputs), by_definition(name, "silu", inputs))
    graphed = torch.cuda.make_graphed_callables(
        lambda *x: BLOCKS[name][0]("silu", *x),
        tuple(torch.zeros_like(x).requires_grad_() for x in inputs),
        allow_unused_input=True,
    )
    found = both_passes(lambda _, *x: graphed(*x), None, inputs)
    assert_close(found, by_definition(name, "silu", inputs))


def test_a_registered_activation_that_changes_is_seen(device):
    slope = 2.0
    ours.register_activation("scaled", lambda x: slope * x, lambda x: slope)
    x = torch.ones(1, 4, device=device)
    for slope in 2.0, 3.0:
        assert ours.gated_linear(x, x, x, "scaled").item() == 16 * slope


def test_errors_name_the_value(device):
    x, weight = torch.ones(2, 4, device=device), torch.ones(6, 4, device=device)
    with pytest.raises(ValueError, match=r"gate_weight is \(5, 4\) and up_weight \(6, 4\)"):
        ours.gated_linear(x, weight[:5], weight)
    with pytest.raises(ValueError, match=r"x is \(2, 3\) and up_weight \(6, 4\)"):
        ours.gated_linear(x[:, :3], weight, weight)
    with pytest.raises(ValueError, match=r"down_weight \(6, 4\)"):
        ours.mlp(x, weight, weight)
    with pytest.raises(ValueError, match="gate_weight or up_bias"):
        ours.mlp(x, weight, weight.T, gate_weight=weight, up_bias=torch.ones(6))
    with pytest.raises(ValueError, match=r"activation must be one of.*None"):
        ours.gated_linear(x, weight, weight, None)
    with pytest.raises(TypeError, match=r"x is torch\.int8"):
        ours.gated_linear(x.char(), weight.char(), weight.char())
    with pytest.raises(TypeError, match="the two Bs must have one shape and type"):
        ours.gated_linear(x, weight, weight.half())


@pytest.mark.slow
def test_a_repeated_call_skips_gemm_unless_something_differs(backend, device, monkeypatch):
    def calls_gemm(x, weight, bias):
        calls.clear()
        assert_close(ours.linear(x, weight, bias), functional.linear(x, weight, bias))
        return bool(calls)

    # Each matrix is 512 bytes long, so all are aligned alike.
    calls, (x, weight, other) = [], torch.randn(3, 8, 8, dtype=torch.float64, device=device)
    monkeypatch.setattr(repeating, "gemm", lambda **x: calls.append(x) or ce.gemm(**x))
    forget_plans()
    assert calls_gemm(x, weight, other[0])
    assert not calls_gemm(weight, other, x[0])
    assert_close(ours.linear(x._neg_view(), weight, other[0]), other[0] - x @ weight.T)
    assert calls_gemm(x.T, weight, other[0])
    assert calls_gemm(x, weight, other.flatten()[1:9])
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", f"{backend}:sm_75")
    assert calls_gemm(x, weight, other[0])
    forget_plans()
    assert calls_gemm(x, weight, other[0])
