"""Cheaper code, with the same results, for the index arithmetic of functions that use our parts.

That lets a kernel say ``thread // 32`` and ``range(count)`` where it would need a shift or a
``while`` loop to be fast.
"""

import operator
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir, ir_utils
from numba.cuda.core.rewrites import Rewrite, register_rewrite

from cutlass_edu.runtime.lowering.loops import PlainRange, merge_loop_heads

USES_PARTS = "cutlass_edu.uses_parts"
"""The key under which a compilation's metadata says that these rewrites apply."""


def simplify_ranges(function: Any) -> None:
    """Replace ``range`` in every ``for`` loop that has no step."""

    def definition(variable: Any) -> Any:
        return ir_utils.guard(ir_utils.get_definition, function, variable)

    for block in function.blocks.values():
        for iterator in block.find_exprs("getiter"):
            call = definition(iterator.value)
            is_inline = iterator.value.is_temp and getattr(call, "op", None) == "call"
            if is_inline and 1 <= len(call.args) <= 2 and not call.vararg:
                callee = definition(call.func)
                if isinstance(callee, ir.global_types) and callee.value is range:
                    callee.name, callee.value = "plain_range", PlainRange()


@register_rewrite("after-inference")
class _PowersOfTwo(Rewrite):
    """Python's ``//`` and ``%`` round down, and so do ``>>`` and ``&``; LLVM does not see that."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self.applies = state.metadata.get(USES_PARTS, False)
        if self.applies:
            merge_loop_heads(state.func_ir)

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        for statement in list(block.find_insts(ir.assign_types)) if self.applies else ():
            node = statement.value
            if getattr(node, "op", None) != "binop" or node.fn not in (
                operator.floordiv,
                operator.mod,
            ):
                continue
            divisor = getattr(typemap[node.rhs.name], "literal_value", 0)
            if calltypes[node].args != (types.int64,) * 2 or divisor < 1 or divisor & (divisor - 1):
                continue
            is_division = node.fn is operator.floordiv
            constant = divisor.bit_length() - 1 if is_division else divisor - 1
            operand = block.scope.redefine("$power_of_two", node.loc)
            typemap[operand.name] = types.int64
            assignment = ir.Assign(ir.Const(constant, node.loc), operand, node.loc)
            position = next(i for i, found in enumerate(block.body) if found is statement)
            block.body.insert(position, assignment)
            operation = operator.rshift if is_division else operator.and_
            statement.value = ir.Expr.binop(operation, node.lhs, operand, node.loc)
            calltypes[statement.value] = calltypes[node]
        return False
