"""Measured choices of kernel, which take the place of the cost model's."""

from collections.abc import Sequence

from cutlass_edu.kernel import GemmConfig, Problem
from cutlass_edu.runtime.backend import Backend


def lookup(problems: Sequence[Problem], backend: Backend) -> tuple[GemmConfig, str] | None:
    """The configuration that was measured to be fastest, and a sentence saying so; or None."""
    return None
