"""Race Hopper's block-scaled fp8 tiles at one shape, against cuBLASLt and `gemm`'s own choice.

It needs an H100 and PyTorch: ``python benchmarks/block_scales.py 4096 7168 2048``.
"""

import argparse
import math
from dataclasses import replace
from functools import partial

import torch

import cutlass_edu as ce
from cutlass_edu import timing
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.profiler.benchmark.contests import block_scaled


def ours(config: ce.GemmConfig, *operands: torch.Tensor) -> torch.Tensor:
    """One of our kernels, on a set of the benchmark's operands."""
    a, b, scale_a, _, scale_b = operands
    return ce.gemm(a, b, scale_a=scale_a, scale_b=scale_b, config=config)


def main() -> None:
    """Check each tile, and print cuBLASLt's time over its own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=int, nargs=3, help="M, N and K")
    parser.add_argument("--order", choices=("column", "row"), default="column", help="of scale_a")
    args = parser.parse_args()
    contest = block_scaled("cuda", *args.shape, args.order)
    a, b, scale_a, _, scale_b = first = contest.draw()
    plan = ce.plan(a, b, scale_a=scale_a, scale_b=scale_b)
    tiles = HOPPER.candidates(plan.problems[0], plan.backend)
    configs = [plan.config, *(replace(x, schedule="persistent", tma_scales=True) for x in tiles)]
    contenders = {str(config): partial(ours, config) for config in configs}
    answer = contest.answer(*first)
    for name, contender in contenders.items():
        assert (contender(*first) - answer).abs().max() < answer.abs().max() / 128, name

    sets = [contest.draw() for _ in range(math.ceil(2 * plan.backend.l2_bytes / contest.nbytes))]
    times = timing.race(contenders | {"peer": contest.peer}, sets, graphs=True)
    peer = times.pop("peer")
    print(f"cuBLASLt: {peer.tflops(*args.shape):.0f} TFLOP/s. The first kernel is gemm's choice.")
    for name, own in times.items():
        print(f"{peer.seconds / own.seconds:.3f}  {name}")


if __name__ == "__main__":
    main()
