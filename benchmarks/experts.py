"""Race Hopper's tiles on one mixture of experts, against ``torch._grouped_mm``.

It needs an H100 and PyTorch: ``python benchmarks/experts.py 64 16384 1408 2048``.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import cutlass_edu as ce
from cutlass_edu import timing
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.models.grouped import plan_with_offsets

ROUTINGS = 8


def routings(experts: int, rows: int) -> list[torch.Tensor]:
    """Uneven offsets. They are multiples of 8, which the peer's weight gradient needs."""
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.full(experts, 2.0), ROUTINGS)
    ends = 8 * random.multinomial(rows // 8, shares).cumsum(axis=1)
    return [torch.tensor(each, dtype=torch.int32, device="cuda") for each in ends]


def ours(config: ce.GemmConfig, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> object:
    """One of our kernels, called as the peer is."""
    return ce.grouped_gemm(a, b, offsets=ends, config=config)


def main() -> None:
    """Check each tile, and print the peer's time over its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=int, nargs=4, help="experts, M, N and K")
    parser.add_argument("--weight-gradient", action="store_true")
    args = parser.parse_args()
    (experts, m, n, k), draw = args.shape, partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    x = draw(m, k)
    a, b = (draw(m, n).T, x) if args.weight_gradient else (x, draw(experts, n, k).mT)
    sets = [(a, b, ends) for ends in routings(experts, m)]
    planner = plan_with_offsets(*sets[0])
    tiles = HOPPER.candidates(planner.problems[0], planner.program.backend)
    configs = [planner.config, *(replace(tile, schedule="persistent") for tile in tiles)]
    contenders = {str(config): partial(ours, config) for config in configs}
    answer = torch._grouped_mm(*sets[0])
    for name, contender in contenders.items():
        assert (contender(*sets[0]) - answer).abs().max() < answer.abs().max() / 64, name

    times = timing.race(contenders | {"peer": torch._grouped_mm}, sets, graphs=True)
    peer = times.pop("peer").seconds
    print(f"torch._grouped_mm: {1e6 * peer:.0f} µs. The first kernel is grouped_gemm's choice.")
    for name, own in times.items():
        print(f"{peer / own.seconds:.3f}  {name}")


if __name__ == "__main__":
    main()
