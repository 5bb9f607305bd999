"""All that can be worked out about a call without knowing its addresses and its numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from cutlass_edu.device import stand_ins
from cutlass_edu.device.options import Options
from cutlass_edu.device.planner import Planner
from cutlass_edu.device.product import Product, check_product
from cutlass_edu.epilogue import Port
from cutlass_edu.kernel import Problem
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling import background
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop import Allocator, Library
from cutlass_edu.runtime.program import Program, in_slot

Route = tuple[Planner, Allocator | None]
"""A plan, and what allocates its workspace."""

Shortcut = Callable[[list[int]], list[Any]]
"""From the addresses of a call's inputs to its results. It may append to the list."""


class PreparedCall:
    """A checked call with its kernels chosen. It holds no array, and threads may share it.

    Args:
        values: Views, numbers and Nones: one for each port, product after product.
        options: The rest of the arguments.
        backend: Where it runs, and where the views are.
        library: Where results and workspace come from.

    Attributes:
        result_slots: The slot of each result.
        problem: Once planned: what the kernel computes, if it is one product of the arrays as they
            lie, with nothing copied.
    """

    problem: Problem | None = None

    def __init__(
        self, values: Sequence[Any], options: Options, backend: Backend, library: Library
    ) -> None:
        self.backend, self._library, self._slots = backend, library, len(values)
        values = [in_slot(x, slot) if isinstance(x, View) else x for slot, x in enumerate(values)]
        ports, results = options.formula.ports, options.formula.results
        self.products: list[Product] = []
        self._outs: list[list[View]] = []
        self._allocators: dict[int, Allocator | None] = {}
        for end in range(len(ports), len(values) + 1, len(ports)):
            product, outs = self._check(values[end - len(ports) : end], options), []
            typed = zip(results, product.result_types, strict=True)
            for slot, (result, kind) in enumerate(typed, start=end - len(results)):
                out, self._allocators[slot] = values[slot], None
                if out is None:
                    shape = product.geometry.shape(result.axes)
                    out = in_slot(View.dense(0, shape, kind.numpy, backend.device), slot)
                    self._allocators[slot] = library.results(shape, kind.numpy, backend.device)
                outs.append(product.geometry.as_matrices(out, result.axes))
            self.products.append(product)
            self._outs.append(outs)
        self.result_slots = list(self._allocators)
        self._spans = None if all(self._allocators.values()) else _Spans(values, ports)
        self._begin(options)

    def _begin(self, options: Options) -> None:
        """Plan it now, unless the plan depends on what has been compiled when it runs."""
        self._routes: dict[bool, Route] = {}
        self._stand_ins: dict[bool, tuple[Route, list[str]]] = {}
        if not (stand_ins.may_stand_in(options, self.backend) or stand_ins.is_rehearsing()):
            self.route(options, overlapping=False)

    def _check(self, values: Sequence[Any], options: Options) -> Product:
        group = len(self.products)
        try:
            product = check_product(values, options)
        except (TypeError, ValueError) as error:
            if not options.is_grouped:
                raise
            raise type(error)(f"in group {group}, {error}") from None
        if group and product.types != self.products[0].types:
            raise TypeError(
                f"group 0 is {self.products[0].types} and group {group} {product.types}; "
                "cast them to the same types"
            )
        return product

    def overlaps(self, pointers: Sequence[int]) -> bool:
        """Whether writing the results at these addresses could change what is yet to be read."""
        return self._spans is not None and self._spans.overlap(pointers)

    def route(self, options: Options, overlapping: bool) -> Route:
        """The plan and its workspace, for results that overlap an input or that do not.

        The options are the present call's: the first call's function may have changed since.
        """
        if overlapping not in self._routes:
            self._routes[overlapping] = self._equipped(
                self._plan(overlapping, options, self.backend)
            )
        return self._routes[overlapping]

    def _plan(self, overlapping: bool, options: Options, backend: Backend) -> Planner:
        program = Program(backend, workspace_slot=self._slots)
        return Planner(self.products, self._outs, options, program, overlapping)

    def _equipped(self, planner: Planner) -> Route:
        stand_ins.note_use(planner.config)
        if len(planner.problems) == 1 and not planner.copies and planner.problems[0].a.size:
            self.problem = planner.problems[0]
        size = planner.program.workspace_bytes
        return planner, self._library.scratch(size, self.backend.device) if size else None

    def _route_for_now(self, options: Options, overlapping: bool, stream: int) -> Route | None:
        """The best route, or a stand-in while that is being compiled. A rehearsal has neither."""
        make = partial(self._plan, overlapping)
        if stand_ins.is_rehearsing():
            stand_ins.rehearse(make, options, self.backend)
            return None
        # A graph would replay a stand-in for ever.
        if stand_ins.may_stand_in(options, self.backend) and not self._is_capturing(stream):
            known = self._stand_ins.get(overlapping)
            if known and background.is_pending(known[1]):
                return known[0]
            if found := stand_ins.without_waiting(make, options, self.backend):
                route = self._equipped(found.planner)
                if found.awaited:
                    self._stand_ins[overlapping] = route, found.awaited
                else:
                    self._routes[overlapping] = route
                return route
        self._stand_ins.pop(overlapping, None)
        return self.route(options, overlapping)

    def _is_capturing(self, stream: int) -> bool:
        assert self.backend.device is not None
        if driver.is_using(self.backend.device):
            return driver.is_capturing(stream)
        with driver.using(self.backend.device):
            return driver.is_capturing(stream)

    def check_size(self) -> None:
        """Refuse work that would keep the simulator busy for too long."""
        from cutlass_edu import sim

        sim.check_work(self._multiply_adds())

    def _multiply_adds(self) -> int:
        return sum(product.multiply_adds for product in self.products)

    def __call__(
        self, values: Sequence[Any], options: Options, pointers: list[int], stream: int | None
    ) -> list[Any]:
        """Run it on arrays of its library at these addresses, by default on the current stream."""
        library, device = self._library, self.backend.device
        if stream is None:
            stream = library.current_stream(device)
        if device is None:
            self.check_size()
        overlapping = self._spans is not None and self._spans.overlap(pointers)
        route = self._routes.get(overlapping) or self._route_for_now(options, overlapping, stream)
        results = []
        for slot, allocator in self._allocators.items():
            if allocator is None:
                result = values[slot]
                library.note_write(result)
            else:
                result, pointers[slot] = allocator(stream)
            results.append(result)
        if route is None:
            return results
        planner, scratch = route
        if scratch is not None:
            _workspace, address = scratch(stream)  # Held until the launches are on the stream.
            pointers.append(address)
        planner.program.run(pointers, stream)
        return results

    def shortcut(self, inputs: Sequence[int]) -> Shortcut | None:
        """A faster function for this call, on the current stream.

        Inside a model a call takes about twice as long as in a loop, probably because other work
        evicts its objects from the CPU's caches. This closure reads fewer objects than `__call__`.

        Args:
            inputs: The slot of each input, in the order in which the function gets their addresses.

        Returns:
            None while the kernel may still change, or if the caller provides a result's memory.
        """
        if self._spans is not None or False not in self._routes:
            return None
        planner, scratch = self._routes[False]
        allocators = {**self._allocators, self._slots: scratch}
        made = {slot: allocator for slot, allocator in allocators.items() if allocator}
        places = {slot: place for place, slot in enumerate((*inputs, *made))}
        by_slot = itemgetter(*(places.get(slot, 0) for slot in range(self._slots + 1)))
        allocate_each, result_count = tuple(made.values()), len(self._allocators)
        current_stream, device = self._library.current_stream, self.backend.device
        run = planner.program.run

        def call(addresses: list[int]) -> list[Any]:
            if device is None:
                self.check_size()
            stream, arrays = current_stream(device), []
            for allocate in allocate_each:
                array, address = allocate(stream)
                arrays.append(array)
                addresses.append(address)
            run(by_slot(addresses), stream)
            return arrays[:result_count]

        return call


class _Spans:
    """The bytes that each array reaches, counted from its first element."""

    def __init__(self, values: Sequence[Any], ports: Sequence[Port]) -> None:
        self._spans = []
        for slot, view in enumerate(values):
            if isinstance(view, View) and view.size:
                first, port = slot - slot % len(ports), ports[slot % len(ports)]
                low, high = (address - view.pointer for address in view.span)
                outputs = [i for i, x in enumerate(ports, first) if x.is_result and x.axes == "mn"]
                twins = [i for i in outputs if port.may_be_result and _is_alike(view, values[i])]
                self._spans.append((slot, low, high, port.is_result, twins))

    def overlap(self, pointers: Sequence[int]) -> bool:
        # An input that is exactly an output is safe: a warp reads each element, then writes it.
        intervals = [
            (pointers[slot] + low, pointers[slot] + high, is_written)
            for slot, low, high, is_written, twins in self._spans
            if not twins or all(pointers[twin] != pointers[slot] for twin in twins)
        ]
        intervals.sort()
        end = written_end = 0
        for low, high, is_written in intervals:
            if low < (end if is_written else written_end):
                return True
            end = max(end, high)
            if is_written:
                written_end = high
        return False


def _is_alike(view: View, other: View | None) -> bool:
    geometry = view.shape, view.strides, view.dtype
    return other is not None and geometry == (other.shape, other.strides, other.dtype)
