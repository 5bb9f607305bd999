"""The processes that compile in the background."""

import copy
import os
import pickle
import subprocess
import sys

import pytest

import cutlass_edu as ce
from cutlass_edu.dtypes import BF16, E4M3, ELEMENT_TYPES, F16, F32
from cutlass_edu.runtime import View, launcher, resolve_backend
from cutlass_edu.runtime.compiling import background, compiler

SCRIPT = """
import os, sys, numpy as np
import cutlass_edu as ce
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.runtime.compiling import background, compiler

print("started", flush=True)
background.MOST_SECONDS_AT_EXIT = 200  # However busy this machine is.
a, sim = np.ones((8, 64), np.float16), resolve_backend("sim")

def order(**keywords):
    launch = ce.plan(a, a.T, split_k=2, backend=sim, **keywords).launches[-1]
    try:
        with compiler.without_compiling():
            launch.compile(sim)
    except compiler.NotCompiledError as missing:
        assert background.submit(missing.key, missing.request)
        return missing.key

key = order()
if not os.fork():
    assert not background.is_pending([key])
    ce.finish_compiling()
    sys.exit()  # With its exit handlers, which must spare the parent's worker.
assert os.wait()[1] == 0
ce.finish_compiling(progress=True)
assert order() is None
key = order(activation="relu")
print(key, background._pools[-1].running[key]._process.pid)
if sys.argv[1:]:
    raise KeyError
"""


@pytest.fixture(autouse=True)
def pool(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_EDU_CACHE", str(tmp_path))
    monkeypatch.setattr(background, "_pools", [background._Pool()])
    yield background._pools[0]
    background._pools[0].stop()


def missing_kernel(**keywords):
    a, sim = View.placeholder((64, 64), BF16.numpy), resolve_backend("sim")
    compiler._COMPILED.clear()
    launcher._BY_OUTLINE.clear()
    with pytest.raises(compiler.NotCompiledError) as raised, compiler.without_compiling():
        ce.plan(a, a.T, backend=sim, **keywords).compile()
    return raised.value


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("fails", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_script_with_no_main_guard_forks_and_exits(tmp_path, fails):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "error::RuntimeWarning", tmp_path / "script.py", *"x" * fails]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == fails and "Compiled 1 of 1 kernels" in done.stderr, done.stderr
    started, last_key, unfinished = done.stdout.split()
    assert started == "started" and (compiler._fetch(last_key) is None) == fails
    with pytest.raises(ProcessLookupError):
        os.kill(int(unfinished), 0)


@pytest.mark.parametrize(
    "activation", [None, "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
)
def test_a_kernel_keeps_its_key_on_the_way_to_a_worker(activation):
    missing = missing_kernel(alpha=2, activation=activation)
    arrived = pickle.loads(background._pickled(missing.request))
    assert missing.is_ours and compiler.disk_key(arrived, afresh=True).digest == missing.key


def test_a_copy_of_an_element_type_is_the_type_itself():
    assert all(pickle.loads(pickle.dumps(x)) is copy.deepcopy(x) is x for x in ELEMENT_TYPES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("element", "keywords"),
    [
        (BF16, {"bias": View.placeholder((128,), BF16.numpy)}),
        (F16, {"bias": View.placeholder((128,), F16.numpy), "activation": "silu"}),
        (F32, {"tf32": True, "split_k": 2, "alpha": 2}),
        (E4M3, {}),
    ],
    ids=["bf16", "f16", "tf32", "fp8"],
)
def test_a_worker_makes_the_machine_code_that_we_would(element, keywords, monkeypatch, tmp_path):
    a, sim = View.placeholder((128, 128), element.numpy), resolve_backend("sim")
    compiler._COMPILED.clear()
    launcher._BY_OUTLINE.clear()
    for launch in ce.plan(a, a.T, backend=sim, **keywords).launches:
        with pytest.raises(compiler.NotCompiledError) as raised, compiler.without_compiling():
            launch.compile(sim)
        assert background.submit(raised.value.key, raised.value.request)
        with monkeypatch.context() as patch:
            patch.setenv("CUTLASS_EDU_CACHE", str(tmp_path / "own"))
            own = compiler.fetch_or_build(raised.value.request)
        ce.finish_compiling()
        assert compiler._fetch(raised.value.key).sass() == own.sass()


@pytest.mark.slow
def test_a_worker_s_error_is_reported_once():
    with pytest.warns(RuntimeWarning, match="not enough values") as caught:
        assert background.submit("key", ())
        ce.finish_compiling()
        assert not background.submit("key", ())
    assert len(caught) == 1


def test_a_worker_that_cannot_start_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "nothing"))
    with pytest.warns(RuntimeWarning, match="could not start"):
        assert not background.submit("key", ())


def test_workers_take_turns_and_a_stuck_one_is_ended(monkeypatch, pool):
    monkeypatch.setattr(background, "MOST_WORKERS", 1)
    assert all(background.submit(key, ()) for key in "aab")
    assert (list(pool.running), list(pool.waiting)) == (["a"], ["b"])
    pool.running["a"]._deadline = 0
    with pytest.warns(RuntimeWarning):
        assert pool.pending() == {"b"}


def test_the_switch_is_on_or_off(monkeypatch):
    monkeypatch.delenv(background.VARIABLE)
    assert background.is_enabled()
    monkeypatch.setenv(background.VARIABLE, "maybe")
    with pytest.raises(ValueError, match="'on' or 'off', not 'maybe'"):
        background.is_enabled()
