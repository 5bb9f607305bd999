"""What a call costs the host: once it is warm, and the first time."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

from cutlass_edu.device import gemm

_CALLS = 200  # Too few to fill the stream's queue, so the host never waits for the GPU.
_ROUNDS = 15

_FIRST_CALL = """
import time, torch
a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
began = time.perf_counter()
import cutlass_edu
d = cutlass_edu.gemm(a, b.T)
torch.cuda.synchronize()
print(time.perf_counter() - began)
"""


def host_seconds() -> dict[str, float]:
    """The host's time for one warm call, ours and `torch.mm`'s, each allocating its result."""
    import torch

    # The addresses change from call to call, as they do in a model.
    pairs = [(a, b.T) for a, b in torch.randn(4, 2, 128, 128, device="cuda").bfloat16()]
    contenders = {"ours": gemm, "peer": torch.mm}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, multiply in contenders.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            for a, b in itertools.islice(itertools.cycle(pairs), _CALLS):
                multiply(a, b)
            samples[name].append((time.perf_counter() - began) / _CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def first_call_seconds() -> dict[str, float]:
    """From ``import cutlass_edu`` to a finished product, with the disk cache empty, then full."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CUTLASS_EDU_CACHE": cache, "CUTLASS_EDU_BACKEND": "gpu"}
        return {state: _in_new_process(environment) for state in ("cold", "cached")}


def _in_new_process(environment: dict[str, str]) -> float:
    command = [sys.executable, "-c", _FIRST_CALL]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the first call failed in a new process:\n{done.stderr}")
    return float(done.stdout.split()[-1])
