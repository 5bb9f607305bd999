"""Running the benchmark: each case is verified, and then raced against its peers.

Run as a module, it measures some parts and prints their figures: a kernel that faults leaves its
process unable to use the GPU, so the parts after it need another.
"""

import contextlib
import importlib
import importlib.util
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cutlass_edu import __version__
from cutlass_edu.device import tuning
from cutlass_edu.profiler.benchmark import models, overheads, random_shapes
from cutlass_edu.profiler.benchmark.rows import PARTS, ROWS, SUSTAINED, Row
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS, Workload, WorkloadRow
from cutlass_edu.profiler.compiling import compiling
from cutlass_edu.runtime.backend import Backend, resolve_backend
from cutlass_edu.runtime.compiling import background
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.timing import Timing, cublas_library, exclusive, machine, race
from cutlass_edu.timing.arrays import Arrays, arrays_for
from cutlass_edu.timing.batches import GraphBatch
from cutlass_edu.timing.case import Case, Contender, Operands
from cutlass_edu.timing.peers import torch_peer
from cutlass_edu.timing.racing import SUSTAINED_WARM_UP_SECONDS
from cutlass_edu.timing.stopwatch import speedup
from cutlass_edu.timing.verification import Trial, Verdict

Figures = tuple[str, dict[str, Any]]
"""A part, and some of its values by name."""

SEED = 2019
ROUNDS = 20  # Even, so that each contender goes first as often as last.
BURST_SECONDS = 0.04
REST_SECONDS = 0.05
TURN_SECONDS = 0.4
_MODULE = f"{__package__}.measuring"
_MOST_PEER_ERROR = 0.02  # Peers may round more often than we do, but must compute the same thing.

METHOD = {
    "inputs": (
        "Normal random values (times 16 for int8), in enough sets to fill the L2 cache twice, "
        "used in rotation."
    ),
    "ours": (
        "The public `gemm` with `out=`, and any tuning file ignored. Repacking and reduction are "
        "in its time. Every element is first checked against float64."
    ),
    "bursts": (
        f"After a rest of {REST_SECONDS * 1e3:.0f} ms, the contenders take up to {ROUNDS} turns "
        "each in one process, in an order that is reversed every round. A turn is one CUDA graph "
        f"of up to about {BURST_SECONDS / ROUNDS * 1e3:.0f} ms, or one call, timed by events. A "
        "speed is the median over the turns. A ratio is the median of each round's own ratio, "
        "which a drifting clock disturbs less, so it need not be the quotient of the two speeds."
    ),
    "random shapes": (
        f"{random_shapes.COUNT} bf16 products, of five kinds in equal numbers. Four kinds are the "
        "products of a linear layer whose two widths are drawn from "
        f"{len(random_shapes.WIDTHS)} common ones, {random_shapes.WIDTHS[0]} to "
        f"{random_shapes.WIDTHS[-1]:,}. Its number of tokens is log-uniform from 1 to "
        f"{random_shapes.MOST_TOKENS:,}, or to {random_shapes.MOST_DECODE_TOKENS} for decode. A "
        f"ragged product has any multiples of 8 from {random_shapes.RAGGED[0]} to "
        f"{random_shapes.RAGGED[-1]:,}, in one of three memory orders. All are timed in bursts."
    ),
    "kernels of models": (
        "Ours is the default public call, or lesson 24's for softmax and RMSNorm. It allocates its "
        "results as the peer's does. Every element is first checked against plain PyTorch in "
        "float32. They are timed in bursts, but an eager row is the wall time of "
        f"{ROUNDS} turns each, with a wait for the GPU after every turn. Experts' shares of the "
        "rows are drawn from a Dirichlet distribution of concentration 2, and no call has the "
        "routing of the one before it."
    ),
    "sustained": (
        f"After {SUSTAINED_WARM_UP_SECONDS:.0f} s of load, each contender runs alone for two turns "
        f"of {TURN_SECONDS} s, in mirrored order. Only the second half of a turn is timed, so that "
        "the clock can follow that kernel's own power draw."
    ),
    "host": (
        "The median wall time of a call on 128 × 128 bf16 tensors whose addresses change, with "
        "the result allocated and no waiting for the GPU. The peer is `F.linear` for `linear`, and "
        "otherwise `torch.mm`. With gradients, only the forward call is timed. A new M is one that "
        "no call has had, with its kernel compiled. These Ms are neighbours, and eight share one "
        "choice of kernel, so an M far from the others costs more. `launch` starts a kernel of "
        "two arrays."
    ),
    "model": (
        "Hugging Face's Llama in bf16 with random weights ({num_hidden_layers} layers, widths "
        "{hidden_size} and {intermediate_size}), run eagerly, with and without "
        "`swap_linear_layers`. Their results must agree. A time is the median wall time of a "
        "step on {tokens} tokens, or for decode on the one token after those. A training step is "
        "both passes, with no optimiser."
    ).format(**models.LLAMA, tokens=models.TOKENS),
    "serving": (
        "The same model reads prompts in a new process whose disk cache is empty. Their lengths "
        f"are log-uniform from 1 to {models.MOST_REQUEST_TOKENS:,}. The stock model takes each "
        "first, and so pays for starting what the two share. Compiling in the background is "
        f"{'on' if background.is_enabled() else 'off'} here, and off in every other part."
    ),
    "first call": (
        "In a new process that has its tensors on the GPU: from `import cutlass_edu`, which loads "
        "Numba, to a finished bf16 product at 4096³."
    ),
    "workspace": (
        "The peak of PyTorch's allocator during a call, less the size of the operands that `plan` "
        "says are repacked."
    ),
}


def require_peers() -> None:
    """Refuse a machine that lacks what the peers run on."""
    if cublas_library() != "torch" or not importlib.util.find_spec("triton"):
        raise RuntimeError(
            "the benchmark's peers need a CUDA build of PyTorch, and Triton: pip install torch "
            "triton. `cutlass-edu profile` needs neither"
        )


def describe_machine() -> dict[str, str]:
    """The GPU, and the version of all that a figure depends on."""
    facts = machine() | {"cutlass-edu": __version__, "ptxas": toolchain.ptxas_version()}
    for package in "nvidia-cublas", "nvidia-cublas-cu12", "triton", "transformers":
        if version := toolchain.package_version(package):
            facts[package] = version
    if tool := shutil.which("nvidia-smi"):
        query = [tool, "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader"]
        for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            if line.startswith(f"{facts['gpu']}, "):
                _, facts["driver version"], facts["power limit"] = line.split(", ")
    return facts


def selected_rows(parts: Sequence[str]) -> list[Row]:
    """The rows of products among the named parts."""
    return [row for row in (*ROWS, SUSTAINED) if row.name in parts]


def compile_ahead(parts: Sequence[str], workers: int | None, seed: int) -> None:
    """Fill our disk cache from one pool of processes. Meanwhile, the peers compile in this one."""
    work = [(row, case) for row in selected_rows(parts) for case in row.cases.values()]
    jobs = [(case, {"backend": resolve_backend(x.backend)}) for x, case in work if not case.groups]
    further = {
        "random": [shape.case for shape in random_shapes.draw(seed).values()],
        "calls": overheads.cases(),
        "model": models.cases(),
    }
    gpu = {"backend": resolve_backend("gpu")}
    jobs += [(case, gpu) for part in parts for case in further.get(part, ())]

    # A row's shapes share kernels, so workers that start together get shapes of different rows.
    rows = [row for row in WORKLOAD_ROWS if row.name in parts]
    in_turns = itertools.chain(*itertools.zip_longest(*(row.cases.values() for row in rows)))
    calls = [partial(_call_once, x, "ours") for x in dict.fromkeys(in_turns) if x is not None]

    meanwhile = [partial(_compile_peer, row, case) for row, case in work]
    meanwhile += [
        partial(_call_once, workload, "peer")
        for row in rows
        for workload in row.cases.values()
        if row.peer_compiles
    ]
    with tuning.ignored(), background.disabled(), compiling(jobs, workers, calls):
        for call in meanwhile:
            with contextlib.suppress(Exception):  # Its part will report it.
                call()


def _compile_peer(row: Row, case: Case) -> None:
    arrays = arrays_for(resolve_backend("gpu"), SEED)
    contenders = _contenders(row, case, resolve_backend(row.backend))
    if case.groups:  # It has no plan to send to another process.
        contenders["ours"](*arrays.operands(case))
    elif row.has_triton or case.activation == "quick_gelu":
        # Triton compiles alike for extents that are alike modulo 16.
        m, n, k = (256 + extent % 16 for extent in (case.m, case.n, case.k))
        small = arrays.operands(replace(case, m=m, n=n, k=k))
        contenders["triton" if row.has_triton else "peer"](*small)


def _call_once(workload: Workload, contender: str) -> None:
    import torch

    from cutlass_edu.profiler.benchmark import judging

    torch.cuda.empty_cache()  # Every worker holds some of the GPU's memory.
    with tuning.ignored(), background.disabled():
        contest = judging.contest_of(workload, "cuda")
        getattr(contest, contender)(*contest.draw())


def measure(parts: Sequence[str], seed: int) -> Iterator[Figures]:
    """Run the named parts in the order of `PARTS`, giving figures as they come."""
    waiting = [part for part in PARTS if part in parts]
    while waiting:
        part = waiting.pop(0)
        try:
            with tuning.ignored(), exclusive():
                yield from ((part, values) for values in _measure_part(part, seed))
        except Exception as error:  # The parts after it are still worth having.
            yield part, _fault(error)
        if waiting and not _gpu_still_works():
            yield from _in_a_new_process(waiting, seed)
            return


def _measure_part(part: str, seed: int) -> Iterable[dict[str, Any]]:
    arrays = arrays_for(resolve_backend("gpu"), SEED)
    for row in selected_rows([part]):
        return ({name: _measure_case(row, case, arrays)} for name, case in row.cases.items())
    for work in (x for x in WORKLOAD_ROWS if x.name == part):
        return ({name: _measure_workload(work, x)} for name, x in work.cases.items())
    others: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
        "host": lambda: [overheads.host_seconds()],
        "first-call": lambda: [overheads.first_call_seconds()],
        "random": lambda: _measure_random(seed, arrays),
        "calls": lambda: _singly(overheads.call_seconds()),
        "model": lambda: _singly(models.model_seconds()),
        "serving": lambda: _singly(models.serving_seconds(seed)),
    }
    return others[part]()


def _fault(error: Exception) -> dict[str, str]:
    return {"fault": f"{type(error).__name__}: {error}"}


def _gpu_still_works() -> bool:
    import torch

    try:
        torch.rand(1, device="cuda").item()  # A capture that fails also breaks the generator.
    except RuntimeError:
        return False
    return True


def _in_a_new_process(parts: list[str], seed: int) -> Iterator[Figures]:
    command, last = [sys.executable, "-m", _MODULE, str(seed), *parts], parts[0]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith(_MODULE):  # A library may print too.
                last, values = json.loads(line.removeprefix(_MODULE))
                yield last, values
    for part in parts[parts.index(last) :] if process.returncode else ():
        yield part, {"fault": f"its process ended with status {process.returncode}"}


def _singly(figures: Iterable[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    return ({name: value} for name, value in figures)


def _measure_random(seed: int, arrays: Arrays) -> Iterator[dict[str, Any]]:
    row = Row("random", "bf16, random", {})
    for name, shape in random_shapes.draw(seed).items():
        facts = {"seed": seed, "shape": shape._asdict()}
        yield {name: facts | _measure_case(row, shape.case, arrays)}


def _contenders(row: Row, case: Case, backend: Backend) -> dict[str, Contender]:
    triton_peer = importlib.import_module(f"{__package__}.triton_peer")
    peer = triton_peer.mm_then_quick_gelu if case.activation == "quick_gelu" else torch_peer(case)
    assert peer is not None
    contenders = {"ours": case.gemm(backend=backend), "peer": peer}
    return contenders | ({"triton": triton_peer.matmul} if row.has_triton else {})


def _measure_case(row: Row, case: Case, arrays: Arrays) -> dict[str, Any]:
    """One case's figures. One that is wrong, or cannot run, has a "fault" and no times."""
    try:
        backend = resolve_backend(row.backend)
        contenders = _contenders(row, case, backend)
        trial = Trial(case, arrays)
        verdicts = {name: trial.check(x, name == "ours") for name, x in contenders.items()}
        del trial
        for name, verdict in verdicts.items():
            if verdict.fault and (name == "ours" or not verdict.error < _MOST_PEER_ERROR):
                return {"fault": f"{name}: {verdict.fault}"}
        operands = arrays.rotation(case, backend)
        facts = _kernel_facts(case, backend, contenders["ours"], operands[0])
        timings = (_sustained if row is SUSTAINED else _in_bursts)(contenders, operands)
    except Exception as error:
        return _fault(error)
    return facts | _figures(timings, verdicts)


def _measure_workload(row: WorkloadRow, workload: Workload, device: str = "cuda") -> dict[str, Any]:
    """Likewise for a kernel of a model."""
    import torch

    from cutlass_edu.profiler.benchmark import judging

    try:
        torch.manual_seed(zlib.crc32(f"{row.name} {workload}".encode()))  # No two get equal values.
        contest = judging.contest_of(workload, device)
        operands = judging.rotation(contest, resolve_backend("gpu").l2_bytes)
        verdicts = judging.verdicts(contest, operands[0])
        for name, verdict in verdicts.items():
            if verdict.fault:
                return {"fault": f"{name}: {verdict.fault}"}
        contenders = {"ours": contest.ours, "peer": contest.peer}
        if row.is_eager:
            return _figures(judging.race_eagerly(contenders, operands, ROUNDS, device), verdicts)
        return _figures(_in_bursts(contenders, operands), verdicts)
    except Exception as error:
        return _fault(error)


def _figures(timings: Mapping[str, Timing], verdicts: Mapping[str, Verdict]) -> dict[str, Any]:
    return {
        "seconds": {name: _short(timing.seconds) for name, timing in timings.items()},
        "ratio": {name: _short(speedup(x, timings["peer"])) for name, x in timings.items()},
        "spread": {name: _short(timing.spread) for name, timing in timings.items()},
        "error": {name: _short(verdict.error) for name, verdict in verdicts.items()},
    }


def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _kernel_facts(
    case: Case, backend: Backend, ours: Contender, arrays: Operands
) -> dict[str, Any]:
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours(*arrays)
    workspace = torch.cuda.max_memory_allocated() - before
    if case.groups:
        return {"kernel": "", "workspace": workspace}
    plan = case.plan(backend=backend)
    repacked = sum(getattr(arrays, name).nbytes for name in "ab" if name in plan.repacked)
    return {"kernel": str(plan.config), "workspace": workspace - repacked}


def _in_bursts(contenders: Mapping[str, Contender], operands: Sequence[Any]) -> dict[str, Timing]:
    import torch

    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)  # Or the check in float64 would set the clock.
    return race(contenders, operands, seconds=BURST_SECONDS, rounds=ROUNDS, graphs=True)


def _sustained(contenders: Mapping[str, Contender], operands: list[Operands]) -> dict[str, Timing]:
    """At the power limit a kernel sets its own clock, so turns must be long enough to show it."""
    batches = {name: GraphBatch(contender, operands) for name, contender in contenders.items()}
    for batch in batches.values():
        batch.resize(math.ceil(0.01 / batch.run()))
        _keep_busy(batch, SUSTAINED_WARM_UP_SECONDS / len(batches))
    samples: dict[str, list[float]] = {name: [] for name in batches}
    for name in [*batches, *reversed(batches)]:
        _keep_busy(batches[name], TURN_SECONDS / 2)
        samples[name].append(_keep_busy(batches[name], TURN_SECONDS / 2))
    return {name: Timing(tuple(times)) for name, times in samples.items()}


def _keep_busy(batch: GraphBatch, seconds: float) -> float:
    """Replay a batch without a gap for about so long, and return the seconds of a call."""
    import torch

    replays = math.ceil(seconds / (batch.calls * batch.gpu_seconds))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        batch.launch()
    end.record()
    end.synchronize()
    batch.gpu_seconds = start.elapsed_time(end) / 1e3 / (replays * batch.calls)
    return batch.gpu_seconds


if __name__ == "__main__":
    for figures in measure(sys.argv[2:], int(sys.argv[1])):
        print(_MODULE, json.dumps(figures), flush=True)
