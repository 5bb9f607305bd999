"""A whole epilogue: a tree of nodes, and where each of its values goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from keyword import iskeyword
from typing import Any

import numpy as np

from cutlass_edu.dtypes import F32, F64, ElementType, element_type
from cutlass_edu.epilogue.nodes import Acc, Context, Inputs, Map, Node, Place
from cutlass_edu.epilogue.ports import Port
from cutlass_edu.numeric import Converter, check_rounding
from cutlass_edu.runtime.precision import ScalarFunction
from cutlass_edu.thread import Fragment, Part, device_function

_KEPT_AXES = {"row": "m", "column": "n", "all": ""}
_OPERATIONS = ("sum", "max", "min")


@dataclass(frozen=True)
class Store(Part):
    """An output: a result with D's shape.

    Attributes:
        name: What the caller knows it by.
        type: Its element type, unless ``out`` or ``out_dtype`` names one. By default, D's usual.
        rounding: How values are rounded to that; one of `numeric.ROUNDINGS`.
    """

    name: str = "d"
    type: Any = None
    rounding: str = "nearest"

    axes = "mn"
    """The axes of D that it keeps."""

    def __post_init__(self) -> None:
        check_rounding(self.rounding)
        object.__setattr__(self, "type", None if self.type is None else element_type(self.type))


@dataclass(frozen=True)
class Reduce(Part):
    """A result that combines the values of each row, of each column, or of a whole matrix.

    Each warp combines its own values, and a second kernel combines the warps' in a fixed order.
    No atomic operation is used, so every run gives the same bits. A NaN makes the result NaN.

    Attributes:
        name: What the caller knows it by.
        over: "row" gives a value for each row, "column" for each column, and "all" just one.
        operation: "sum", "max" or "min".
        type: The accumulator's type, or float32 in place of int32. `Tree.fit` fills it in.
    """

    name: str
    over: str
    operation: str = "sum"
    type: Any = None

    rounding = "nearest"
    """How values are rounded to `type` before they are combined."""

    def __post_init__(self) -> None:
        for value, known in (self.over, tuple(_KEPT_AXES)), (self.operation, _OPERATIONS):
            if value not in known:
                raise ValueError(f"the reduction {self.name!r} needs one of {known}, not {value!r}")

    @property
    def axes(self) -> str:
        """The axes of D that it keeps."""
        return _KEPT_AXES[self.over]

    @cached_property
    def identity(self) -> np.generic:
        """The result for no values at all."""
        limits = np.iinfo(self.type.numpy) if self.type.is_integer else None
        lowest, highest = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        return self.type.numpy.type({"sum": 0, "max": lowest, "min": highest}[self.operation])

    @device_function
    def combine(self, x: Any, y: Any) -> Any:
        """Combine two values."""
        if self.operation == "sum":
            return x + y
        is_better = x > y if self.operation == "max" else x < y
        return x if is_better | (x != x) else y


@dataclass(frozen=True)
class Tree(Part):
    """An epilogue. Give it to `gemm` as ``epilogue``, or `fit` and `bind` it for your own kernel.

    Attributes:
        root: The node that gives one value for each result.
        results: A `Store` or a `Reduce` for each of those values.

    Example:
        >>> import cutlass_edu as ce
        >>> from cutlass_edu.epilogue import Input
        >>> shifted = Map(lambda x, shift: (x + shift, x), (Acc(), Input("shift")), results=2)
        >>> tree = Tree(shifted, (Store("d"), Reduce("largest", "all", "max")))
        >>> a = np.float32([[1, 2], [3, 4]])
        >>> d, largest = ce.gemm(a, a, epilogue=tree, inputs={"shift": 0.5}, backend="sim")
        >>> d.tolist(), float(largest)
        ([[7.5, 10.5], [15.5, 22.5]], 22.0)
    """

    root: Node
    results: tuple[Store | Reduce, ...] = (Store(),)

    def __post_init__(self) -> None:
        object.__setattr__(self, "results", tuple(self.results))
        check_names([result.name for result in self.results])
        if (count := getattr(self.root, "results", None) or 1) != len(self.results):
            raise ValueError(f"the root gives {count} values, for {len(self.results)} results")

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """The inputs that its nodes read, each once."""
        return tuple({x.name: x for node in self.root.nodes() for x in node.ports()}.values())

    @cached_property
    def products(self) -> int:
        """How many accumulators its nodes read for each element: one for each B."""
        return 1 + max((x.index for x in self.root.nodes() if isinstance(x, Acc)), default=0)

    @property
    def output(self) -> ElementType:
        """The type of the first result."""
        return self.results[0].type

    @cached_property
    def is_simple(self) -> bool:
        """Whether it makes one output from one accumulator, which `apply` can do."""
        return self.products == len(self.results) == 1 and isinstance(self.results[0], Store)

    @cached_property
    def is_bare(self) -> bool:
        """Whether it only converts the accumulators."""
        root = self.root
        return self.is_simple and isinstance(root, Acc) and root.type is root.accumulator

    @cached_property
    def is_heavy(self) -> bool:
        """Whether it has a function that may cost more than a few instructions."""
        functions = (node.function for node in self.root.nodes() if isinstance(node, Map))
        return any(
            isinstance(f, ScalarFunction) or getattr(f, "is_heavy", False) for f in functions
        )

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether it would do the same if a batch of matrices were one tall matrix."""
        is_stored = all(isinstance(result, Store) for result in self.results)
        return is_stored and all(node.is_elementwise for node in self.root.nodes())

    def fit(
        self,
        inputs: Inputs,
        accumulator: ElementType,
        types: Sequence[ElementType],
        specialize: bool = True,
        scale: Node | None = None,
    ) -> "Tree":
        """The tree to compile for these inputs. It computes in f64 if anything is f64, else in f32.

        Args:
            inputs: By name: host numbers, and views that are broadcast to (batch, M, N).
            accumulator: The type of the accumulators.
            types: The type of each result. A reduction's is as wide as the accumulator's.
            specialize: Whether it may rely on these arrays' alignment.
            scale: A node by which every accumulator is multiplied.
        """
        finest = max(types, key=lambda kind: (kind.bits > 16 or kind.is_integer, kind.bits))
        context = Context(accumulator, compute_type(accumulator, types), finest, specialize, scale)
        results = (replace(x, type=kind) for x, kind in zip(self.results, types, strict=True))
        return Tree(self.root.fit(inputs, context), tuple(results))

    def bind(self, inputs: Inputs) -> Any:
        """The run-time arguments of a fitted tree, nested as its nodes are."""
        return self.root.bind(inputs)

    @cached_property
    def converters(self) -> tuple[Converter, ...]:
        """For each result, the conversion from the root's type to its own."""
        return tuple(Converter(self.root.type, x.type, x.rounding) for x in self.results)

    @device_function
    def begin(self, arguments: Any) -> Any:
        """Fetch the scalars, once for a tile, and give the state that `apply` takes."""
        return None if self.is_bare else self.root.begin(arguments)

    @device_function
    def apply(self, state: Any, out: Any, acc: Any, batch: int, row: int, column: int) -> None:
        """Turn a run of accumulators into elements of D, if the tree `is_simple`.

        It is safe past D's edges.

        Args:
            state: What `begin` gave.
            out: A fragment of the output's storage type.
            acc: A fragment of 1, 2 or 4 accumulators, from neighbouring columns.
            batch: Which matrix of D they belong to.
            row: Their row.
            column: The first one's column, which is a multiple of their number.
        """
        if self.is_bare:
            self.converters[0].fragment(out, acc)
        else:
            values = Fragment(len(acc), self.root.type)
            at = Place(batch, row, column, False, None)
            self.root.visit(values, state, acc.reshape(1, -1), at)
            self.converters[0].fragment(out, values)


def compute_type(accumulator: ElementType, types: Sequence[ElementType]) -> ElementType:
    """The type in which a user's function computes, given those of its results."""
    return F64 if F64 in (accumulator, *types) else F32


def check_names(names: Sequence[Any]) -> None:
    """Refuse names that could not be the fields of a named tuple of results."""
    if not names:
        raise ValueError("an epilogue needs at least one output or reduction")
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or iskeyword(name) or name[0] == "_":
            raise ValueError(f"a result needs a name that could be an attribute, not {name!r}")
        if names.count(name) > 1:
            raise ValueError(f"two results are called {name!r}")


def copying(element: ElementType) -> Tree:
    """The tree that stores values as they are."""
    return Tree(Acc(accumulator=element, type=element), (Store(type=element),))
