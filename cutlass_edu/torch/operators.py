"""`matmul` and `linear`: the way that a call takes, and their derivatives.

An operator written in Python spends longer in PyTorch's dispatcher than in launching its kernel.
An eager call on plain tensors needs nothing from the dispatcher, so it goes straight to `gemm`.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cutlass_edu.torch import batching, dispatcher, kernels, subclasses
from cutlass_edu.torch.activations import activation_named

_PLAIN = frozenset({Tensor, nn.Parameter})
_PLAIN_OR_NONE = _PLAIN | {type(None)}
_REFUSALS = (TypeError, ValueError)  # What gemm raises, before it has done anything.
FLOATS = frozenset({torch.float64, torch.float32, torch.float16, torch.bfloat16})
_ops = torch.ops.cutlass_edu


def is_direct(a: Any, b: Any, bias: Any) -> bool:
    """Whether these are plain tensors, and no tool of PyTorch's has to see the call."""
    return (
        not is_dynamo_compiling()
        and type(a) in _PLAIN
        and type(b) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and forward_ad._current_level < 0
        and not (
            _are_functorch_transforms_active()
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _is_tracing()
        )
    )


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether each is None, or a tensor of no subclass."""
    return _PLAIN_OR_NONE.issuperset(map(type, tensors))


def directly(compute: Any, record: Any, a: Tensor, b: Tensor, bias: Any, activation: Any) -> Any:
    """The result, or None for what `gemm` refuses: a sparse tensor, say, or a lazy negation."""
    if _is_any_autocast_enabled():
        if torch.is_autocast_enabled(device := "cuda" if a.is_cuda else "cpu"):
            a, b, bias = dispatcher.cast_for_autocast(device, (a, b, bias))
    needs_gradient = torch.is_grad_enabled() and (
        b.requires_grad or a.requires_grad or (bias is not None and bias.requires_grad)
    )
    try:
        return (record if needs_gradient else compute)(a, b, bias, activation)
    except _REFUSALS:
        return None


def call_linear(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None) -> Tensor:
    """What calling `linear` does."""
    y = None
    if is_direct(x, weight, bias):
        record = _record_linear if activation is None else _record_activated
        y = directly(kernels.linear, record, x, weight, bias, activation)
    if y is None and any(subclasses.is_special(each) for each in (x, weight, bias)):
        y = subclasses.linear(call_linear, x, weight, bias, activation)
    return _ops.linear.default(x, weight, bias, activation) if y is None else y


def call_matmul(a: Tensor, b: Tensor, activation: Any = None) -> Tensor:
    """What calling `matmul` does."""
    y = None
    if is_direct(a, b, None):
        y = directly(_compute_matmul, _record_matmul, a, b, None, activation)
    if y is None and (subclasses.is_special(a) or subclasses.is_special(b)):
        y = subclasses.matmul(call_linear, a, b, activation)
    return _ops.matmul.default(a, b, activation) if y is None else y


def _compute_matmul(a: Tensor, b: Tensor, bias: None, activation: str | None) -> Tensor:
    return kernels.matmul(a, b, activation)


def call_fused(
    x: Tensor, weights: list[Tensor], inputs: list[Tensor], epilogue: str, activation: str
) -> list[Tensor]:
    """`kernels.fused_product`. It has no derivative: it is what the two passes are made of."""
    if is_direct(x, weights[0], weights[-1]) and are_plain(inputs):
        with suppress(*_REFUSALS):
            return kernels.fused_product(x, weights, inputs, epilogue, activation)
    return _ops.fused_product.default(x, weights, inputs, epilogue, activation)


def is_transformed() -> bool:
    """Whether forward mode or ``torch.func`` is at work. Those get the rules that save nothing."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_last_derivative(gradient: Tensor) -> bool:
    """Whether this is a plain backward pass, which nothing will differentiate or map."""
    return not (
        torch.is_grad_enabled()
        or is_transformed()
        or gradient._is_zerotensor()
        or is_legacy_batchedtensor(gradient)
        or (type(gradient) is not Tensor and subclasses.is_special(gradient))
    )


def is_bias_of(bias: Tensor | None, weight: Tensor) -> bool:
    """Whether it is absent or of the usual kind. An epilogue's input could be much else."""
    return bias is None or (
        bias.shape == weight.shape[:1] and bias.dtype in (weight.dtype, torch.float32)
    )


# Derivatives. Each is made of the operators themselves, and so has derivatives too.


def as_rows(x: Tensor) -> Tensor:
    """Every axis but the last as one."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _times_slope(a: Tensor, b: Tensor, bias: Any, activation: str | None, change: Tensor) -> Tensor:
    """A gradient or a tangent, times the activation's slope at ``a @ b + bias``."""
    if change._is_zerotensor():  # Autograd's zeros may have no memory.
        change = change.new_zeros(change.shape)
    if activation is None:
        return change
    unfused = activation_named(activation).backward_on_tensors
    may_be_differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    if unfused is not None and may_be_differentiated:
        return unfused(call_matmul(a, b) if bias is None else call_linear(a, b.t(), bias), change)
    if not may_be_differentiated and is_direct(a, b, bias) and type(change) is Tensor:
        with suppress(*_REFUSALS):
            return kernels.activation_backward(a, b, bias, activation, change)
    return _ops.activation_backward.default(a, b, bias, activation, change)


def _matmul_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    given_a, given_b, _ = a, b, _ = ctx.saved_tensors
    gradient = _times_slope(a, b, None, ctx.activation, gradient)
    if b.ndim == 1:
        b, gradient = b.unsqueeze(-1), gradient.unsqueeze(-1)
    if a.ndim == 1:
        a, gradient = a.unsqueeze(0), gradient.unsqueeze(-2)
    to_a = to_b = None
    if ctx.needs_input_grad[0]:
        to_a = (
            call_matmul(gradient, b.transpose(-1, -2)).sum_to_size(a.shape).reshape(given_a.shape)
        )
    if ctx.needs_input_grad[1]:
        if b.ndim == 2:  # One B for a whole batch has one gradient: a single product, deep in K.
            a, gradient = as_rows(a), as_rows(gradient)
        to_b = (
            call_matmul(a.transpose(-1, -2), gradient).sum_to_size(b.shape).reshape(given_b.shape)
        )
    return to_a, to_b, None, None


def activate_and_save(x: Tensor, weight: Tensor, bias: Any, activation: str) -> list[Tensor]:
    """A layer's result and its activation's input, from one kernel."""
    if bias is None:
        return call_fused(x, [weight], [], "activate_and_save", activation)
    return call_fused(x, [weight], [bias], "add_activate_and_save", activation)


def without_product(gradient: Tensor, saved: list[Tensor], epilogue: str, activation: str) -> Any:
    """Run an epilogue by itself, on a product whose K is 0."""
    no_x, no_weight = (
        gradient.new_empty(*x, 0) for x in (gradient.shape[:-1], gradient.shape[-1:])
    )
    return call_fused(no_x, [no_weight], [gradient, *saved], epilogue, activation)


def _saving_forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, activation: str) -> Tensor:
    y, before = activate_and_save(x, weight, bias, activation)
    ctx.activation = activation
    ctx.save_for_backward(x, weight, bias, before)
    return y


def _linear_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the weight. A plain backward pass makes no views for them."""
    is_plain = is_direct(gradient, x, weight) and not (
        torch.is_grad_enabled() or _is_any_autocast_enabled()
    )
    if is_plain and gradient.is_contiguous() and x.is_contiguous():
        try:
            to_x = kernels.matmul(gradient, weight) if for_x else None
            return to_x, kernels.weight_gradient(gradient, x) if for_weight else None
        except _REFUSALS:
            pass
    to_x = call_matmul(gradient, weight) if for_x else None
    return to_x, call_matmul(as_rows(gradient).t(), as_rows(x)) if for_weight else None


def _linear_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, *saved = ctx.saved_tensors
    # To autograd the saved input does not depend on x, so a second derivative cannot use it.
    if saved and is_last_derivative(gradient):
        if (one_pass := activation_named(ctx.activation).backward_in_one_pass) is not None:
            gradient = one_pass(saved[0], gradient)
        else:
            (gradient,) = without_product(gradient, saved, "only_activation", ctx.activation)
    elif ctx.activation is not None or gradient._is_zerotensor():
        gradient = _times_slope(x, weight.t(), bias, ctx.activation, gradient)
    needs = ctx.needs_input_grad
    to_x, to_weight = _linear_gradients(gradient, x, weight, needs[0], needs[1])
    to_bias = as_rows(gradient).sum(0, dtype=bias.dtype).reshape(bias.shape) if needs[2] else None
    return to_x, to_weight, to_bias, None


def _primal(x: Tensor | None) -> Any:
    return None if x is None else forward_ad.unpack_dual(x, level=0).primal


def _tangent(ctx: Any, is_linear: bool, of_a: Any, of_b: Any, of_bias: Any) -> Tensor:
    # Autograd has turned forward mode off, which would hide this from a transform further out.
    with forward_ad._set_fwd_grad_enabled(True):
        a, b, bias = map(_primal, ctx.saved_tensors)
        multiply = call_linear if is_linear else call_matmul
        terms = [
            multiply(x, y) for x, y in ((of_a, b), (a, of_b)) if x is not None and y is not None
        ]
        if of_bias is not None:
            terms.append(of_bias.to(a.dtype).expand(*a.shape[:-1], b.shape[0]).contiguous())
        total = sum(terms[1:], terms[0])
        return _times_slope(a, b.t() if is_linear else b, bias, ctx.activation, total)


def _no_second_derivative(ctx: Any, *changes: Any) -> Any:
    raise NotImplementedError(
        f"the activation {ctx.activation!r} was registered with one derivative, and this needs a "
        "second. Apply it with PyTorch's operators, after a layer with no activation"
    )


_record_linear = dispatcher.recorder("Linear", kernels.linear, _linear_backward)
_record_matmul = dispatcher.recorder("Matmul", _compute_matmul, _matmul_backward)
_record_saving = dispatcher.autograd_function(
    "Linear", forward=_saving_forward, backward=_linear_backward
)


def _can_save(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return x.dtype in FLOATS and weight.ndim == 2 and is_bias_of(bias, weight)


def _record_activated(x: Tensor, weight: Tensor, bias: Any, activation: str) -> Tensor:
    record = _record_saving if _can_save(x, weight, bias) else _record_linear
    return record(x, weight, bias, activation)


def _save_if_training(x: Tensor, weight: Tensor, bias: Any, activation: Any) -> Tensor | None:
    """Make a call that came through the dispatcher save what an eager one does."""
    is_training = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, weight, bias)
    )
    if activation is None or not is_training or is_transformed() or not _can_save(x, weight, bias):
        return None
    return _record_saving(x, weight, bias, activation)


# The operators, as the dispatcher knows them.

matmul = dispatcher.define(kernels.matmul, kernels.empty_product)
linear = dispatcher.define(kernels.linear, kernels.empty_linear)
_slope = dispatcher.define(kernels.activation_backward, kernels.empty_product)
_fused = dispatcher.define(kernels.fused_product, kernels.empty_fused_product)

dispatcher.register_autograd(
    matmul,
    lambda a, b, activation=None: (a, b, None, activation),
    _matmul_backward,
    lambda ctx, *tangents: _tangent(ctx, False, *tangents[:3]),
)
dispatcher.register_autograd(
    linear,
    lambda x, weight, bias=None, activation=None: (x, weight, bias, activation),
    _linear_backward,
    lambda ctx, *tangents: _tangent(ctx, True, *tangents[:3]),
    _save_if_training,
)
dispatcher.register_autograd(_slope, lambda *all: all, _no_second_derivative, _no_second_derivative)

matmul.register_vmap(batching.matmul)
linear.register_vmap(batching.linear)
_slope.register_vmap(batching.one_by_one(_ops.activation_backward))

for _operator in matmul, linear:
    dispatcher.register_autocast(_operator)
    dispatcher.register_flops(_operator)
dispatcher.register_fused_flops(_fused)


# They stay custom operators to tools such as ``opcheck``, and a call takes the short way if it can.


class _Matmul(torch.library.CustomOpDef):
    def __call__(self, a: Tensor, b: Tensor, activation: str | None = None) -> Tensor:
        return call_matmul(a, b, activation)


class _Linear(torch.library.CustomOpDef):
    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        return call_linear(x, weight, bias, activation)


matmul.__class__, linear.__class__ = _Matmul, _Linear
