"""The operators behave as ``nn.Linear`` does under PyTorch's own tools."""

import contextlib
import copy
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import func, nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from cutlass_edu import torch as ours  # noqa: E402

ours.register_activation("cube", lambda x: x**3, lambda x: 3 * x * x)
ACTIVATIONS = {None: lambda x: x, "silu": functional.silu, "cube": lambda x: x**3}


@pytest.fixture
def models(products):
    def make(fuse):
        theirs = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4), nn.Tanh())
        theirs.to(products.device, torch.float64)
        return ours.swap_linear_layers(copy.deepcopy(theirs), fuse), theirs

    return make


def dual_numbers(f, *primals):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            f(*(forward_ad.make_dual(x, x.cos()) for x in primals))
        ).tangent


EVERY = 0, 1, 2
FIRST_ORDER = {
    "jvp": lambda f, *x: func.jvp(f, x, tuple(each.cos() for each in x)),
    "jvp_of_bias": lambda f, x, w, b: func.jvp(lambda b: f(x, w, b), (b,), (b.cos(),)),
    "dual_numbers": dual_numbers,
    "jacfwd": lambda f, *x: func.jacfwd(f, EVERY)(*x),
    "grad": lambda f, *x: func.grad(lambda *x: f(*x).sum(), EVERY)(*x),
    "jacrev": lambda f, *x: func.jacrev(f, EVERY)(*x),
    "per_sample": lambda f, *x: func.vmap(func.grad(lambda *x: f(*x).sum(), 1), (0, None, None))(
        *x
    ),
    "ensemble": lambda f, x, w, b: func.vmap(f, (None, 2, 0))(
        x, torch.stack([w, -w], 2), torch.stack([b, 2 * b])
    ),
    "batched_gradients": lambda f, *x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "functionalize": lambda f, *x: func.functionalize(f)(*x),
}
SECOND_ORDER = {
    "hessian": lambda f, *x: func.hessian(lambda *x: f(*x).square().sum(), EVERY)(*x),
    "forward_twice": lambda f, *x: func.jacfwd(func.jacfwd(f, 0), 1)(*x),
    "reverse_twice": lambda f, *x: func.jacrev(func.jacrev(f, 0), 1)(*x),
    "reverse_of_forward": lambda f, *x: func.jacrev(func.jacfwd(f, 0), 1)(*x),
    "create_graph": lambda f, *x: torch.autograd.functional.hessian(
        lambda *x: f(*x).square().sum(), x
    ),
}


def both_ways(transform, activation, operator, inputs):
    def by_ours(x, w, b):
        if operator == "gated":
            return ours.gated_linear(x, w, w * b[:, None], activation or "relu")
        if operator == "mlp":
            return ours.mlp(x, w, w.T, activation or "relu", up_bias=b)
        if operator == "matmul":
            return ours.matmul(x, w.T * b, activation)
        return operator.linear(x, w, b, activation)

    def by_theirs(x, w, b):
        if operator == "gated":
            return ACTIVATIONS.get(activation or "relu", torch.relu)(x @ w.T) * (x @ w.T * b)
        if operator == "mlp":
            return ACTIVATIONS.get(activation or "relu", torch.relu)(x @ w.T + b) @ w
        y = x @ (w.T * b) if operator == "matmul" else functional.linear(x, w, b)
        return ACTIVATIONS[activation](y)

    return transform(by_ours, *inputs), transform(by_theirs, *inputs)


OPERATORS = pytest.mark.parametrize(
    "operator",
    [ours, torch.ops.cutlass_edu, "matmul", "gated", "mlp"],
    ids=["linear", "ops.linear", "matmul", "gated", "mlp"],
)


@OPERATORS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_derivatives_and_batches(name, activation, operator, draw, products):
    assert_close(*both_ways(FIRST_ORDER[name], activation, operator, draw((3, 4), (2, 4), (2,))))
    assert products.calls


@OPERATORS
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_derivatives(name, activation, operator, draw):
    assert_close(*both_ways(SECOND_ORDER[name], activation, operator, draw((3, 4), (2, 4), (2,))))


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_a_registered_activation_has_no_second_derivative(name, draw):
    with pytest.raises(NotImplementedError, match="'cube' was registered with one derivative"):
        both_ways(SECOND_ORDER[name], "cube", ours, draw((3, 4), (2, 4), (2,)))


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"])
def test_each_slope_on_tensors_is_the_derivative(name):
    from cutlass_edu.torch.activations import activation_named

    activation, x = activation_named(name), torch.linspace(-3, 3, 8, dtype=torch.float64)
    expected = func.jvp(activation.on_tensors, (x,), (x.cos(),))[1]
    assert_close(activation.backward_on_tensors(x, x.cos()), expected)


@pytest.mark.parametrize("shapes", [((4,), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,))], ids=str)
@pytest.mark.parametrize("axes", [(0, None), (None, -1), (-1, 0)], ids=str)
def test_vmap_of_vectors_and_batches(shapes, axes, draw):
    pairs = zip(draw(*shapes), axes, strict=True)
    a, b = (x if axis is None else torch.stack([x, x.cos()], axis) for x, axis in pairs)
    assert_close(func.vmap(ours.matmul, axes)(a, b), func.vmap(torch.matmul, axes)(a, b))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jvp", "grad"])
def test_a_transform_under_compile(name, draw):
    inputs = draw((3, 4), (2, 4), (2,))
    compiled = torch.compile(FIRST_ORDER[name], backend="aot_eager", fullgraph=True)
    assert_close(compiled(ours.linear, *inputs), FIRST_ORDER[name](functional.linear, *inputs))


def gradients(model, x):
    y = model(x)
    y = y.values() if y.is_nested else y
    return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("fuse", [False, True])
def test_flops_are_counted_in_both_passes(fuse, models, draw):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(*draw((2, 3, 4))).sum().backward()
        return counter.get_total_flops()

    swapped, theirs = models(fuse)
    assert count(swapped) == count(theirs) > 0


@pytest.mark.parametrize("fuse", [False, True])
def test_jagged_tensors(fuse, models, draw, products):
    x = torch.nested.nested_tensor(draw((2, 4), (3, 4)), layout=torch.jagged)
    swapped, theirs = models(fuse)
    assert_close(gradients(swapped, x), gradients(theirs, x))
    assert len(products.calls) >= 5
    assert (swapped(x) + x).shape == x.shape


def test_other_layouts_and_lazy_views(draw):
    x, weight = draw((3, 4), (2, 4))
    assert_close(ours.linear(x.to_sparse(), weight, None, "relu"), (x @ weight.T).relu())
    assert_close(ours.linear(x._neg_view(), weight), -x @ weight.T)
    assert ours.linear(x.to("meta"), weight.to("meta")).shape == (3, 2)


@contextlib.contextmanager
def one_rank(device):
    """PyTorch's fake backend, which opens no socket."""
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh(device, (1,))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("fuse", [False, True])
def test_parallelize_module(fuse, models, draw, products):
    from torch.distributed.tensor import parallel

    (swapped, theirs), (x,) = models(fuse), draw((3, 4))
    with one_rank(products.device) as mesh:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        # The fake backend delivers nothing, so each rank keeps the weights that it has.
        y, found = gradients(
            parallel.parallelize_module(swapped, mesh, plan, src_data_rank=None), x
        )
        assert_close((y, [each.to_local() for each in found]), gradients(theirs, x))
    assert len(products.calls) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jagged", "parallel"])
def test_subclasses_under_compile(kind, models, draw, products):
    from torch.distributed.tensor import parallel

    (swapped, theirs), (x,) = models(True), draw((3, 4))
    with one_rank(products.device) as mesh:
        if kind == "jagged":
            x = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
        else:
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(swapped, mesh, plan, src_data_rank=None)
        torch.compiler.reset()
        y, _ = gradients(torch.compile(swapped, backend="aot_eager", fullgraph=True), x)
    assert_close(y, gradients(theirs, x)[0])
    assert len(products.calls) >= 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_every_placement_on_two_ranks():
    subprocess.run(
        [sys.executable, Path(__file__).with_name("two_ranks.py")], check=True, timeout=300
    )


def test_only_a_tool_that_must_see_the_operator_pays_for_the_dispatcher(draw):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    seen, (x, weight) = [], draw((3, 4), (2, 4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours.linear(x, weight.requires_grad_()).relu_().sum().backward()
    assert not [event.name for event in profile.events() if "cutlass_edu" in event.name]
    with Spy():
        ours.linear(x, weight)
    assert seen == ["cutlass_edu.linear.default"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_and_checkpoints(models, draw):
    (swapped, theirs), (x, other) = models(True), draw((3, 4), (3, 4))
    assert_close(torch.jit.trace(swapped, x)(other), theirs(other))
    assert_close(torch.fx.symbolic_trace(swapped)(other), theirs(other))
    assert_close(torch.export.export(swapped, (x,)).module()(other), theirs(other))
    y = torch.utils.checkpoint.checkpoint(swapped, x.requires_grad_(), use_reentrant=False)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, theirs(x))))
    with torch.inference_mode():
        assert_close(swapped(other), theirs(other))


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[:, :1]


def patch_forward(model):
    inner = model[0].forward
    model[0].forward = lambda x: inner(x) + x[:, :1]


def patch_activation(model):
    inner = model[1].forward
    model[1].forward = lambda x: inner(2 * x)


EDITS = {
    "patch_the_activation": patch_activation,
    "replace_its_forward": lambda model: setattr(model[1], "forward", torch.tanh),
    "wrap": lambda model: model.__setitem__(0, Adapted(model[0])),
    "wrap_a_copy": lambda model: model.__setitem__(0, Adapted(copy.deepcopy(model[0]))),
    "patch_forward": patch_forward,
    "replace_the_activation": lambda model: model.__setitem__(1, nn.Sigmoid()),
    "remove_the_activation": lambda model: model.__delitem__(1),
    "insert_between": lambda model: model.insert(1, nn.Softplus()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_fusion_steps_aside_when_the_model_is_edited(edit, models, draw):
    (swapped, theirs), (x,) = models(True), draw((3, 4))
    for model in swapped, theirs:
        EDITS[edit](model)
    assert_close(swapped(x), theirs(x))


@pytest.mark.parametrize("edit", EDITS)
def test_a_slice_can_be_edited_and_leaves_the_model_right(edit, models, draw):
    (swapped, theirs), (x,) = models(True), draw((3, 4))
    slices = swapped[:], theirs[:]
    for each in slices:
        EDITS[edit](each)
    assert_close(slices[0](x), slices[1](x))
    assert_close(swapped(x), theirs(x))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_slice_may_stop_before_the_activation(is_compiled, products, draw):
    theirs = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).to(products.device, torch.float64)
    swapped, (x,) = ours.swap_linear_layers(copy.deepcopy(theirs), fuse=True), draw((3, 4))

    def logits(x):
        return swapped[:-1](x)

    if is_compiled:
        logits = torch.compile(logits, fullgraph=True, backend="aot_eager")
    assert_close(logits(x), theirs[:-1](x))
    assert_close(copy.deepcopy(swapped)(x), theirs(x))
    assert not ours.describe_swap(swapped).fused


def test_a_fusion_outlives_copying_and_keeps_nothing_alive(models, draw, products):
    (swapped, theirs), (x,), file = models(True), draw((3, 4)), io.BytesIO()
    torch.save(swapped, file)
    copies = copy.deepcopy(swapped), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    weight = weakref.ref(swapped[0].weight)
    del swapped
    assert weight() is None
    for model in copies:
        assert_close(model(x), theirs(x))
    assert products.calls == ["hidden before"] * 4


@pytest.mark.slow
def test_lora_by_peft_after_a_fused_swap(models, draw, products):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        settings = {"target_modules": ["0"], "modules_to_save": ["2"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))

    (swapped, theirs), (x,) = map(adapted, models(True)), draw((3, 4))
    assert_close(swapped(x), theirs(x))
    assert_close(swapped.merge_and_unload()(x), theirs(x))
    assert products.calls[-2] == "silu"
