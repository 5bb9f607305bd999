"""Time Hopper's likeliest tiles and cuBLAS on random shapes, for the cost model to be fitted to.

It needs an H100 and PyTorch: ``python benchmarks/sweep_tiles.py``. Every kernel is checked before
it is timed. Commit the record that it saves, and give that to ``scripts/fit_cost_model.py``.
With ``--dry-run`` it needs no GPU: it plans every kernel, and checks one on the simulator.
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutlass_edu import timing
from cutlass_edu.device.choose import MOST_WORKSPACE, workload
from cutlass_edu.device.cost import CostModel, estimate_each
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.candidates import candidates
from cutlass_edu.kernel.fitted_tiles import FITTED_TILES, tile_name
from cutlass_edu.profiler.benchmark import random_shapes
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape
from cutlass_edu.profiler.compiling import Job, compiling, offline
from cutlass_edu.recorded import Recording
from cutlass_edu.runtime import Backend, resolve_backend
from cutlass_edu.timing.arrays import Arrays, arrays_for
from cutlass_edu.timing.peers import cublas_peer
from cutlass_edu.timing.stopwatch import speedup
from cutlass_edu.timing.verification import Trial

RECORDS = Path(__file__).parent / "sweeps"
BENCHMARKS_SEEDS = (random_shapes.DEFAULT_SEED, 1225)  # The model is judged on these, not fitted.
USUAL, FITTED, WILD = 2, 6, 2  # How many of each kind of candidate a shape times.
SECONDS_EACH, ROUNDS = 0.004, 4
# Only for the shortlist: a multiprocessor cannot take in lines at no cost, whoever fetched them.
GUESS = CostModel(per_received_line=1, wide_cluster_reach=120 / 132)

Shortlists = Mapping[str, tuple[RandomShape, list[GemmConfig]]]


def kernel_of(shape: RandomShape, config: GemmConfig, backend: Backend) -> Hashable:
    """What tells two compiled kernels apart. Of a shape, they know little."""
    short_a = config.tile[0] == 64 and next((rows for rows in (8, 16, 32) if shape.m <= rows), 0)
    outgrows_l2 = 2 * shape.m * shape.n > backend.l2_bytes
    return tile_name(config), config.schedule, shape.product, short_a, outgrows_l2


def shortlist(
    shape: RandomShape, backend: Backend, kernels: Container[Hashable] | None = None
) -> list[GemmConfig]:
    """What to time on a shape: first the unfitted model's choice, and then others of `kernels`.

    A few are drawn at random, so that the fit also sees some that the model ranks low.
    """
    problems = shape.case.plan(backend=offline(backend)).problems
    work = workload(problems)

    def ranked(fitted: list[str], model: CostModel) -> list[GemmConfig]:
        options = candidates(problems, backend, fitted=fitted)
        found = estimate_each(options, work, backend, model)
        order = found.cycles.argsort(kind="stable")
        return [options[row] for row in order if found.workspace[row] <= MOST_WORKSPACE]

    def allowed(configs: Iterable[GemmConfig]) -> list[GemmConfig]:
        return [x for x in configs if kernels is None or kernel_of(shape, x, backend) in kernels]

    chosen, *usual = ranked([], CostModel())
    fitted = allowed(x for x in ranked(list(FITTED_TILES), GUESS) if tile_name(x) in FITTED_TILES)
    rest = fitted[FITTED : 5 * FITTED]
    wild = random.Random(str(shape)).sample(rest, min(WILD, len(rest)))
    others = *allowed(usual)[:USUAL], *allowed([replace(chosen, clipped=True)]), *fitted[:FITTED]
    return list(dict.fromkeys([chosen, *others, *wild]))


def shortlists_for(shapes: Mapping[str, RandomShape], backend: Backend, most: int) -> Shortlists:
    """Each shape's shortlist, from the `most` kernels that the most shapes would like to try."""
    wanted = Counter(
        kernel_of(shape, config, backend)
        for shape in shapes.values()
        for config in shortlist(shape, backend)
    )
    kernels = dict(wanted.most_common(most))
    return {name: (shape, shortlist(shape, backend, kernels)) for name, shape in shapes.items()}


def distinct_kernels(shortlists: Shortlists, backend: Backend) -> list[Job]:
    """A job for `compiling` for each kernel."""
    jobs = {
        kernel_of(shape, config, backend): (shape.case, {"config": config, "backend": backend})
        for shape, configs in shortlists.values()
        for config in configs
    }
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
    entry = {"shape": shape._asdict(), "chosen": str(configs[0]), "cublas": peer.seconds}
    return entry | {"seconds": seconds, "faults": faults}


def wide_cluster_reach(backend: Backend) -> float:
    """The share of this GPU's multiprocessors that clusters of 8 can fill."""
    config = GemmConfig("hopper", (64, 64, 64), cluster=(4, 2), schedule="persistent")
    plan = RandomShape("", 8192, 8192, 64, "A @ B.T").case.plan(config=config, backend=backend)
    return plan.launches[0].grid / backend.sm_count


def sweep(shortlists: Shortlists, backend: Backend, seed: int, seconds: float, path: Path) -> bool:
    """Time shapes until the time is up, saving after each. Say whether every kernel was right."""
    entries: dict[str, Any] = {}
    values = {"seed": seed, "sm_count": backend.sm_count, "shapes": entries}
    values["wide_cluster_reach"] = wide_cluster_reach(backend)
    record, arrays = Recording(timing.machine(), None, values), arrays_for(backend, seed)
    deadline, chosen, best = time.monotonic() + seconds, [], []
    for name, (shape, configs) in shortlists.items():
        entry = entries[name] = measure(shape, configs, backend, arrays)
        record.save(path)
        for kernel, fault in entry["faults"].items():
            print(f"WRONG on {shape}: {kernel}: {fault}")
        if entry["chosen"] in (times := entry["seconds"]):
            winner = min(times, key=times.get)
            chosen.append(entry["cublas"] / times[entry["chosen"]])
            best.append(entry["cublas"] / times[winner])
            print(f"{shape.case!s:>22} {shape.product:8} {chosen[-1]:.2f} {best[-1]:.2f} {winner}")
        if time.monotonic() > deadline:
            break
    for label, ratios in ("chosen", chosen), ("best timed", best):
        mean = statistics.geometric_mean(ratios)
        print(f"{label}: {mean:.3f} of cuBLAS on {len(ratios)} shapes, at worst {min(ratios):.3f}")
    return not any(entry["faults"] for entry in entries.values())


def dry_run(shortlists: Shortlists, backend: Backend) -> bool:
    """Plan every kernel, and check a small transposed one on the simulator."""
    jobs = distinct_kernels(shortlists, backend)
    for case, choices in jobs:
        case.plan(**choices)
    count = sum(len(configs) for _, configs in shortlists.values())
    print(f"{len(jobs)} kernels planned, for {count} timings of {len(shortlists)} shapes")
    shape = RandomShape("ragged", 19, 40, 72, "A @ B")
    config = next(config for config in FITTED_TILES.values() if config.transposed)
    gemm = shape.case.gemm(config=config, backend=backend)
    return not faults_of(shape, {str(config): gemm}, arrays_for(backend, 0))


def main() -> None:
    """Compile the shortlisted kernels in parallel, and then time them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=7001, help="each seed has 150 shapes")
    parser.add_argument("--shapes", type=int, default=75, help="how many of those to take")
    parser.add_argument("--kernels", type=int, default=120, help="to compile, beside the chosen")
    parser.add_argument("--seconds", type=float, default=25, help="for timing, after compiling")
    parser.add_argument("--record", type=Path, help="by default, benchmarks/sweeps/SEED.json")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    path = options.record or RECORDS / f"{options.seed}.json"
    if options.seed in BENCHMARKS_SEEDS:
        parser.error(
            f"seed {options.seed} is the benchmark's, so the model must not be fitted to it"
        )
    if options.shapes < 1:
        parser.error(f"--shapes must be at least 1, not {options.shapes}")
    if not options.dry_run and path.exists():
        parser.error(f"{path} exists; choose another --seed or --record")
    if not options.dry_run and timing.cublas_library() != "torch":
        parser.error("timing needs a GPU and PyTorch; --dry-run does not")

    backend = resolve_backend("sim" if options.dry_run else "gpu")
    shapes = dict(itertools.islice(random_shapes.draw(options.seed).items(), options.shapes))
    shortlists = shortlists_for(shapes, backend, options.kernels)
    if options.dry_run:
        sys.exit(not dry_run(shortlists, backend))
    with compiling(distinct_kernels(shortlists, backend)):
        print("Compiling...", flush=True)
    sys.exit(not sweep(shortlists, backend, options.seed, options.seconds, path))


if __name__ == "__main__":
    main()
