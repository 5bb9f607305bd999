"""Compiling in other processes, which hand their kernels back through the disk cache.

A worker is a new interpreter that compiles one kernel, so it neither inherits a CUDA
context nor runs the user's script again. No thread watches the workers: whoever asks after a
kernel collects those that have ended, and starts the next.
"""

import atexit
import contextlib
import io
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from cutlass_edu.runtime.compiling import cache as disk
from cutlass_edu.runtime.compiling.compiler import (
    NotCompiledError,
    Request,
    fetch_or_build,
    without_compiling,
)

VARIABLE = "CUTLASS_EDU_BACKGROUND_COMPILE"
DEFAULT = "on"
MOST_WORKERS = 8
MOST_SECONDS = 600  # A worker that takes longer is stuck.
MOST_SECONDS_AT_EXIT = 10
_POLL_SECONDS = 0.02
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # NumPy starts one a core.

_held_back: list[None] = []


def is_enabled() -> bool:
    """Whether a call may leave its kernel to a worker."""
    setting = os.environ.get(VARIABLE) or DEFAULT
    if setting not in ("on", "off"):
        raise ValueError(f"{VARIABLE} must be 'on' or 'off', not {setting!r}")
    return setting == "on" and not _held_back


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Within this block, every call on any thread waits for its own kernel, as a timing must."""
    _held_back.append(None)
    try:
        yield
    finally:
        _held_back.pop()


class _Pickler(pickle.Pickler):
    """Sends a decorated function, or the plain one inside it, as its name.

    Numba would send a copy of a kernel's code, and the cache would take that for another kernel.
    """

    def reducer_override(self, value: Any) -> Any:
        with contextlib.suppress(AttributeError, ValueError):  # It has no name to be found by.
            name = f"{value.__module__}:{value.__qualname__}"
            found = pkgutil.resolve_name(name)
            if found is value and not isinstance(value, type | FunctionType):
                return pkgutil.resolve_name, (name,)
            if found is not value and found.py_func is value:
                return pkgutil.resolve_name, (f"{name}.py_func",)
        return NotImplemented


def _pickled(request: Request) -> bytes | None:
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError), io.BytesIO() as file:
        _Pickler(file).dump(request)
        return file.getvalue()
    return None


class _Worker:
    """One process, compiling one kernel."""

    def __init__(self, request: bytes) -> None:
        self._deadline = time.monotonic() + MOST_SECONDS
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        with tempfile.TemporaryFile() as orders:
            orders.write(request)
            orders.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m._work()"],
                stdin=orders, stdout=self._log, stderr=self._log,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Interrupting a notebook's cell must not reach it.
            )  # fmt: skip

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._deadline

    def stop(self) -> str:
        """End the process, if it has not ended, and say how it went."""
        self._process.kill()
        status = self._process.wait()
        with self._log:
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")
        return f"its exit status was {status}\n{output[-2000:]}".strip()


class _Pool:
    """The kernels that wait for a worker, and those that have one, by their keys in the cache."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: dict[str, bytes] = {}
        self.running: dict[str, _Worker] = {}
        self.failed: set[str] = set()
        self.next_poll = 0.0

    def pending(self) -> set[str]:
        """Collect the workers that have ended, start others, and say what is still to come."""
        with self.lock:
            self.next_poll = time.monotonic() + _POLL_SECONDS
            for key in [key for key, worker in self.running.items() if worker.is_over()]:
                outcome = self.running.pop(key).stop()
                if disk.load(key) is None:
                    self._fail(key, outcome)
            while self.waiting and len(self.running) < _most_workers():
                key = next(iter(self.waiting))
                try:
                    self.running[key] = _Worker(self.waiting.pop(key))
                except OSError as error:
                    self._fail(key, f"it could not start: {error}")
            return self.waiting.keys() | self.running.keys()

    def _fail(self, key: str, outcome: str) -> None:
        self.failed.add(key)
        warnings.warn(
            "A background compiler left no kernel in the cache, so the call that needs that kernel "
            f"will compile it. Results are not affected. Of the process: {outcome}",
            RuntimeWarning,
            stacklevel=1,
        )

    def close(self) -> None:
        """Let the workers that have started finish, unless the program is ending with an error.

        Otherwise a short script would order the same kernels in every run, and never get them.
        """
        deadline = time.monotonic() + MOST_SECONDS_AT_EXIT * (not hasattr(sys, "last_value"))
        try:
            with self.lock:
                self.waiting.clear()
            while time.monotonic() < deadline and self.pending():
                time.sleep(_POLL_SECONDS)
        finally:
            self.stop()

    def stop(self) -> None:
        """Drop all unfinished work."""
        with self.lock:
            self.waiting.clear()
            while self.running:
                self.running.popitem()[1].stop()


def _most_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min((cores or 1) - 1, MOST_WORKERS))


# The last is this process's. A forked child must leave its parent's workers, and lock, alone.
_pools = [_Pool()]
atexit.register(lambda: _pools[-1].close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pools.append(_Pool()))


def submit(key: str, request: Request) -> bool:
    """Have a worker compile a kernel, unless one is at it. False if no worker can."""
    pool = _pools[-1]
    with pool.lock:
        if key not in pool.running and key not in pool.waiting and key not in pool.failed:
            if (pickled := _pickled(request)) is None:
                return False
            pool.waiting[key] = pickled
            pool.pending()
        return key not in pool.failed


def order(compilers: Iterable[Callable[[], Any]]) -> list[str] | None:
    """Send to workers the kernels that these functions would compile, one each.

    Returns:
        The keys of those that were missing, or None if one of them cannot be sent.
    """
    keys = []
    for compile_one in compilers:
        try:
            with without_compiling():
                compile_one()
        except NotCompiledError as missing:
            # A worker would have to import a user's module, and so run whatever that does.
            if not missing.is_ours or not submit(missing.key, missing.request):
                return None
            keys.append(missing.key)
    return keys


def is_pending(keys: Iterable[str]) -> bool:
    """Whether any of these kernels is still to come from a worker."""
    pool = _pools[-1]
    with pool.lock:
        if time.monotonic() > pool.next_poll:  # Every call of a stand-in asks.
            pool.pending()
        return any(key in pool.running or key in pool.waiting for key in keys)


def finish_compiling(progress: bool = False) -> None:
    """Wait for the kernels that are being compiled in the background.

    Afterwards each call that has been made runs its own best kernel, so call this between warming
    a program up and timing it. A worker that failed is reported as a ``RuntimeWarning``.

    Args:
        progress: Count the kernels on standard error meanwhile.
    """
    total = left = len(_pools[-1].pending())
    while left:
        time.sleep(_POLL_SECONDS)
        before, left = left, len(_pools[-1].pending())
        if progress and left != before:  # Plain text, which a notebook shows as a terminal does.
            line = f"\rCompiled {total - left} of {total} kernels"
            print(line, end="" if left else "\n", file=sys.stderr, flush=True)


def _work() -> None:
    """What a worker does."""
    fetch_or_build(pickle.load(sys.stdin.buffer))
