"""The PyTorch operators: their registration, their gradients, and swapping them into a model."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from cutlass_edu import torch as ours  # noqa: E402

ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
}
ours.register_activation(
    "softplus", lambda x: math.log(1 + math.exp(x)), lambda x: 1 / (1 + math.exp(-x))
)


@pytest.fixture
def device(backend, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", backend)
    torch.manual_seed(0)
    return "cuda" if backend == "gpu" else "cpu"


@pytest.fixture
def leaves(device):
    def make(*shapes, dtype=torch.float64):
        return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes]

    return make


def assert_same_with_gradients(actual, expected, inputs, **tolerances):
    torch.testing.assert_close(actual, expected, **tolerances)
    seed = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, inputs, seed) for y in (actual, expected))
    torch.testing.assert_close(*gradients, **tolerances)


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_linear_and_its_gradients(leaves, name):
    inputs = leaves((2, 3, 4), (6, 4), (6,))
    expected = ACTIVATIONS[name](functional.linear(*inputs))
    assert_same_with_gradients(ours.linear(*inputs, name), expected, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((4,), (2, 4, 6)),
        ((2, 2, 4), (4,)),
        ((2, 2, 4), (4, 6)),
        ((2, 1, 2, 4), (1, 4, 6)),
        ((0, 4), (4, 6)),
        ((2, 0), (0, 6)),
    ],
)
def test_matmul_and_its_gradients(leaves, shapes):
    a, b = leaves(*shapes)
    assert_same_with_gradients(ours.matmul(a, b, "tanh"), (a @ b).tanh(), (a, b))


@pytest.mark.slow
def test_gradcheck(leaves):
    x, weight, bias = leaves((2, 4), (2, 4), (2,))
    assert torch.autograd.gradcheck(ours.linear, (x, weight, bias, "gelu"), fast_mode=True)
    assert torch.autograd.gradcheck(ours.matmul, (x, weight.T), fast_mode=True)
    assert torch.autograd.gradgradcheck(ours.matmul, (x, weight.T), fast_mode=True)


@pytest.mark.slow
def test_opcheck(leaves):
    x, weight, bias = leaves((2, 3, 8), (8, 8), (8,), dtype=torch.float16)
    torch.library.opcheck(ours.linear, (x, weight, bias, "relu"))
    torch.library.opcheck(torch.ops.cutlass_edu.matmul, (x[0, 0].detach(), weight))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    inputs = [torch.randint(-2, 3, s, device=device).float() for s in ((4, 8), (8, 8), (8,))]
    x, weight, _ = (tensor.requires_grad_() for tensor in inputs)
    with torch.autocast(device, dtype):
        actual, expected = ours.linear(*inputs), functional.linear(*inputs)
        assert ours.matmul(x, weight).dtype == dtype
        traced = torch.compile(
            lambda x: ours.matmul(x, x.T) @ x, backend="aot_eager", fullgraph=True
        )
        assert traced(x).dtype == dtype
        assert ours.matmul(x.double(), weight.double()).dtype == torch.float64
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))


@pytest.mark.slow
def test_compile_with_no_graph_break(leaves, device):
    model = nn.Sequential(nn.Linear(4, 6), nn.SiLU(), nn.Linear(6, 2)).to(device, torch.float64)
    swapped = ours.swap_linear_layers(copy.deepcopy(model), fuse=True)
    # Inductor needs a C++ compiler for the CPU; tracing the two passes does not.
    compiler = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(swapped, fullgraph=True, dynamic=True, backend=compiler)
    for x in leaves((3, 4), (5, 4)):
        assert_same_with_gradients(compiled(x), model(x), [x])


@pytest.mark.gpu
def test_cuda_graphs_replay_both_passes():
    model = nn.Sequential(nn.Linear(64, 72), nn.GELU()).to("cuda", torch.float64)
    swapped = ours.swap_linear_layers(copy.deepcopy(model), fuse=True)
    sample, x = torch.randn(2, 16, 64, device="cuda", dtype=torch.float64)
    graphed = torch.cuda.make_graphed_callables(swapped, (sample.requires_grad_(),))
    assert_same_with_gradients(graphed(x.requires_grad_()), model(x), [x])


def test_swapping_keeps_parameters_and_fuses_only_what_is_safe():
    class Special(nn.Linear):
        pass

    shared = nn.Linear(4, 4)
    layers = nn.Linear(4, 4), nn.GELU("tanh"), shared, nn.ReLU(), Special(4, 4), nn.ReLU(), shared
    model = nn.Sequential(*layers)
    before = dict(model.named_parameters())
    assert ours.swap_linear_layers(model, fuse=True) is model
    kinds = [ours.Linear, nn.Identity, ours.Linear, nn.ReLU, Special, nn.ReLU, ours.Linear]
    assert [type(module) for module in model] == kinds
    assert (model[0].activation, shared.activation) == ("gelu_tanh", None)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())


def test_errors():
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"activation must be one of relu.*'swish'"):
        ours.linear(x, x, None, "swish")
    with pytest.raises(ValueError, match=r"weight must be .* not \(2,\)"):
        ours.linear(x, x[0])
    with pytest.raises(ValueError, match="built-in"):
        ours.register_activation("relu", abs, abs)
    with pytest.raises(TypeError, match="two functions"):
        ours.register_activation("mine", abs, None)
