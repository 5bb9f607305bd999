"""Correcting the steps' instruction counts from the compiled kernel's SASS.

The samples say how many loads, stores, barriers and matrix instructions a block executes. The SASS
says how many of each are in the body of each loop. That gives the number of times that each loop
goes round, however it was unrolled, and so the count of every other instruction.
"""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from cutlass_edu.sim.checking.records import Operation
from cutlass_edu.sim.estimating.constants import Constants
from cutlass_edu.sim.estimating.events import PIPES, Kind, Unit
from cutlass_edu.sim.estimating.merging import merge_shared_loads
from cutlass_edu.sim.estimating.pacing import Pace, issue_slots, pace_of
from cutlass_edu.sim.estimating.sass import LANDMARKS, Instruction, bodies_of
from cutlass_edu.sim.estimating.steps import ACCESSES, Role, Step
from cutlass_edu.sim.source import Site

_ROUNDS = 300


def _contents(body: list[Instruction]) -> Counter[Any]:
    """A body's instructions by `Unit`, and its landmarks by `Kind`. Accesses count by bytes."""
    counts = Counter[Any]({Unit.ISSUE: issue_slots(body)})
    for each in body:
        if each.pipe:
            counts[each.pipe] += max(each.nbytes // 4, 1) if each.pipe is Unit.L1 else 1
        if each.landmark:
            counts[each.landmark] += each.nbytes if each.landmark in ACCESSES else 1
        counts[Kind.ARITHMETIC] += bool(re.match(r"[FD](FMA|ADD|MUL)", each.opcode))
    return counts


def _landmark(step: Step) -> float:
    """What a step adds to the count of its kind."""
    if step.kind is Kind.ARITHMETIC:
        return step.work.get(Unit.FP32, 0) + step.work.get(Unit.FP64, 0)
    if step.kind in ACCESSES:
        return float(step.operands[1] * (step.operands[0] is not Operation.CP_ASYNC_WRITE))
    return 1


def _trips(contents: list[Counter[Any]], found: dict[Any, float], warps: int) -> np.ndarray:
    """How often a block's warps execute each body, for the landmarks to be those `found`."""
    kinds = [kind for kind in LANDMARKS.values() if found[kind]]
    loops = np.array([[each[kind] for each in contents[1:]] for kind in kinds], float)
    loops = loops.reshape(len(kinds), len(contents) - 1)
    totals = np.array([found[kind] for kind in kinds], float)
    wanted = np.maximum(totals - warps * np.array([contents[0][kind] for kind in kinds]), 0)
    loops, wanted = loops / totals[:, None], wanted / totals
    # Richardson-Lucy iteration, which keeps the counts positive. An unrolled loop and its remainder
    # fit equally well, so it starts with far more on the longer.
    trips = np.array([each[Unit.ISSUE] for each in contents[1:]], float) ** 3
    for _ in range(_ROUNDS):
        ratios = wanted / np.maximum(loops @ trips, 1e-30)
        trips *= ratios @ loops / np.maximum(loops.sum(axis=0), 1e-30)
    trips = np.concatenate([[warps], trips])

    # A loop with no landmarks has the arithmetic that the others do not account for.
    arithmetic = np.array([each[Kind.ARITHMETIC] for each in contents])
    if (bare := arithmetic * np.concatenate([[False], loops.sum(axis=0) == 0])).any():
        trips[bare.argmax()] = max(found[Kind.ARITHMETIC] - arithmetic @ trips, 0) / bare.max()
    return trips


def _shared_load_widths(body: list[Instruction]) -> list[int]:
    """The bytes of each load from shared memory, between the two barriers that have the most."""
    stretches: list[list[int]] = [[]]
    for each in body:
        if each.landmark is Kind.BARRIER:
            stretches.append([])
        elif re.match(r"LDS\b", each.opcode):
            stretches[-1].append(each.nbytes)
    return max(stretches, key=sum)


def correct(roles: list[Role], sites: list[Site], sass: str, gpu: Constants) -> Pace | None:
    """Scale the steps' instructions to the SASS's, and say at what pace a warp issues them."""
    bodies = bodies_of(sass)
    if widths := max(map(_shared_load_widths, bodies), key=sum):
        for role in roles:
            merge_shared_loads(role, sites, widths)
    steps = [(step, step.weight * len(role.warps)) for role in roles for step in role.steps]
    sampled: dict[Kind | Unit, float] = defaultdict(float)
    for step, executions in steps:
        sampled[step.kind] += executions * _landmark(step)
        for unit, amount in step.work.items():
            sampled[unit] += executions * amount
    if not sampled[Unit.ISSUE]:
        return None
    contents = [_contents(body) for body in bodies]
    trips = _trips(contents, sampled, sum(len(role.warps) for role in roles))
    # A loop of integer arithmetic alone cannot be counted, so then the sampled counts are kept.
    is_complete = all(any(each[kind] for kind in Kind) for each in contents[1:])

    # Arithmetic that the samples saw stays on its lines, and the rest is spread over all of them.
    for unit in (Unit.L1, *PIPES, Unit.ISSUE):
        count = float(trips @ [each[unit] for each in contents])
        seen = 0 if unit is Unit.L1 else sampled[unit]
        scale = count / seen if is_complete and count < seen else 1
        unseen = max(count - seen, 0) / sampled[Unit.ISSUE]
        for step, _ in steps:
            if amount := scale * step.work.get(unit, 0) + unseen * step.work[Unit.ISSUE]:
                step.work[unit] = amount
    return pace_of(bodies, trips, gpu)
