"""Compare `ce.sim.estimate` with an H100, on the cases in ``estimate_cases/``.

python benchmarks/estimate.py time     # on an H100: check and time each case, and record that
python benchmarks/estimate.py report   # anywhere: estimate each, and give the errors
python benchmarks/estimate.py check    # anywhere: check each kernel on the simulator
"""

import argparse
import json
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from estimate_cases import development, held_out
from numba import cuda

from cutlass_edu import recorded, timing
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.timing.estimates import estimate_launch, launches_of

CASES = {"held_out": list(held_out.cases()), "development": list(development.cases())}
TIMES = Path(__file__).with_name("estimate_cases")
MOST_COPIES = 16
COMPILERS = 4  # processes


def compile_case(which: str, number: int) -> None:
    """Put a case's kernel in the cache on disk."""
    case = CASES[which][number]
    start, args, _ = case.make(case.small)
    for launch in launches_of(start, *args):
        launch.compile(resolve_backend("sim"))


def require_right(name: str, found: np.ndarray, expected: Any) -> None:
    """Stop at a wrong result, whose time would mean nothing."""
    rtol = 1e-3 if found.dtype.kind == "f" else 0
    atol = 1e-3 if found.dtype == np.float16 else 0  # The GEMMs' sums of both signs come near 0.
    np.testing.assert_allclose(found, expected, rtol, atol, err_msg=name)


def check(which: str) -> None:
    """Run each kernel on the simulator."""
    for name, make, _, small in CASES[which]:
        start, args, expected = make(small)
        start(*args, backend="sim")
        require_right(name, args[0], expected())
        print(f"{name}: right", flush=True)


def time(which: str) -> None:
    """Check and time each case on the GPU, with enough copies of its arrays to overflow L2."""
    gpu, seconds = resolve_backend("gpu"), {}
    with ProcessPoolExecutor(COMPILERS, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(compile_case, which), range(len(CASES[which]))))
    for name, make, size, _ in CASES[which]:
        start, args, expected = make(size)
        nbytes = sum(getattr(each, "nbytes", 0) for each in args)
        copies = [
            [cuda.to_device(each) if isinstance(each, np.ndarray) else each for each in args]
            for _ in range(min(math.ceil(2 * gpu.l2_bytes / nbytes), MOST_COPIES))
        ]
        start(*copies[0], backend=gpu)
        require_right(name, copies[0][0].copy_to_host(), expected())
        seconds[name] = timing.race({name: partial(start, backend=gpu)}, copies)[name].seconds
        print(f"{name:42} {1e6 * seconds[name]:9.1f} µs", flush=True)
    recorded.Recording(timing.machine(), None, seconds).save(TIMES / f"{which}.json")


def recording_of(which: str) -> recorded.Recording:
    """The times that `time` has recorded."""
    if not (path := TIMES / f"{which}.json").exists():
        return recorded.Recording({}, None, {})
    stored = json.loads(path.read_text(encoding="utf-8"))
    return recorded.Recording(**recorded.checked(stored, path))


def report(which: str, compile: bool = True) -> dict[str, float]:
    """Estimate each case's seconds, and compare them with the recorded ones if there are any."""
    recording, estimates, errors = recording_of(which), {}, {}
    for name, make, size, _ in CASES[which]:
        start, args, _ = make(size)
        (launch,) = launches_of(start, *args)
        found = estimate_launch(launch, compile)
        estimates[name] = found.seconds
        line = f"{name:42} estimate {1e6 * found.seconds:7.1f} µs, by {found.limit:22}"
        if seconds := recording.values.get(name):
            errors[name] = found.seconds / seconds - 1
            line += f" measured {1e6 * seconds:7.1f} µs {errors[name]:+5.0%}"
        print(line, flush=True)
    print(recording.origin)
    if errors:
        worst = max(errors, key=lambda name: abs(errors[name]))
        median = statistics.median(map(abs, errors.values()))
        print(f"{len(errors)} cases: median {median:.0%}, worst {errors[worst]:+.0%} ({worst})")
    return estimates


def main() -> None:
    """Do what the command line asks."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["time", "report", "check"])
    parser.add_argument("cases", nargs="?", choices=CASES, default="held_out")
    parser.add_argument("--no-compiler", action="store_true", help="estimate as if there were none")
    options = parser.parse_args()
    if options.command == "report":
        report(options.cases, compile=not options.no_compiler)
    elif options.command == "time":
        time(options.cases)
    else:
        check(options.cases)


if __name__ == "__main__":
    main()
