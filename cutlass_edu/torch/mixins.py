"""Giving a module another ``forward``, while it stays an instance of its own class."""

from functools import cache, wraps
from typing import Any

from torch import nn
from torch.nn.modules import module as modules


class Mixin:
    """A class whose ``forward`` goes in front of a module's own, which it can still call."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The derived class has no name that pickle could find, but both of its bases have one.
        return _blank, type(self).__bases__, self.__getstate__()


def mix_in(mixin: type[Mixin], module: nn.Module) -> None:
    """Change a module's class to one of the same name, derived from the mixin and from that."""
    bases: Any = mixin, type(module)
    module.__class__ = _derived(*bases)


@cache
def _derived(mixin: Any, base: Any) -> type:
    function = mixin.forward  # PyTorch 2.11's compiler cannot always trace a call through a class.

    @wraps(base.forward)  # Tracers and other tools read the signature.
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        return function(self, *args, **keywords)

    return type(base.__name__, (mixin, base), {"forward": forward, "__module__": __name__})


def _blank(mixin: Any, base: Any) -> Any:
    return object.__new__(_derived(mixin, base))


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it would run a hook, of its own or one for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it does more than run its class's ``forward``."""
    return has_hooks(module) or "forward" in module.__dict__
