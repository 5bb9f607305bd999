"""Numbers that know their Numba type, for kernels written in plain Numba.

A Python integer stands for a small int64, which is what indexes are, and is quick. Any other
integer is an `Integer`: an element of an array, the result of a cast, a large constant. Its
arithmetic widens to 64 bits and wraps around there, as Numba's does.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numpy as np

from cutlass_edu.sim.language.scalars import as_dtype, converter, whole_part
from cutlass_edu.sim.state import now

SMALL = 1 << 20
"""The product of three integers below this cannot wrap around, so they need no type."""

BOOL, INT64, UINT64 = np.dtype(np.bool_), np.dtype(np.int64), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
_SIGN, _MASK = 1 << 63, (1 << 64) - 1
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_DIVISIONS = "truediv", "floordiv", "mod"
_LOGIC, _SHIFTS = ("and", "or", "xor"), ("lshift", "rshift")
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"

Operator = Callable[[Any, Any], Any]


class SmallConstant(int):
    """As quick as Python's integers, but NumPy takes it for an int64: ``x * 2`` is a float64."""

    __slots__ = ()


class Integer(int):
    """An integer of a given width and sign. `integer_type` makes the subclass for each."""

    __slots__ = ()
    __hash__ = int.__hash__
    __array_priority__ = 1  # NumPy's scalars then leave mixed arithmetic to this class.
    dtype: ClassVar[np.dtype]

    def view(self, kind: Any) -> Any:
        """The same bits as another type."""
        return typed(self.dtype.type(int(self)).view(as_dtype(kind)))

    def _widened(self, value: int) -> int:
        """Numba negates and inverts in the operand's own width, and only then widens."""
        return (UInt64 if self.dtype.kind == "u" else Int64)(converter(self.dtype)(value))

    def __neg__(self) -> int:
        return self._widened(-int(self))

    def __invert__(self) -> int:
        return self._widened(~int(self))

    def __pos__(self) -> int:
        return self._widened(int(self))

    def __abs__(self) -> int:
        return cast_to(self.dtype)(abs(int(self)))


class Truth(Integer):
    """A boolean. Python's gives -2 for ``~True``, and NumPy's gives True for ``True + True``."""

    __slots__ = ()
    dtype = BOOL

    def __neg__(self) -> int:
        return Int64(-int(self))

    def __invert__(self) -> int:
        return Truth(not self)

    def __repr__(self) -> str:
        return repr(bool(self))


@cache
def integer_type(dtype: np.dtype) -> type[Integer]:
    """The `Integer` of a width and sign."""
    members = {"__slots__": (), "dtype": dtype}
    return Truth if dtype == BOOL else type(dtype.name, (Integer,), members)


Int64, UInt64 = integer_type(INT64), integer_type(UINT64)
_TRUTHS = Truth(False), Truth(True)


class Float:
    """A float that widens beside an index, and whose comparisons are each a `Truth`.

    NumPy's own scalars do neither, and are many times quicker, so most floats stay NumPy's.
    """

    __slots__ = ()
    dtype: np.dtype


@cache
def float_type(dtype: np.dtype) -> Any:
    """The `Float` of a precision."""
    cls: Any = type(dtype.name, (dtype.type, Float), {"__slots__": (), "__array_priority__": 1})
    _give_operators(cls, _ARITHMETIC)
    cls.__hash__ = dtype.type.__hash__
    cls.__neg__ = lambda x: cls(dtype.type.__neg__(x))
    cls.__abs__ = lambda x: cls(dtype.type.__abs__(x))
    cls.__pos__ = lambda x: x
    return cls


def _signed(value: int) -> int:
    return Int64(value if -_SIGN <= value < _SIGN else (value + _SIGN & _MASK) - _SIGN)


def _unsigned(value: int) -> int:
    return UInt64(value & _MASK)


@cache
def cast_to(dtype: np.dtype) -> Callable[[Any], Any]:
    """The cast to a type, whose result remembers that type."""
    convert = converter(dtype)
    if dtype.kind not in "iub" and dtype != FLOAT16:
        return convert
    kind = float_type(dtype) if dtype == FLOAT16 else integer_type(dtype)

    def cast(value: Any) -> Any:
        return kind(convert(value))

    def cast_to_byte(value: Any) -> Any:
        """The compiler takes a float to be in range, and leaves 16 bits until they are stored."""
        is_float = isinstance(value, float | np.floating)
        return kind(whole_part(value, dtype)) if is_float else cast(value)

    chosen = cast_to_byte if dtype == np.uint8 else cast
    chosen.dtype = dtype  # type: ignore[attr-defined]  # So that NumPy takes it for the type.
    return chosen


def typed(value: Any) -> Any:
    """A constant or an argument, as a kernel holds it."""
    if type(value) is int:
        if -SMALL < value < SMALL:
            return SmallConstant(value)
        return _unsigned(value) if value >= _SIGN else _signed(value)
    if isinstance(value, np.integer) and value.dtype.kind != "m":
        return integer_type(value.dtype)(value)
    if type(value) is np.float16:
        return float_type(value.dtype)(value)
    if type(value) in (float, complex):
        return np.asarray(value)[()]
    return bool(value) if isinstance(value, np.bool_) else value


@cache
def _dtype_of_class(cls: type) -> np.dtype | None:
    if issubclass(cls, Integer):
        return cls.dtype
    if issubclass(cls, int) and cls is not bool:
        return INT64
    numbers = np.float16, np.float32, np.complex64, float, complex, bool
    return next((np.dtype(each) for each in numbers if issubclass(cls, each)), None)


def dtype_of(value: Any) -> np.dtype:
    """The type that Numba gives a number."""
    if hasattr(value, "dtype"):
        return value.dtype
    cls: type = type(value)
    return _dtype_of_class(cls) or np.dtype(cls)


_NARROW_INTEGERS: dict[str, np.dtype] = {
    "bool": FLOAT16,
    "int8": FLOAT16,
    "uint8": FLOAT32,
    "int16": FLOAT32,
}


@cache
def common_float(*dtypes: np.dtype) -> np.dtype:
    """The narrowest float or complex type to which Numba converts all of these safely."""
    floats = [x if x.kind in "fc" else _NARROW_INTEGERS.get(x.name, FLOAT64) for x in dtypes]
    return np.result_type(*floats)


def _divide(name: str, a: int, b: int) -> int:
    if b == 0:
        _refuse_zero_in_debug()
    return 0 if b == 0 or (a, b) == (-_SIGN, -1) else getattr(operator, name)(a, b)


def _power(a: int, b: int) -> int:
    if b >= 0 or abs(a) == 1:
        return pow(a, abs(b), 1 << 64)
    return -_SIGN if a == 0 else 0


def _refuse_zero_in_debug() -> None:
    if now.launch.options.dialect.is_debug:
        raise ZeroDivisionError("division by zero")


def _on_integers(name: str, a_type: np.dtype, b_type: np.dtype) -> Operator:
    exact = getattr(int, f"__{name}__")
    if name in _LOGIC and a_type == b_type == BOOL:
        return lambda a, b: _TRUTHS[exact(a, b)]
    is_unsigned = a_type.kind == "u" and (b_type.kind == "u" or name in _SHIFTS)
    wrap = _unsigned if is_unsigned else _signed
    if name in _SHIFTS:  # PTX takes any longer shift for one of 64 bits.
        return lambda a, b: wrap(exact(a, min(int(b) & _MASK, 64)))
    if name not in ("floordiv", "mod", "pow"):
        return lambda a, b: wrap(exact(a, b))
    read = converter(UINT64 if is_unsigned else INT64)  # Beside a signed operand, a uint64 is too.
    if name == "pow":
        return lambda a, b: wrap(_power(read(a), read(b)))
    return lambda a, b: wrap(_divide(name, read(a), read(b)))


def _on_floats(name: str, a_type: np.dtype, b_type: np.dtype, keeps_class: bool) -> Operator:
    if name == "truediv" and a_type.kind in "iub" and b_type.kind in "iub":
        dtype = FLOAT64
    elif name == "pow" and a_type.kind == "f" and b_type.kind in "iub":
        dtype = common_float(a_type, FLOAT32)
    elif name in ("floordiv", "mod", "pow"):
        dtype = common_float(a_type, b_type, FLOAT32)
    else:
        dtype = common_float(a_type, b_type)
    operation, number = getattr(operator, name), dtype.type
    result = float_type(dtype) if keeps_class and dtype.kind == "f" else number

    def apply(a: Any, b: Any) -> Any:
        if name in _DIVISIONS and not b:
            _refuse_zero_in_debug()
        return result(operation(number(a), number(b)))

    return apply


def _comparison(name: str, a_type: np.dtype, b_type: np.dtype) -> Operator:
    kinds, operation = a_type.kind + b_type.kind, getattr(operator, name)
    if "c" in kinds:
        return lambda a, b: _TRUTHS[operation(complex(a), complex(b))]
    if "f" in kinds or ("i" in kinds and UINT64 in (a_type, b_type)):
        return lambda a, b: _TRUTHS[operation(float(a), float(b))]
    exact = getattr(int, f"__{name}__")
    return lambda a, b: _TRUTHS[exact(a, b)]


def _operator_for(name: str, a_class: type, b_class: type) -> Operator:
    """An operator for two classes, of which at least one is of this module."""
    operation = getattr(operator, f"__{name}__")
    a_type, b_type = _dtype_of_class(a_class), _dtype_of_class(b_class)
    if any(issubclass(each, np.integer | np.bool_) for each in (a_class, b_class)):
        if not any(issubclass(each, np.timedelta64) for each in (a_class, b_class)):
            return lambda a, b: operation(typed(a), typed(b))
    if a_type is None or b_type is None:
        return lambda a, b: operation(_untyped(a), _untyped(b))
    if name in _COMPARISONS:
        return _comparison(name, a_type, b_type)
    if name != "truediv" and issubclass(a_class, int) and issubclass(b_class, int):
        return _on_integers(name, a_type, b_type)
    if name not in _ARITHMETIC:
        return lambda a, b: NotImplemented
    has_float = issubclass(a_class, Float) or issubclass(b_class, Float)
    return _on_floats(name, a_type, b_type, has_float or name == "truediv")


def _untyped(x: Any) -> Any:
    return int(x) if isinstance(x, Integer) else x.dtype.type(x) if isinstance(x, Float) else x


class _Operators(dict[tuple[type, type], Operator]):
    """One operator, by the classes of its operands. Each entry is made when it is first needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __missing__(self, classes: tuple[type, type]) -> Operator:
        self[classes] = _operator_for(self._name, *classes)
        return self[classes]


def _give_operators(cls: Any, names: tuple[str, ...]) -> None:
    for name in (*names, *_COMPARISONS):
        table = _Operators(name)
        setattr(cls, f"__{name}__", lambda a, b, table=table: table[type(a), type(b)](a, b))
        if name in names:
            setattr(cls, f"__r{name}__", lambda b, a, table=table: table[type(a), type(b)](a, b))
    cls.__divmod__ = lambda a, b: (a // b, a % b)
    cls.__rdivmod__ = lambda b, a: (a // b, a % b)


_give_operators(Integer, (*_ARITHMETIC, *_LOGIC, *_SHIFTS))
