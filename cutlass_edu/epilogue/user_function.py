"""`custom`: an epilogue from a Python function of numbers."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from cutlass_edu.epilogue.nodes import Acc, Input, Map
from cutlass_edu.epilogue.tree import Reduce, Store, Tree, check_names


@dataclass(frozen=True)
class Custom:
    """What `custom` makes. Calling it calls the function, on plain numbers.

    Attributes:
        function: The Python function.
        results: Where each value that it returns goes.
    """

    function: Callable[..., Any]
    results: tuple[Store | Reduce, ...]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Call the function itself."""
        return self.function(*args, **keywords)

    def tree(self, products: int = 1) -> Tree:
        """The tree that it becomes, when its first `products` parameters are accumulators."""
        if products not in self._trees:
            names = list(_parameters(self.function))
            if len(names) < products:
                raise TypeError(
                    f"the epilogue {self.function.__name__} needs a parameter for the accumulator "
                    f"of each B: {products}, not {len(names)}"
                )
            children = (*map(Acc, range(products)), *map(Input, names[products:]))
            self._trees[products] = Tree(
                Map(self.function, children, len(self.results)), self.results
            )
        return self._trees[products]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The inputs that a call may leave out: the function's parameters with default values."""
        parameters = list(_parameters(self.function).values())[1:]
        return {x.name: x.default for x in parameters if x.default is not x.empty}

    @cached_property
    def _trees(self) -> dict[int, Tree]:
        return {}


def custom(
    function: Callable[..., Any] | None = None,
    *,
    outputs: Sequence[str] = ("d",),
    reductions: Mapping[str, tuple[str, str]] | None = None,
) -> Any:
    """Make a function of numbers into an epilogue for `gemm`. It also works as a decorator.

    The function's first parameter is the accumulator, or its first two are if `gemm` gets a pair
    of Bs. The others name its ``inputs``. It returns the outputs, and then the values to reduce.

    Args:
        function: A scalar function, as an activation is.
        outputs: The names of the results that have D's shape. There may be none.
        reductions: By name, a pair: "row", "column" or "all", and "sum", "max" or "min".

    Returns:
        A `Custom`, for `gemm`'s ``epilogue``.

    Example:
        >>> import numpy as np
        >>> import cutlass_edu as ce
        >>> @custom(outputs=["d"], reductions={"total": ("row", "sum")})
        ... def biased(acc, bias):
        ...     return max(acc + bias, 0), acc
        >>> a = np.float32([[1, 2], [3, 4]])
        >>> r = ce.gemm(a, a, epilogue=biased, inputs={"bias": np.float32([-9, 0])}, backend="sim")
        >>> r.d.tolist(), r.total.tolist()
        ([[0.0, 10.0], [6.0, 22.0]], [17.0, 37.0])
    """
    if isinstance(outputs, str) or not isinstance(outputs, Iterable):
        raise TypeError(f"outputs must be a list of names, such as ['d'] or [], not {outputs!r}")
    if not isinstance(reductions, Mapping | None):
        raise TypeError(f"reductions must be a dictionary by name, not {reductions!r}")
    results: list[Store | Reduce] = [Store(name) for name in outputs]
    for name, how in (reductions or {}).items():
        if not isinstance(how, tuple | list) or len(how) != 2:
            raise ValueError(f"the reduction {name!r} must be like ('row', 'sum'), not {how!r}")
        results.append(Reduce(name, *how))
    check_names([result.name for result in results])
    if function is None:
        return partial(custom, outputs=outputs, reductions=reductions)
    _parameters(function)
    return Custom(function, tuple(results))


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    plain = getattr(function, "py_func", function)
    if not inspect.isfunction(plain):
        raise TypeError(f"an epilogue must be a Python function of numbers, not {function!r}")
    parameters = inspect.signature(plain).parameters
    for parameter in parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise TypeError(
                f"the epilogue {plain.__name__} must name each of its inputs as an ordinary "
                f"parameter, and {parameter} is {parameter.kind.description}"
            )
    return parameters
