"""Our kernels as PyTorch operators, with autograd, autocast, ``torch.compile`` and CUDA graphs.

Example:
    >>> import torch
    >>> x, weight = torch.ones(2, 3, requires_grad=True), torch.tensor([[1.0] * 3, [-1.0] * 3])
    >>> linear(x, weight, activation="relu").sum().backward()
    >>> x.grad.tolist()
    [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]]
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cutlass_edu.device import gemm

__all__ = ["Linear", "linear", "matmul", "register_activation", "swap_linear_layers"]


class _Activation(NamedTuple):
    forward: Any  # What gemm takes as its activation.
    backward: Callable[[float, float], float]  # From its input and its output's gradient.


def _relu_backward(x: float, gradient: float) -> float:
    return 0.0 if x <= 0 else gradient


def _gelu_backward(x: float, gradient: float) -> float:
    density = 0.3989422804014327 * math.exp(-0.5 * x * x)
    return gradient * (0.5 + 0.5 * math.erf(0.7071067811865476 * x) + x * density)


def _gelu_tanh_backward(x: float, gradient: float) -> float:
    t = math.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x))
    inner_slope = 0.7978845608028654 * (1 + 3 * 0.044715 * x * x)
    return gradient * 0.5 * (1 + t + x * (1 - t * t) * inner_slope)


def _silu_backward(x: float, gradient: float) -> float:
    s = 1 / (1 + math.exp(-x))
    return gradient * s * (1 + x * (1 - s))


def _sigmoid_backward(x: float, gradient: float) -> float:
    s = 1 / (1 + math.exp(-x))
    return gradient * s * (1 - s)


def _tanh_backward(x: float, gradient: float) -> float:
    t = math.tanh(x)
    return gradient * (1 - t * t)


_ACTIVATIONS = {
    "relu": _Activation("relu", _relu_backward),
    "gelu": _Activation("gelu", _gelu_backward),
    "gelu_tanh": _Activation("gelu_tanh", _gelu_tanh_backward),
    "silu": _Activation("silu", _silu_backward),
    "sigmoid": _Activation("sigmoid", _sigmoid_backward),
    "tanh": _Activation("tanh", _tanh_backward),
}
_BUILT_IN = frozenset(_ACTIVATIONS)


def register_activation(
    name: str, function: Callable[[float], float], derivative: Callable[[float], float]
) -> None:
    """Give the operators another activation to fuse. Registering a name again replaces it.

    Args:
        name: What to pass as ``activation``.
        function: A scalar function that Numba can compile.
        derivative: Likewise: the function's slope at its argument.
    """
    if not isinstance(name, str) or not callable(function) or not callable(derivative):
        raise TypeError(
            f"expected a name and two functions, not {name!r}, {function!r} and {derivative!r}"
        )
    if name in _BUILT_IN:
        raise ValueError(f"name {name!r} is that of a built-in activation; choose another")
    _ACTIVATIONS[name] = _Activation(function, lambda x, gradient: gradient * derivative(x))


def _activation(name: str) -> _Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be one of {', '.join(_ACTIVATIONS)}, or a name that was given to "
            f"register_activation; not {name!r}"
        )
    return _ACTIVATIONS[name]


def _gemm(a: Tensor, b: Tensor, **keywords: Any) -> Tensor:
    tf32 = a.dtype is torch.float32 and a.is_cuda and _is_tf32_allowed()
    if torch.is_grad_enabled():
        with torch.no_grad():
            return gemm(a, b, tf32=tf32, **keywords)
    return gemm(a, b, tf32=tf32, **keywords)


def _is_tf32_allowed() -> bool:
    settings = torch.backends.cuda.matmul
    if hasattr(settings, "fp32_precision"):  # From PyTorch 2.9, where the older name may raise.
        return settings.fp32_precision == "tf32"
    return settings.allow_tf32


def _operator(function: Callable[..., Tensor]) -> Any:
    """Make a function a custom operator, and keep the docstring that PyTorch would drop."""
    made = torch.library.custom_op(f"cutlass_edu::{function.__name__}", function, mutates_args=())
    made.__doc__ = function.__doc__
    return made


@_operator
def matmul(a: Tensor, b: Tensor, activation: str | None = None) -> Tensor:
    """``torch.matmul``, then a fused activation.

    The activation is "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or a registered name.
    """
    return _gemm(a, b, activation=None if activation is None else _activation(activation).forward)


@_operator
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """``activation(x @ weight.T + bias)`` in one kernel, with the activations of `matmul`."""
    if weight.ndim != 2:
        raise ValueError(f"weight must be (out_features, in_features), not {tuple(weight.shape)}")
    function = None if activation is None else _activation(activation).forward
    return _gemm(x, weight.t(), bias=bias, activation=function)


@torch.library.custom_op("cutlass_edu::activation_backward", mutates_args=())
def _activation_backward(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, gradient: Tensor
) -> Tensor:
    """The gradient at the activation's input, which was never stored and so is computed again."""
    return _gemm(a, b, bias=bias, activation=_activation(activation).backward, aux=gradient)


@matmul.register_fake
def _matmul_result(a: Tensor, b: Tensor, activation: str | None = None) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-min(b.ndim, 2)], lambda: f"a is {a.shape}, b {b.shape}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    narrow = torch.bfloat16 if a.is_floating_point() else torch.int32
    dtype = narrow if a.element_size() == 1 else a.dtype
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=dtype)


@linear.register_fake
def _linear_result(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None) -> Tensor:
    return _matmul_result(x, weight.t())


@_activation_backward.register_fake
def _activation_backward_result(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return _matmul_result(a, b)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors)


def _rows(x: Tensor) -> Tensor:
    """Every axis but the last as one."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    given_a, given_b = a, b = ctx.saved_tensors
    if ctx.activation is not None:
        gradient = _activation_backward(a, b, None, ctx.activation, gradient)
    if b.ndim == 1:
        b, gradient = b.unsqueeze(-1), gradient.unsqueeze(-1)
    if a.ndim == 1:
        a, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)
    to_a = to_b = None
    if ctx.needs_input_grad[0]:
        to_a = matmul(gradient, b.mT).sum_to_size(a.shape).reshape(given_a.shape)
    if ctx.needs_input_grad[1]:
        # One B for a whole batch has one gradient: a single product, deep in K.
        to_b = matmul(_rows(a).mT, _rows(gradient)) if b.ndim == 2 else matmul(a.mT, gradient)
        to_b = to_b.sum_to_size(b.shape).reshape(given_b.shape)
    return to_a, to_b, None


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    if ctx.activation is not None:
        gradient = _activation_backward(x, weight.t(), bias, ctx.activation, gradient)
    needs, rows = ctx.needs_input_grad, _rows(gradient)
    to_x = matmul(gradient, weight) if needs[0] else None
    to_weight = matmul(rows.t(), _rows(x)) if needs[1] else None
    to_bias = None
    if bias is not None and needs[2]:
        to_bias = rows.sum(0, dtype=bias.dtype).reshape(bias.shape)
    return to_x, to_weight, to_bias, None


matmul.register_autograd(_matmul_backward, setup_context=_save)
linear.register_autograd(_linear_backward, setup_context=_save)


def _under_autocast(operator: Any, device: str) -> Callable[..., Tensor]:
    """``register_autocast`` would fix one type; this follows the region's, as PyTorch's own do."""
    eligible = torch.float32, torch.float16, torch.bfloat16

    def cast_and_call(*args: Any) -> Tensor:
        dtype = torch.get_autocast_dtype(device)
        cast = [x.to(dtype) if getattr(x, "dtype", None) in eligible else x for x in args]
        torch.set_autocast_enabled(device, False)  # Cheaper than the context manager.
        try:
            return operator(*cast)
        finally:
            torch.set_autocast_enabled(device, True)

    return cast_and_call


_AUTOCAST = torch.library.Library("cutlass_edu", "IMPL")
for _name, _op in ("matmul", matmul), ("linear", linear):
    for _device in "cpu", "cuda":
        _AUTOCAST.impl(_name, _under_autocast(_op, _device), f"Autocast{_device.upper()}")


class Linear(nn.Linear):
    """``nn.Linear`` on our kernels. It takes the same arguments, and ``activation`` by keyword."""

    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **keywords: Any) -> None:
        if activation is not None:
            _activation(activation)
        super().__init__(*args, **keywords)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer and its activation."""
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        """What ``print(model)`` shows."""
        return f"{super().extra_repr()}, activation={self.activation}"


def swap_linear_layers(model: nn.Module, fuse: bool = False) -> nn.Module:
    """Turn each ``nn.Linear`` of a model into our `Linear`, in place, and return the model.

    Parameters, hooks and the keys of ``state_dict`` stay as they are. Subclasses of ``nn.Linear``
    are left alone.

    Args:
        model: Any module.
        fuse: Also take into a layer the ReLU, GELU, SiLU, Sigmoid or Tanh that follows it in an
            ``nn.Sequential``, leaving ``nn.Identity`` in its place. The layer's own output, as its
            hooks see it, is then the activation's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for module in uses:
        if type(module) is nn.Linear:
            module.__class__ = Linear
    sequences = [module for module in uses if fuse and type(module) is nn.Sequential]
    for sequence in sequences:
        for index, (layer, follower) in enumerate(itertools.pairwise(list(sequence)), start=1):
            is_free = type(layer) is Linear and layer.activation is None
            if is_free and uses[layer] == uses[sequence] and (name := _name_of(follower)):
                layer.activation, sequence[index] = name, nn.Identity()
    return model


def _name_of(module: nn.Module) -> str | None:
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    names = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
    return names.get(type(module))
