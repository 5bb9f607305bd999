"""`QuantizedLinear`: a layer whose weight is a `QuantizedMatrix`.

An operator takes only tensors and plain values. So the matrix travels as its tensor of blocks, and
a *description* in text: its format, group, type of scale, K and N.
"""

from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from cutlass_edu.dtypes import element_type
from cutlass_edu.models.quantized_matrix import (
    QuantizedMatrix,
    check_format,
    count_groups,
    without_blocks,
)
from cutlass_edu.models.quantizing import quantize
from cutlass_edu.models.unpacking import unpacked
from cutlass_edu.thread.packing import BLOCK_K, BLOCK_N
from cutlass_edu.torch import batching, dispatcher, repeating
from cutlass_edu.torch.operators import as_rows, call_matmul, directly, is_direct

FORMAT_VERSION = 1
"""That of the entries which a `QuantizedLinear` puts in a ``state_dict``."""

_ops = torch.ops.cutlass_edu


class QuantizedLinear(nn.Module):
    """``nn.Linear`` with a low-bit weight, which gets no gradient. Its input and bias do.

    The input must be float16 or bfloat16, or under autocast. Its ``state_dict`` has the plain
    ``codes``, ``scales`` and ``zeros`` of a `QuantizedMatrix`, and a ``format_version``. A new
    layer's weight and bias are zero: load a ``state_dict``, or use `from_linear` or `from_matrix`.

    Args:
        in_features: The length of an input.
        out_features: The length of an output.
        bias: Whether it adds a bias.
        device: Where it is.
        dtype: The type of the bias and the scales. Casting the layer later leaves the scales alone.
        format: "int4", "int8", "e4m3" or "mxfp4".
        group: How many weights of an output share a scale, as for `quantize`.

    Example:
        >>> dense = torch.nn.Linear(32, 2, bias=False, dtype=torch.bfloat16)
        >>> _ = torch.nn.init.constant_(dense.weight, 1.5)
        >>> layer = QuantizedLinear.from_linear(dense, "mxfp4")
        >>> layer(torch.ones(32, dtype=torch.bfloat16)).tolist()
        [48.0, 48.0]
    """

    blocks: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "int4",
        group: Any = ...,
    ) -> None:
        super().__init__()
        if min(in_features, out_features) < 0:
            raise ValueError(f"a layer cannot have {in_features} by {out_features} features")
        self.in_features, self.out_features = in_features, out_features
        self.format, self.group = format, check_format(format, group)
        self._describe(element_type(dtype or torch.get_default_dtype()).name)
        shape = _blank(self._description)._packing.shape(in_features, out_features)
        blocks = torch.zeros(shape, dtype=torch.uint8, device=device)
        self.register_buffer("blocks", blocks, persistent=False)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.bias = nn.Parameter(zeros) if bias else None

    @classmethod
    def from_matrix(cls, matrix: QuantizedMatrix, bias: Tensor | None = None) -> Self:
        """Make the layer ``x @ matrix + bias``, for a `matrix` of (in_features, out_features).

        It is on the matrix's device if that was made of tensors, and otherwise on the CPU. It
        shares the memory of `bias`.
        """
        if not isinstance(matrix, QuantizedMatrix):
            raise TypeError(f"matrix must be a QuantizedMatrix, not {type(matrix).__name__}")
        if not isinstance(bias, Tensor | None):
            raise TypeError(f"bias must be a tensor, not {type(bias).__name__}")
        if bias is not None and bias.shape != matrix.shape[1:]:
            raise ValueError(f"bias must have shape {matrix.shape[1:]}, not {tuple(bias.shape)}")
        layer = cls(*matrix.shape, False, "meta", format=matrix.format, group=matrix.group)
        is_tensor = isinstance(matrix._blocks, Tensor)
        layer._hold(matrix, matrix._blocks.device if is_tensor else torch.device("cpu"))
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: str = "int4", group: Any = ...) -> Self:
        """Quantize the weight of `linear` to a `format` and `group`, and share its bias."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, not {type(linear).__name__}")
        if activation := getattr(linear, "activation", None):
            raise ValueError(
                f"linear has taken in the activation {activation!r}; quantize it before fusing"
            )
        matrix = quantize(linear.weight.detach().t(), format, group)
        return cls.from_matrix(matrix, linear.bias).train(linear.training)

    @property
    def matrix(self) -> QuantizedMatrix:
        """The weight, of shape (in_features, out_features), on the layer's own memory."""
        return _blank(self._description)._holding(self.blocks)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to an `input` of shape (..., in_features)."""
        return _call(input, self.blocks, self.bias, self._description)

    def extra_repr(self) -> str:
        """What ``print(model)`` shows."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}, group={self.group}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("codes", "scales", "zeros"):  # As ``functional_call`` would, to no effect.
            raise AttributeError(
                f"a QuantizedLinear keeps its {name} packed in `blocks`, so they cannot be set; "
                "use load_state_dict"
            )
        super().__setattr__(name, value)

    def _describe(self, element: str) -> None:
        words = self.format, self.group or 0, element, self.in_features, self.out_features
        self._description = " ".join(map(str, words))
        _blank(self._description)  # Refuses a type that scales cannot have.

    def _hold(self, matrix: QuantizedMatrix, device: torch.device) -> None:
        """Take a copy of a matrix as the weight: in place if it fits, so that graphs see it."""
        is_tensor = isinstance(matrix._blocks, Tensor)
        blocks = (matrix if is_tensor else matrix.to(torch.empty(0, device="cpu")))._blocks
        if (blocks.shape, device) == (self.blocks.shape, self.blocks.device):
            self.blocks.copy_(blocks)
        else:
            self.blocks = blocks.to(device, copy=True)
        kind = matrix._element if self.format == "mxfp4" else matrix._packing.scale
        self._describe(kind.name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION)
        for name in self._plain_names:
            plain = self._on_meta(name) if self.blocks.is_meta else getattr(self.matrix, name)
            destination[prefix + name] = plain

    def _on_meta(self, name: str) -> Tensor:
        """The shape and the type of a plain array, for a layer that has no memory."""
        rows = self.in_features if name == "codes" else count_groups(self.in_features, self.group)
        scale = _blank(self._description)._packing.scale
        dtype = getattr(torch, scale.numpy.name) if name == "scales" else torch.uint8
        return self.blocks.new_empty((rows, self.out_features), dtype=dtype)

    @property
    def _plain_names(self) -> tuple[str, ...]:
        return ("codes", "scales", "zeros") if self.format[:3] == "int" else ("codes", "scales")

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        keys = [prefix + name for name in ("format_version", *self._plain_names)]
        others = {key: value for key, value in state_dict.items() if key not in keys}
        if absent := [key for key in keys if key not in state_dict]:
            missing_keys += absent
        else:
            try:
                matrix = self._matrix_of(*(state_dict[key] for key in keys))
            except (TypeError, ValueError) as error:
                error_msgs.append(f"while loading {prefix}codes: {error}")
                return
            takes_device = local_metadata.get("assign_to_params_buffers", False)
            self._hold(matrix, state_dict[keys[1]].device if takes_device else self.blocks.device)
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _matrix_of(self, version: Tensor, codes: Tensor, *tables: Tensor) -> QuantizedMatrix:
        if int(version) != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {int(version)}, and this release reads {FORMAT_VERSION}"
            )
        if codes.shape != (shape := (self.in_features, self.out_features)):
            raise ValueError(f"the codes have shape {tuple(codes.shape)}, and the layer {shape}")
        return QuantizedMatrix(codes, *tables, format=self.format, group=self.group)


@lru_cache(maxsize=1024)
def _blank(description: str) -> QuantizedMatrix:
    format, group, element, k, n = description.split()
    return without_blocks((int(k), int(n)), format, int(group) or None, element)


def _arguments(description: str, x: Tensor, blocks: Tensor, bias: Any = None) -> dict[str, Any]:
    matrix = _blank(description)
    shape = matrix._packing.shape(*matrix.shape)
    if (blocks.shape, blocks.dtype) != (shape, torch.uint8) or not blocks.is_contiguous():
        raise ValueError(
            f"blocks must be a layer's dense uint8 of shape {shape}, not {blocks.dtype} of shape "
            f"{tuple(blocks.shape)}. To cast a layer use .to(), which leaves them alone"
        )
    return {"a": x, "b": matrix._holding(blocks), "bias": bias}


def quantized_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, description: str) -> Tensor:
    """``x @ matrix + bias``."""
    tensors = (x, blocks) if bias is None else (x, blocks, bias)
    return repeating.multiply(_arguments, description, tensors)[0]


def unpack_weight(blocks: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    """The matrix's transpose in 16 bits, padded to whole blocks."""
    return unpacked(_blank(description)._holding(blocks), element_type(dtype))


def _empty_result(x: Tensor, blocks: Tensor, bias: Tensor | None, description: str) -> Tensor:
    k, n = _blank(description).shape
    torch._check(x.shape[-1] == k, lambda: f"x is {x.shape}, and in_features is {k}")
    return x.new_empty((*x.shape[:-1], n))


def _empty_weight(blocks: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return blocks.new_empty((blocks.shape[0] * BLOCK_N, blocks.shape[1] * BLOCK_K), dtype=dtype)


def _call(x: Tensor, blocks: Tensor, bias: Any, description: str) -> Tensor:
    y = None
    if is_direct(x, blocks, bias):
        y = directly(quantized_linear, _record, x, blocks, bias, description)
    return _ops.quantized_linear.default(x, blocks, bias, description) if y is None else y


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient sums along N, across the groups, so the weight is unpacked for it."""
    (_, blocks, bias), description = ctx.saved_tensors, ctx.activation
    (k, n), to_x, to_bias = _blank(description).shape, None, None
    if ctx.needs_input_grad[0]:
        weight = _ops.unpack_weight.default(blocks, description, gradient.dtype)
        to_x = call_matmul(gradient, weight[:n, :k])
    if ctx.needs_input_grad[2]:
        to_bias = as_rows(gradient).sum(0, dtype=bias.dtype)
    return to_x, None, to_bias, None


def _tangent(ctx: Any, of_x: Tensor | None, of_blocks: None, of_bias: Any, *rest: None) -> Tensor:
    """The layer is linear in its input and its bias, so it maps their tangents as it maps them."""
    x, blocks, _ = ctx.saved_tensors
    return _call(x.new_zeros(x.shape) if of_x is None else of_x, blocks, of_bias, ctx.activation)


_record = dispatcher.recorder("QuantizedLinear", quantized_linear, _backward)
_operator = dispatcher.define(quantized_linear, _empty_result)
dispatcher.define(unpack_weight, _empty_weight)
dispatcher.register_autograd(_operator, lambda *all: all, _backward, _tangent)
dispatcher.register_autocast(_operator)
dispatcher.register_flops(_operator)
_operator.register_vmap(batching.one_by_one(_ops.quantized_linear))
