"""The epilogues of a fused MLP, for its forward pass and for its backward pass.

`custom` could make each from a plain function. They are parts so that, with a named activation,
all of a kernel's code is this package's, and another process can compile it in the background.
"""

from dataclasses import dataclass
from typing import Any

from cutlass_edu.epilogue.activations import Activation
from cutlass_edu.epilogue.nodes import Acc, Input, Map, Node
from cutlass_edu.epilogue.tree import Reduce, Store, Tree
from cutlass_edu.thread import Part, device_function


@dataclass(frozen=True)
class _Activating(Part):
    """A function of the forward pass. `activate` is a device function of one number."""

    activate: Activation
    is_heavy = True


@dataclass(frozen=True)
class _ActivateAndSave(_Activating):
    @device_function
    def __call__(self, before: Any) -> tuple[Any, Any]:
        return self.activate(before), before


@dataclass(frozen=True)
class _Gated(_Activating):
    @device_function
    def __call__(self, gate: Any, up: Any) -> Any:
        return self.activate(gate) * up


@dataclass(frozen=True)
class _GatedAndSave(_Activating):
    @device_function
    def __call__(self, gate: Any, up: Any) -> tuple[Any, Any, Any]:
        return self.activate(gate) * up, gate, up


@dataclass(frozen=True)
class _ThroughActivation(Part):
    """From the gradient after an activation to the one before it."""

    times_slope: Activation
    is_heavy = True

    @device_function
    def __call__(self, gradient: Any, before: Any) -> Any:
        return self.times_slope(before, gradient)


@dataclass(frozen=True)
class _ThroughActivationTwice(_ThroughActivation):
    """The same for two results: one is stored, and the other summed for a bias's gradient."""

    @device_function
    def __call__(self, gradient: Any, before: Any) -> tuple[Any, Any]:
        at_before = self.times_slope(before, gradient)
        return at_before, at_before


@dataclass(frozen=True)
class _ThroughGate(_Activating):
    """From the gradient of ``activate(gate) * up`` to those of `gate` and `up`."""

    times_slope: Activation

    @device_function
    def __call__(self, gradient: Any, gate: Any, up: Any) -> tuple[Any, Any]:
        return self.times_slope(gate, gradient * up), gradient * self.activate(gate)


@device_function
def _add(x: Any, y: Any) -> Any:
    return x + y


def feed_forward_trees(activate: Activation, times_slope: Activation) -> dict[str, Tree]:
    """The trees by name. Each lists its inputs in the order in which they are written here.

    Args:
        activate: A device function of x.
        times_slope: One of (x, gradient), that gives the gradient times the slope at x.
    """
    acc, second = Acc(0), Acc(1)
    biased = Map(_add, (acc, Input("bias")))
    gradient, before, gate, up = map(Input, ("gradient", "before", "gate", "up"))
    save, backward = _ActivateAndSave(activate), _ThroughActivation(times_slope)
    gate_backward = _ThroughGate(activate, times_slope)
    return {
        "activate_and_save": _tree(save, (acc,), "hidden", "before"),
        "add_activate_and_save": _tree(save, (biased,), "hidden", "before"),
        "gated": _tree(_Gated(activate), (acc, second), "hidden"),
        "gated_and_save": _tree(_GatedAndSave(activate), (acc, second), "hidden", "gate", "up"),
        # In the backward pass, the accumulator is the gradient at the hidden units.
        "through_activation": _tree(backward, (acc, before), "at_before"),
        "through_activation_and_sum": Tree(
            Map(_ThroughActivationTwice(times_slope), (acc, before), 2),
            (Store("at_before"), Reduce("at_bias", "column")),
        ),
        "through_gate": _tree(gate_backward, (acc, gate, up), "at_gate", "at_up"),
        # Where no product of ours makes that gradient, it is an input, and K is 0.
        "only_activation": _tree(backward, (gradient, before), "at_before"),
        "only_gate": _tree(gate_backward, (gradient, gate, up), "at_gate", "at_up"),
        # A gated layer's input has a gradient from each of the two weights.
        "add": _tree(_add, (acc, Input("other")), "total"),
    }


def _tree(function: Any, children: tuple[Node, ...], *outputs: str) -> Tree:
    results = len(outputs) if len(outputs) > 1 else None
    return Tree(Map(function, children, results), tuple(map(Store, outputs)))
