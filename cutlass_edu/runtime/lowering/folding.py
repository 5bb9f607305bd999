"""Evaluate what a function knows of its parts before Numba types it.

``self.tile.m // 2`` becomes a constant, and ``if self.promote:`` keeps one branch. Functions that
mention nothing of this package are left as they are, unless they are kernels that we compile.
"""

import math
import operator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np
from numba.cuda import types
from numba.cuda.core import consts, ir, ir_utils, postproc
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.core.rewrites import Rewrite, register_rewrite

from cutlass_edu.dtypes import ElementType
from cutlass_edu.layout.layout import IndexFunction
from cutlass_edu.runtime.lowering.choices import as_choices
from cutlass_edu.runtime.lowering.fragments import FragmentType
from cutlass_edu.runtime.lowering.index_arithmetic import USES_PARTS, simplify_ranges
from cutlass_edu.runtime.lowering.plain_functions import mark_as_device_code
from cutlass_edu.runtime.lowering.static import StaticType
from cutlass_edu.runtime.parts import CompileTimeValue, DeviceFunction, sm_version

_OURS = (CompileTimeValue, IndexFunction, ElementType)
_CONSTANT_NODES = ir.const_types + ir.global_types + ir.freevar_types
_PURE_FUNCTIONS = (bool, len, min, max, abs, divmod, hasattr, math.prod)
_FRAGMENT_FACTS = ("shape", "size", "dtype")

adopted: WeakSet[FunctionType] = WeakSet()
"""Kernels that we compile: a notebook's copy of one must become the same code as the package's."""

reached: WeakSet[FunctionType] = WeakSet()
"""The functions that those call, if Numba compiles them or they have no decorator."""


class _RunTimeError(Exception):
    """The value is not known until the kernel runs."""


class _Callable:
    """Lets Numba type a bound method, which it does not know."""

    def __init__(self, method: MethodType) -> None:
        self.method = method

    @property
    def _numba_type_(self) -> StaticType:
        return StaticType(self.method)


@register_rewrite("before-inference")
class _Folding(Rewrite):
    """Numba offers a rewrite one block at a time; this one does the whole function at the first."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self.state, self.function = state, state.func_ir
        self.is_done = state.args is None  # An inner function, on its way to being inlined.

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        if not self.is_done and (self.state.func_id.func in reached or self._mentions_ours()):
            reached.update(mark_as_device_code(self.function, self.state.typingctx))
            if self._mentions_ours():
                self._fold_function()
        self.is_done = True
        return False

    def _assignments(self) -> list[Any]:
        blocks = self.function.blocks.values()
        return [statement for block in blocks for statement in block.find_insts(ir.assign_types)]

    def _mentions_ours(self) -> bool:
        values = [
            a.value.value for a in self._assignments() if isinstance(a.value, _CONSTANT_NODES)
        ]
        modules = [value.__name__ for value in values if isinstance(value, ModuleType)]
        return (
            self.state.func_id.func in adopted
            or any(isinstance(kind, StaticType | FragmentType) for kind in self.state.args)
            or any(isinstance(value, _OURS) for value in values)
            or any(
                name.startswith("cutlass_edu") for name in (*modules, self.state.func_id.modname)
            )
        )

    def _fold_function(self) -> None:
        function = self.function
        while True:
            function._definitions = ir_utils.build_definitions(function.blocks)
            failures = [error for a in self._assignments() if (error := self._fold(a))]
            if not self._prune():
                break
        if failures:  # Only now is it certain that they are in code that runs.
            raise failures[0]
        self._allow_loops_over_parts()
        self._fill_in_defaults()
        self._mark_constant_slices()
        self._drop_unused()
        function._definitions = ir_utils.build_definitions(function.blocks)
        simplify_ranges(function)
        self.state.metadata[USES_PARTS] = True
        function._consts = consts.ConstantInference(function)
        postproc.PostProcessor(function).run()

    def _fold(self, assignment: Any) -> Exception | None:
        if not isinstance(assignment.value, ir.expr_types):
            return None
        try:
            value = self._evaluate(assignment.value)
        except _RunTimeError:
            return None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            error.add_note(f"while compiling {assignment.loc.short()}")
            return error
        name = assignment.target.name
        folded = ir.Global(name, _typeable(value), assignment.loc)
        definitions = self.function._definitions[name]
        definitions[:] = [folded if old is assignment.value else old for old in definitions]
        assignment.value = folded
        return None

    def _definition(self, variable: Any) -> Any:
        definition = ir_utils.guard(ir_utils.get_definition, self.function, variable)
        if definition is None:
            raise _RunTimeError
        return definition

    def _type(self, node: Any) -> Any:
        """The type of an argument, or of a member of one that is a named tuple."""
        if isinstance(node, ir.arg_types):
            return self.state.args[node.index]
        if isinstance(node, ir.expr_types) and node.op == "getattr":
            owner = self._type(self._definition(node.value))
            if isinstance(owner, types.BaseNamedTuple) and node.attr in owner.fields:
                return owner[owner.fields.index(node.attr)]
        return None

    def _value(self, variable: Any) -> Any:
        node = self._definition(variable)
        if isinstance(node, _CONSTANT_NODES):
            if isinstance(node.value, np.ndarray):
                raise _RunTimeError
            return node.value.method if isinstance(node.value, _Callable) else node.value
        return _value_of_type(self._type(node))

    def _evaluate(self, node: Any) -> Any:
        if node.op == "getattr":
            return self._attribute(node)
        if node.op == "call" and not node.vararg:
            return self._result(node)
        if node.op == "binop" and node.fn in (operator.is_, operator.is_not):
            kind = self._type(self._definition(node.lhs))
            if kind is not None and not isinstance(
                kind, types.NoneType | types.Omitted | StaticType
            ):
                return node.fn(kind, self._value(node.rhs))
        if node.op == "binop":
            return node.fn(self._exact(node.lhs), self._exact(node.rhs))
        if node.op == "unary":
            return node.fn(self._exact(node.value))
        if node.op == "build_tuple":
            return tuple(map(self._exact, node.items))
        if node.op == "exhaust_iter":
            return self._exact(node.value)
        if node.op == "getitem":
            return self._sequence(node.value)[self._exact(node.index)]
        if node.op == "static_getitem":
            return self._sequence(node.value)[node.index]
        raise _RunTimeError

    def _exact(self, variable: Any) -> Any:
        """A value that Python and Numba compute with alike: not a float."""
        value = self._value(variable)
        if isinstance(value, float | complex | np.generic):
            raise _RunTimeError
        return value

    def _sequence(self, variable: Any) -> Any:
        if not isinstance(value := self._value(variable), tuple | str | dict):
            raise _RunTimeError
        return value

    def _attribute(self, node: Any) -> Any:
        kind = self._type(self._definition(node.value))
        if isinstance(kind, FragmentType) and node.attr in _FRAGMENT_FACTS:
            return getattr(kind, node.attr)
        if isinstance(kind, types.Array) and node.attr == "ndim":
            return kind.ndim
        if isinstance(kind, types.BaseNamedTuple):
            return _value_of_type(self._type(node))
        owner = self._value(node.value)
        if isinstance(owner, ModuleType):
            if not owner.__name__.startswith("cutlass_edu"):
                raise _RunTimeError
            return getattr(owner, node.attr)
        if type(owner).__module__.startswith("numba") or isinstance(owner, type | np.generic):
            raise _RunTimeError
        value = getattr(owner, node.attr)
        return DeviceFunction(value) if isinstance(value, FunctionType) else value

    def _result(self, call: Any) -> Any:
        callee = self._value(call.func)
        if callee is sm_version:
            major, minor = self.state.flags.compute_capability[:2]
            return 10 * major + minor
        if callee is len and len(call.args) == 1:
            if isinstance(kind := self._type(self._definition(call.args[0])), FragmentType):
                return kind.shape[0]
        is_host_method = isinstance(callee, MethodType) and isinstance(
            callee.__func__, FunctionType
        )
        is_pure = any(callee is function for function in _PURE_FUNCTIONS)
        if not (is_pure or is_host_method or isinstance(callee, IndexFunction)):
            raise _RunTimeError
        keywords = {name: self._exact(variable) for name, variable in call.kws}
        return callee(*map(self._exact, call.args), **keywords)

    def _prune(self) -> bool:
        """Turn each branch on a constant into a jump, and drop what that cuts off."""
        blocks, pruned = self.function.blocks, False
        for block in blocks.values():
            if isinstance(branch := block.terminator, ir.branch_types):
                try:
                    taken = branch.truebr if self._value(branch.cond) else branch.falsebr
                except _RunTimeError:
                    continue
                block.body[-1], pruned = ir.Jump(taken, branch.loc), True
        for label in compute_cfg_from_blocks(blocks).dead_nodes():
            del blocks[label]
        return pruned

    def _allow_loops_over_parts(self) -> None:
        """Swap a tuple of unlike parts for one of choices, wherever its members need one type."""
        for block in self.function.blocks.values():
            for assignment in list(block.find_insts(ir.assign_types)):
                node = assignment.value
                operation = node.op if isinstance(node, ir.expr_types) else None
                if operation in ("getiter", "getitem"):
                    node.value = self._as_choices(node.value, block, assignment)
                elif operation == "call":
                    callee = ir_utils.guard(ir_utils.get_definition, self.function, node.func)
                    if any(getattr(callee, "value", None) is each for each in (enumerate, zip)):
                        node.args = [self._as_choices(x, block, assignment) for x in node.args]

    def _as_choices(self, variable: Any, block: Any, user: Any) -> Any:
        try:
            kind = self._type(self._definition(variable))
            is_argument = isinstance(kind, types.BaseTuple)
            parts = tuple(map(_value_of_type, kind)) if is_argument else self._value(variable)
        except _RunTimeError:
            return variable
        if not isinstance(parts, tuple) or not all(isinstance(x, _OURS) for x in parts):
            return variable
        if len(set(map(StaticType, parts))) < 2:
            return variable
        return _constant(as_choices(tuple(parts)), block, user)

    def _fill_in_defaults(self) -> None:
        """Pass a named tuple the fields that a call leaves out, which Numba would just drop."""
        for block in self.function.blocks.values():
            for assignment in list(block.find_insts(ir.assign_types)):
                call = assignment.value
                if not isinstance(call, ir.expr_types) or call.op != "call" or call.vararg:
                    continue
                try:
                    callee = self._value(call.func)
                except _RunTimeError:
                    continue
                missing = _left_to_default(callee, call).items()
                call.kws = [*call.kws, *((k, _constant(x, block, assignment)) for k, x in missing)]

    def _mark_constant_slices(self) -> None:
        """Numba has already looked for these, so it missed those whose bounds come from a part."""
        for assignment in self._assignments():
            node = assignment.value
            if isinstance(node, ir.expr_types) and node.op == "getitem":
                with suppress(_RunTimeError):
                    call = self._definition(node.index)
                    if getattr(call, "op", None) == "call" and self._value(call.func) is slice:
                        index = slice(*map(self._exact, call.args))
                        assignment.value = ir.Expr.static_getitem(
                            node.value, index, node.index, node.loc
                        )

    def _drop_unused(self) -> None:
        """Steps on the way to a constant may be things that Numba has no type for."""
        while True:
            used = {
                variable.name
                for block in self.function.blocks.values()
                for statement in block.body
                for variable in _reads(statement)
            }
            unused = {
                id(assignment)
                for assignment in self._assignments()
                if assignment.target.name not in used
                and isinstance(assignment.value, _CONSTANT_NODES + ir.var_types)
            }
            if not unused:
                return
            for block in self.function.blocks.values():
                block.body = [statement for statement in block.body if id(statement) not in unused]


def _left_to_default(callee: Any, call: Any) -> dict[str, Any]:
    """The fields that a call of a named tuple's class does not give. Other calls have none."""
    if not (hasattr(callee, "_field_defaults") and callable(callee)):
        return {}
    given = {*callee._fields[: len(call.args)], *dict(call.kws)}
    return {name: x for name, x in callee._field_defaults.items() if name not in given}


def _constant(value: Any, block: Any, user: Any) -> Any:
    """A variable that is given a value just before the statement `user`."""
    variable = block.scope.redefine("$constant", user.loc)
    assignment = ir.Assign(ir.Global(variable.name, value, user.loc), variable, user.loc)
    block.body.insert(next(i for i, x in enumerate(block.body) if x is user), assignment)
    return variable


def _reads(statement: Any) -> list[Any]:
    """The variables that a statement reads. In ``i = f(i)``, one object is target and argument."""
    variables: list[Any] = statement.list_vars()
    if isinstance(statement, ir.assign_types):
        variables.remove(statement.target)
    return variables


def _value_of_type(kind: Any) -> Any:
    if isinstance(kind, StaticType | types.Omitted):
        return kind.value
    if isinstance(kind, types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    raise _RunTimeError


def _typeable(value: Any) -> Any:
    return _Callable(value) if isinstance(value, MethodType) else value
