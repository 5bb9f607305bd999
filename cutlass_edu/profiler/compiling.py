"""Filling the disk cache from several processes, because one compiles a kernel at a time.

The workers are plain subprocesses that run this module. Unlike ``multiprocessing``'s, they neither
inherit a CUDA context nor run the user's script again. They share one list of tasks, and each takes
the next that no other has claimed.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cutlass_edu.runtime.arguments import signature_of
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling.fingerprint import fingerprint
from cutlass_edu.timing.case import Case

Job = tuple[Case, dict[str, Any]]
"""A case, and further keywords for `gemm`, among which is a `Backend`."""

_TASKS = "tasks"
_MOST_WORKERS = 16
_WORTH_STARTING = 4  # Kernels. A worker takes nearly as long to start as one does to compile.


def offline(backend: Backend) -> Backend:
    """A GPU's limits without the GPU, so that planning for it compiles and loads nothing."""
    return replace(backend, device=None)


@contextlib.contextmanager
def compiling(
    jobs: Iterable[Job], workers: int | None = None, calls: Sequence[Callable[[], object]] = ()
) -> Iterator[None]:
    """Compile the jobs' kernels beside the ``with`` block, and wait for them at its end.

    A kernel that fails here is left for its first call to report.

    Args:
        jobs: Products, which are planned and not run.
        workers: How many processes; by default one for each core.
        calls: Functions that can be pickled, and compile kernels by running them. They go first,
            since one may take as long as several jobs.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    tasks = [*calls, *(partial(_compile, *x) for x in _distinct(jobs))] if workers != 0 else []
    if workers is None:
        workers = min(cores or 1, _MOST_WORKERS) if len(tasks) >= _WORTH_STARTING else 0
    count = min(workers, len(tasks)) if workers > 1 else 0
    with tempfile.TemporaryDirectory() as folder:
        if count:
            Path(folder, _TASKS).write_bytes(pickle.dumps(tasks))
        processes = [_start(folder) for _ in range(count)]
        try:
            yield
            for process in processes:
                process.wait()
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _distinct(jobs: Iterable[Job]) -> list[Job]:
    """One job for each set of kernels: most shapes share theirs."""
    found: dict[str, Job] = {}
    for case, choices in jobs:
        choices = choices | {"backend": offline(choices["backend"])}
        with contextlib.suppress(ValueError):
            launches = case.plan(**choices).launches
            kernels = [(launch.kernel, signature_of(launch.args)) for launch in launches]
            found.setdefault(fingerprint((kernels, choices["backend"].sm)), (case, choices))
    return list(found.values())


def _compile(case: Case, choices: dict[str, Any]) -> None:
    case.plan(**choices).compile()


def _start(folder: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__, folder]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL, env=environment)


def _work(folder: Path) -> None:
    for number, task in enumerate(pickle.loads((folder / _TASKS).read_bytes())):
        with contextlib.suppress(Exception):
            (folder / str(number)).mkdir()  # This is the claim: it fails for all but one worker.
            task()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
