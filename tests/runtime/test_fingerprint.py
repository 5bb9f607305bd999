"""A kernel's key changes whenever anything that it is compiled from does."""

import functools
import importlib.util
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.runtime.compiling import watch
from cutlass_edu.runtime.compiling.fingerprint import Survey, fingerprint
from cutlass_edu.runtime.compiling.watch import current_fingerprint

SOURCE = """
SLOPE = 2

def activation(x):
    return SLOPE * x

class Settings:
    slope = 2
"""


NAMES = ["code", "profile", "statistics", "code.layers", "mine"]


@pytest.fixture
def module(request, tmp_path, monkeypatch):
    """A user's own module, with a name that the standard library or a tool has too."""
    (tmp_path / "source.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location(request.param, tmp_path / "source.py")
    made = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, request.param, made)
    spec.loader.exec_module(made)
    return made


@pytest.mark.slow
@pytest.mark.parametrize("module", NAMES, indirect=True)
def test_an_activation_s_constant_is_followed_whatever_its_module_is_called(module):
    a = np.ones((4, 4), np.float32)
    for module.SLOPE in 2, 3:
        d = ce.gemm(a, a, activation=module.activation, backend="sim")
        assert (d == 4 * module.SLOPE).all()


@pytest.mark.parametrize("module", [*NAMES, "cupy"], indirect=True)
def test_the_key_on_disk_follows_such_a_module_s_functions_constants_and_classes(module):
    users = [module.activation, lambda x: module.SLOPE * x, module.Settings]
    before = [Survey(user, into_library=True).digest for user in users]
    module.SLOPE = module.Settings.slope = 3
    assert not set(before) & {Survey(user, into_library=True).digest for user in users}


@pytest.mark.parametrize(
    "wrap",
    [np.vectorize, lambda f: np.frompyfunc(f, 1, 1), functools.singledispatch, functools.cache],
    ids=["vectorize", "frompyfunc", "singledispatch", "cache"],
)
def test_a_closure_is_followed_into_a_tool_s_wrapper(wrap):
    def scaler(slope):
        return wrap(lambda x: slope * x)

    assert fingerprint(scaler(2)) == fingerprint(scaler(2)) != fingerprint(scaler(3))


def test_a_global_that_only_shares_an_attribute_s_name_is_not_in_the_key():
    space = {"x": 1}
    exec("def kernel(index):\n    return index.x", space)
    before = fingerprint(space["kernel"])
    space["x"] = 2
    assert fingerprint(space["kernel"]) == before


KERNEL = """
def helper(x, shift=1, *, scale=1):
    return x * scale + shift + CONSTANT

def kernel(x):
    return helper(x) + table[0] + items[0] + settings.value + box.value + other.VALUE + min(
        Frozen.limit, frozen.items[0]
    )
"""
CHANGES = [
    "CONSTANT = 2",
    "helper = abs",
    "helper.__defaults__ = (2,)",
    "helper.__kwdefaults__['scale'] = 2",
    "helper.__code__ = (lambda x, shift, *, scale: 0).__code__",
    "table[0] = 2",
    "items[0] = 2",
    "settings.value = 2",
    "box.value = 2",
    "other.VALUE = 2",
    "Frozen.limit = 2",
    "Frozen.added = 2",
    "frozen.items[0] = 2",
    "min = max",
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_watched_fingerprint_sees_each_kind_of_change(change):
    @dataclass(frozen=True)
    class Frozen:
        items: list
        limit = 1

    class Box:
        def __init__(self):
            self.value = 1

    other = ModuleType("other")
    other.VALUE = 1
    space = {"CONSTANT": 1, "table": np.ones(2), "items": [1], "other": other, "box": Box()}
    space |= {"settings": SimpleNamespace(value=1), "Frozen": Frozen, "frozen": Frozen([1])}
    exec(KERNEL, space)
    kernel = space["kernel"]
    before, first = current_fingerprint(kernel), watch._WATCHES.get(id(kernel))
    assert current_fingerprint(kernel) == before and watch._WATCHES.get(id(kernel)) is first
    exec(change, space)
    assert current_fingerprint(kernel) == fingerprint(kernel) != before
