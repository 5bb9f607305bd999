"""Compiled kernels are kept, shared between processes, and never stale."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda

from cutlass_edu.kernel import division, schedulers
from cutlass_edu.kernel.schedulers import TileOrder
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.runtime.compiling import cache, compiler
from cutlass_edu.runtime.compiling.disk_key import disk_key
from cutlass_edu.runtime.compiling.fingerprint import fingerprint
from cutlass_edu.runtime.gpu import toolchain

pytestmark = pytest.mark.skipif(not toolchain.is_installed(), reason="needs the CUDA compiler")

OUT = (np.zeros(1, np.int32),)
OFFSET = 0

SCRIPT = """
import sys, numpy as np
from numba import cuda
from cutlass_edu.runtime import compile_kernel

@cuda.jit
def store(out):
    out[0] = 271828

compiled = compile_kernel(store, (np.zeros(1, np.int32),))
assert "271828" in compiled.ptx
print("built" if "cutlass_edu.runtime.compiling.to_ptx" in sys.modules else "fetched")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_EDU_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_COMPILED", cache.BoundedCache(8))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """One entry for each run of the assembler."""
    runs, assemble = [], toolchain.assemble
    monkeypatch.setattr(toolchain, "assemble", lambda *args: runs.append(args) or assemble(*args))
    return runs


def kernel_from(source):
    space = {}
    exec(source, space)
    return cuda.jit(space["store"])


def as_a_new_process(kernel, args=OUT, **keywords):
    compiler._COMPILED.clear()
    return compile_kernel(kernel, args, **keywords)


@cuda.jit(device=True)
def offset():
    return OFFSET


@cuda.jit
def store_offset(out):
    out[0] = offset()


def test_the_disk_is_asked_before_the_compiler(builds):
    assert as_a_new_process(store_offset) == as_a_new_process(store_offset)
    assert len(builds) == 1


def test_types_target_and_tools_are_all_in_the_key(builds, monkeypatch):
    as_a_new_process(store_offset)
    as_a_new_process(store_offset, (np.zeros(1, np.int64),))
    assert as_a_new_process(store_offset, arch="sm_80").arch == "sm_80"
    monkeypatch.setattr(toolchain, "versions", lambda: {"ptxas": "99.0.0"})
    as_a_new_process(store_offset)
    assert len(builds) == 4


def test_changed_source_is_compiled_again():
    for value in 1111, 2222:
        kernel = kernel_from(f"def store(out):\n    out[0] = {value}")
        assert str(value) in compile_kernel(kernel, OUT).ptx


def test_a_changed_global_of_a_callee_is_compiled_again(monkeypatch):
    for value in 3333, 4444:
        monkeypatch.setitem(globals(), "OFFSET", value)
        assert str(value) in compile_kernel(store_offset, OUT).ptx


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-40] + b"A" + x[-39:] + b" "],
    ids=["emptied", "cut", "altered"],
)
def test_a_damaged_entry_is_rebuilt(folder, builds, damage):
    good = as_a_new_process(store_offset)
    (entry,) = folder.rglob("*.kernel")
    entry.write_bytes(damage(entry.read_bytes()))
    assert as_a_new_process(store_offset).cubin == good.cubin
    as_a_new_process(store_offset)
    assert len(builds) == 2


def test_an_unwritable_cache_is_only_a_warning(folder):
    folder.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="export CUTLASS_EDU_CACHE"):
        assert compile_kernel(store_offset, OUT).cubin


@pytest.mark.slow
def test_two_processes_at_once_and_a_third_after(folder):
    def start():
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ)

    racers = [start(), start()]
    assert "built\n" in [racer.communicate()[0] for racer in racers]
    assert [racer.returncode for racer in racers] == [0, 0]
    assert start().communicate()[0] == "fetched\n"
    assert [path.suffix for path in folder.glob("*/*")] == [".kernel"]


def test_a_fingerprint_follows_captured_values_and_defaults():
    table = np.zeros(3)

    def lookup(i, shift=1):
        return table[i] + shift

    prints = [fingerprint(lookup), fingerprint(lookup)]
    table[1] = 5
    prints.append(fingerprint(lookup))
    lookup.__defaults__ = (2,)
    prints.append(fingerprint(lookup))
    assert prints[0] == prints[1] and len(set(prints)) == 3


def test_memory_is_bounded():
    small = cache.BoundedCache(2)
    for key in "abc":
        small.put(key, key.upper())
    assert [small.get(key) for key in "abc"] == [None, "B", "C"]


def test_the_disk_keeps_only_what_was_used_last(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_DISK_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.store(key, {"cubin": 1000 * key})
        os.utime(cache._path(key), (age, age))
    assert cache.load("a")
    cache.store("d", {"cubin": 1000 * "d"})
    assert sorted(path.stem for path in folder.rglob("*.kernel")) == ["a", "c", "d"]


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUTLASS_EDU_CACHE", "~/x")
    assert cache.cache_folder() == tmp_path / "x"


def test_a_key_that_is_stored_follows_a_change_to_the_library(monkeypatch):
    request = (TileOrder((64, 64, 64)),)
    before = disk_key(request, afresh=True).digest
    assert disk_key(request, afresh=False).digest == before
    monkeypatch.setattr(schedulers, "divide", division.ceil_div)
    assert disk_key(request, afresh=True).digest != before


def test_a_remembered_key_follows_a_function_that_only_borrows_one_of_our_names():
    factors = [2]
    scale = functools.wraps(division.ceil_div)(lambda x: factors[0] * x)
    before = disk_key((scale,), afresh=False).digest
    factors[0] = 3
    assert disk_key((scale,), afresh=False).digest != before


def test_a_global_past_the_first_256_names_is_followed():
    space = dict.fromkeys((f"x{i}" for i in range(300)), 0)
    exec(f"def total(): return [{', '.join(space)}]", space)
    before = fingerprint(space["total"])
    space["x299"] = 1
    assert fingerprint(space["total"]) != before
