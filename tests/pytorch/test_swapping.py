"""Swapping and fusing the modules of real models, and stepping aside when they are edited."""

import copy
import io
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from cutlass_edu import torch as ours  # noqa: E402
from cutlass_edu.torch import ahead, grouped  # noqa: E402
from cutlass_edu.torch.reading import Steps, steps_of  # noqa: E402


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False)
        self.act, self.down = nn.SiLU(), nn.Linear(6, 4)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def pair(model, device, fuse=True):
    model = model.to(device, torch.float64).eval()
    return ours.swap_linear_layers(copy.deepcopy(model), fuse), model


def both_passes(model, x):
    y = model(x)
    y = y if isinstance(y, torch.Tensor) else y[0]
    learned = [each for _, each in sorted(model.named_parameters()) if each.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), learned, materialize_grads=True)


def packed(self, x):
    gate, up = self.both(x).chunk(2, dim=-1)
    return self.down(up * self.act(gate))


def remembers(self, x):
    self.last = y = self.act(self.up(x))
    return y


def drops_a_result(self, x):
    self.log(x)
    return self.act(self.up(x))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (Gated.forward, Steps("gate", "up", "act", ("down",))),
        (packed, Steps("both", "both", "act", ("down",))),
        (lambda m, x: m.w3(x) * functional.silu(m.w1(x)), Steps("w1", "w3", "torch.silu", ())),
        (lambda m, x: m.c(m.b(nn.functional.gelu(m.a(x), approximate="tanh"))),
         Steps(None, "a", "torch.gelu_tanh", ("b", "c"))),
        (lambda m, x: m.b(m.act(m.a(x))) + x, None),
        (lambda m, x: m.b(m.act(m.a(x))) if m.training else x, None),
        (lambda m, x: m.act(m.a(x)) if m.a is not None else x, None),
        (lambda m, x: m.act(m.a(x)) if torch.is_grad_enabled() else x, None),
        (lambda m, x: m.act(m.a(x)) * 2, None),
        (lambda m, x: m.act(m.a(x.float())), None),
        (lambda m, x, mask=None: m.act(m.a(x)), None),
        (remembers, None),
        (drops_a_result, None),
    ],
)  # fmt: skip
def test_only_a_forward_that_does_nothing_else_is_read(forward, expected):
    assert steps_of(forward) == expected


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[:, :1]


def patch(module):
    module.forward = lambda x, inner=module.forward: inner(x) + 1


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


EDITS = {
    "wrap": lambda model, name: setattr(model, name, Adapted(getattr(model, name))),
    "patch": lambda model, name: patch(getattr(model, name)),
    "hook": lambda model, name: getattr(model, name).register_forward_hook(lambda m, x, y: y + 1),
    "pre_hook": lambda model, name: getattr(model, name).register_forward_pre_hook(
        lambda m, x: 2 * x[0]
    ),
    "backward_hook": lambda model, name: getattr(model, name).register_full_backward_pre_hook(
        lambda m, gradients: (3 * gradients[0],)
    ),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["gate", "up", "act", "down"])
def test_a_fusion_steps_aside(name, edit, products, draw):
    (swapped, theirs), (x,) = pair(Gated(), products.device), draw((3, 4))
    for model in swapped, theirs:
        EDITS[edit](model, name)
    assert_close(both_passes(swapped, x), both_passes(theirs, x))
    report = ours.describe_swap(swapped)
    if name == "down":
        assert (products.calls[0], report.fused) == ("hidden gate up", {"": "gated layer and silu"})
    else:
        assert products.calls[0] is None and report.left[""].startswith(name)


def test_a_fusion_follows_a_new_activation_a_parametrization_and_a_global_hook(products, draw):
    models, (x,) = pair(Gated(), products.device), draw((3, 4))
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1):
        assert_close(*(model(x) for model in models))
    for model in models:
        model.act = nn.GELU()
    assert_close(*(model(x) for model in models))
    assert ours.describe_swap(models[0]).fused == {"": "gated layer and gelu, then a layer"}
    for model in models:
        nn.utils.parametrize.register_parametrization(model.up, "weight", Doubled())
    assert_close(*(both_passes(model, x) for model in models))


def perceptron():
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4), nn.Softplus())


@pytest.mark.parametrize("edit", [None, "wrap", "patch", "hook", "pre_hook"])
def test_a_sequence_fuses_the_derivative_while_its_last_layer_is_bare(edit, products, draw):
    models, (x,) = pair(perceptron(), products.device), draw((3, 4))
    for model in models if edit else ():
        EDITS[edit](model, "2")
    assert_close(*(both_passes(model, x) for model in models))
    assert ("at_before at_bias" in products.calls) == (edit is None)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("edit", ["hook", "pre_hook", "backward_hook"])
@pytest.mark.parametrize("name", ["0", "1"])
def test_a_hook_parts_a_layer_from_its_activation_until_it_is_removed(name, edit, products, draw):
    models, (x,) = pair(perceptron(), products.device), draw((3, 4))
    handles = [EDITS[edit](model, name) for model in models]
    assert_close(*(both_passes(model, x) for model in models))
    assert not ours.describe_swap(models[0]).fused
    handles[0].remove()
    assert ours.describe_swap(models[0]).fused == {"0": "layer and gelu"}


def test_a_hook_that_removes_itself_loses_no_activation(products, draw):
    (swapped, theirs), (x,) = pair(perceptron()[:2], products.device), draw((3, 4))
    handle = swapped[0].register_forward_hook(lambda *_: handle.remove())
    for _ in range(2):
        assert_close(swapped(x), theirs(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.slow
@pytest.mark.parametrize("make", [Gated, perceptron])
def test_a_fused_module_is_copied_saved_traced_and_compiled(make, products, draw):
    (swapped, theirs), (x, other), file = (
        pair(make(), products.device),
        draw((3, 4), (3, 4)),
        io.BytesIO(),
    )
    torch.save(ours.swap_linear_layers(swapped, fuse=True), file)
    torch.compiler.reset()
    for model in (
        copy.deepcopy(swapped),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        torch.fx.symbolic_trace(swapped),
        torch.export.export(swapped, (other,)).module(),
        torch.compile(swapped, backend="aot_eager", fullgraph=True),
    ):
        products.calls.clear()
        assert_close(both_passes(model, x), both_passes(theirs, x))
        assert {"at_before at_bias", "at_gate at_up"} & set(products.calls)
    assert_close(torch.jit.trace(swapped, other)(x), theirs(x))
    assert isinstance(swapped, type(theirs)) and type(swapped).__name__ == type(theirs).__name__


def test_compiling_ahead_makes_the_calls_that_the_model_does(products, draw):
    model, _ = pair(nn.Sequential(Gated(), perceptron(), nn.Linear(4, 2)), products.device)
    model(draw((3, 4))[0].requires_grad_()).sum().backward()
    expected, products.calls = sorted(map(str, products.calls)), []
    for block in ahead._blocks(model):
        ahead._call(block, 3, training=True)
    assert sorted(map(str, products.calls)) == expected


@pytest.mark.exhaustive
def test_hugging_face_is_not_imported():
    program = "import sys, cutlass_edu.torch; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


SIZES = {
    "vocab_size": 12, "hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 4, "experts_implementation": "eager"}
GROUPED = "experts, as two grouped products"
MODELS = {
    "llama": ({}, "gated layer and silu, then a layer"),
    "gemma": ({"head_dim": 4}, "gated layer and gelu_tanh, then a layer"),
    "phi3": ({}, "gated layer and silu, then a layer"),
    "gpt2": ({}, "layer and gelu_tanh, then a layer"),
    "bert": ({}, "layer and gelu"),
    "mixtral": (EXPERTS | {"num_local_experts": 5}, GROUPED),
    "qwen3_moe": (EXPERTS | {"num_experts": 5, "moe_intermediate_size": 6}, GROUPED),
    "gpt_oss": (EXPERTS | {"num_local_experts": 5}, GROUPED),
}


@pytest.fixture
def hugging_face(products, monkeypatch):
    transformers = pytest.importorskip("transformers")

    def multiply(a, b, offsets, real=grouped._multiply):
        products.calls.append("grouped")
        if a.is_cuda:
            return real(a, b, offsets)
        groups = torch.searchsorted(offsets, torch.arange(a.shape[b.ndim == 2]), right=True)
        member = functional.one_hot(groups, len(offsets) + 1)[:, :-1].to(a.dtype)
        return torch.einsum("mg,mk,gkn->mn" if b.ndim == 3 else "kg,mk,kn->gmn", member, a, b)

    monkeypatch.setattr(grouped, "_multiply", multiply)

    def make(name, fuse=True, **changes):
        config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name][0] | changes)
        model = transformers.AutoModel.from_config(config)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 4  # Biases start at zero.
        return pair(model, products.device, fuse)

    make.tokens = torch.tensor([[3, 7, 4], [9, 5, 11]], device=products.device)
    return make


def assert_alike(swapped, theirs, x):
    # These models take their norms and their routing through float32.
    assert_close(both_passes(swapped, x), both_passes(theirs, x), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_hugging_faces_models(name, hugging_face, products):
    swapped, theirs = hugging_face(name)
    assert list(swapped.state_dict()) == list(theirs.state_dict())
    assert_alike(swapped, theirs, hugging_face.tokens)
    report = ours.describe_swap(swapped)
    assert list(report.fused.values()) == [MODELS[name][1]] and not report.left
    assert {"hidden before", "hidden gate up", "grouped"} & set(products.calls)
    assert set(ours.describe_swap(theirs).left) >= set(report.swapped)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_their_blocks_compile_with_no_graph_break(name, hugging_face, draw, products):
    blocks = [(m.h if name == "gpt2" else m.layers)[0].mlp for m in hugging_face(name)]
    compiled = torch.compile(blocks[0], backend="aot_eager", fullgraph=True)
    assert_alike(compiled, blocks[1], *draw((2, 3, 8)))
    assert {"at_before at_bias", "grouped"} & set(products.calls)


@pytest.mark.slow
def test_a_choice_of_no_expert_adds_nothing(hugging_face, draw):
    experts = [model.layers[0].mlp.experts for model in hugging_face("gpt_oss")]
    x, shares = draw((3, 8), (3, 2))
    choices = torch.tensor([[4, 5], [5, 5], [0, 4]], device=x.device)
    assert_close(experts[0](x, choices, shares), experts[1](x, choices % 5, shares * (choices < 5)))


@pytest.mark.slow
def test_the_report_says_why(hugging_face):
    def left(*args, **keywords):
        return ours.describe_swap(hugging_face(*args, **keywords)[0]).left

    assert left("llama", mlp_bias=True) == {"layers.0.mlp": "its gate has a bias"}
    assert left("llama", fuse=False) == {"layers.0.mlp": "it needs fuse=True"}
    assert "no activation that we fuse" in left("llama", hidden_act="relu2")["layers.0.mlp"]
    report = ours.describe_swap(hugging_face("gpt2", num_hidden_layers=3)[0])
    assert "3  h.*.attn.c_attn: Conv1D" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "targets"), [("llama", ["up_proj"]), ("gpt2", ["c_fc"])])
def test_lora_by_peft(name, targets, hugging_face):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        settings = {"init_lora_weights": False, "fan_in_fan_out": name == "gpt2"}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **settings))

    swapped, theirs = map(adapted, hugging_face(name))
    assert_alike(swapped, theirs, hugging_face.tokens)
    assert not ours.describe_swap(swapped).fused
    expected, merged = theirs(hugging_face.tokens)[0], swapped.merge_and_unload()
    assert_close(merged(hugging_face.tokens)[0], expected, rtol=1e-5, atol=1e-5)
    assert ours.describe_swap(merged).fused


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_layer_uses_a_pruned_or_parametrized_tensor(products, draw, name):
    from torch.nn.utils import parametrize, prune

    (x,) = draw((3, 4))
    for edit in (
        lambda layer: prune.l1_unstructured(layer, name, 0.5),
        lambda layer: parametrize.register_parametrization(layer, name, nn.Tanh()),
    ):
        swapped, stock = pair(nn.Linear(4, 6), products.device)
        edit(swapped), edit(stock)
        assert_close(both_passes(swapped, x), both_passes(stock, x))
