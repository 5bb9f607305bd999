"""The epilogue for any tree: several outputs, reductions, and two accumulators for an element.

It works in two passes. The first visits the whole tile and keeps each result in registers, already
rounded. The second hands each output to an ordinary tile store, and finishes each reduction.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int32

from cutlass_edu.arch.memory import compute_here
from cutlass_edu.epilogue.nodes import Place
from cutlass_edu.epilogue.reducing import ReductionSink
from cutlass_edu.epilogue.store import Output, TileStore
from cutlass_edu.layout import Layout
from cutlass_edu.numeric import Converter
from cutlass_edu.thread import Accumulators, Fragment, Part, device_function, each, unrolled
from cutlass_edu.threadblock.work import Work

_SUBTILE_REGISTERS = 64


class Destinations(NamedTuple):
    """Where a `TreeStore` writes.

    Attributes:
        arrays: For each result: an output of shape (batch, M, N), or a reduction's partials.
        m: The rows of D.
        n: Its columns.
    """

    arrays: tuple[Any, ...]
    m: Any
    n: Any


def one_product(accumulators: Accumulators, products: int) -> tuple[Accumulators, int]:
    """Find the first B's share of a tile in which several Bs' columns lie side by side.

    Returns:
        Who holds which element of that share, and how many registers of one B are consecutive.
    """
    if products == 1:
        return accumulators, accumulators.count
    m, n = accumulators.m, accumulators.n
    threads, registers = accumulators.layout.modes
    extents, strides = map(list, zip(*registers.flat_modes, strict=True))
    spans = [extent * stride * (extent % products == 0) for extent, stride in registers.flat_modes]
    if m * n not in spans:
        raise ValueError(f"a thread must hold the same columns of each B, unlike in {accumulators}")
    last = spans.index(m * n)
    extents[last] //= products
    layout = Layout((threads.shape, tuple(extents)), (threads.stride, tuple(strides)))
    share = Accumulators(m, n // products, layout, accumulators.element)
    return share, math.prod(extents[: last + 1])


@dataclass(frozen=True)
class OutputSink(Part):
    """Takes a tile's values for one `Store`, and passes them to a `TileStore` that only copies."""

    store: Any

    @property
    def shared_end(self) -> int:
        """Where its shared memory ends."""
        return self.store.shared_end

    def output(self, d: Any) -> Output:
        """Its run-time argument."""
        return self.store.output(d, None)

    @device_function
    def start(self, held: Any) -> None:
        """Do nothing: every register will be written."""

    @device_function
    def take(self, held: Any, convert: Converter, values: Any, register: int, inside: int) -> None:
        """Round a run's values, and keep them."""
        runs = held.view(self.store.fusion.output).reshape(-1, len(values))
        convert.fragment(runs[register // len(values)], values)
        compute_here(runs[register // len(values)])

    @device_function
    def write(self, held: Any, output: Output, work: Work) -> None:
        """Write the tile."""
        tiles = held.view(self.store.fusion.output).reshape(-1, self.store.accumulators.count)
        self.store.store(tiles[0], output, work)

    @device_function
    def acquire(self, output: Output) -> None:
        """Get ready to write to an output that was read from a table."""
        self.store.acquire(output)

    @device_function
    def finish(self) -> None:
        """Wait for stores in flight."""
        self.store.finish()


@dataclass(frozen=True)
class TreeStore(TileStore):
    """Applies any fitted `Tree` to a tile, and writes all its results.

    Attributes:
        sinks: For each result, what takes its values.
    """

    sinks: tuple[OutputSink | ReductionSink, ...]

    @cached_property
    def _share(self) -> tuple[Accumulators, int]:
        return one_product(self.accumulators, self.fusion.products)

    @cached_property
    def _subtile_runs(self) -> int:
        """How many runs a thread visits between two branches."""
        tile = self._share[0]
        # Each whole-matrix input is loaded for a subtile at once, and takes registers meanwhile.
        matrices = sum(getattr(node, "axes", "") == "bmn" for node in self.fusion.root.nodes())
        most = max(_SUBTILE_REGISTERS // max(matrices, 1) // tile.run, 1)
        return max(runs for runs in range(1, most + 1) if tile.count // tile.run % runs == 0)

    @cached_property
    def _reaches(self) -> tuple[tuple[int, int], ...]:
        """For each subtile, how many of the tile's rows and columns it takes to contain it."""
        tile = self._share[0]
        subtiles = np.arange(tile.count).reshape(-1, self._subtile_runs * tile.run)
        rows, columns = (
            (axis.modes[0].cosize + axis(0, subtiles).max(axis=1)).tolist()
            for axis in (tile.row, tile.column)
        )
        return tuple(zip(rows, columns, strict=True))

    @cached_property
    def _words(self) -> int:
        """The 32-bit registers that the widest result could take. Those never used cost nothing."""
        widest = max(result.type.bytes for result in self.fusion.results)
        return self._share[0].count * max(widest // 4, 1)

    @property
    def shared_end(self) -> int:
        """Where its shared memory ends."""
        return max(sink.shared_end for sink in self.sinks)

    def output(self, d: Destinations, arguments: Any) -> Output:  # type: ignore[override]
        """Describe the results to the kernel."""
        arrays = tuple(sink.output(x) for sink, x in zip(self.sinks, d.arrays, strict=True))
        return Output(Destinations(arrays, np.int32(d.m), np.int32(d.n)), arguments)

    @device_function
    def store(self, acc: Any, output: Output, work: Work) -> None:
        """Write the results of the tile of `work`, as far as it lies inside D."""
        d = output.d
        held = Fragment((len(self.sinks), self._words), np.uint32)
        each("start", (self.sinks, held), ())
        state = self.fusion.root.begin(output.arguments)
        for subtile in unrolled(len(self._reaches)):
            # Predicates take instructions and registers, so there is a copy without them. The
            # branch also keeps the assembler from starting more loads than registers can hold.
            rows, columns = self._reaches[subtile]
            if work.row + rows <= d.m and work.column + columns <= d.n:
                self.visit(held, acc, state, d, work, subtile, True)
            else:
                self.visit(held, acc, state, d, work, subtile, False)
        each("write", (self.sinks, held, d.arrays), (work,))

    @device_function
    def visit(
        self, held: Any, acc: Any, state: Any, d: Any, work: Work, subtile: int, is_whole: bool
    ) -> None:
        """Visit each of this thread's runs in a subtile, and give their values to the sinks."""
        tree, tile, products = self.fusion, self._share[0], self.fusion.products
        runs_together = self._share[1] // tile.run
        runs = acc.reshape(-1, products, runs_together, tile.run)
        run = Fragment((products, tile.run), tile.element)
        values = Fragment((len(self.sinks), tile.run), tree.root.type)
        thread = cuda.threadIdx.x % tile.threads
        top, left = work.row + tile.row(thread, 0), work.column + tile.column(thread, 0)
        rows_inside, columns_inside = int32(d.m - top), int32(d.n - left)
        for step in unrolled(self._subtile_runs):
            i = subtile * self._subtile_runs + step
            for product in unrolled(products):
                for j in unrolled(tile.run):
                    run[product, j] = runs[i // runs_together, product, i % runs_together, j]
            register = i * tile.run
            down, across = tile.row(0, register), tile.column(0, register)
            inside = int32(columns_inside - across if int32(down) < rows_inside else 0)
            inside = int32(tile.run) if is_whole else inside
            at = Place(work.batch, top + down, left + across, is_whole, inside)
            tree.root.visit(values.reshape(-1), state, run, at)
            each("take", (self.sinks, held, tree.converters, values), (register, inside))

    @device_function
    def acquire(self, output: Output) -> None:
        """Get ready to write to outputs that were read from a table in global memory."""
        each("acquire", (self.sinks, output.d.arrays), ())

    @device_function
    def finish(self) -> None:
        """Wait for whatever stores still need the block's shared memory."""
        each("finish", (self.sinks,), ())
