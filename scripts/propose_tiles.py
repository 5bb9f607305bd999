"""Name the Hopper kernels that `gemm` lacks and that its cost model would miss most.

The model is only fitted to kernels that have been timed, so its list grows in rounds:
``python benchmarks/sweep_tiles.py --seed 7100 --also $(python scripts/propose_tiles.py 100)``, and
then ``scripts/fit_cost_model.py``. This step needs no GPU.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from fit_cost_model import loss_of, paced_estimates, untimed_shapes

from cutlass_edu.arch.warpgroup_mma import WGMMA_M, WGMMA_MOST_N
from cutlass_edu.kernel import GemmConfig, fitted_tiles
from cutlass_edu.kernel.fitted_cost import fitted_model
from cutlass_edu.kernel.hopper import consumers
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape
from cutlass_edu.runtime import resolve_backend

CLUSTERS = (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)
MOST_ACCUMULATORS = {1: 208, 2: 208, 3: 128}  # In a thread, by consumers. More of them spill.
LONGEST_STRIP = 384
MOST_ROWS = 512  # Of A and B together, which leaves room for three stages.
MOST_SPLIT_AREA, MOST_SPLIT_BLOCKS = 128 * 256, 4
DOUBT = 0.02  # Estimates are shaken by this much, so that close rivals both get timed.


def every_kernel(product: str) -> Iterator[GemmConfig]:
    """Each kernel that the model can estimate, and that can read a product's memory orders."""
    for transposed, strips, length in itertools.product(
        (False, True), range(1, 5), range(16, LONGEST_STRIP + 1, 8)
    ):
        if _is_worth_having(product, transposed, strips, length):
            m, n = (length, WGMMA_M * strips) if transposed else (WGMMA_M * strips, length)
            for cluster, choices in itertools.product(CLUSTERS, _ways_to_run(strips, length)):
                is_small = m * n <= MOST_SPLIT_AREA and np.prod(cluster) <= MOST_SPLIT_BLOCKS
                if is_small or choices["schedule"] == "persistent":
                    yield GemmConfig(
                        "hopper", (m, n, 64), cluster=cluster, transposed=transposed, clipped=True,
                        **choices,
                    )  # fmt: skip


def _is_worth_having(product: str, transposed: bool, strips: int, length: int) -> bool:
    """Whether a tile of so many strips of 64, each `length` long, is not plainly bettered."""
    if transposed and length % WGMMA_M == 0 and length <= WGMMA_MOST_N:
        return False  # The same tile exists without the transpose.
    is_mn_major = product == "A.T @ B" if transposed else product != "A @ B.T"
    pieces = 1 if length <= WGMMA_MOST_N else 2
    # Untransposed, an odd multiple of 8 has no staged epilogue.
    step = max((16 if is_mn_major else 8) * pieces, 8 if transposed else 16)
    return length % step == 0 and WGMMA_M * strips + length <= MOST_ROWS


def _ways_to_run(strips: int, length: int) -> Iterator[dict[str, object]]:
    """The schedules, with ping-pong or without, whose accumulators fit in registers."""
    warpgroups = consumers(GemmConfig("hopper", (WGMMA_M * strips, length, 64)))
    if strips * length // 2 // warpgroups <= MOST_ACCUMULATORS[warpgroups]:
        yield {"schedule": "persistent"}
        yield {"schedule": "split_k_parallel"}
    # Ping-pong's warpgroups each hold a whole tile. A small one has little epilogue to hide.
    if strips <= 2 and 96 <= strips * length // 2 <= MOST_ACCUMULATORS[2]:
        yield {"schedule": "persistent", "pingpong": True}


def most_missed(shapes: Sequence[RandomShape], count: int) -> list[GemmConfig]:
    """Add kernels to the list for these shapes' product, each time the one that gains most."""
    product, sm_count = shapes[0].product, resolve_backend("sim").sm_count
    listed = fitted_tiles.paces(product)
    configs = [*listed, *(x for x in every_kernel(product) if x not in listed)]
    paces = {(product, config): listed.get(config, 1.0) for config in configs}
    estimates = np.log(paced_estimates(shapes, sm_count, fitted_model(), paces))
    estimates += np.random.default_rng(0).normal(0, DOUBT, estimates.shape)
    loss = loss_of(estimates - estimates.min(axis=1, keepdims=True))
    least, added = loss[:, : len(listed)].min(axis=1, keepdims=True), []
    while len(added) < count and least.any():
        added.append(best := np.minimum(loss, least).sum(axis=0).argmin())
        least = np.minimum(least, loss[:, [best]])
    return [configs[index] for index in added]


def main() -> None:
    """Print the kernels' names, one on each line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many for each of the three products")
    count, shapes = parser.parse_args().count, untimed_shapes()
    by_product = (
        [x for x in shapes if x.product == p] for p in sorted({x.product for x in shapes})
    )
    print(*dict.fromkeys(x for each in by_product for x in most_missed(each, count)), sep="\n")


if __name__ == "__main__":
    main()
