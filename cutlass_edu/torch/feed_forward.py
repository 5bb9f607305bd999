"""`gated_linear` and `mlp`: a transformer's feed-forward block, with no pass that only activates.

The forward pass applies the activation in the epilogue of the first product, and saves its inputs
from there. The backward pass applies the derivative in the epilogue of the product that makes the
hidden units' gradient. Whatever else PyTorch may ask for is worked out from `_definition`.
"""

from typing import Any

import torch
from torch import Tensor

from cutlass_edu.torch import dispatcher, operators, subclasses
from cutlass_edu.torch.activations import activation_named
from cutlass_edu.torch.operators import as_rows, call_fused, call_linear, call_matmul


def gated_linear(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str = "silu"
) -> Tensor:
    """``activation(x @ gate_weight.T) * (x @ up_weight.T)`` in one kernel: SwiGLU, by default.

    Neither product is written to memory, unless the backward pass will need it.

    Args:
        x: (..., K), of a float type of 16 bits or more.
        gate_weight: (N, K), of the same type.
        up_weight: Of the same shape and type. The two may be halves of one tensor.
        activation: One of `matmul`'s.

    Example:
        >>> import torch
        >>> x, weight = torch.ones(1, 2), torch.tensor([[1.0, 2.0], [-1.0, 0.0]])
        >>> gated_linear(x, weight, weight.abs(), "relu").tolist()
        [[9.0, 0.0]]
    """
    if gate_weight is None:
        raise TypeError("gate_weight must be a tensor, not None")
    return call_block(x, gate_weight, up_weight, None, None, None, activation)


def mlp(
    x: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str = "gelu",
    *,
    gate_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Two layers with an activation between them, whose derivative takes no kernel of its own.

    It computes ``linear(hidden, down_weight, down_bias)``, where the hidden units are
    ``linear(x, up_weight, up_bias, activation)``, or else `gated_linear`'s.

    Args:
        x: (..., K), of a float type of 16 bits or more.
        up_weight: (H, K), of the same type.
        down_weight: (N, H), likewise.
        activation: One of `matmul`'s.
        gate_weight: (H, K), for a gated block.
        up_bias: (H,). A gated block cannot have one.
        down_bias: (N,).

    Example:
        >>> import torch
        >>> x, up = torch.ones(1, 2, requires_grad=True), torch.tensor([[1.0, 2.0], [-1.0, 0.0]])
        >>> mlp(x, up, torch.ones(1, 2), "relu").backward()
        >>> x.grad.tolist()
        [[1.0, 2.0]]
    """
    if down_weight is None:
        raise TypeError("down_weight must be a tensor, not None")
    return call_block(x, gate_weight, up_weight, up_bias, down_weight, down_bias, activation)


def call_block(
    x: Tensor, gate: Any, up: Tensor, up_bias: Any, down: Any, down_bias: Any, activation: str
) -> Tensor:
    """What calling `gated_linear` or `mlp` does. The first has no `down`."""
    tensors = x, gate, up, up_bias, down, down_bias
    if operators.is_direct(x, up, gate) and operators.are_plain(tensors):
        if not x.is_nested and all(t is None or t.layout is torch.strided for t in tensors):
            return _fused_block(*tensors, activation)
    if any(subclasses.is_special(each) for each in tensors):
        return _definition(*tensors, activation)
    return _block_operator(*tensors, activation)


def _definition(
    x: Tensor, gate: Any, up: Tensor, up_bias: Any, down: Any, down_bias: Any, activation: str
) -> Tensor:
    """The block as separate layers, each of which works under all of PyTorch's tools."""
    if gate is None:
        hidden = call_linear(x, up, up_bias, activation)
    else:
        hidden = call_linear(x, gate, None, activation) * call_linear(x, up, up_bias)
    return hidden if down is None else call_linear(hidden, down, down_bias)


def _block(
    x: Tensor,
    gate: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """The operator, whose schema comes from these annotations."""
    tensors = x, gate, up, up_bias, down, down_bias
    if operators.is_transformed() or any(map(subclasses.is_special, tensors)):
        _check(*tensors, activation)
        return _definition(*tensors, activation)
    return _fused_block(*tensors, activation)


def _fused_block(
    x: Tensor, gate: Any, up: Tensor, up_bias: Any, down: Any, down_bias: Any, activation: str
) -> Tensor:
    tensors = x, gate, up, up_bias, down, down_bias
    if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(x.device.type):
        if torch.is_autocast_enabled(x.device.type):
            cast = dispatcher.cast_for_autocast(x.device.type, tensors)
            x, gate, up, up_bias, down, down_bias = cast
            tensors = x, gate, up, up_bias, down, down_bias
    _check(*tensors, activation)
    if x.dtype not in operators.FLOATS:
        raise TypeError(f"x is {x.dtype}, but it must be of a float type of 16 bits or more")
    if not operators.is_bias_of(up_bias, up):
        return _definition(*tensors, activation)
    first_layer = x, gate, up, up_bias
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in first_layer):
        return _record(*tensors, activation)
    if gate is None:
        return _definition(*tensors, activation)
    (hidden,) = call_fused(x, [gate, up], [], "gated", activation)
    return hidden if down is None else call_linear(hidden, down, down_bias)


def _check(x: Any, gate: Any, up: Any, up_bias: Any, down: Any, _: Any, activation: str) -> None:
    activation_named(activation)
    shape = up.shape
    if len(shape) != 2 or not x.ndim or x.shape[-1] != shape[1]:
        raise ValueError(
            f"x is {tuple(x.shape)} and up_weight {tuple(up.shape)}, but they must be (..., K) "
            "and (H, K)"
        )
    if gate is not None:
        if gate.shape != shape:
            raise ValueError(
                f"gate_weight is {tuple(gate.shape)} and up_weight {tuple(up.shape)}, but they "
                "must have one shape"
            )
        if up_bias is not None:
            raise ValueError("give gate_weight or up_bias, but not both: a gated block has no bias")
    if down is not None and (down.ndim != 2 or down.shape[1] != shape[0]):
        raise ValueError(
            f"up_weight is {tuple(up.shape)} and down_weight {tuple(down.shape)}, but they must be "
            "(H, K) and (N, H)"
        )


def _forward(
    ctx: Any, x: Tensor, gate: Any, up: Tensor, up_bias: Any, down: Any, down_bias: Any, name: str
) -> Tensor:
    if gate is None:
        hidden, *before = operators.activate_and_save(x, up, up_bias, name)
    else:
        hidden, *before = call_fused(x, [gate, up], [], "gated_and_save", name)
    ctx.activation = name
    for_down = hidden if down is not None and down.requires_grad else None
    ctx.save_for_backward(x, gate, up, up_bias, down, down_bias, for_down, *before)
    return hidden if down is None else call_linear(hidden, down, down_bias)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, up, up_bias, down, down_bias, hidden, *before = ctx.saved_tensors
    if not operators.is_last_derivative(gradient):
        return _by_definition(ctx, gradient, x, gate, up, up_bias, down, down_bias)
    needs_x, needs_gate, needs_up, needs_up_bias, needs_down, needs_down_bias, _ = (
        ctx.needs_input_grad
    )
    activation, gradient, rows = ctx.activation, as_rows(gradient), as_rows(x)
    before = [as_rows(each) for each in before]

    # The gradient at the result of each first product, which is before the activation.
    at_gate = at_bias = None
    if needs_up_bias:
        name = "through_activation_and_sum"
        at_up, at_bias = call_fused(gradient, [down.t()], before, name, activation)
    elif gate is None:
        (at_up,) = call_fused(gradient, [down.t()], before, "through_activation", activation)
    elif down is None:
        at_gate, at_up = operators.without_product(gradient, before, "only_gate", activation)
    else:
        at_gate, at_up = call_fused(gradient, [down.t()], before, "through_gate", activation)

    to_x = call_matmul(at_up, up) if needs_x else None
    if to_x is not None and at_gate is not None:
        (to_x,) = call_fused(at_gate, [gate.t()], [to_x], "add", activation)
    return (
        None if to_x is None else to_x.reshape(x.shape),
        call_matmul(at_gate.t(), rows) if needs_gate and at_gate is not None else None,
        call_matmul(at_up.t(), rows) if needs_up else None,
        None if at_bias is None else at_bias.to(up_bias.dtype),
        call_matmul(gradient.t(), as_rows(hidden)) if needs_down else None,
        gradient.sum(0, dtype=down_bias.dtype).reshape(down_bias.shape)
        if needs_down_bias
        else None,
        None,
    )


def _by_definition(ctx: Any, gradient: Tensor, *tensors: Any) -> tuple[Tensor | None, ...]:
    """A backward pass that can itself be differentiated or mapped. It multiplies again."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a view of its own, since one tensor may be two arguments, or lead to another.
        views: Any = [None if each is None else each.view_as(each) for each in tensors]
        y = _definition(*views, activation=ctx.activation)  # type: ignore[misc]
    wanted = [view for view, needs in zip(views, ctx.needs_input_grad, strict=False) if needs]
    found = iter(torch.autograd.grad(y, wanted, gradient, create_graph=is_differentiated))
    return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)


_record = dispatcher.autograd_function("FeedForward", forward=_forward, backward=_backward)
_block_operator = dispatcher.define_composite("feed_forward", _block)
