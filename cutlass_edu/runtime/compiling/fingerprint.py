"""A digest of everything that decides what a function compiles to.

Numba freezes a function's globals and closure values when it compiles. So a function's name or
text is not enough to key a cache on: we follow everything that its code can reach.
"""

import dataclasses
import dis
import enum
import gc
import hashlib
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_TOOLS = {"numba", "numba_cuda", "numpy", "ml_dtypes", "llvmlite", "cuda", "torch", "cupy", "jax"}
_STANDARD_LIBRARY = Path(os.__file__).parent
_ABSENT = object()
_dtype_text = lru_cache(maxsize=256)(repr)  # NumPy writes it in Python, slowly.
# Opcodes: any that extend the next one's argument, and then one that loads a global.
_LOADS = re.compile(
    rb"\x%02x*[\x%02x\x%02x]" % (dis.EXTENDED_ARG, dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_NAME"])
)
# Code that no kernel contains, or that the disk cache's key covers as a whole.
_MACHINERY = ("cutlass_edu.runtime", "cutlass_edu.sim")


def fingerprint(value: Any) -> str:
    """Digest a function, or any value, with the code, globals and captured values that it uses.

    The result holds within one process, in which this package's own code does not change.

    >>> def scaler(factor):
    ...     return lambda x: factor * x
    >>> fingerprint(scaler(2)) == fingerprint(scaler(2)) != fingerprint(scaler(3))
    True
    """
    return Survey(value, into_library=False).digest


class Survey:
    """One walk over all that a value reaches.

    Args:
        value: Where to start.
        into_library: Whether to follow this package's functions and classes too, as a key that
            outlives the process must.
        names: The attributes that are taken from it, if it is or holds a module.

    Attributes:
        digest: The fingerprint.
        dispatchers: The ``@cuda.jit`` functions met on the way.
        is_constant: Whether it met only values that cannot change, and this package's own code.
    """

    def __init__(self, value: Any, into_library: bool, names: tuple[str, ...] = ()) -> None:
        self.dispatchers: list[Any] = []
        self.is_constant = True
        self._into_library = into_library
        self._words: list[str] = []
        self._seen: dict[Any, tuple[int, Any]] = {}
        self._visit(value, names)
        self.digest = hashlib.sha256("\0".join(self._words).encode()).hexdigest()

    def _read(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Fetch what a name is bound to, which may change. A subclass notes it."""
        return getter(*args)

    def _note_mutable(self, value: Any, names: tuple[str, ...]) -> None:
        """Hear of a value that may change in place."""

    def _visit(self, value: Any, names: tuple[str, ...]) -> None:
        """Describe a value. `names` are the attributes that the code at hand may take from it."""
        if type(value) in _PLAIN:
            self._words.append(repr(value))
        elif isinstance(value, np.dtype):
            self._words.append(_dtype_text(value))
        elif isinstance(value, np.ndarray | np.generic):
            if isinstance(value, np.ndarray):
                self.is_constant = False
                self._note_mutable(value, names)
            content = hashlib.sha256(value.tobytes()).hexdigest()
            self._words.append(f"{type(value).__name__} {value.dtype} {value.shape} {content}")
        elif isinstance(value, tuple):
            self._visit_all((type(value), *value), names)
        elif isinstance(value, enum.Enum):
            self._visit_all((type(value).__qualname__, value.name, value.value), names)
        elif isinstance(value, set | frozenset):
            self._note_mutable(value, names)
            self._visit_all(sorted(Survey(x, self._into_library).digest for x in value), names)
        elif dataclasses.is_dataclass(value) and _is_frozen(value):
            # By value, not identity: equal templates must agree however they share their parts.
            fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
            self._visit_all((type(value), *fields), names)
        elif self._is_new(value, names):
            self._visit_new(value, names)

    def _visit_new(self, value: Any, names: tuple[str, ...]) -> None:
        """Describe an object that the walk has not met before. A subclass may put that off."""
        self._visit_object(value, names)

    def _visit_all(self, values: Iterable[Any], names: tuple[str, ...] = ()) -> None:
        self._words.append("(")
        for value in values:
            self._visit(value, names)
        self._words.append(")")

    def _is_new(self, value: Any, names: tuple[str, ...]) -> bool:
        key = (id(value), names if isinstance(value, ModuleType) else ())
        if key in self._seen:
            self._words.append(f"#{self._seen[key][0]}")
            return False
        self._seen[key] = len(self._seen), value  # Held, so that its id is not used again.
        return True

    def _visit_object(self, value: Any, names: tuple[str, ...]) -> None:
        if isinstance(value, ModuleType):
            self._words.append(value.__name__)
            if not _is_tool(vars(value)):
                used = (name for name in names if hasattr(value, name))
                self._visit_all(((x, self._read(getattr, value, x, None)) for x in used), names)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, list | dict):
            self._note_mutable(value, names)
            self._visit_all(value.items() if isinstance(value, dict) else value, names)
        elif hasattr(value, "py_func") and not isinstance(value, MethodType):
            if hasattr(value, "overloads"):
                self.dispatchers.append(value)
            options = getattr(value, "targetoptions", {})
            self._words.append(Survey(options, self._into_library).digest)
            self._visit_all((type(value), value.py_func))
        elif wrapped := _wrapped_by(value):
            self._visit_all(wrapped)
        elif _is_tool(_home(type(value))):
            name = getattr(value, "__name__", None)
            if not name and not type(value).__module__.startswith("numba"):
                self._note_mutable(value, names)
            self._words += [name or repr(value), str(getattr(value, "__module__", ""))]
            self._visit_all(_functions_held_by(value))
        else:
            if not type(value).__module__.startswith(_MACHINERY):
                self._note_mutable(value, names)
            self._visit_all((type(value), *_attributes(value)), names)

    def _is_fixed(self, module: dict[str, Any]) -> bool:
        """Whether a module's code is known by its name alone."""
        name = module.get("__name__") or ""
        is_ours = name.startswith(_MACHINERY if self._into_library else "cutlass_edu.")
        return is_ours or _is_tool(module)

    def _visit_class(self, cls: type) -> None:
        self._words.append(f"{cls.__module__}.{cls.__qualname__}")
        self._visit_all(getattr(cls, "_fields", ()))
        is_fixed = self._is_fixed(_home(cls))
        self.is_constant &= is_fixed
        if not is_fixed or ("<locals>" in cls.__qualname__ and not _is_tool(_home(cls))):
            space = vars(cls)
            self._read(len, space)
            members = [(name, self._read(space.get, name)) for name in _member_names(cls)]
            self._visit_all((*cls.__bases__, *members))

    def _visit_function(self, function: FunctionType) -> None:
        space = function.__globals__  # `functools.wraps` lends a function another's __module__.
        module = space.get("__name__") or ""
        self._words.append(f"{module}.{function.__qualname__}")
        cells = function.__closure__ or ()
        if _is_tool(space):  # A decorator's wrapper may hold a user's function.
            held = (*map(_contents, cells), getattr(function, "__wrapped__", None))
            self._visit_all(x for x in held if isinstance(x, FunctionType))
            return
        # A function of ours that was rebuilt around other globals is not fixed after all.
        is_fixed = self._is_fixed(space) and space is vars(sys.modules.get(module, sys))
        self.is_constant &= is_fixed
        read = operator.call if is_fixed else self._read
        digest, names, global_names = _summary(read(getattr, function, "__code__"))
        self._words.append(digest)
        self._visit_all((read(_contents, cell) for cell in cells), names)
        defaults = (read(getattr, function, name) for name in ("__defaults__", "__kwdefaults__"))
        self._visit_all(defaults, names)
        if not is_fixed:
            bound = ((name, self._read(space.get, name, _ABSENT)) for name in global_names)
            self._visit_all((pair for pair in bound if pair[1] is not _ABSENT), names)


def _home(cls: type) -> dict[str, Any]:
    """The globals of the module that a class is from."""
    return getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__})


def _is_tool(module: dict[str, Any]) -> bool:
    """Whether these are the globals of a module that only changes with an installed version.

    The name is not enough: a user's own package may be called ``code`` or ``statistics``.
    """
    package = (module.get("__name__") or "").partition(".")[0]
    if package in _TOOLS:  # `cuda` is a namespace, which has no file.
        top = getattr(sys.modules.get(package), "__dict__", {})
        return "__version__" in top or (bool(top) and not top.get("__file__"))
    return package in sys.stdlib_module_names and _is_standard(package, module.get("__file__"))


@lru_cache(maxsize=1024)
def _is_standard(package: str, file: str | None) -> bool:
    if file is None or not file.endswith(".py"):  # Compiled, or else made by `exec`.
        return file is not None or package in sys.builtin_module_names
    return Path(file).is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in file


def _functions_held_by(value: Any) -> list[Any]:
    """The Python functions inside a tool's object, such as one from ``np.vectorize``."""
    held = getattr(value, "__dict__", {}).values()
    inside = (*held, *gc.get_referents(value)) if isinstance(value, np.ufunc) else held
    return [x for x in inside if isinstance(x, FunctionType | partial)]


def _is_frozen(value: Any) -> bool:
    return not isinstance(value, type) and value.__dataclass_params__.frozen


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A variable that has not been assigned yet.
        return None


def _wrapped_by(value: Any) -> tuple[Any, ...]:
    """What is inside one of the usual wrappers of a function."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, cached_property):
        return (value.func,)
    if hasattr(value, "__wrapped__") and _is_tool(_home(type(value))):
        return (value.__wrapped__,)
    return ()


def _member_names(cls: type) -> list[str]:
    """A class's own methods and constants, without Python's bookkeeping."""
    return [
        name
        for name in vars(cls)
        if name in ("__call__", "__getitem__") or not name.startswith(("__", "_abc_"))
    ]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """An object's state, without what it has cached."""
    cls = type(value)
    slots = [name for base in cls.__mro__ for name in getattr(base, "__slots__", ())]
    return [
        (name, getattr(value, name, None))
        for name in (*getattr(value, "__dict__", ()), *slots)
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), cached_property)
    ]


class _Summary(NamedTuple):
    """Some code and its nested functions: a digest, all the names used, and the global ones."""

    digest: str
    names: tuple[str, ...]
    global_names: tuple[str, ...]


@lru_cache(maxsize=4096)
def _summary(code: CodeType) -> _Summary:
    names, constants = list(code.co_names), []
    global_names = list(_global_names(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = _summary(constant)
            constants.append(nested.digest)
            names += nested.names
            global_names += nested.global_names
        else:
            constants.append(repr(constant) if type(constant) in _PLAIN else fingerprint(constant))
    shape = code.co_argcount, code.co_kwonlyargcount, code.co_flags
    text = repr((code.co_code, code.co_names, code.co_varnames, shape, constants))
    digest = hashlib.sha256(text.encode()).hexdigest()
    return _Summary(digest, tuple(dict.fromkeys(names)), tuple(dict.fromkeys(global_names)))


def _global_names(code: CodeType) -> Iterator[str]:
    """The globals that some code loads. `dis.get_instructions` is far slower."""
    opcodes, arguments = code.co_code[::2], code.co_code[1::2]
    for load in _LOADS.finditer(opcodes):
        index = int.from_bytes(arguments[load.start() : load.end()], "big")
        has_flag = load[0][-1] == dis.opmap["LOAD_GLOBAL"]  # in its lowest bit
        yield code.co_names[index >> has_flag]
