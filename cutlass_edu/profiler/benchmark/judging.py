"""Judging a `Contest`: first against its answer, and then against the clock."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutlass_edu.profiler.benchmark import contests
from cutlass_edu.profiler.benchmark.contests import Contest
from cutlass_edu.profiler.benchmark.workloads import Workload
from cutlass_edu.timing import Timing
from cutlass_edu.timing.verification import Verdict

_OWN_ROUNDING = 2**-7  # A step of bf16, at its coarsest.


def contest_of(workload: Workload, device: str) -> Contest:
    """Make a workload's contenders."""
    return getattr(contests, workload.maker)(device, *workload.arguments)


def rotation(contest: Contest, l2_bytes: int) -> list[Sequence[Any]]:
    """Sets of operands to time in turn, so that no call finds its own in the L2 cache."""
    count = max(math.ceil(2 * l2_bytes / contest.nbytes), contest.fewest_sets)
    return [contest.draw() for _ in range(count)]


def verdicts(contest: Contest, operands: Sequence[Any]) -> dict[str, Verdict]:
    """Hold every element of ours to the answer. The peer need only agree with it as a whole."""
    # Ours goes first, or its fresh arrays could hold the right values from another's call.
    found, theirs, answers = (
        _tensors(call(*operands)) for call in (contest.ours, contest.peer, contest.answer)
    )
    faults = (_fault(x, y, contest.tolerance) for x, y in zip(found, answers, strict=True))
    fault = next((f"result {i}{words}" for i, words in enumerate(faults) if words), None)
    ours = Verdict(_error(found, answers), fault)
    if contest.peer_answer:
        answers = _tensors(contest.peer_answer(*operands))
    error = _error(theirs, answers)
    is_right = error < contest.tolerance / 2
    return {"ours": ours, "peer": Verdict(error, None if is_right else f"it is off by {error:.1%}")}


def _tensors(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _error(found: Sequence[Tensor], answers: Sequence[Tensor]) -> float:
    errors = [(x - y).norm() / y.norm() for x, y in zip(found, answers, strict=True)]
    return float(torch.stack(errors).max())


def _fault(found: Tensor, answer: Tensor, tolerance: float) -> str | None:
    if found.shape != answer.shape:
        return f" has shape {tuple(found.shape)}, and should have {tuple(answer.shape)}"
    row_size = answer.square().mean(-1, keepdim=True).sqrt()
    bound = _OWN_ROUNDING * answer.abs() + tolerance * row_size
    if (is_right := (found - answer).abs() <= bound).all():
        return None
    at = tuple(map(int, torch.unravel_index(is_right.byte().argmin(), is_right.shape)))
    return f"{list(at)} is {found[at]:.6g}, and should be {answer[at]:.6g} within {bound[at]:.2g}"


def race_eagerly(
    contenders: dict[str, Callable[..., Any]],
    operands: Sequence[Sequence[Any]],
    rounds: int,
    device: str,
) -> dict[str, Timing]:
    """The wall time of a call. A turn goes through the operands once, and waits for the GPU."""
    synchronize = torch.get_device_module(device).synchronize
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in sorted(contenders, reverse=turn % 2 == 1):
            synchronize()
            began = time.perf_counter()
            for arguments in operands:
                contenders[name](*arguments)
            synchronize()
            samples[name].append((time.perf_counter() - began) / len(operands))
    return {name: Timing(tuple(times)) for name, times in samples.items()}
