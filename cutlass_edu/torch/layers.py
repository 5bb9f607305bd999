"""`Linear`, which can take in the activation that follows it."""

import weakref
from types import MethodType
from typing import Any

from torch import Tensor, nn

from cutlass_edu.torch.activations import activation_named
from cutlass_edu.torch.mixins import has_hooks, is_intercepted
from cutlass_edu.torch.operators import call_linear


class Linear(nn.Linear):
    """``nn.Linear`` on our kernels. It takes the same arguments, and ``activation`` by keyword."""

    activation: str | None = None
    _fusion: "_Fusion | None" = None

    def __init__(self, *args: Any, activation: str | None = None, **keywords: Any) -> None:
        if activation is not None:
            activation_named(activation)
        super().__init__(*args, **keywords)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer and its activation."""
        is_apart = self._fusion is not None and self._fusion.leaves_activation()
        # ``self.weight`` first fails as a plain attribute, which is a tenth of a call's time.
        # Pruning and parametrizations take a tensor out of this dictionary.
        own = self._parameters
        has_both = "weight" in own and "bias" in own
        weight, bias = (own["weight"], own["bias"]) if has_both else (self.weight, self.bias)
        return call_linear(input, weight, bias, None if is_apart else self.activation)

    def extra_repr(self) -> str:
        """What ``print(model)`` shows."""
        return f"{super().extra_repr()}, activation={self.activation}"


class _Fusion:
    """The tie between a layer that has taken in an activation, and the ``nn.Identity`` after it.

    An adapter such as LoRA wraps the layer, and adds a term that belongs before the activation, and
    a hook expects the layer's own output. So both ask at each call whether they are still
    neighbours with nothing between them. If not, the activation goes back.
    """

    _was_left = _has_ended = False

    def __init__(self, sequence: nn.Module, names: tuple[str, str], activation: nn.Module) -> None:
        self._sequence = weakref.ref(sequence)  # A cycle would keep a deleted model on the GPU.
        self._names, self._activation = names, activation

    def holds(self) -> bool:
        """Whether the layer's output goes straight to the place of the activation."""
        if self._has_ended or (sequence := self._sequence()) is None:
            return False
        layer, follower = (
            sequence._modules.get(self._names[0]),
            sequence._modules.get(self._names[1]),
        )
        return (
            isinstance(layer, Linear)
            and isinstance(follower, nn.Identity)
            and layer._fusion is self
            and getattr(follower, "_fusion", None) is self
            and isinstance(follower.forward, MethodType)  # PyTorch 2.11 mistraces `getattr` here.
            and follower.forward.__self__ is self
            and not (is_intercepted(layer) or has_hooks(follower) or has_hooks(self._activation))
        )

    def end(self) -> None:
        """Undo the fusion permanently, so that the ``nn.Identity`` applies the activation."""
        self._has_ended = True

    def leaves_activation(self) -> bool:
        """Whether the layer must leave it to `follow`. A hook may remove itself before then."""
        if self._was_left == self.holds():  # Written only on a change, which tracers prefer.
            self._was_left = not self._was_left
        return self._was_left

    def follow(self, input: Tensor) -> Tensor:
        """The ``forward`` of the ``nn.Identity``."""
        return input if self.holds() and not self._was_left else self._activation(input)

    def __getstate__(self) -> tuple[Any, ...]:
        return None if self._has_ended else self._sequence(), self._names, self._activation

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        sequence, self._names, self._activation = state
        self._sequence = weakref.ref(nn.Sequential() if sequence is None else sequence)


def fuse_in_sequence(sequence: nn.Module, names: tuple[str, str], activation: str) -> None:
    """Move an activation into the layer before it, and put ``nn.Identity`` in its place."""
    layer, follower = (sequence._modules[name] for name in names)
    fusion, identity = _Fusion(sequence, names, follower), nn.Identity()
    layer.activation, layer._fusion = activation, fusion
    identity.forward, identity._fusion = fusion.follow, fusion
    setattr(sequence, names[1], identity)
