"""The arguments of a call, in two halves: those of each product, and those of the whole call."""

import numbers
from typing import Any, NamedTuple

from cutlass_edu.kernel import GemmConfig


class Operands(NamedTuple):
    """What one product is given. Each is an array, a number or None."""

    a: Any
    b: Any
    c: Any
    alpha: Any
    beta: Any
    scale_a: Any
    scale_b: Any
    bias: Any
    aux: Any
    out: Any


PER_PRODUCT = len(Operands._fields)
"""A call's *values* are its products' operands, end to end; a value's position is its *slot*."""


class Options(NamedTuple):
    """The rest of `gemm`'s keywords, but for the stream."""

    activation: Any
    epilogue: Any
    out_dtype: Any
    tf32: Any
    accumulate: Any
    split_k: Any
    config: Any
    backend: Any
    is_grouped: bool

    @property
    def function(self) -> Any:
        """The activation, if it is a function of the caller's."""
        activation = getattr(self.epilogue, "activation", self.activation)
        return activation if callable(activation) else None

    def check(self) -> None:
        """Refuse what is wrong whatever the operands are."""
        if self.tf32 not in (True, False):
            raise TypeError(f"tf32 must be True or False, not {self.tf32!r}")
        if self.accumulate not in ("promoted", "fast"):
            raise ValueError(f"accumulate must be 'promoted' or 'fast', not {self.accumulate!r}")
        slices = self.split_k
        is_count = isinstance(slices, numbers.Integral) and not isinstance(slices, bool)
        if not (slices > 0 if is_count else slices in (None, "stream")):
            raise ValueError(
                f"split_k must be None, a positive integer or 'stream', not {slices!r}"
            )
        if not isinstance(self.config, GemmConfig | None):
            raise TypeError(f"config must be a GemmConfig, not {self.config!r}")

    def name(self, slot: int) -> str:
        """What messages call the value in a slot."""
        group, position = divmod(slot, PER_PRODUCT)
        return Operands._fields[position] + (f"[{group}]" if self.is_grouped else "")
