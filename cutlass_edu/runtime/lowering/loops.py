"""Loops that must be unrolled. Numba has no pragma for it, but LLVM has."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import registry
from numba.cuda.extending import models, register_model

from cutlass_edu.runtime.lowering.static import Call


class UnrolledType(types.SimpleIteratorType):
    """The iterator that `unrolled` gives."""

    def __init__(self) -> None:
        super().__init__("unrolled", types.intp)


@register_model(UnrolledType)
class _UnrolledModel(models.StructModel):
    def __init__(self, manager: Any, kind: UnrolledType) -> None:
        members = [("counter", types.EphemeralPointer(types.intp)), ("stop", types.intp)]
        super().__init__(manager, kind, members)


def unroll(count: Any) -> Call:
    """Type ``unrolled(count)``."""
    if not isinstance(count, types.Integer):
        raise TypingError(f"unrolled() counts up to an integer, not a {count}")

    def generate(context: Any, builder: Any, values: Sequence[Any]) -> Any:
        loop = context.make_helper(builder, UnrolledType())
        loop.counter = cgutils.alloca_once_value(builder, values[0].type(0))
        loop.stop = values[0]
        return loop._getvalue()

    return Call(UnrolledType(), (types.intp,), generate)


@registry.lower("getiter", UnrolledType)
def _getiter(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    return values[0]


@registry.lower("iternext", UnrolledType)
@iternext_impl(RefType.BORROWED)
def _iternext(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    _mark_back_edges(builder)
    loop = context.make_helper(builder, UnrolledType(), values[0])
    index = builder.load(loop.counter)
    builder.store(builder.add(index, index.type(1), flags=["nsw"]), loop.counter)
    result.set_valid(builder.icmp_signed("<", index, loop.stop))
    result.yield_(index)


def _mark_back_edges(builder: Any) -> None:
    """LLVM reads the pragma from the jumps back to a loop's head, which are still to be built."""
    head, module = builder.block, builder.module
    pragma = module.add_metadata([f"{builder.function.name} {head.name}"])
    pragma.operands = (pragma, module.add_metadata(["llvm.loop.unroll.full"]))
    terminate = builder._set_terminator

    def terminate_and_mark(jump: Any) -> Any:
        if any(isinstance(target, ir.Block) and target is head for target in jump.operands):
            jump.set_metadata("llvm.loop", pragma)
        return terminate(jump)

    builder._set_terminator = terminate_and_mark
