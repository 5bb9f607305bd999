"""Time Hopper's likeliest tiles and cuBLAS on random shapes, for the cost model to be fitted to.

It needs an H100 and PyTorch: ``python benchmarks/sweep_tiles.py --seed 7100``. Every kernel is
checked before it is timed. Commit the record that it saves, and give that to
``scripts/fit_cost_model.py``.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from cutlass_edu import timing
from cutlass_edu.device.choose import workload
from cutlass_edu.kernel import GemmConfig, fitted_tiles
from cutlass_edu.kernel.fitted_cost import fastest_first
from cutlass_edu.kernel.workload import KernelTable
from cutlass_edu.profiler.benchmark import random_shapes
from cutlass_edu.profiler.benchmark.random_shapes import ALL_KINDS, KINDS, RandomShape
from cutlass_edu.profiler.benchmark.rows import ROWS
from cutlass_edu.profiler.compiling import Job, compiling, offline
from cutlass_edu.profiler.selection import config_named, why_not
from cutlass_edu.recorded import Recording
from cutlass_edu.runtime import Backend, resolve_backend
from cutlass_edu.timing.arrays import Arrays, arrays_for
from cutlass_edu.timing.peers import cublas_peer
from cutlass_edu.timing.stopwatch import speedup
from cutlass_edu.timing.verification import Trial

RECORDS = Path(__file__).parent / "sweeps"
BENCHMARKS_SEEDS = random_shapes.DEFAULT_SEED, 1225, *range(1231, 1235)  # These judge the model.
LIKELY, WILD = 14, 8  # How many kernels a shape times: the likeliest, and others drawn at random.
SECONDS_EACH, ROUNDS = 0.002, 4
SUITE = "suite"  # The kind of the benchmark's fixed shapes.

Shortlists = Mapping[str, tuple[RandomShape, list[GemmConfig]]]


def kernel_named(name: str) -> GemmConfig:
    """A kernel from the command line. The model knows only some kinds."""
    config = config_named(name)
    schedules = "persistent", "split_k_parallel"
    if not config or not config.clipped or config.schedule not in schedules or config.split_k > 1:
        raise argparse.ArgumentTypeError(
            f"{name!r} is not a clipped kernel that is {' or '.join(schedules)}, with no count of "
            "slices, such as hopper_88x128x64_2x1cluster_persistent_transposed_clipped"
        )
    return config


def suite_shapes() -> dict[str, RandomShape]:
    """The benchmark's fixed bf16 shapes that need no repacking."""
    products = dict.fromkeys(("large", "medium", "skinny", "batched"), "A @ B.T")
    products["large-nn"] = "A @ B"
    return {
        f"{row.name} {name}": RandomShape(SUITE, x.m, x.n, x.k, products[row.name], x.batch)
        for row in ROWS
        if row.name in products
        for name, x in row.cases.items()
    }


def shortlist(
    shape: RandomShape, backend: Backend, others: Sequence[GemmConfig] = ()
) -> list[GemmConfig]:
    """What to time on a shape, of the kernels that `gemm` has and some `others`.

    Some are drawn at random, so that the fit also sees kernels that the model ranks lower.
    """
    work = workload(shape.case.plan(backend=offline(backend)).problems)
    usable = [x for x in others if _can_run(shape.product, x, backend)]
    paces = dict.fromkeys(usable, 1.0) | fitted_tiles.paces(shape.product)
    table = KernelTable(list(paces), work.element, False, backend.sm_count, list(paces.values()))
    ranked = fastest_first(table, work)
    rest = ranked[LIKELY : LIKELY + 3 * WILD]
    return ranked[:LIKELY] + random.Random(str(shape)).sample(rest, min(WILD, len(rest)))


@cache
def _can_run(product: str, config: GemmConfig, backend: Backend) -> bool:
    return why_not(RandomShape("", 1024, 1024, 1024, product).case, config, backend) is None


def jobs_for(shortlists: Shortlists, backend: Backend) -> list[Job]:
    """A job for `compiling` for each kernel. Of a shape, a kernel knows only whether D fits L2."""
    jobs = {}
    for shape, configs in shortlists.values():
        outgrows_l2 = 2 * shape.batch * shape.m * shape.n > backend.l2_bytes
        for config in configs:
            kernel = shape.product, replace(config, split_k=1), outgrows_l2
            jobs[kernel] = shape.case, {"config": config, "backend": backend}
    return list(jobs.values())


def faults_of(shape: RandomShape, contenders: Mapping[str, Any], arrays: Arrays) -> dict[str, str]:
    """Check every element of each kernel's result against float64."""
    trial = Trial(shape.case, arrays)
    return {name: fault for name, x in contenders.items() if (fault := trial.check(x).fault)}


def measure(
    shape: RandomShape, configs: list[GemmConfig], backend: Backend, arrays: Arrays
) -> dict[str, Any]:
    """One shape's entry in the record. A kernel that is wrong gets a fault and no time."""
    ours = {str(config): shape.case.gemm(config=config, backend=backend) for config in configs}
    faults = faults_of(shape, ours, arrays)
    right = {name: contender for name, contender in ours.items() if name not in faults}
    times = timing.race(
        right | {"cuBLAS": cublas_peer(shape.case)}, arrays.rotation(shape.case, backend),
        seconds=SECONDS_EACH, rounds=ROUNDS, graphs=True,
    )  # fmt: skip
    peer = times.pop("cuBLAS")
    # Each turn is held against cuBLAS's in the same round, which cancels a drifting clock.
    seconds = {name: float(f"{peer.seconds / speedup(x, peer):.4g}") for name, x in times.items()}
    entry = {"shape": shape._asdict(), "cublas": peer.seconds}
    return entry | {"seconds": seconds, "faults": faults}


def sweep(shortlists: Shortlists, backend: Backend, seed: int, seconds: float, path: Path) -> bool:
    """Time shapes until the time is up, saving after each. Say whether every kernel was right."""
    entries: dict[str, Any] = {}
    values = {"seed": seed, "sm_count": backend.sm_count, "shapes": entries}
    record, arrays = Recording(timing.machine(), None, values), arrays_for(backend, seed)
    deadline, chosen, best = time.monotonic() + seconds, [], []
    for name, (shape, configs) in shortlists.items():
        entry = entries[name] = measure(shape, configs, backend, arrays)
        record.save(path)
        for kernel, fault in entry["faults"].items():
            print(f"WRONG on {shape}: {kernel}: {fault}")
        if (first := str(configs[0])) in (times := entry["seconds"]):
            winner = min(times, key=times.get)
            chosen.append(entry["cublas"] / times[first])
            best.append(entry["cublas"] / times[winner])
            print(f"{shape.case!s:>22} {shape.product:8} {chosen[-1]:.2f} {best[-1]:.2f} {winner}")
        if time.monotonic() > deadline:
            break
    for label, ratios in ("ranked first", chosen), ("best timed", best):
        mean = statistics.geometric_mean(ratios)
        print(f"{label}: {mean:.3f} of cuBLAS on {len(ratios)} shapes, at worst {min(ratios):.3f}")
    return not any(entry["faults"] for entry in entries.values())


def main() -> None:
    """Compile the shortlisted kernels in parallel, and then time them."""
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seed", type=int, help="each seed has 150 shapes")
    which.add_argument("--suite", action="store_true", help="the benchmark's fixed shapes instead")
    parser.add_argument("--kinds", nargs="+", choices=ALL_KINDS, default=KINDS)
    parser.add_argument("--shapes", type=int, default=150, help="how many of those to take")
    parser.add_argument("--also", type=kernel_named, nargs="+", default=[], help="kernels to try")
    parser.add_argument("--seconds", type=float, default=60, help="for timing, after compiling")
    parser.add_argument("--record", type=Path, help="by default, benchmarks/sweeps/SEED.json")
    options = parser.parse_args()
    path = options.record or RECORDS / f"{'suite' if options.suite else options.seed}.json"
    if options.seed in BENCHMARKS_SEEDS:
        parser.error(
            f"seed {options.seed} is the benchmark's, so the model must not be fitted to it"
        )
    if options.shapes < 1:
        parser.error(f"--shapes must be at least 1, not {options.shapes}")
    if path.exists():
        parser.error(f"{path} exists; choose another --seed or --record")
    if timing.cublas_library() != "torch":
        parser.error("timing needs a GPU and PyTorch")

    backend = resolve_backend("gpu")
    drawn = suite_shapes() if options.suite else random_shapes.draw(options.seed, options.kinds)
    shapes = dict(itertools.islice(drawn.items(), options.shapes))
    shortlists = {
        name: (shape, shortlist(shape, backend, options.also)) for name, shape in shapes.items()
    }
    with compiling(jobs_for(shortlists, backend)):
        print("Compiling...", flush=True)
    sys.exit(not sweep(shortlists, backend, options.seed or 0, options.seconds, path))


if __name__ == "__main__":
    main()
