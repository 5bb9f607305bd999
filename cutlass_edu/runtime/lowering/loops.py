"""Counted loops, unrolled or not at will: Numba has no pragma for that, but LLVM has."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.core.errors import TypingError
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import registry
from numba.cuda.extending import models, register_model

from cutlass_edu.runtime.lowering.static import Call, resolve_call
from cutlass_edu.runtime.parts import CompileTimeValue


class CounterType(types.SimpleIteratorType):
    """An iterator that counts up by one, in integers of some width."""

    def __init__(self, integer: Any, pragma: str) -> None:
        self.integer, self.pragma = integer, pragma
        super().__init__(f"counter({integer}, {pragma})", types.intp)


@register_model(CounterType)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, kind: CounterType) -> None:
        members = [("next", types.EphemeralPointer(kind.integer)), ("stop", kind.integer)]
        super().__init__(manager, kind, members)


def unroll(count: Any) -> Call:
    """Type ``unrolled(count)``."""
    return _count((count,), "llvm.loop.unroll.full")


def keep_rolled(start: Any, stop: Any) -> Call:
    """Type ``rolled(start, stop)``."""
    return _count((start, stop), "llvm.loop.unroll.disable")


class PlainRange(CompileTimeValue):
    """Stands in for ``range`` in a loop with no step. Numba's own keeps two 64-bit counters."""


@resolve_call.register
def _call_range(callee: PlainRange, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    return _count(args, pragma="")


def _count(bounds: tuple[Any, ...], pragma: str) -> Call:
    if not all(isinstance(bound, types.Integer | types.Boolean) for bound in bounds):
        raise TypingError(f"a loop's bounds must be integers, not {bounds}")
    integer = types.int32 if all(map(_fits_32_bits, bounds)) else types.int64
    kind = CounterType(integer, pragma)

    def generate(context: Any, builder: Any, values: Sequence[Any]) -> Any:
        loop = context.make_helper(builder, kind)
        start = values[0] if len(values) == 2 else values[0].type(0)
        loop.next, loop.stop = cgutils.alloca_once_value(builder, start), values[-1]
        return loop._getvalue()

    return Call(kind, [integer] * len(bounds), generate)


def _fits_32_bits(kind: Any) -> bool:
    return (
        abs(kind.literal_value) < 2**31 if isinstance(kind, types.Literal) else kind == types.int32
    )


@registry.lower("getiter", CounterType)
def _getiter(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    builder.before_loop = builder.block
    return values[0]


@registry.lower("iternext", CounterType)
@iternext_impl(RefType.BORROWED)
def _iternext(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    (kind,) = signature.args
    loop = context.make_helper(builder, kind, values[0])
    counter = loop.next
    index = builder.load(counter)

    def advance() -> None:
        builder.store(builder.add(index, index.type(1), flags=["nsw"]), counter)

    if kind.pragma:
        _mark_back_edges(builder, kind.pragma, advance)
    else:
        advance()
    result.set_valid(builder.icmp_signed("<", index, loop.stop))
    result.yield_(context.cast(builder, index, kind.integer, types.intp))


def _mark_back_edges(builder: Any, name: str, advance: Callable[[], None]) -> None:
    """LLVM reads the pragma from the jumps back to a loop's head, which are still to be built.

    It drops a block that holds only a jump, and the pragma with it, so the counter advances there.
    """
    head, module = builder.block, builder.module
    pragma = module.add_metadata([f"{builder.function.name} {head.name}"])
    pragma.operands = (pragma, module.add_metadata([name]))

    terminate = builder._set_terminator

    def terminate_and_mark(jump: Any) -> Any:
        if any(target is head for target in jump.operands):
            advance()
            jump.set_metadata("llvm.loop", pragma)
        return terminate(jump)

    builder._set_terminator = terminate_and_mark


def merge_loop_heads(function: Any) -> None:
    """Make the block that steps an iterator the one that its loop jumps back to.

    A long loop's bytecode starts with an EXTENDED_ARG, which Numba makes a block of its own.
    """
    blocks, graph = function.blocks, compute_cfg_from_blocks(function.blocks)
    for label in graph.loops():
        following, *others = blocks[label].terminator.get_targets()
        is_split = not others and len(list(graph.predecessors(following))) == 1
        if is_split and any(blocks[following].find_exprs("iternext")):
            blocks[label].body[-1:] = blocks.pop(following).body
