"""Time the kernel that `gemm` chooses for int4 weights, and its neighbours, against bf16 cuBLAS.

It needs an H100 and PyTorch: ``python benchmarks/quantized.py [M ...]``. Use it to check the rule
in ``kernel/quantized.py``. The figures on the benchmarks page come from ``cutlass-edu benchmark``.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutlass_edu as ce
from cutlass_edu import timing
from cutlass_edu.dtypes import BF16
from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.models.unpacking import unpacked
from cutlass_edu.profiler.benchmark.workloads import INT4_LAYERS

ROTATED_BYTES = 120e6  # Of the packed weights, so that no call finds its own in L2.


def neighbours(chosen: ce.GemmConfig) -> list[ce.GemmConfig]:
    """The chosen kernel with other numbers of slices, and with other widths."""
    family: Any = FAMILIES[chosen.family]
    m, n, k = chosen.tile
    whole = replace(chosen, schedule=family.schedule, split_k=1)
    sliced = [replace(chosen, schedule=family.split_schedule, split_k=x) for x in range(2, 9)]
    widths = [replace(chosen, tile=(m, other, k)) for other in (64, 128) if other != n]
    return list(dict.fromkeys([chosen, whole, *sliced, *widths]))


def ours(config: ce.GemmConfig, a: Tensor, q: ce.QuantizedMatrix, w: Tensor, d: Tensor) -> Any:
    """One of our kernels, with the arguments that every contender gets."""
    return ce.gemm(a, q, out=d, config=config)


def race(n: int, k: int, rows: list[int]) -> None:
    """For one layer and each M, check every kernel and print cuBLAS's time over its own."""
    q = ce.quantize(torch.randn(k, n, device="cuda").bfloat16() / k**0.5)
    w = unpacked(q, BF16)
    weights = [(q.to(w), w.clone()) for _ in range(int(ROTATED_BYTES / q.nbytes) + 1)]
    for m in rows:
        a, d = torch.randn(m, k, device="cuda").bfloat16(), w.new_empty(m, n)
        contenders = {str(x): partial(ours, x) for x in neighbours(ce.plan(a, q).config)}
        for contender in contenders.values():
            result = contender(a, q, w, d.fill_(torch.nan)).float()
            torch.testing.assert_close(result, a.float() @ w.float().T, rtol=2**-8, atol=2e-3)
        peer = {"cuBLAS": lambda a, q, w, d: torch.mm(a, w.T, out=d)}
        operands = [(a, *pair, d) for pair in weights]
        times = timing.race(peer | contenders, operands, seconds=0.01, rounds=5, graphs=True)
        theirs = times.pop("cuBLAS").seconds
        print(f"{m} x {n} x {k}: cuBLAS takes {1e6 * theirs:.1f} µs. The chosen kernel is first.")
        for name, each in times.items():
            print(f"  {theirs / each.seconds:.2f}  {name}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", type=int, default=[1, 16, 32, 2048], metavar="M")
    rows = parser.parse_args().rows
    for layer in INT4_LAYERS:
        race(*layer, rows)
