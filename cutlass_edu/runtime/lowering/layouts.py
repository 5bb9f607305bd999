"""Calling a layout or a swizzle in device code.

The object's own Python runs at compile time, on stand-ins for integers that emit LLVM's
arithmetic. So what a lesson draws and what a kernel computes cannot differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError

from cutlass_edu.layout.layout import IndexFunction
from cutlass_edu.runtime.lowering.static import Call, StaticType, resolve_call


def layout_type(function: IndexFunction) -> StaticType:
    """The Numba type of a layout or a swizzle."""
    return StaticType(function)


def _emits(opcode: str) -> Callable[["_Integer", Any], "_Integer"]:
    def operation(left: "_Integer", right: Any) -> "_Integer":
        operand = right.value if isinstance(right, _Integer) else left.value.type(right)
        return _Integer(left.builder, getattr(left.builder, opcode)(left.value, operand))

    return operation


@dataclass
class _Integer:
    """A run-time integer. Coordinates are never negative, so it divides as an unsigned one."""

    builder: Any
    value: Any

    __add__ = __radd__ = _emits("add")
    __mul__ = _emits("mul")
    __floordiv__ = _emits("udiv")
    __mod__ = _emits("urem")
    __and__ = _emits("and_")
    __xor__ = _emits("xor")
    __lshift__ = _emits("shl")
    __rshift__ = _emits("lshr")


@resolve_call.register
def _call_layout(callee: IndexFunction, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    function: Any = callee
    try:
        function(*map(_zeros_like, args), **keywords)
    except (TypeError, ValueError) as error:
        raise TypingError(str(error)) from None
    layout = getattr(callee, "layout", callee)
    reach = max(getattr(layout, "size", 0), getattr(layout, "cosize", 0))
    integer = types.int32 if reach < 2**31 else types.int64

    def generate(context: Any, builder: Any, values: Sequence[Any]) -> Any:
        def trace(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return tuple(map(trace, kind, cgutils.unpack_tuple(builder, value, len(kind))))
            return _Integer(builder, context.cast(builder, value, kind, integer))

        return function(*map(trace, args, values)).value

    return Call(integer, args, generate)


def _zeros_like(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_zeros_like, kind))
    if not isinstance(kind, types.Integer):
        raise TypeError(f"a coordinate is made of integers, not {kind}")
    return 0
