"""Fit the cost model to the records of ``benchmarks/sweep_tiles.py``, and judge it on other shapes.

``python scripts/fit_cost_model.py benchmarks/sweeps/*.json`` needs SciPy and no GPU. Every third
shape is held out of the fit. With ``--save``, `CostModel.recorded` gives the result from then on.
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from cutlass_edu import recorded
from cutlass_edu.device.choose import MOST_WORKSPACE, workload
from cutlass_edu.device.cost import CostModel, Workload, estimate_each
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.kernel.candidates import candidates
from cutlass_edu.kernel.fitted_tiles import FITTED_TILES, tile_name
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape
from cutlass_edu.profiler.selection import config_named
from cutlass_edu.runtime import Backend, resolve_backend

NOT_FITTED = (
    "tiles",
    "wide_cluster_reach",
)  # One is chosen after the fit; the sweep has the other.
CONSTANTS = tuple(field.name for field in fields(CostModel) if field.name not in NOT_FITTED)
# Logarithms are fitted, so a constant whose default is 0 needs another place to start from.
STARTS = {"per_clipped_line": 0.05, "per_received_line": 1, "wide_cluster_start": 300}
NOISE = 0.03  # An error in the logarithm of a time beyond which it counts as an outlier.
PRIOR = 0.01  # Holds a constant where it was, if the times say nothing of it.
LEAST_GAIN = 0.001  # In the geometric mean, for which a tile is worth one more kernel to compile.
FEWEST_SHAPES = 6
LLAMA_LAYERS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # N and K, at 8B.


@dataclass(frozen=True)
class Sample:
    """One shape's times, in seconds, and the kernel that was chosen for it before any fit."""

    work: Workload
    backend: Backend
    seconds: dict[GemmConfig, float]
    chosen: GemmConfig
    cublas: float

    @cached_property
    def tile_names(self) -> list[str]:
        """The tile of each kernel."""
        return list(map(tile_name, self.seconds))

    def cycles(self, model: CostModel) -> list[float]:
        """The model's estimate for each kernel."""
        return estimate_each(self.seconds, self.work, self.backend, model).cycles.tolist()

    def time_of_choice(self, cycles: Sequence[float], tiles: Sequence[str]) -> float:
        """The time of the kernel with the fewest `cycles`, if only these fitted `tiles` may run."""
        rows = zip(cycles, self.tile_names, self.seconds.values(), strict=True)
        return min(row for row in rows if row[1] in tiles or row[1] not in FITTED_TILES)[2]


def read(paths: Sequence[Path]) -> tuple[list[Sample], recorded.Recording]:
    """The shapes of some records, each once; and the first record, which names the machine."""
    texts = {path: path.read_text(encoding="utf-8") for path in paths}
    records = [recorded.Recording(**recorded.checked(json.loads(x), p)) for p, x in texts.items()]
    if len(gpus := {record.machine["gpu"] for record in records}) > 1:
        raise ValueError(f"a model is fitted to one GPU, and these records are of {sorted(gpus)}")
    backend = replace(resolve_backend("sim"), sm_count=records[0].values["sm_count"])
    samples = {}
    for record in records:
        for entry in record.values["shapes"].values():
            if entry["chosen"] in entry["seconds"]:
                shape = RandomShape(**entry["shape"])
                work = workload(shape.case.plan(backend=backend).problems)
                seconds = {config_named(name): time for name, time in entry["seconds"].items()}
                chosen = config_named(entry["chosen"])
                samples[shape.case] = Sample(work, backend, seconds, chosen, entry["cublas"])
    return list(samples.values()), records[0]


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The shapes to fit, and those held out. Five kinds take turns, so both have every kind."""
    return [x for i, x in enumerate(samples) if i % 3 != 2], list(samples[2::3])


def fit(samples: Sequence[Sample], start: CostModel, names: Sequence[str] = CONSTANTS) -> CostModel:
    """Fit the named constants by least squares.

    The model only has to rank one shape's kernels. So an error is the logarithm of estimate over
    time, less its mean over that shape's kernels, which also takes the GPU's clock out of it.
    """
    first = np.log([getattr(start, name) or STARTS[name] for name in names])
    times = [np.log(list(sample.seconds.values())) for sample in samples]

    def model_at(logarithms: np.ndarray) -> CostModel:
        return replace(start, **dict(zip(names, np.exp(logarithms).tolist(), strict=True)))

    def errors(logarithms: np.ndarray) -> np.ndarray:
        model = model_at(logarithms)
        each = [np.log(x.cycles(model)) - time for x, time in zip(samples, times, strict=True)]
        return np.concatenate([*(x - x.mean() for x in each), PRIOR * (logarithms - first)])

    reach = np.log([3 if name == "sharpness" else 100 for name in names])
    bounds = first - reach, first + reach
    found = least_squares(errors, first, bounds=bounds, loss="soft_l1", f_scale=NOISE, ftol=1e-5)
    return model_at(found.x)


def admit_tiles(samples: Sequence[Sample], model: CostModel, most: int) -> CostModel:
    """Admit fitted tiles one at a time: each time, the one with which the model chooses best."""
    cycles, tiles = [sample.cycles(model) for sample in samples], []

    def mean_time(tiles: Sequence[str]) -> float:
        pairs = zip(samples, cycles, strict=True)
        return statistics.geometric_mean(x.time_of_choice(own, tiles) for x, own in pairs)

    while len(tiles) < most:
        best = min(FITTED_TILES, key=lambda name: mean_time([*tiles, name]))
        if mean_time([*tiles, best]) > (1 - LEAST_GAIN) * mean_time(tiles):
            break
        tiles.append(best)
    return replace(model, tiles=tuple(tiles))


def choices(samples: Sequence[Sample], model: CostModel) -> dict[str, np.ndarray]:
    """For each way to choose among the kernels that were timed, the time of each shape."""
    times = {
        "before the fit": [x.seconds[x.chosen] for x in samples],
        "fitted, usual tiles": [x.time_of_choice(x.cycles(model), ()) for x in samples],
        "fitted, admitted tiles": [x.time_of_choice(x.cycles(model), model.tiles) for x in samples],
        "fitted, all tiles": [x.time_of_choice(x.cycles(model), [*FITTED_TILES]) for x in samples],
        "the best timed": [min(x.seconds.values()) for x in samples],
    }
    return {name: np.array(each) for name, each in times.items()}


def report(samples: Sequence[Sample], model: CostModel) -> str:
    """A table of each way's loss against the best kernel, and of cuBLAS's time over its own."""
    times, cublas = choices(samples, model), np.array([sample.cublas for sample in samples])
    lines = [f"{'':24}{'loss: mean':>12}{'worst':>8}{'cuBLAS: mean':>16}{'5th':>8}{'worst':>8}"]
    for name, own in times.items():
        loss, ratio = own / times["the best timed"], cublas / own
        lines.append(
            f"{name:24}{statistics.geometric_mean(loss) - 1:12.1%}{loss.max() - 1:8.1%}"
            f"{statistics.geometric_mean(ratio):16.3f}{np.percentile(ratio, 5):8.3f}"
            f"{ratio.min():8.3f}"
        )
    return "\n".join(lines)


def kernels_to_serve(model: CostModel, backend: Backend) -> int:
    """How many tiles and schedules the model picks for a Llama's layers, at 1 to 8,192 tokens."""
    picked = set()
    for tokens in sorted({round(2 ** (step / 4)) for step in range(4 * 13 + 1)}):
        for n, k in LLAMA_LAYERS:
            problems = RandomShape("", tokens, n, k, "A @ B.T").case.plan(backend=backend).problems
            work, options = workload(problems), candidates(problems, backend, fitted=model.tiles)
            found = estimate_each(options, work, backend, model)
            best = options[
                np.where(found.workspace > MOST_WORKSPACE, np.inf, found.cycles).argmin()
            ]
            picked.add((tile_name(best), best.schedule))
    return len(picked)


def main(arguments: Sequence[str] | None = None) -> None:
    """Fit, report, and perhaps save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, nargs="+")
    parser.add_argument("--tiles", type=int, default=12, help="the most fitted tiles to admit")
    parser.add_argument("--save", action="store_true", help="write recorded/cost_model.json")
    options = parser.parse_args(arguments)
    try:
        samples, record = read(options.records)
    except (KeyError, TypeError) as error:
        parser.error(f"one of these files is not the record of a sweep ({error!r})")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(samples) < FEWEST_SHAPES:
        parser.error(f"a fit needs at least {FEWEST_SHAPES} shapes, not {len(samples)}")

    seen, held_out = split(samples)
    start = CostModel(wide_cluster_reach=record.values["wide_cluster_reach"])
    model = admit_tiles(seen, fit(seen, start), options.tiles)
    for name in CONSTANTS:
        print(f"{name:20}{getattr(start, name):10.4g} -> {getattr(model, name):.4g}")
    print("\nAdmitted tiles:", *model.tiles or ["none"], sep="\n  ")
    print(f"\nOn {len(held_out)} shapes held out of a fit to {len(seen)}, among the kernels timed:")
    print(report(held_out, model))
    before, after = (kernels_to_serve(x, samples[0].backend) for x in (start, model))
    print(f"\nServing a Llama picks {after} tiles and schedules; before the fit, {before}.")
    if options.save:
        path = (recorded.recording_folder() or recorded.FOLDER) / "cost_model.json"
        replace(record, values=asdict(model)).save(path)
        print(f"Saved {path}. To choose by it, set MODEL = CostModel.recorded() in device/cost.py.")


if __name__ == "__main__":
    main()
