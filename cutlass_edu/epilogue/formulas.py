"""The host's half of an epilogue: which of `gemm`'s arguments it takes, and the tree they make."""

from collections import namedtuple
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from typing import Any, NamedTuple, Protocol

from cutlass_edu.dtypes import F32, S32, ElementType
from cutlass_edu.epilogue.functors import LinearCombination, ScaleType
from cutlass_edu.epilogue.fusion import functor_for, fuse
from cutlass_edu.epilogue.nodes import Acc, Context, Input, Inputs, Map, multiply
from cutlass_edu.epilogue.ports import SCALES, Port
from cutlass_edu.epilogue.tree import Reduce, Store, Tree, compute_type
from cutlass_edu.epilogue.user_function import Custom
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.compiling.fingerprint import fingerprint
from cutlass_edu.runtime.compiling.watch import current_fingerprint

Arguments = dict[str, Any]
"""`gemm`'s arguments, by name."""

Types = Sequence[ElementType]

_A, _B, _OUT = Port("a", None), Port("b", None), Port("out", is_result=True)
_PAIR = Port("b[0]", None), Port("b[1]", None)


class Formula(Protocol):
    """All that `gemm` knows of an epilogue."""

    @property
    def products(self) -> int:
        """How many Bs it multiplies A by."""

    @property
    def ports(self) -> tuple[Port, ...]:
        """Every argument of one product: A, each B, its own inputs, and then its results."""

    @property
    def results(self) -> tuple[Store | Reduce, ...]:
        """What it computes. An output's own type holds unless the call names another."""

    @property
    def changeable(self) -> set[str]:
        """The keywords of `gemm` that its `values` come from."""

    @property
    def is_elementwise(self) -> bool:
        """Whether it would do the same if a batch of matrices were one tall matrix."""

    def key(self) -> Hashable:
        """What is equal for two formulas exactly when they compute the same."""

    def is_constant(self, number: float) -> bool:
        """Whether this value of a host number shapes the kernel, as an alpha of 0 does."""

    def values(self, arguments: Arguments) -> list[Any]:
        """One product's arguments, in the order of `ports`."""

    def out_dtypes(self, out_dtype: Any) -> tuple[Any, ...]:
        """For each result, the type that `gemm`'s ``out_dtype`` asks for, or None."""

    def unread(self, inputs: Inputs, accumulator: ElementType, types: Types) -> set[str]:
        """Check that the inputs agree, and name those ports that the kernel need not read."""

    def fuse(
        self, inputs: Inputs, accumulator: ElementType, types: Types, specialize: bool
    ) -> tuple[Tree, Any]:
        """The fitted tree and its run-time arguments."""

    def package(self, results: Sequence[Any]) -> Any:
        """What `gemm` returns."""


def formula_for(arguments: Arguments, b: Any) -> tuple[Formula, Arguments]:
    """Find the formula that a call asks for, and the arguments in the form that it takes."""
    epilogue, alpha, beta, activation = map(
        arguments.get, ("epilogue", "alpha", "beta", "activation")
    )
    is_alpha_given = not (isinstance(alpha, int | float) and alpha == 1)
    if isinstance(epilogue, Custom | Tree):
        others = [x for x in ("c", "beta", "bias", "activation", "aux") if arguments[x] is not None]
        if others := ["alpha"] * is_alpha_given + others:
            raise ValueError(
                f"give a custom epilogue or {others[0]}, but not both; the function can take it as "
                "one of its inputs"
            )
        if isinstance(epilogue, Tree):
            return _visitor(epilogue), arguments
        tree = epilogue.tree(products=2 if isinstance(b, tuple | list) else 1)
        if epilogue.defaults:  # The second accumulator may have one too, but it is no input.
            names = [port.name for port in tree.ports]
            defaults = {name: x for name, x in epilogue.defaults.items() if name in names}
            inputs = _with_default_inputs(arguments["inputs"], defaults)
            arguments = arguments | {"inputs": inputs}
        return _visitor(tree), arguments
    if not isinstance(epilogue, LinearCombination | None):
        raise TypeError(
            "epilogue must be a functor from cutlass_edu.epilogue, or what epilogue.custom makes "
            f"of a function; not {epilogue!r}"
        )
    if arguments["inputs"] is not None:
        raise ValueError("inputs are for an epilogue made by cutlass_edu.epilogue.custom")
    if epilogue is None:
        return Keywords(activation), arguments
    if is_alpha_given or beta is not None or activation is not None:
        raise ValueError(
            f"give epilogue, or else alpha ({alpha!r}), beta ({beta!r}) and activation "
            f"({activation!r}), but not both"
        )
    # The functor's factors may be arrays, so they travel as any other argument does.
    factors = {"alpha": epilogue.alpha, "beta": epilogue.beta}
    return Keywords(None, replace(epilogue, alpha=1, beta=0)), arguments | factors


def _with_default_inputs(inputs: Any, defaults: Inputs) -> Any:
    """Complete a dictionary of inputs, or one for each group. Anything else is refused later."""
    if isinstance(inputs, list | tuple):
        return [_with_default_inputs(each, defaults) for each in inputs]
    return {**defaults, **(inputs or {})} if isinstance(inputs, Mapping | None) else inputs


def _keyword_ports(factor_axes: str) -> tuple[Port, ...]:
    c, aux = (Port(name, types=(), may_be_result=True) for name in ("c", "aux"))
    alpha, beta = (Port(name, factor_axes, takes_number=True) for name in ("alpha", "beta"))
    return _A, _B, c, alpha, beta, *SCALES, Port("bias", "n", (F32,)), aux, _OUT


_JUST_D = (Store("d"),)
_KEYWORD_PORTS, _PER_CHANNEL_PORTS = _keyword_ports(""), _keyword_ports("n")


class Keywords(NamedTuple):
    """The `Formula` of `gemm`'s own keywords, or of a functor that stands for some of them."""

    activation: Any
    functor: LinearCombination | None = None

    @property
    def products(self) -> int:
        """One."""
        return 1

    @property
    def changeable(self) -> set[str]:
        """Each port is a keyword."""
        return {port.name for port in self.ports}

    @property
    def is_elementwise(self) -> bool:
        """It is."""
        return True

    @property
    def ports(self) -> tuple[Port, ...]:
        """The array and number arguments, in the order of `gemm`'s parameters."""
        is_per_channel = self.functor and self.functor.scale_type is ScaleType.PER_CHANNEL_SCALING
        return _PER_CHANNEL_PORTS if is_per_channel else _KEYWORD_PORTS

    def key(self) -> Hashable:
        """A function is known by its code and by what that reads, either of which can change."""
        return fingerprint(self) if self.functor or callable(self.activation) else self.activation

    def is_constant(self, number: float) -> bool:
        """0 and 1 leave steps out, and a factor in integer arithmetic has to be checked."""
        return number in (0, 1) or (self.functor is not None and self.functor.compute is S32)

    def values(self, arguments: Arguments) -> list[Any]:
        """One product's arguments, in the order of `ports`."""
        return [arguments[port.name] for port in self.ports]

    def out_dtypes(self, out_dtype: Any) -> tuple[Any, ...]:
        """D's."""
        return (out_dtype,)

    @property
    def results(self) -> tuple[Store | Reduce, ...]:
        """D."""
        return (Store("d", self.functor.output),) if self.functor else _JUST_D

    def is_fixed(self, *inputs: Any) -> bool:
        """Whether it and these inputs are only names and numbers, which can key a cache."""
        is_named = self.functor is None and isinstance(self.activation, str | None)
        return is_named and {int, float}.issuperset(map(type, inputs))

    def _typed(self, inputs: Inputs, accumulator: ElementType, types: Types) -> LinearCombination:
        alpha, beta = inputs.get("alpha", 1), inputs.get("beta", int("c" in inputs))
        alpha, beta = (_distinct(x) if isinstance(x, View) else x for x in (alpha, beta))
        if self.functor is None:
            typed = _remembered_functor if self.is_fixed(alpha, beta) else _typed_functor
            return typed(self.activation, alpha, beta, accumulator, types[0])
        return replace(self.functor, alpha=alpha, beta=beta).typed(accumulator, types[0])

    def unread(self, inputs: Inputs, accumulator: ElementType, types: Types) -> set[str]:
        """An alpha of 0 leaves out A and B, and a beta of 0 leaves out C."""
        functor = self._typed(inputs, accumulator, types)
        if functor.is_source_needed and "c" not in inputs:
            beta = "an array" if isinstance(functor.beta, View) else f"{functor.beta:g}"
            raise ValueError(f"the epilogue reads c (beta is {beta}), but c is None")
        needs = {"a": functor.is_product_needed, "c": functor.is_source_needed}
        return {name for name, is_needed in needs.items() if not is_needed}

    def fuse(
        self, inputs: Inputs, accumulator: ElementType, types: Types, specialize: bool
    ) -> tuple[Tree, Any]:
        """The `Fusion` and its run-time arguments."""
        arrays = {name: x for name, x in inputs.items() if name not in ("alpha", "beta")}
        functor = self._typed(inputs, accumulator, types)
        if not arrays and self.is_fixed(*inputs.values()):
            return _remembered_fusion(functor, specialize=specialize)
        return fuse(functor, **arrays, specialize=specialize)

    def package(self, results: Sequence[Any]) -> Any:
        """D."""
        return results[0]


def _typed_functor(
    activation: Any, alpha: Any, beta: Any, accumulator: ElementType, output: ElementType
) -> LinearCombination:
    return functor_for(activation, alpha, beta).typed(accumulator, output)


# Each new shape asks for these again.
_remembered_functor = lru_cache(maxsize=256, typed=True)(_typed_functor)
_remembered_fusion = lru_cache(maxsize=256)(fuse)


def _distinct(factor: View) -> View:
    """Make a factor that was spread over D a vector again: of one element, or one a column."""
    return factor.restride((factor.shape[-1] if factor.strides[-1] else 1,), factor.strides[-1:])


@dataclass(frozen=True)
class Visitor:
    """The `Formula` of a tree, whose inputs and results go by name."""

    tree: Tree

    @property
    def products(self) -> int:
        """One for each accumulator that the tree reads."""
        return self.tree.products

    @property
    def changeable(self) -> set[str]:
        """The keywords that its values come from."""
        return {"a", "b", "inputs", "out", *(port.name for port in SCALES)}

    @property
    def is_elementwise(self) -> bool:
        """Whether the tree is."""
        return self.tree.is_elementwise

    @cached_property
    def _scales(self) -> tuple[Port, ...]:
        """`gemm`'s two scales, but for one whose name the tree uses itself."""
        return tuple(x for x in SCALES if all(x.name != own.name for own in self.tree.ports))

    @cached_property
    def _names(self) -> list[str]:
        return [result.name for result in self.tree.results]

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """Every argument of one product."""
        results = [Port(f"out[{x.name!r}]", x.axes, is_result=True) for x in self.tree.results]
        results = results if len(results) > 1 else [results[0]._replace(name="out")]
        b = _PAIR if self.products == 2 else (_B,)
        return _A, *b, *self.tree.ports, *self._scales, *results

    def key(self) -> Hashable:
        """A function is known by its code and by what that reads, either of which can change."""
        return self._first_fingerprint, current_fingerprint(self._users_code)

    @cached_property
    def _first_fingerprint(self) -> str:
        return fingerprint(self.tree)

    @cached_property
    def _users_code(self) -> tuple[Any, ...]:
        """All in the tree that could change, which is quicker to digest than the whole of it."""
        nodes = [node for node in self.tree.root.nodes() if type(node) not in (Acc, Input)]
        return tuple(node.function if type(node) is Map else node for node in nodes)

    def is_constant(self, number: float) -> bool:
        """No number is."""
        return False

    def values(self, arguments: Arguments) -> list[Any]:
        """One product's arguments, in the order of `ports`."""
        b, inputs = arguments["b"], arguments["inputs"]
        bs = list(b) if isinstance(b, tuple | list) else [b]
        if len(bs) != self.products:
            wanted = "one array" if self.products == 1 else "a pair of arrays"
            raise ValueError(f"for this epilogue b must be {wanted}, and there are {len(bs)}")
        if not isinstance(inputs, Mapping | None):
            raise TypeError(f"inputs must be a dictionary by name, not {type(inputs).__name__}")
        names = [port.name for port in self.tree.ports]
        values = _by_name("inputs", inputs or {}, names)
        for name, value in zip(names, values, strict=True):
            if value is None:
                raise ValueError(f"the epilogue reads {name!r}, which is missing from inputs")
        for port in SCALES:
            if port in self._scales:
                values.append(arguments[port.name])
            elif arguments[port.name] is not None:
                raise ValueError(f"give the keyword {port.name} or an input of that name, not both")
        return [arguments["a"], *bs, *values, *self._outs(arguments["out"])]

    def _outs(self, out: Any) -> list[Any]:
        if not isinstance(out, Mapping | None):
            outputs = [x.name for x in self.tree.results if isinstance(x, Store)] or self._names
            if len(outputs) > 1:
                raise TypeError(f"out must be a dictionary, since the results are {self._names}")
            out = {outputs[0]: out}
        outs = _by_name("out", out or {}, self._names)
        if len(given := [id(x) for x in outs if x is not None]) > len(set(given)):
            raise ValueError("out gives one array to two results")
        return outs

    def out_dtypes(self, out_dtype: Any) -> tuple[Any, ...]:
        """A single type is that of every output."""
        if isinstance(out_dtype, Mapping):
            return tuple(_by_name("out_dtype", out_dtype, self._names))
        return tuple(out_dtype if isinstance(x, Store) else None for x in self.tree.results)

    @property
    def results(self) -> tuple[Store | Reduce, ...]:
        """The tree's."""
        return self.tree.results

    def unread(self, inputs: Inputs, accumulator: ElementType, types: Types) -> set[str]:
        """A tree reads all its ports."""
        return set()

    def fuse(
        self, inputs: Inputs, accumulator: ElementType, types: Types, specialize: bool
    ) -> tuple[Tree, Any]:
        """The fitted tree and its run-time arguments."""
        compute = compute_type(accumulator, types)
        context = Context(accumulator, compute, compute, specialize)
        scales = [Input(x.name).fit(inputs, context) for x in self._scales if x.name in inputs]
        scale = reduce(multiply, scales) if scales else None
        tree = self.tree.fit(inputs, accumulator, types, specialize, scale)
        return tree, tree.bind(inputs)

    def package(self, results: Sequence[Any]) -> Any:
        """A named tuple, or the one result."""
        return _results(self._names, results) if len(results) > 1 else results[0]


def _visitor(tree: Tree) -> Visitor:
    """A tree's formula, which the tree keeps so that its ports are listed only once."""
    if "_visitor" not in vars(tree):
        if tree.root.type is not None:
            raise TypeError("this tree is already fitted to its inputs, which gemm does itself")
        if tree.products > 2:
            raise ValueError(f"gemm takes one B or two, and the tree reads {tree.products}")
        vars(tree)["_visitor"] = Visitor(tree)
    return vars(tree)["_visitor"]


def _results(names: Sequence[str], arrays: Sequence[Any]) -> Any:
    return _named_tuple(*names)(*arrays)


@lru_cache(maxsize=256)
def _named_tuple(*names: str) -> Any:
    # Pickle could not find the class by its name, so it is told how to make it again.
    members = {"__slots__": (), "__reduce__": lambda self: (_results, (names, tuple(self)))}
    return type("Results", (namedtuple("Results", names),), members)


def _by_name(keyword: str, given: Mapping[str, Any], names: list[str]) -> list[Any]:
    for name in given:
        if name not in names:
            raise ValueError(f"{keyword} has {name!r}, but the epilogue's are {names}")
    return [given.get(name) for name in names]
