"""Putting our layers into a model, and saying where they are."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from cutlass_edu.torch import blocks
from cutlass_edu.torch.layers import Linear, fuse_in_sequence
from cutlass_edu.torch.mixins import Mixin, is_intercepted, mix_in
from cutlass_edu.torch.quantized import QuantizedLinear


def swap_linear_layers(model: nn.Module, fuse: bool = False) -> nn.Module:
    """Make a model's linear layers run on our kernels, in place, and return the model.

    Each ``nn.Linear`` becomes our `Linear`, and GPT-2's ``Conv1D`` a subclass of itself.
    Parameters, hooks and the keys of ``state_dict`` stay as they are. `describe_swap` lists what
    was done, and what was left.

    Args:
        model: Any module.
        fuse: Also fuse MLPs, gated or not, and run Hugging Face's experts as grouped products.
            Once a layer of an MLP is wrapped, hooked or replaced, it computes as it did before.
            In an ``nn.Sequential``, a layer takes in the ReLU, GELU, SiLU, Sigmoid or Tanh that
            follows it, and leaves ``nn.Identity`` in its place. It gives the activation back
            while either of the two is wrapped or hooked, and permanently once the sequence is
            sliced. Called on its own, as ``sequence[0](x)``, the layer applies the activation.

    Example:
        >>> from torch import nn
        >>> model = swap_linear_layers(nn.Sequential(nn.Linear(4, 8), nn.GELU()), fuse=True)
        >>> model[0].activation
        'gelu'
    """
    _check(model)
    uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for module in uses:
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif _is_conv1d(type(module)):
            mix_in(blocks.TransposedLinear, module)
    for module in uses if fuse else ():
        if type(module) is nn.Sequential or isinstance(module, blocks.FusedSequence):
            _fuse_sequence(module, uses)
        elif isinstance(module, Mixin):
            continue
        elif blocks.is_experts(module):
            mix_in(blocks.GroupedExperts, module)
        elif steps := blocks.fusible_steps(module):
            module._steps = steps
            mix_in(blocks.FusedMlp, module)
    return model


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")


def _is_conv1d(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _fuse_sequence(sequence: nn.Module, uses: Counter[nn.Module]) -> None:
    for names in itertools.pairwise(list(sequence._modules)):
        layer, follower = (sequence._modules[name] for name in names)
        is_free = type(layer) is Linear and layer.activation is None
        is_known = isinstance(follower, nn.Module) and not is_intercepted(follower)
        if is_free and is_known and uses[layer] == uses[sequence]:
            if activation := blocks.name_of_activation(follower):
                fuse_in_sequence(sequence, names, activation)
                if not isinstance(sequence, Mixin):
                    mix_in(blocks.FusedSequence, sequence)


@dataclass(frozen=True)
class SwapReport:
    """What `describe_swap` gives. Print it for a table. Each key is from ``named_modules``.

    Attributes:
        swapped: The layers that run on our kernels, with each one's kind.
        fused: The modules that run several steps as one, with what those are.
        left: The layers that PyTorch still multiplies, and the MLPs that are not fused, with why.

    Example:
        >>> import torch
        >>> describe_swap(torch.nn.Sequential(torch.nn.Linear(4, 4))).left
        {'0': 'it has not been swapped'}
    """

    swapped: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for heading, entries in vars(self).items():
            lines.append(f"{heading}: {len(entries)}")
            groups = Counter((_without_numbers(name), what) for name, what in entries.items())
            lines += [f"  {count:>4}  {name}: {what}" for (name, what), count in groups.items()]
        return "\n".join(lines)


def _without_numbers(name: str) -> str:
    """The same name for one module of every block of a deep model."""
    *path, last = name.split(".")
    return ".".join([*("*" if part.isdigit() else part for part in path), last]) or "(the model)"


def describe_swap(model: nn.Module) -> SwapReport:
    """Say which modules of `model` run on our kernels as it stands, and why the others do not.

    Example:
        >>> from torch import nn
        >>> from cutlass_edu.torch import swap_linear_layers
        >>> model = nn.ModuleDict({"head": nn.Linear(4, 4), "mix": nn.MultiheadAttention(4, 1)})
        >>> print(describe_swap(swap_linear_layers(model)))
        swapped: 1
             1  head: Linear
        fused: 0
        left: 2
             1  mix: it multiplies by its weights without calling a layer
             1  mix.out_proj: NonDynamicallyQuantizableLinear is a subclass, with its own meaning
    """
    _check(model)
    report = SwapReport()
    for name, module in model.named_modules():
        for verdict, what in _verdicts(module):
            getattr(report, verdict)[name] = what
    return report


def _verdicts(module: nn.Module) -> list[tuple[str, str]]:
    """For each of the report's lists that a module belongs in, what to say of it there."""
    kind, is_ours = type(module), isinstance(module, Linear | QuantizedLinear | Mixin)
    if is_ours and "forward" in module.__dict__:
        return [("left", "its forward has been replaced")]
    if isinstance(module, Linear | QuantizedLinear | blocks.TransposedLinear):
        fusion = getattr(module, "_fusion", None)
        if fusion is None:
            return [("swapped", kind.__name__)]
        if isinstance(module, Linear) and fusion.holds():
            return [("swapped", kind.__name__), ("fused", f"layer and {module.activation}")]
        return [("swapped", kind.__name__), ("left", "it and its activation have been parted")]
    if isinstance(module, blocks.FusedMlp):
        block = blocks.block_of(module, module._steps)
        return [("left", block) if isinstance(block, str) else ("fused", _in_words(block))]
    if isinstance(module, blocks.GroupedExperts):
        reason = blocks.why_not_grouped(module)
        return [("left", reason) if reason else ("fused", "experts, as two grouped products")]
    if kind is nn.Linear or _is_conv1d(kind):
        return [("left", "it has not been swapped")]
    if isinstance(module, nn.Linear) or any(map(_is_conv1d, kind.__mro__)):
        return [("left", f"{kind.__name__} is a subclass, with its own meaning")]
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase | nn.Bilinear):
        return [("left", "it multiplies by its weights without calling a layer")]
    if blocks.is_experts(module) or blocks.fusible_steps(module):
        return [("left", "it needs fuse=True")]
    name, has_layer = kind.__name__.upper(), any(isinstance(x, Linear) for x in module.children())
    if not is_ours and name.endswith(("MLP", "FEEDFORWARD") if has_layer else "EXPERTS"):
        return [("left", "its forward is not of a form that we fuse")]
    return []


def _in_words(block: blocks.Block) -> str:
    first = "layer" if block.gate is None else "gated layer"
    return f"{first} and {block.activation}" + (", then a layer" if block.down is not None else "")
