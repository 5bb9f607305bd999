"""What each operator computes, as one call of `gemm`, and the shape of its result."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cutlass_edu.dtypes import element_type
from cutlass_edu.epilogue import Tree
from cutlass_edu.epilogue.activations import device_activation, quick_slope
from cutlass_edu.epilogue.feed_forward import feed_forward_trees
from cutlass_edu.torch.activations import Version, activation_named, version_of
from cutlass_edu.torch.repeating import multiply


def matmul(a: Tensor, b: Tensor, activation: str | None = None) -> Tensor:
    """``torch.matmul`` of `a` and `b`, then a fused `activation`.

    The activation is "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" or a registered name.
    """
    return multiply(_matmul, None if activation is None else version_of(activation), (a, b))[0]


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """``activation(x @ weight.T + bias)`` in one kernel.

    `x` is (..., K), `weight` is (N, K) and `bias` is (N,). The `activation` is one of `matmul`'s.
    """
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return multiply(_linear, None if activation is None else version_of(activation), tensors)[0]


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """That of `linear`, from contiguous tensors, which a repeated call need not reshape."""
    return multiply(_weight_gradient, None, (gradient, x))[0]


def activation_backward(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str, gradient: Tensor
) -> Tensor:
    """The gradient at the activation's input, where that was not stored and is computed again."""
    tensors = (a, b, gradient) if bias is None else (a, b, bias, gradient)
    return multiply(_activation_backward, version_of(activation), tensors)[0]


def fused_product(
    x: Tensor, weights: list[Tensor], inputs: list[Tensor], epilogue: str, activation: str
) -> list[Tensor]:
    """Multiply x by one transposed weight or two, with one of `feed_forward_trees` as epilogue."""
    variant = epilogue, version_of(activation), len(weights)
    return list(multiply(_fused_product, variant, (x, *weights, *inputs)))


# The arguments of `gemm` for each of those.


def _matmul(activation: Version | None, a: Tensor, b: Tensor) -> dict[str, Any]:
    return {"a": a, "b": b, "activation": activation and activation_named(activation[0]).forward}


def _linear(
    activation: Version | None, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> dict[str, Any]:
    if weight.ndim != 2:
        raise ValueError(f"weight must be (out_features, in_features), not {tuple(weight.shape)}")
    return _matmul(activation, x, weight.t()) | {"bias": bias}


def _weight_gradient(variant: None, gradient: Tensor, x: Tensor) -> dict[str, Any]:
    rows = math.prod(x.shape[:-1])
    return {"a": gradient.view(rows, gradient.shape[-1]).t(), "b": x.view(rows, x.shape[-1])}


def _activation_backward(
    activation: Version, a: Tensor, b: Tensor, *others: Tensor
) -> dict[str, Any]:
    bias, gradient = (None, *others)[-2:]
    slope = activation_named(activation[0]).backward
    return {"a": a, "b": b, "bias": bias, "activation": slope, "aux": gradient}


def _fused_product(variant: tuple[str, Version, int], x: Tensor, *others: Tensor) -> dict[str, Any]:
    name, activation, products = variant
    epilogue = _trees(activation, x.dtype)[name]
    bs = tuple(weight.t() for weight in others[:products])
    names = [port.name for port in epilogue.ports]
    inputs = dict(zip(names, others[products:], strict=True))
    return {"a": x, "b": bs if products == 2 else bs[0], "epilogue": epilogue, "inputs": inputs}


@lru_cache(maxsize=64)
def _trees(version: Version, dtype: torch.dtype) -> dict[str, Tree]:
    """The trees for an activation, which is as exact as results of this type need."""
    activation, output = activation_named(version[0]), element_type(dtype)
    types = output.accumulator, output
    function = (lambda x: max(x, 0)) if activation.forward == "relu" else activation.forward
    times_slope = quick_slope(activation.forward, output)
    return feed_forward_trees(
        device_activation(function, False, *types),
        times_slope or device_activation(activation.backward, True, *types),
    )


# The shapes of the results.


def empty_product(a: Tensor, b: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    """A tensor of the shape and type of ``a @ b``, for tracing."""
    torch._check(a.shape[-1] == b.shape[-min(b.ndim, 2)], lambda: f"a is {a.shape}, b {b.shape}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    narrow = torch.bfloat16 if a.is_floating_point() else torch.int32
    dtype = narrow if a.element_size() == 1 else a.dtype
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=dtype)


def empty_linear(x: Tensor, weight: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    """Likewise for `linear`."""
    return empty_product(x, weight.t())


def empty_fused_product(
    x: Tensor, weights: list[Tensor], inputs: list[Tensor], epilogue: str, activation: str
) -> list[Tensor]:
    """Likewise for `fused_product`."""
    results = _trees(version_of(activation), x.dtype)[epilogue].results
    sums = torch.promote_types(x.dtype, torch.float32)  # The only reductions are of columns.
    return [
        x.new_empty(weights[0].shape[0], dtype=sums)
        if each.axes == "n"
        else empty_linear(x, weights[0])
        for each in results
    ]
