"""A kernel's key in the disk cache, which covers all the code that it reaches, ours included.

Kernels share most of this package's classes and functions, and a walk over those takes 40 ms. So
each of these *definitions* is digested alone, and a key is put together from their digests.
"""

import hashlib
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cutlass_edu.runtime.compiling.fingerprint import Survey
from cutlass_edu.runtime.gpu import toolchain


class DiskKey(NamedTuple):
    """The key, and the ``@cuda.jit`` functions that it covers."""

    digest: str
    dispatchers: list[Any]


class _Outline(Survey):
    """A survey that lists the definitions which it meets, and does not look inside them."""

    def __init__(self, value: Any) -> None:
        self.value = value  # Held, so that its id is not used again.
        self.definitions: list[Any] = []
        super().__init__(value, into_library=True)

    def _visit_new(self, value: Any, names: tuple[str, ...]) -> None:
        if value is not self.value and _is_definition(value):
            self._words.append("definition")
            self.definitions.append(value)
        else:
            super()._visit_new(value, names)


def _is_definition(value: Any) -> bool:
    """Whether it is what one of this package's modules or classes has under the value's name."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (
        isinstance(module, str) and isinstance(name, str) and module.startswith("cutlass_edu.")
    ):
        return False
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found is value


_OUTLINES: dict[int, _Outline] = {}


def disk_key(request: tuple[Any, ...], afresh: bool) -> DiskKey:
    """Work out the key of a request to compile.

    Args:
        request: The kernel, and all else that the compiler is told.
        afresh: Read every definition again. What is stored must be under the key of the code
            that was compiled, even if a notebook has changed one of our classes.
    """
    toolchain.require()
    if afresh:
        _OUTLINES.clear()
    first = _Outline((*request, (toolchain.versions(), _runtime_digest())))
    words, dispatchers, queue = [first.digest], first.dispatchers, first.definitions
    numbers: dict[int, int] = {}
    for definition in queue:  # Breadth first: the queue grows as it is read.
        if (identity := id(definition)) in numbers:
            words.append(f"#{numbers[identity]}")
            continue
        numbers[identity] = len(numbers)
        outline = _OUTLINES.get(identity) or _OUTLINES.setdefault(identity, _Outline(definition))
        words.append(outline.digest)
        dispatchers += outline.dispatchers
        queue += outline.definitions
    return DiskKey(hashlib.sha256(" ".join(words).encode()).hexdigest(), dispatchers)


@cache
def _runtime_digest() -> str:
    """Stand for this package's own lowering, which no kernel's code leads to."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
