"""How fast one warp gets through the SASS when no other is in its way.

A warp issues in order, so an instruction that needs an earlier one's result holds up all the rest.
The waits for global memory are only counted here: the replay knows how long each one takes.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.sim.estimating.constants import SCHEDULERS, Constants
from cutlass_edu.sim.estimating.events import Kind, Unit
from cutlass_edu.sim.estimating.sass import Instruction


class Pace(NamedTuple):
    """A warp's averages over all that it executes."""

    cycles: float  # for each slot of the scheduler that it takes
    loads_in_flight: float  # the loads from global memory that it starts before it needs one


def pace_of(bodies: list[list[Instruction]], trips: np.ndarray, gpu: Constants) -> Pace:
    """The pace of a kernel whose `bodies` are each executed so many times."""
    once = [_play(body, gpu) for body in bodies]
    # A loop's second trip also waits for what the first one left unfinished.
    again = [_play(body * 2, gpu) - first for body, first in zip(bodies[1:], once[1:], strict=True)]
    cycles, loads, waits = trips @ [once[0], *again]
    slots = trips @ [issue_slots(body) for body in bodies]
    return Pace(float(cycles / slots), float(loads / waits) if waits else np.inf)


def issue_slots(code: list[Instruction]) -> int:
    """A cycle of the scheduler for each instruction, and more where operands queue at a bank.

    Even and odd registers are in two banks, which each give one in a cycle and may fall one behind.
    An operand marked ``.reuse`` is kept for the next instruction that has it in the same place.

    >>> [issue_slots([Instruction("FFMA", f"R0, R2{mark}, R4, R7")] * 9) for mark in ("", ".reuse")]
    [17, 9]
    """
    kept: dict[tuple[int, int], int | None] = {}
    time, free = 0, [0, 0]
    for instruction in code:
        read = set()
        if instruction.pipe is Unit.FP32:
            for place, operand in enumerate(instruction.operands.split(",")[1:]):
                if found := re.search(r"\bR(\d+)(\.reuse)?", operand):
                    number = int(found[1])
                    if kept.get((place, number % 2)) != number:
                        read.add(number)
                    kept[place, number % 2] = number if found[2] else None
        for number in read:
            free[number % 2] = max(free[number % 2], time) + 1
        time = max(time + 1, max(free) - 1)
    return time


def _play(code: list[Instruction], gpu: Constants) -> np.ndarray:
    """The cycles that some code takes, its loads from global memory, and its waits for them."""
    ready: dict[int, float] = defaultdict(float)  # by register
    free: dict[Unit | None, float] = defaultdict(float)  # by pipe
    awaited: set[int] = set()
    time, loads, waits = 0.0, 0, 0
    for instruction in code:
        written, read = instruction.registers()
        if awaited.intersection(read):
            awaited, waits = set(), waits + 1
        if instruction.landmark is Kind.LOAD:
            awaited.update(written)
            loads += 1
        pipe, interval, latency = _timing_of(instruction, gpu)
        time = max(time, free[pipe], *(ready[each] for each in read))
        free[pipe] = time + interval
        ready.update(dict.fromkeys(written, time + latency))
        time += gpu.branch_cycles if instruction.opcode.startswith("BRA") else 1
    return np.array([time, loads, waits])


def _timing_of(instruction: Instruction, gpu: Constants) -> tuple[Unit | None, float, float]:
    """An instruction's pipe, how long it keeps its quarter of that, and its latency."""
    lanes = SCHEDULERS * WARP_SIZE
    match instruction.landmark or instruction.pipe:
        case Unit.FP32:
            return Unit.FP32, lanes / gpu.fp32_lanes, gpu.arithmetic_cycles
        case Unit.INTEGER:
            return Unit.INTEGER, lanes / gpu.integer_lanes, gpu.arithmetic_cycles
        case Unit.FP64:
            return Unit.FP64, lanes / gpu.fp64_lanes, gpu.fp64_cycles
        case Unit.SPECIAL:
            return Unit.SPECIAL, lanes / gpu.special_lanes, gpu.special_cycles
        case Kind.MMA:
            return Unit.TENSOR, 1, gpu.mma_cycles
        case Kind.SHARED_LOAD | Kind.SHUFFLE | Unit.L1:
            return Unit.L1, 1, gpu.shared_cycles
    return None, 1, gpu.arithmetic_cycles
