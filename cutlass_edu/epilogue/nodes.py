"""The nodes of an epilogue's tree: CUTLASS's epilogue visitors.

A node gives one value for each element of D. The leaves are the accumulator and the inputs, and a
`Map` applies a function to its children's values. A kernel visits the tree once for each *run*:
1, 2 or 4 neighbouring columns that one thread holds.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from cutlass_edu.arch import global_load
from cutlass_edu.arch.memory import mergeable_load, ordering_token
from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue.activations import scalar_function
from cutlass_edu.epilogue.ports import Port
from cutlass_edu.epilogue.scalars import is_host_number, kernel_scalar, type_of
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.parts import CompileTimeValue
from cutlass_edu.thread import Fragment, FragmentMultiplyAdd, Part, device_function, each, unrolled

_WIDEST_LOAD = 16

Inputs = Mapping[str, Any]
"""An epilogue's inputs by name: host numbers, and views of shape (batch, M, N)."""


class Place(NamedTuple):
    """Where in D a run starts.

    Attributes:
        batch: Which matrix.
        row: The run's row.
        column: Its first column, which is a multiple of its length.
        is_inside: True if the run is known to lie inside D, so that loads need no predicate.
        count_inside: Element i of the run lies inside D if i is below this. None if the store
            has not worked it out.
    """

    batch: int
    row: int
    column: int
    is_inside: bool
    count_inside: int | None


class Context(NamedTuple):
    """What a call settles for every node of a tree.

    Attributes:
        accumulator: The type of the accumulators.
        compute: The type of the arithmetic.
        finest: The most exact type that a result is stored in.
        specialize: Whether nodes may rely on the inputs' alignment. In a group they may not.
        scale: A node by which every accumulator is multiplied, or None.
    """

    accumulator: ElementType
    compute: ElementType
    finest: ElementType
    specialize: bool = True
    scale: "Node | None" = None


@dataclass(frozen=True)
class Node(Part):
    """A value for each element of D. Subclass it to give an epilogue something new to read.

    The host calls `ports`, `fit` and `bind`, in that order. The kernel calls `begin` once for each
    tile, and `visit` for each run.

    Attributes:
        type: The type of its values, which `fit` fills in.
    """

    _: KW_ONLY
    type: Any = None

    is_elementwise = False
    """Whether it reads nothing but its ports' elements at the place that it visits. `gemm` may
    then treat a batch as one tall matrix."""

    def nodes(self) -> Iterator["Node"]:
        """Itself and every node below it."""
        yield self

    def ports(self) -> tuple[Port, ...]:
        """The inputs that this node itself reads."""
        return ()

    def fit(self, inputs: Inputs, context: Context) -> "Node":
        """The node to compile, now that the types and the inputs' strides are known."""
        return replace(self, type=context.compute)

    def bind(self, inputs: Inputs) -> Any:
        """Its run-time argument: any array, number, None or tuple of those."""
        return None

    @device_function
    def begin(self, arguments: Any) -> Any:
        """Turn what `bind` gave into the state that `visit` takes."""
        return arguments

    def visit(self, out: Any, state: Any, acc: Any, at: Place) -> None:
        """Fill `out` with its values for one run, which may lie past an edge of D.

        Args:
            out: A fragment as long as the run.
            state: What `begin` gave.
            acc: The run's accumulators, with a row for each B.
            at: Where the run is.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Acc(Node):
    """The accumulator.

    Attributes:
        index: With two Bs, whose: 0 or 1.
        accumulator: Its own type, which `fit` fills in.
    """

    index: int = 0
    accumulator: Any = None

    is_elementwise = True

    def fit(self, inputs: Inputs, context: Context) -> Node:
        """Convert it to the compute type, and apply ``scale_a`` and ``scale_b``."""
        acc = replace(self, accumulator=context.accumulator, type=context.compute)
        return acc if context.scale is None else multiply(context.scale, acc)

    @cached_property
    def _convert(self) -> Converter:
        return Converter(self.accumulator, self.type)

    @device_function
    def visit(self, out: Any, state: Any, acc: Any, at: Place) -> None:
        """Copy the run's accumulators."""
        for i in unrolled(len(out)):
            out[i] = self._convert(acc[self.index, i])


@dataclass(frozen=True)
class Input(Node):
    """One of `gemm`'s ``inputs``: a number, or an array that broadcasts to D.

    Attributes:
        name: Its key there.
    """

    name: str

    is_elementwise = True

    def ports(self) -> tuple[Port, ...]:
        """The one input."""
        return (Port(self.name, takes_number=True, may_be_result=True),)

    def fit(self, inputs: Inputs, context: Context) -> Node:
        """Become a node that takes a number, or one that loads no more than the array holds."""
        value = inputs[self.name]
        if is_host_number(value):
            return Scalar(self.name, type=context.compute)
        varies = [
            n == 1 or stride != 0 for n, stride in zip(value.shape, value.strides, strict=True)
        ]
        axes = "b" * (value.strides[0] != 0) + "m" * varies[1] + "n" * varies[2]
        return Load.of(self.name, value, axes, context.compute, context.specialize)


@dataclass(frozen=True)
class Scalar(Node):
    """One number for the whole product.

    Attributes:
        name: The input's name.
        element: None if the number is passed by value; else the type of the array that holds it.
    """

    name: str
    element: ElementType | None = None

    is_elementwise = True

    @classmethod
    def of(cls, name: str, value: Any, compute: ElementType) -> Self:
        """The node for a host number, or for an array of one distinct element."""
        return cls(name, kernel_scalar(name, value, compute)[0], type=compute)

    def bind(self, inputs: Inputs) -> Any:
        """The number in the compute type, or the array."""
        return kernel_scalar(self.name, inputs[self.name], self.type)[1]

    @cached_property
    def _convert(self) -> Converter:
        return Converter(self.element or self.type, self.type)

    @device_function
    def begin(self, arguments: Any) -> Any:
        """Fetch the number."""
        return arguments if self.element is None else self._convert(arguments[0])

    @device_function
    def visit(self, out: Any, state: Any, acc: Any, at: Place) -> None:
        """Repeat it."""
        out.fill(state)


@device_function
def _is_below(index: int, extent: int) -> bool:
    """Compare in 32 bits. The compiler can then fold a constant into the load's own offset."""
    return bool(np.uint32(index) < np.uint32(extent))


@device_function
def _may_load(count_inside: int | None, element: int, is_in_array: bool) -> bool:
    """Prefer the store's count, which spares the registers of an address for each load."""
    if count_inside is None:
        return is_in_array
    return bool(np.int32(element) < count_inside)


@dataclass(frozen=True)
class Load(Node):
    """An array that broadcasts to D. Past its edges it is 0.

    Attributes:
        name: The input's name.
        element: Its element type.
        axes: Which of batch, row and column ("bmn") it varies along. The others are left out of the
            address, so the compiler sees that two loads are the same, and keeps one.
        width: How many elements one load may take.
        unless_zero: A factor that, when it is 0, keeps the array from being read; or None.
    """

    name: str
    element: ElementType
    axes: str
    width: int = 1
    unless_zero: Scalar | None = None

    is_elementwise = True

    @classmethod
    def of(cls, name: str, view: View, axes: str, compute: ElementType, specialize: bool) -> Self:
        """The node for a view of shape (batch, M, N), with the widest loads that it allows."""
        width = _widest_load(view) if specialize and "n" in axes else 1
        axes = "bmn" if "mn" in axes else axes  # One kernel then serves any batch.
        return cls(name, type_of(name, view.dtype), axes, width, type=compute)

    def bind(self, inputs: Inputs) -> Any:
        """The array, and the factor."""
        factor = None if self.unless_zero is None else self.unless_zero.bind(inputs)
        return inputs[self.name].view(self.element.storage), factor

    @cached_property
    def _varies(self) -> tuple[bool, ...]:
        return tuple(axis in self.axes for axis in "bmn")

    @cached_property
    def _convert(self) -> Converter:
        return Converter(self.element, self.type)

    @device_function
    def begin(self, arguments: Any) -> Any:
        """Give the array, whether to read it, and a token that keeps its loads after this point."""
        array, factor = arguments
        is_wanted = True if self.unless_zero is None else self.unless_zero.begin(factor) != 0
        return array, is_wanted, ordering_token()

    @device_function
    def visit(self, out: Any, state: Any, acc: Any, at: Place) -> None:
        """Load the run's elements, and convert them."""
        array, is_wanted, token = state
        batch, row = at.batch if self._varies[0] else 0, at.row if self._varies[1] else 0
        has_row = _is_below(batch, array.shape[0]) & _is_below(row, array.shape[1])
        loaded, width = Fragment(len(out), self.element), min(self.width, len(out))
        loaded.fill(0)
        vectors = loaded.reshape(-1, width)
        for i in unrolled(len(vectors)):
            column = at.column + i * width if self._varies[2] else 0
            is_in_array = has_row & _is_below(column, array.shape[2])
            exists = is_wanted & (at.is_inside | _may_load(at.count_inside, i * width, is_in_array))
            if self.axes == "bmn":  # A result may be written over it, so the load must stay put.
                global_load(vectors[i], array, (batch, row, column), exists)
            else:
                mergeable_load(vectors[i], array, (batch, row, column), exists, token)
        self._convert.fragment(out, loaded)


def _widest_load(view: View) -> int:
    """How many neighbouring elements one aligned load can take, without passing a row's end."""
    for width in (4, 2):
        nbytes = width * view.itemsize
        if nbytes <= _WIDEST_LOAD and view.shape[-1] % width == 0 and view.has_aligned_rows(nbytes):
            return width
    return 1


@device_function
def _element(values: Any, i: int) -> Any:
    return values[i]


@device_function
def _set_element(values: Any, value: Any, i: int) -> None:
    values[i] = value


@dataclass(frozen=True)
class Map(Node):
    """A function of its children's values, element by element.

    Attributes:
        function: A Python function of numbers, which is compiled as an activation is; or a device
            function or an instruction, which is called as it is.
        children: A node for each of its parameters.
        results: If it returns a tuple, the tuple's length. Only the root may have more than one.
    """

    function: Callable[..., Any]
    children: tuple[Node, ...]
    results: int | None = None

    is_elementwise = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "children", tuple(self.children))
        if not self.children or not all(isinstance(child, Node) for child in self.children):
            raise TypeError(f"a Map's children must be one or more nodes, not {self.children!r}")
        if any((getattr(child, "results", None) or 1) > 1 for child in self.children):
            raise ValueError("only the root of a tree may give several values")

    def nodes(self) -> Iterator[Node]:
        """Itself and every node below it."""
        yield self
        for child in self.children:
            yield from child.nodes()

    def fit(self, inputs: Inputs, context: Context) -> Node:
        """Fit the children, and make a Python function into device code of the compute type."""
        children = tuple(child.fit(inputs, context) for child in self.children)
        function, results = self.function, self.results
        if not isinstance(function, CompileTimeValue):
            results = results or 1
            function = scalar_function(
                function, len(children), results, context.compute, context.finest
            )
        return Map(function, children, results, type=context.compute)

    def bind(self, inputs: Inputs) -> Any:
        """The children's arguments."""
        return tuple(child.bind(inputs) for child in self.children)

    @device_function
    def begin(self, arguments: Any) -> Any:
        """Give the children's states."""
        return each("begin", (self.children, arguments), ())

    @device_function
    def visit(self, out: Any, state: Any, acc: Any, at: Place) -> None:
        """Visit the children, and apply the function. Several results lie in `out` end to end."""
        operands = Fragment((len(self.children), acc.shape[1]), self.children[0].type)
        each("visit", (self.children, operands, state), (acc, at))
        for i in unrolled(acc.shape[1]):
            values = each(_element, (operands,), (i,))
            if self.results is None:
                out[i] = self.function(*values)
            else:
                each(_set_element, (out.reshape(self.results, -1), self.function(*values)), (i,))


def multiply(x: Node, y: Node) -> Map:
    """The node for ``x * y``, which is never fused with an addition."""
    return Map(FragmentMultiplyAdd(x.type).mul, (x, y), type=x.type)


def multiply_add(x: Node, y: Node, addend: Node | None) -> Map:
    """The node for ``x * y + addend`` with one rounding, or for ``x * y`` if there is no addend."""
    if addend is None:
        return multiply(x, y)
    return Map(FragmentMultiplyAdd(x.type).fma, (x, y, addend), type=x.type)
