"""Fit ``kernel/fitted_cost.py`` to the records of ``benchmarks/sweep_tiles.py``.

``python scripts/fit_cost_model.py benchmarks/sweeps/*.json --judge benchmarks/sweeps/held_out/*``
needs SciPy and no GPU. With ``--save``, `gemm` chooses by the result from then on.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares, minimize

from cutlass_edu import recorded
from cutlass_edu.device.choose import workload
from cutlass_edu.dtypes import BF16
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.fitted_cost import FittedModel
from cutlass_edu.kernel.workload import KernelTable, Workload
from cutlass_edu.profiler.benchmark.random_shapes import ALL_KINDS, RandomShape, draw
from cutlass_edu.profiler.selection import config_named

# The sweep has no activation, so it says nothing of one's cost.
CONSTANTS = tuple(x.name for x in fields(FittedModel) if x.name != "heavy_element")
NOISE = 0.04  # An error in the logarithm of a time beyond which it counts as an outlier.
PRIOR = 0.03  # Holds a constant where it was, if the times say nothing of it.
PACE_PRIOR = 8  # Holds a pace at 1, as this many timings with no error would.
TAIL = 30  # A loss of 1 / TAIL counts double, since the worst shapes matter more than the mean.
SUITE_WEIGHT = 5  # The fixed suite's shapes stand for many: most programs have whole tiles.
DOUBT = 0.015  # A kernel whose estimate is so much higher is still chosen 1 / e as often.
CONSTANT_HOLD, PACE_HOLD = 1, 100  # What a squared change in the logarithm of each costs.
FEWEST_TIMINGS = 3  # Of a kernel that is kept.
UNTIMED_SEEDS = range(7080, 7100)  # Kernels are kept by their estimates on these shapes.

ANY_KERNEL = GemmConfig("hopper", (64, 64, 64))

Entry = Mapping[str, Any]
Kernel = tuple[str, GemmConfig]
"""What is compiled once: a product, and a configuration with any number of slices."""

Paces = Mapping[Kernel, float]


class Timings:
    """The timings of shapes of one kind, end to end, so that the model estimates all at once.

    Args:
        kind: Their workload, less its shapes.
        entries: Each shape's entry in a record.
        sm_count: The GPU's multiprocessors.
    """

    def __init__(self, kind: Workload, entries: Sequence[Entry], sm_count: int) -> None:
        counts = [len(entry["seconds"]) for entry in entries]
        shapes = [RandomShape(**entry["shape"]) for entry in entries]
        configs = [parsed(name) for entry in entries for name in entry["seconds"]]
        sizes = np.repeat([(x.batch, x.m, x.n, x.k) for x in shapes], counts, axis=0)
        self.work = kind._replace(shapes=[tuple(sizes.T)])
        self.table = KernelTable(configs, kind.element, kind.promotes, sm_count)
        self.kernels = [(shapes[0].product, unsliced(config)) for config in configs]
        self.shape = np.repeat(range(len(entries)), counts)  # Which one each timing is of.
        self.seconds = np.array([x for entry in entries for x in entry["seconds"].values()])
        self.cublas = np.array([entry["cublas"] for entry in entries])
        self.best = np.array([min(entry["seconds"].values()) for entry in entries])
        self.importance = np.array([1 if x.kind in ALL_KINDS else SUITE_WEIGHT for x in shapes])
        # A slow kernel only has to lose, so its error counts for less.
        self.weights = (self.importance * self.best)[self.shape] / self.seconds

    def cycles(self, model: FittedModel) -> np.ndarray:
        """The model's estimate for each timing."""
        return model.estimate(self.table, self.table.split_k, self.work).cycles

    def errors(self, model: FittedModel) -> np.ndarray:
        """The logarithm of each time over its estimate, less the mean of those for its shape.

        The model only has to rank one shape's kernels. This also takes the GPU's clock out of it.
        """
        errors = np.log(self.seconds / self.cycles(model))
        totals = np.bincount(self.shape, errors * self.weights)
        return errors - (totals / np.bincount(self.shape, self.weights))[self.shape]

    def chosen_seconds(self, model: FittedModel, paces: Paces) -> np.ndarray:
        """For each shape, the time of the kernel of `paces` that the model ranks first."""
        cycles = self.cycles(model) * [paces.get(kernel, np.inf) for kernel in self.kernels]
        order = np.lexsort((-self.seconds, cycles, self.shape))  # With none of them, the slowest.
        return self.seconds[order[np.searchsorted(self.shape, range(len(self.best)))]]


parsed = cache(config_named)


@cache
def unsliced(config: GemmConfig) -> GemmConfig:
    """A kernel's configuration, less the count of slices, which is only an argument."""
    return replace(config, split_k=1)


def workload_of(shape: RandomShape) -> Workload:
    """What the model is told of a shape."""
    return workload(shape.case.plan(config=ANY_KERNEL, backend="sim").problems)


def read(paths: Sequence[Path]) -> tuple[list[Timings], recorded.Recording]:
    """The timings of some records; and the first record, which names the machine."""
    texts = {path: path.read_text(encoding="utf-8") for path in paths}
    records = [recorded.Recording(**recorded.checked(json.loads(x), p)) for p, x in texts.items()]
    if len(gpus := {record.machine["gpu"] for record in records}) > 1:
        raise ValueError(f"a model is fitted to one GPU, and these records are of {sorted(gpus)}")
    kinds = defaultdict(list)
    for entry in (x for record in records for x in record.values["shapes"].values()):
        if entry["seconds"]:
            shape = RandomShape(**entry["shape"])
            kinds[shape.product, workload_of(shape)._replace(shapes=())].append(entry)
    sm_count = records[0].values["sm_count"]
    return [Timings(kind, entries, sm_count) for (_, kind), entries in kinds.items()], records[0]


def scaled(model: FittedModel, names: Sequence[str], logarithms: np.ndarray) -> FittedModel:
    """A model whose named constants are multiplied by factors, given as their logarithms."""
    factors = dict(zip(names, np.exp(logarithms).tolist(), strict=True))
    return replace(model, **{name: getattr(model, name) * factors[name] for name in names})


def fit(timings: Sequence[Timings], names: Sequence[str] = CONSTANTS) -> FittedModel:
    """Fit the named constants by least squares, as factors on their defaults."""
    model_at = partial(scaled, FittedModel(), names)

    def errors(logarithms: np.ndarray) -> np.ndarray:
        model = model_at(logarithms)
        return np.concatenate([*(x.errors(model) * x.weights for x in timings), PRIOR * logarithms])

    reach = np.log([2 if "sharpness" in name else 10 for name in names])
    options = {"bounds": (-reach, reach), "loss": "soft_l1", "f_scale": NOISE, "ftol": 1e-4}
    return model_at(least_squares(errors, np.zeros(len(names)), **options).x)


def fit_paces(timings: Sequence[Timings], model: FittedModel) -> Paces:
    """Each kernel's mean error, as a factor: what the model does not know of it."""
    errors, weights = defaultdict(float), defaultdict(float)
    for each in timings:
        for kernel, error, weight in zip(
            each.kernels, each.errors(model), each.weights, strict=True
        ):
            errors[kernel] += error * weight
            weights[kernel] += weight
    return {
        kernel: float(np.exp(error / (weights[kernel] + PACE_PRIOR)))
        for kernel, error in errors.items()
        if weights[kernel] >= FEWEST_TIMINGS
    }


def untimed_shapes() -> list[RandomShape]:
    """Shapes of every kind, on which kernels are only estimated."""
    return [x for seed in UNTIMED_SEEDS for x in draw(seed, ALL_KINDS).values()]


def keep_kernels(
    shapes: Sequence[RandomShape], sm_count: int, model: FittedModel, paces: Paces, most: int
) -> Paces:
    """Drop kernels one at a time, each time the one that is missed least, until `most` are left.

    This goes by estimates, on more shapes than a sweep can time. By the times alone it would drop
    a kernel that is the best for one shape in a hundred.
    """
    kernels = list(paces)
    cycles = paced_estimates(shapes, sm_count, model, paces)
    # Some epilogues cannot use a transposed tile, so each shape counts once more without those.
    untransposed = np.where([config.transposed for _, config in kernels], np.inf, cycles)
    cycles = np.concatenate([cycles, untransposed])
    loss = loss_of(np.log(cycles / cycles.min(axis=1, keepdims=True)))
    while len(kernels) > most:
        first, second = np.partition(loss, 1, axis=1)[:, :2].T
        least = np.bincount(loss.argmin(axis=1), second - first, len(kernels)).argmin()
        loss = np.delete(loss, least, axis=1)
        del kernels[least]
    return {kernel: paces[kernel] for kernel in kernels}


def fit_choices(
    timings: Sequence[Timings], model: FittedModel, paces: Paces
) -> tuple[FittedModel, Paces]:
    """Move the constants and the paces a little, so that the model's choices lose less time.

    Least squares spends its effort on all the timings, but only a shape's best few decide a choice.
    A choice has no slope, so here each kernel is chosen with a chance that falls with its estimate.
    """
    numbers = {kernel: number for number, kernel in enumerate(paces)}
    kernel = np.array([numbers.get(x, -1) for each in timings for x in each.kernels])
    firsts = np.cumsum([0, *(len(each.best) for each in timings)])
    shape = np.concatenate([x.shape + first for x, first in zip(timings, firsts, strict=False)])
    lost = np.concatenate([np.log(x.seconds / x.best[x.shape]) for x in timings])
    importance = np.concatenate([x.importance[x.shape] for x in timings]) ** 2  # As in the squares.
    is_kept = kernel >= 0
    kernel, shape, loss = (x[is_kept] for x in (kernel, shape, importance * loss_of(lost)))

    def estimates(changes: np.ndarray) -> np.ndarray:
        changed = scaled(model, CONSTANTS, changes)
        return np.log(np.concatenate([x.cycles(changed) for x in timings]))[is_kept]

    # The changes are small, so an estimate's logarithm is taken as linear in each of them.
    count, log_paces = len(CONSTANTS), np.log(list(paces.values()))
    before = estimates(np.zeros(count))
    slopes = np.array([(estimates(1e-4 * x) - before) / 1e-4 for x in np.eye(count)]).T
    holds = np.repeat([CONSTANT_HOLD, PACE_HOLD], [count, len(paces)])

    def loss_and_gradient(changes: np.ndarray) -> tuple[float, np.ndarray]:
        after = before + slopes @ changes[:count] + (log_paces + changes[count:])[kernel]
        least = np.full(firsts[-1], np.inf)
        np.minimum.at(least, shape, after)
        odds = np.exp((least[shape] - after) / DOUBT)
        chances = odds / np.bincount(shape, odds)[shape]
        expected = np.bincount(shape, chances * loss)
        by_estimate = chances * (expected[shape] - loss) / DOUBT
        gradient = np.append(by_estimate @ slopes, np.bincount(kernel, by_estimate, len(paces)))
        return expected.sum() + holds @ changes**2, gradient + 2 * holds * changes

    changes = minimize(loss_and_gradient, np.zeros(len(holds)), jac=True, method="L-BFGS-B").x
    new_paces = np.exp(log_paces + changes[count:]).tolist()
    return scaled(model, CONSTANTS, changes[:count]), dict(zip(paces, new_paces, strict=True))


def loss_of(lost: np.ndarray) -> np.ndarray:
    """What it costs to be slower than the best kernel, given as the logarithm of the ratio."""
    return lost * (1 + TAIL * lost)


def paced_estimates(
    shapes: Sequence[RandomShape], sm_count: int, model: FittedModel, paces: Paces
) -> np.ndarray:
    """Each kernel's cycles on each shape: infinite where `gemm` would not offer it."""
    products, configs = map(np.array, zip(*paces, strict=True))
    table, rows = KernelTable(configs, BF16, False, sm_count, list(paces.values())), []
    for shape in shapes:
        work = workload_of(shape)
        slices = table.useful_slices(work.shapes) * (products == shape.product)
        rows.append(np.where(slices, model.estimate(table, slices.clip(1), work).cycles, np.inf))
    return np.array(rows)


def speeds(timings: Sequence[Timings], model: FittedModel, paces: Paces) -> dict[str, np.ndarray]:
    """For each shape, the speed of the model's choice over others', and the best one's."""
    chosen = np.concatenate([each.chosen_seconds(model, paces) for each in timings])
    best, cublas = np.hstack([(each.best, each.cublas) for each in timings])
    return {
        "chosen over the best timed": best / chosen,
        "chosen over cuBLAS": cublas / chosen,
        "the best timed over cuBLAS": cublas / best,
    }


def report(timings: Sequence[Timings], model: FittedModel, paces: Paces) -> str:
    """A table of `speeds`."""
    lines = [f"{'':28}{'shapes':>8}{'mean':>8}{'5th':>8}{'worst':>8}"]
    for name, each in speeds(timings, model, paces).items():
        figures = statistics.geometric_mean(each), np.percentile(each, 5), each.min()
        lines.append(f"{name:28}{len(each):8}" + "".join(f"{x:8.3f}" for x in figures))
    return "\n".join(lines)


def stored(model: FittedModel, paces: Paces) -> dict[str, Any]:
    """What ``recorded/cost_model.json`` holds: each product's kernels, the largest tiles first."""
    kernels = defaultdict(list)
    for product, config in sorted(paces, key=lambda x: (x[0], -np.prod(x[1].tile), str(x[1]))):
        given = {x.name: getattr(config, x.name) for x in fields(config)}
        chosen = {x.name: given[x.name] for x in fields(config) if given[x.name] != x.default}
        kernels[product].append({"config": chosen, "pace": round(paces[product, config], 4)})
    constants = {name: float(f"{value:.4g}") for name, value in asdict(model).items()}
    return {"constants": constants, "kernels": dict(kernels)}


def main(arguments: Sequence[str] | None = None) -> None:
    """Fit, report, and perhaps save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="+")
    parser.add_argument("--judge", type=Path, nargs="+", default=[], help="records to hold out")
    parser.add_argument("--kernels", type=int, default=500, help="to keep, over the three products")
    parser.add_argument("--save", action="store_true", help="write recorded/cost_model.json")
    options = parser.parse_args(arguments)
    if both := {x.resolve() for x in options.records} & {x.resolve() for x in options.judge}:
        parser.error(f"{both.pop()} cannot both be fitted to and judge the fit")
    try:
        timings, record = read(options.records)
        held_out = read(options.judge)[0] if options.judge else []
    except (KeyError, TypeError) as error:
        parser.error(f"one of these files is not the record of a sweep ({error!r})")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not timings or not (paces := fit_paces(timings, model := fit(timings))):
        parser.error(f"no kernel has the {FEWEST_TIMINGS} timings that a fit needs")

    products = {product for product, _ in paces}
    untimed = [x for x in untimed_shapes() if x.product in products]
    paces = keep_kernels(untimed, record.values["sm_count"], model, paces, options.kernels)
    model, paces = fit_choices(timings, model, paces)
    for name in CONSTANTS:
        print(f"{name:24}{getattr(FittedModel, name):10.4g} -> {getattr(model, name):.4g}")
    print(f"\n{len(paces)} kernels kept, with their paces:")
    print(*sorted(f"  {x:8} {config} {pace:.3f}" for (x, config), pace in paces.items()), sep="\n")
    if held_out:
        print("\nOn the shapes held out, among the kernels timed:")
        print(report(held_out, model, paces))
    if options.save:
        path = (recorded.recording_folder() or recorded.FOLDER) / "cost_model.json"
        replace(record, values=stored(model, paces)).save(path)
        print(f"\nSaved {path}. Record the benchmark again.")


if __name__ == "__main__":
    main()
