"""The arguments that hold for a whole call.

The others are its *values*: for each product, one for each of the formula's ports, end to end. A
value's position in that list is its *slot*.
"""

import numbers
from typing import Any, NamedTuple

from cutlass_edu.epilogue.formulas import Formula
from cutlass_edu.kernel import GemmConfig


class Options(NamedTuple):
    """The epilogue, the type asked for each of its results, and six of `gemm`'s choices."""

    formula: Formula
    out_dtypes: tuple[Any, ...]
    tf32: Any
    accumulate: Any
    split_k: Any
    config: Any
    backend: Any
    is_grouped: bool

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
        group, position = divmod(slot, len(ports := self.formula.ports))
        return ports[position].name + (f"[{group}]" if self.is_grouped else "")
