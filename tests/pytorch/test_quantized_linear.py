"""`QuantizedLinear` against ``nn.Linear`` with the weight that it stands for."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import cutlass_edu as ce  # noqa: E402
from cutlass_edu.torch import Linear, QuantizedLinear  # noqa: E402

K, N = 40, 12
CLOSE = {"rtol": 2**-7, "atol": 1e-4}  # One rounding to bfloat16.


@pytest.fixture
def device(backend, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", backend)
    torch.manual_seed(0)
    return "cpu" if backend == "sim" else "cuda"


def layer_and_input(device, dtype=torch.bfloat16):
    layer = QuantizedLinear.from_linear(nn.Linear(K, N, device=device, dtype=dtype), "int4", 32)
    return layer, torch.randn(2, 3, K, device=device, dtype=dtype, requires_grad=True)


def expected(layer, x):
    return x.double() @ layer.matrix.dequantize().double() + layer.bias.double()


@pytest.mark.slow
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_result_and_both_gradients(device, is_compiled):
    layer, x = layer_and_input(device)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    change = torch.randn(2, 3, N, device=device, dtype=x.dtype)
    y, wanted = call(x), expected(layer, x)
    assert_close(y.double(), wanted, **CLOSE)
    ours, theirs = (torch.autograd.grad(each, (x, layer.bias), change) for each in (y, wanted))
    assert_close(ours, theirs, **CLOSE)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


@pytest.mark.slow
def test_a_repeated_call_reads_its_own_layer(device):
    with torch.no_grad():
        for layer, x in layer_and_input(device), layer_and_input(device):
            assert_close(layer(x).double(), expected(layer, x), **CLOSE)


@pytest.mark.slow
def test_tangents(device):
    layer, x = layer_and_input(device)
    _, tangent = torch.func.jvp(layer, (x,), (x,))
    assert_close(tangent.double(), expected(layer, x) - layer.bias, **CLOSE)


def test_float32_needs_autocast(device):
    layer, x = layer_and_input(device, torch.float32)
    with pytest.raises(TypeError, match="float16 or bfloat16, not float32"):
        layer(x)
    with torch.autocast(device, torch.float16):
        y = layer(x)
    assert y.dtype == torch.float16
    assert_close(y.double(), expected(layer, x), rtol=0, atol=0.005)


@pytest.mark.parametrize(("name", "group"), [("int4", 32), ("e4m3", None), ("mxfp4", 32)])
def test_a_state_dict_is_plain_and_round_trips(device, name, group):
    dense = nn.Linear(K, N, device=device, dtype=torch.float16)
    model = nn.Sequential(QuantizedLinear.from_linear(dense, name, group))
    state, file = model.state_dict(), io.BytesIO()
    plain = ce.quantize(dense.weight.detach().t(), name, group)
    names = {"bias", "format_version", "codes", "scales", *["zeros"] * (name == "int4")}
    assert set(state) == {f"0.{each}" for each in names}
    assert_close((state["0.codes"], state["0.scales"]), (plain.codes, plain.scales), rtol=0, atol=0)

    torch.save(state, file)
    for place in device, "meta":  # Their scales start in float32, and take the file's type.
        other = nn.Sequential(QuantizedLinear(K, N, device=place, format=name, group=group))
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=place == "meta")
        assert_close(copy.deepcopy(other.half()).state_dict(), state, rtol=0, atol=0)


def test_the_first_format_stays_readable():
    layer = QuantizedLinear(2, 2, bias=False, group=None)
    codes, zeros = torch.tensor([[0, 15], [3, 9]]).byte(), torch.tensor([[1, 8]]).byte()
    state = {"codes": codes, "scales": torch.tensor([[0.5, 2]]).half(), "zeros": zeros}
    layer.load_state_dict(state | {"format_version": torch.tensor(1)})
    assert layer.matrix.dequantize().tolist() == [[-0.5, 14], [1, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": torch.tensor(2)}, "format version 2"),
        ({"codes": torch.zeros(N, K).byte()}, r"shape \(12, 40\)"),
        ({"scales": torch.ones(1, N)}, r"must be \(2, 12\)"),
        ({"codes": torch.full((K, N), 16)}, "0 to 15"),
    ],
)
def test_a_wrong_state_dict_changes_nothing(change, message):
    (layer, _), (other, _) = layer_and_input("cpu"), layer_and_input("cpu")
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(other.state_dict() | change)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "group"), [("int4", 32), ("e4m3", None), ("mxfp4", 32)])
def test_a_layer_with_no_memory_lists_what_it_would_save(name, group):
    def entries(device):
        layer = QuantizedLinear(K, N, True, device, torch.float16, format=name, group=group)
        return {key: (x.shape, x.dtype) for key, x in layer.state_dict().items()}

    assert entries("meta") == entries("cpu")


def test_misuses_are_named():
    layer, x = layer_and_input("cpu")
    with pytest.raises(AttributeError, match="use load_state_dict"):
        torch.func.functional_call(layer, layer.state_dict(), x)
    with pytest.raises(TypeError, match="bias must be a tensor, not ndarray"):
        QuantizedLinear.from_matrix(layer.matrix, torch.zeros(N).numpy())
    with pytest.raises(ValueError, match="-1 by 4 features"):
        QuantizedLinear(-1, 4)
    with pytest.raises(ValueError, match=r"uint8 .* not torch.bfloat16"):
        layer.type(torch.bfloat16)(x)


def test_a_dense_state_dict_or_a_fused_layer_is_refused():
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*codes.*Unexpected.*weight"):
        QuantizedLinear(K, N).load_state_dict(nn.Linear(K, N).state_dict())
    with pytest.raises(ValueError, match="'relu'"):
        QuantizedLinear.from_linear(Linear(K, N, activation="relu"))


@pytest.mark.gpu
def test_a_graph_replays_on_new_inputs_and_new_weights():
    (layer, x), (other, _) = layer_and_input("cuda"), layer_and_input("cuda")
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        x.normal_()
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert_close(y.double(), expected(other, x), **CLOSE)
