"""One A times two Bs, with both accumulators of an element in the same thread."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutlass_edu.layout import Layout
from cutlass_edu.thread import Accumulators, Part, device_function, unrolled
from cutlass_edu.threadblock.pipeline import Pipeline
from cutlass_edu.threadblock.tma_copy import TmaCopy
from cutlass_edu.threadblock.work import Work
from cutlass_edu.threadblock.wrapping import WrappingMainloop
from cutlass_edu.warp.shared_operand import SharedOperand


@dataclass(frozen=True)
class Twice(WrappingMainloop):
    """Runs any `TiledMainloop` once for each B, into the two halves of the accumulators."""

    @cached_property
    def accumulators(self) -> Accumulators:
        """The two tiles side by side."""
        one = self.mainloop.accumulators
        threads, registers = one.layout.modes
        shape, stride = (registers.shape, 2), (registers.stride, one.m * one.n)
        layout = Layout((threads.shape, shape), (threads.stride, stride))
        return Accumulators(one.m, 2 * one.n, layout, one.element)

    def operands(self, a: Any, b: tuple[Any, Any], block_scales: Any = None) -> tuple[Any, ...]:
        """The mainloop's operands for each of a pair of Bs."""
        return tuple(self.mainloop.operands(a, one, block_scales) for one in b)

    @device_function
    def run(self, acc: Any, operands: tuple[Any, Any], work: Work) -> None:
        """Set each half of `acc` to one product over `work`."""
        halves = acc.reshape(2, -1)
        for half in unrolled(2):
            self.mainloop.run(halves[half], operands[half], work)


@dataclass(frozen=True)
class HalvedOperand(SharedOperand):
    """A tile of B whose halves come from two arrays. wgmma reads it as one."""

    @cached_property
    def half(self) -> SharedOperand:
        """Either half, as a tile of its own."""
        return SharedOperand(self.element, self.extent // 2, self.mn_major)

    @cached_property
    def swizzle(self) -> int:
        """A half's swizzle, so that no box reaches across the middle."""
        return self.half.swizzle


@dataclass(frozen=True)
class PairCopy(Part):
    """The `Loader` that fills a `HalvedOperand` from a pair of operands.

    Attributes:
        first: The copy of the first half.
    """

    first: TmaCopy

    @cached_property
    def second(self) -> TmaCopy:
        """The copy of the second half."""
        return replace(self.first, offset=self.first.offset + self.first.nbytes)

    @property
    def nbytes(self) -> int:
        """What it writes into each stage."""
        return 2 * self.first.nbytes

    def bind(self, operand: tuple[Any, Any]) -> tuple[Any, ...]:
        """A tensor map for each of the pair."""
        return tuple(map(self.first.bind, operand))

    @device_function
    def prefetch(self, maps: tuple[Any, Any]) -> None:
        """Fetch both tensor maps ahead of their first use."""
        self.first.prefetch(maps[0])
        self.second.prefetch(maps[1])

    @device_function
    def acquire(self, maps: tuple[Any, Any]) -> None:
        """Make TMA read both tensor maps afresh."""
        self.first.acquire(maps[0])
        self.second.acquire(maps[1])

    @device_function
    def unfilled_bytes(self, maps: tuple[Any, Any], mn: int) -> int:
        """What a pair of clipped copies leaves out. Both operands have one shape."""
        return 2 * self.first.unfilled_bytes(maps[0], mn)

    @device_function
    def start(
        self, pipeline: Pipeline, stage: int, maps: tuple[Any, Any], batch: int, mn: int, k: int
    ) -> None:
        """Start copying the same tile of each operand."""
        self.first.start(pipeline, stage, maps[0], batch, mn, k)
        self.second.start(pipeline, stage, maps[1], batch, mn, k)
