"""Registering an operator with PyTorch's dispatcher, for all that is not a plain eager call.

The dispatcher takes a call through one layer for each tool that is at work: autocast, each
``torch.func`` transform, autograd, modes, tracing. Each layer needs a rule from the operator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

_LIBRARY = torch.library.Library("cutlass_edu", "FRAGMENT")
_AUTOCAST_TYPES = torch.float32, torch.float16, torch.bfloat16


def define(kernel: Callable[..., Any], empty_result: Callable[..., Any]) -> Any:
    """Make a function a custom operator, and keep the docstring that PyTorch would drop."""
    operator = torch.library.custom_op(f"cutlass_edu::{kernel.__name__}", kernel, mutates_args=())
    operator.__doc__ = kernel.__doc__
    operator.register_fake(empty_result)
    return operator


def define_composite(name: str, function: Callable[..., Tensor]) -> Any:
    """Make an operator of a function that calls others. Every tool but a tracer looks inside it."""
    _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    for key in "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition":
        _LIBRARY.impl(name, function, key)
    return getattr(torch.ops.cutlass_edu, name).default


def recorder(
    name: str,
    compute: Callable[..., Tensor],
    backward: Callable[..., tuple[Tensor | None, ...]],
    jvp: Callable[..., Tensor] | None = None,
) -> Callable[..., Tensor]:
    """A function of (a, b, bias, activation, *more) that computes, and leaves autograd a node."""

    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Any, activation: Any, *more: Any) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(a, b, bias)
        if jvp is not None:
            ctx.save_for_forward(a, b, bias)
            ctx.set_materialize_grads(False)
        return compute(a, b, bias, activation, *more)

    return autograd_function(name, forward=forward, backward=backward, jvp=jvp)


def autograd_function(name: str, **rules: Callable[..., Any] | None) -> Callable[..., Tensor]:
    """The ``apply`` of an ``autograd.Function`` that has these methods.

    It lacks that method's Python half, which is there for ``torch.func``. Likewise, its node calls
    ``backward`` with no search for which method to call.
    """
    methods = {key: staticmethod(rule) for key, rule in rules.items() if rule is not None}
    function = type(name, (torch.autograd.Function,), methods)
    function._backward_cls.apply = rules["backward"]  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type]


def register_autograd(
    operator: Any,
    operands: Callable[..., tuple[Any, ...]],
    backward: Callable[..., tuple[Tensor | None, ...]],
    jvp: Callable[..., Tensor],
    shortcut: Callable[..., Tensor | None] | None = None,
) -> None:
    """Give an operator both modes of differentiation, at every level of ``torch.func``.

    ``custom_op``'s own rule has no forward mode, and gives a tangent of zero in silence.

    Args:
        operator: From `define`.
        operands: From its arguments to (a, b, bias, activation), and any others.
        backward: As for ``autograd.Function``.
        jvp: Likewise.
        shortcut: A function of the operands that records the call itself, or else gives None.
    """
    overload = operator._opoverload

    def below(*arguments: Any) -> Tensor:
        # A Function turns both modes off, but the transforms further out still have to record.
        keys, given, reverse_mode, forward_mode = arguments[-1]
        with (
            torch.set_grad_enabled(reverse_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *given)

    def backward_padded(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        found = () if gradient is None else backward(ctx, gradient)
        return (*found, *[None] * (len(ctx.needs_input_grad) - len(found)))

    name = overload._opname.title().replace("_", "")
    record = recorder(name, below, backward_padded, jvp)

    def kernel(keys: Any, *given: Any) -> Tensor:
        if shortcut is not None and (result := shortcut(*operands(*given))) is not None:
            return result
        call = keys, given, torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        with enable_single_level_autograd_function():
            return record(*operands(*given), call)

    for backend in "CPU", "CUDA", "Meta":
        _LIBRARY.impl(overload, kernel, f"Autograd{backend}", with_keyset=True)


def cast_for_autocast(device: str, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with the floats among them in the type of the autocast region."""
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if getattr(x, "dtype", None) in _AUTOCAST_TYPES else x for x in arguments]


def register_autocast(operator: Any) -> None:
    """PyTorch's function of this name fixes one type; this follows the region's."""
    for device in "cpu", "cuda":

        def kernel(*arguments: Any, device: str = device) -> Tensor:
            cast = cast_for_autocast(device, arguments)
            torch.set_autocast_enabled(device, False)  # Cheaper than the context manager.
            try:
                return operator._opoverload(*cast)
            finally:
                torch.set_autocast_enabled(device, True)

        _LIBRARY.impl(operator._opoverload, kernel, f"Autocast{device.upper()}")


def register_flops(operator: Any) -> None:
    """Tell ``FlopCounterMode`` that each element of the result is a sum of K products."""

    @register_flop_formula(operator._opoverload.overloadpacket)
    def count(a_shape: Sequence[int], *rest: Any, out_shape: Sequence[int], **keywords: Any) -> int:
        return 2 * math.prod(out_shape) * a_shape[-1]


def register_fused_flops(operator: Any) -> None:
    """Likewise for each of the weights of `kernels.fused_product`."""

    @register_flop_formula(operator._opoverload.overloadpacket)
    def count(x_shape: Sequence[int], weight_shapes: Any, *rest: Any, **keywords: Any) -> int:
        return 2 * math.prod(x_shape) * sum(shape[0] for shape in weight_shapes)
