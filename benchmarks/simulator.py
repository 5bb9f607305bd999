"""Time the simulator, with every check on, against Numba's own (``NUMBA_ENABLE_CUDASIM``).

Both run one tiled product. Each measurement has a process of its own, and is the CPU time of the
launch alone. The last three rows show how time and memory grow with the work.
"""

import argparse
import json
import math
import os
import platform
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
from numba import cuda, float32

TILE = 16
SMALL = (64, 64, 64)
LARGER = [(640, 64, 64), (64, 64, 640), (128, 128, 160)]


@cuda.jit
def tiled(a: np.ndarray, b: np.ndarray, d: np.ndarray) -> None:
    """Multiply through tiles in shared memory."""
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x] = a[row, start + x]
        b_tile[y, x] = b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    d[row, column] = total


def peak_mib() -> float:
    """The most memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure_here(m: int, n: int, k: int) -> tuple[float, float]:
    """Verify one launch, and give its CPU seconds and the MiB by which it raised the peak."""
    if not os.environ.get("NUMBA_ENABLE_CUDASIM"):
        from cutlass_edu import sim

        sim.enable()
        sim.limits.quiet_seconds = math.inf
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    d = np.zeros((m, n), np.float32)
    memory, started = peak_mib(), time.process_time()
    tiled[(n // TILE, m // TILE), (TILE, TILE)](a, b, d)
    measured = time.process_time() - started, peak_mib() - memory
    np.testing.assert_array_equal(d, a @ b)
    return measured


def measure(shape: tuple[int, ...], repeats: int, **environment: str) -> list[float]:
    """The medians of `measure_here` over new processes."""
    command = [sys.executable, __file__, "--only", *map(str, shape)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment}
    runs = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
    parser.add_argument("--only", type=int, nargs=3, help="measure one M N K in this process")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure_here(*options.only)))
        return
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    seconds, memory = measure(SMALL, options.repeats)
    print(f"ce.sim   {SMALL}: {seconds:.2f} s, {memory:.0f} MiB")
    theirs, _ = measure(SMALL, options.repeats, NUMBA_ENABLE_CUDASIM="1")
    print(f"CUDASIM  {SMALL}: {theirs:.2f} s, {theirs / seconds:.1f} times as long")
    for shape in LARGER:
        more_seconds, more_memory = measure(shape, options.repeats)
        work, times = np.prod(shape) / np.prod(SMALL), more_seconds / seconds
        print(
            f"ce.sim   {shape}: {work:.0f} times the work, {times:.1f} times the time, "
            f"{more_memory / memory:.1f} times the memory"
        )


if __name__ == "__main__":
    main()
