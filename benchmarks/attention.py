"""Tune attention: race the chosen kernels and their neighbours against cuDNN's.

It needs an H100 and PyTorch: ``python benchmarks/attention.py``.
"""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cutlass_edu as ce
from cutlass_edu import timing
from cutlass_edu.dtypes import BF16
from cutlass_edu.kernel.attention_config import attention_launch, choose_attention
from cutlass_edu.runtime import View, resolve_backend

LENGTHS = (2048, 4096, 8192, 16384)
TOKENS, WIDTH = 16384, 2048  # batch * length, and heads * depth. Each array outgrows L2.
CASES = list(itertools.product((128, 64), (False, True)))  # (depth, causal)
SIMULATOR = resolve_backend("sim")


def variants(depth: int, causal: bool) -> dict[str, ce.AttentionConfig]:
    """The chosen kernel, and others that each differ from it in one thing."""
    chosen = choose_attention(LENGTHS[0], depth, causal)
    changes: dict[str, dict[str, object]] = {
        "chosen": {},
        "no ping-pong": {"pingpong": False},
        "no overlap": {"overlap": False},
        f"cluster {3 - chosen.cluster}": {"cluster": 3 - chosen.cluster},
    }
    if depth == 64:
        changes["4 stages"] = {"stages": 4}
        changes["128 x 128"] = {"tile": (128, 128), "hold_queries": True}
    else:
        changes["Q not held"] = {"hold_queries": False, "query_stages": 2}
        changes["128 x 176"] = {"tile": (128, 176), "hold_queries": False}
    return {name: replace(chosen, **change) for name, change in changes.items()}


def compile_one(job: tuple[ce.AttentionConfig, int, bool]) -> str:
    """Put a kernel into the disk cache, and list any faults of its machine code."""
    config, depth, causal = job
    arrays = (View.placeholder((1, 1, LENGTHS[0], depth), BF16.numpy),) * 4
    launch = attention_launch(config, arrays, np.float32(1), SIMULATOR, causal=causal)
    compiled = launch.compile(SIMULATOR)
    faults = [line for line in compiled.log.splitlines() if "C75" in line]
    faults += [f"{compiled.stack_bytes} bytes of local memory"] * bool(compiled.stack_bytes)
    return "".join(f"{job}: {fault}\n" for fault in faults)


def check(o: torch.Tensor, operands: list[torch.Tensor], causal: bool, name: str) -> None:
    """Hold every element to PyTorch's. Each side rounds its weights and its result to bf16."""
    q, k, v = operands
    expected = scaled_dot_product_attention(q, k, v, is_causal=causal).float()
    bound = 2**-6 * scaled_dot_product_attention(q, k, v.abs(), is_causal=causal).float()
    assert ((o.float() - expected).abs() <= bound).all(), f"{name} is wrong at {tuple(q.shape)}"


def race(depth: int, causal: bool, length: int) -> None:
    """Print cuDNN's speed at one shape, and its time over each variant's."""
    shape = TOKENS // length, WIDTH // depth, length, depth
    operands = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in "qkv"]
    operands[0] *= 3  # Sharper weights, so that a wrong one shows in the result.
    ours = {
        name: partial(ce.attention, causal=causal, config=config)
        for name, config in variants(depth, causal).items()
    }
    for name, contender in ours.items():
        check(contender(*operands), operands, causal, name)
    peer = {"cuDNN": partial(scaled_dot_product_attention, is_causal=causal)}
    times = timing.race(peer | ours, [operands], seconds=0.02, rounds=5)
    teraflops = 4e-12 * TOKENS * WIDTH * length / (2 if causal else 1)
    ratios = [f"{name} {times['cuDNN'].seconds / times[name].seconds:.3f}" for name in ours]
    print(
        f"{length:6}: cuDNN {teraflops / times['cuDNN'].seconds:.0f} TFLOP/s |", " | ".join(ratios)
    )


def main() -> None:
    """Compile every variant in parallel, and then race them."""
    jobs = [(config, *case) for case in CASES for config in variants(*case).values()]
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")
    ) as pool:
        print(*pool.map(compile_one, jobs), sep="", end="")
    print(f"{torch.cuda.get_device_name()}, bf16, {TOKENS} tokens of width {WIDTH}")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for depth, causal in CASES:
            print(f"depth {depth}{', causal' * causal}")
            for length in LENGTHS:
                race(depth, causal, length)


if __name__ == "__main__":
    main()
