"""The ``forward`` methods that `swap_linear_layers` gives to modules of other classes.

A fused one skips the calls of some children. So it looks at them on every call, and runs the
module's own ``forward`` if one has been wrapped, hooked or replaced since the swap.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutlass_edu.torch import subclasses
from cutlass_edu.torch.feed_forward import call_block
from cutlass_edu.torch.grouped import grouped_linear
from cutlass_edu.torch.layers import Linear
from cutlass_edu.torch.mixins import Mixin, is_intercepted
from cutlass_edu.torch.operators import FLOATS, call_linear
from cutlass_edu.torch.reading import FUNCTION, Steps, steps_of

_TORCH_MODULES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_TORCH_FUNCTIONS = (functional.relu, "relu"), (functional.gelu, "gelu"), (functional.silu, "silu")
_HUGGING_FACE_MODULES = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}


def name_of_activation(step: Any) -> str | None:
    """Our name for what a module or a function computes, if we have one."""
    kind = type(step)
    if kind.__module__ == "transformers.activations":
        return _HUGGING_FACE_MODULES.get(kind.__name__)
    if kind is nn.GELU:
        return "gelu_tanh" if step.approximate == "tanh" else "gelu"
    for function, name in _TORCH_FUNCTIONS:
        if step is function:
            return name
    return _TORCH_MODULES.get(kind)


class TransposedLinear(Mixin):
    """For GPT-2's ``Conv1D``, which is a linear layer whose weight is (K, N)."""

    weight: Tensor
    bias: Tensor

    def forward(self: Any, x: Tensor) -> Tensor:
        """Apply the layer."""
        return call_linear(x, self.weight.t(), self.bias)


class Block(NamedTuple):
    """What a fused module computes at this moment: the arguments of `call_block`, after x."""

    gate: Tensor | None
    up: Tensor
    up_bias: Tensor | None
    down: Tensor | None
    down_bias: Tensor | None
    activation: Any

    def apply(self, x: Tensor) -> Tensor:
        """Compute it."""
        if self.gate is None and self.down is None:
            return call_linear(x, self.up, self.up_bias, self.activation)
        return call_block(x, *self)


def _member(module: nn.Module, name: str, registered: dict[str, Any]) -> Any:
    """``getattr``, for which a module takes a microsecond if the member is a registered one."""
    if name in registered and name not in module.__dict__:
        return registered[name]
    return getattr(module, name, None)


def _parameters(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """A layer's weight as (N, K) and its bias, if calling it would only multiply and add."""
    if type(layer) is Linear:
        if layer.activation is not None or is_intercepted(layer):
            return None
        registered = layer._parameters
        return _member(layer, "weight", registered), _member(layer, "bias", registered)
    if type(layer).__bases__[:1] == (TransposedLinear,) and not is_intercepted(layer):
        return layer.weight.t(), layer.bias
    return None


def block_of(module: nn.Module, steps: Steps) -> Block | str:
    """What can be fused in a module that takes these steps, or else why nothing can."""
    children = module._modules
    if (first := _parameters(children.get(steps.up))) is None:
        return f"{steps.up} is wrapped, hooked or no linear layer"
    (up, bias), gate = first, None
    if steps.gate is not None:
        if (second := _parameters(children.get(steps.gate))) is None:
            return f"{steps.gate} is wrapped, hooked or no linear layer"
        if bias is not None or second[1] is not None:
            return "its gate has a bias"
        gate = second[0]
        if steps.gate == steps.up:
            gate, up = up.chunk(2)

    if steps.activation.startswith(FUNCTION):
        activation: str | None = steps.activation.removeprefix(FUNCTION)
    else:
        step = _member(module, steps.activation, children)
        is_watched = isinstance(step, nn.Module) and is_intercepted(step)
        activation = None if is_watched else name_of_activation(step)
    if activation is None:
        return f"{steps.activation} is hooked, or no activation that we fuse"

    last = _parameters(children.get(steps.rest[0])) if steps.rest else None
    down, down_bias = last or (None, None)
    return Block(gate, up, bias, down, down_bias, activation)


class FusedMlp(Mixin):
    """For a module whose own ``forward`` is some `Steps`."""

    _steps: Steps

    def forward(self: Any, *args: Any, **keywords: Any) -> Tensor:
        """Run the first steps as one block, and then the others."""
        steps = self._steps
        block = block_of(self, steps) if len(args) == 1 and not keywords else "its arguments"
        if isinstance(block, str):
            return super(FusedMlp, self).forward(*args, **keywords)  # type: ignore[misc]  # noqa: UP008
        y = block.apply(args[0])
        for name in steps.rest if block.down is None else steps.rest[1:]:
            y = getattr(self, name)(y)
        return y


def fusible_steps(module: nn.Module) -> Steps | None:
    """A module's steps, if the first is one of our layers, and the rest are its children."""
    steps = steps_of(type(module).forward)
    if steps is None or any(name.startswith(FUNCTION) for name in steps.rest):
        return None
    return steps if isinstance(module._modules.get(steps.up), Linear | TransposedLinear) else None


def blocks_in(sequence: nn.Module) -> dict[int, Block]:
    """By position: each fused layer of a sequence that a bare layer follows, with that layer."""
    members, found = list(sequence._modules.values()), {}
    for position in range(len(members) - 2):
        layer, identity = members[position : position + 2]
        fusion = getattr(layer, "_fusion", None)
        if type(layer) is not Linear or fusion is None or layer.activation is None:
            continue
        if fusion.holds() and getattr(identity, "_fusion", None) is fusion:
            if (last := _parameters(members[position + 2])) is not None:
                found[position] = Block(None, layer.weight, layer.bias, *last, layer.activation)
    return found


class FusedSequence(Mixin):
    """For an ``nn.Sequential`` whose activations are fused already: it fuses their derivatives."""

    _modules: dict[str, nn.Module]

    def forward(self: Any, input: Any) -> Any:
        """Run the members in order, with a layer, an activation and a layer as one block."""
        blocks, end = blocks_in(self), 0
        for position, member in enumerate(self):
            if position in blocks:
                input, end = blocks[position].apply(input), position + 3
            elif position >= end:
                input = member(input)
        return input

    def __getitem__(self, index: int | slice) -> Any:
        found = super().__getitem__(index)  # type: ignore[misc]
        # A slice shares our layers, but may end before an activation, or be changed later.
        for member in found if isinstance(index, slice) else ():
            if isinstance(member, Linear) and member._fusion is not None:
                member._fusion.end()
        return found


def is_experts(module: nn.Module) -> bool:
    """Whether it holds its experts' weights as Hugging Face's do, and says how they lie."""
    flags = "has_gate", "has_bias", "is_transposed"
    return all(flag in module.__dict__ for flag in flags) and hasattr(module, "_apply_gate")


def why_not_grouped(experts: Any) -> str | None:
    """What keeps `GroupedExperts` from running these, if anything does."""
    if getattr(experts, "has_post_expert_norm", False):
        return "each expert ends in a norm"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are spread over several devices"
    for weight in experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj:
        is_dense = isinstance(weight, Tensor) and not subclasses.is_special(weight)
        if not is_dense or weight.dtype not in FLOATS or weight.ndim != 3:
            return "its weights are quantized or sharded"
    return None


class GroupedExperts(Mixin):
    """For the experts of a mixture: two grouped products, with nothing read back to the host."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Tensor:
        """Take tokens (T, K), and each one's experts and their weights, both (T, choices)."""
        if len(args) != 3 or keywords or why_not_grouped(self) is not None:
            return super(GroupedExperts, self).forward(*args, **keywords)  # type: ignore[misc]  # noqa: UP008
        tokens, choices, shares = args
        count = self.down_proj.shape[0]
        chosen, order = choices.flatten().sort(stable=True)
        experts = torch.arange(count, device=chosen.device, dtype=chosen.dtype)
        ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)

        def layer(x: Tensor, name: str) -> Tensor:
            weight = getattr(self, name)
            y = grouped_linear(x, weight.mT if self.is_transposed else weight, ends)
            if not self.has_bias:
                return y
            # A choice of `count` means no expert. Its rows are after the last end, and stay zero.
            return y + functional.pad(getattr(self, f"{name}_bias"), (0, 0, 0, 1))[chosen]

        x = tokens[order // choices.shape[-1]]
        if self.has_gate:
            hidden = self._apply_gate(layer(x, "gate_up_proj"))
        else:
            hidden = self.act_fn(layer(x, "up_proj"))
        y = layer(hidden, "down_proj")
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, choices.shape)
        return (y * shares.unsqueeze(-1)).sum(1).to(tokens.dtype)
