"""From threads' logs to the steps of warps, each with the work that it gives the units of an SM.

Warps whose first lanes take the same path have the same *role*. One warp of each role is run in
full, and the others are taken to do the same at other addresses.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.sim.checking import records
from cutlass_edu.sim.checking.counts import BANK_BYTES, BANKS, SECTOR_BYTES, wavefronts
from cutlass_edu.sim.checking.records import Operation
from cutlass_edu.sim.estimating.constants import SCHEDULERS, Constants
from cutlass_edu.sim.estimating.events import Event, Kind, Unit
from cutlass_edu.sim.estimating.lanes import (
    ABSENT,
    addresses_in,
    count_distinct,
    instructions_in,
    line_up,
)
from cutlass_edu.sim.estimating.sampling import Sampler

LINE_BYTES = 128

_ADDRESS_INSTRUCTIONS = 2
"""A guess at the integer instructions behind an access to global memory. The SASS corrects it."""

_KINDS = {
    (False, Operation.LOAD): Kind.LOAD,
    (False, Operation.STORE): Kind.STORE,
    (False, Operation.ATOMIC): Kind.ATOMIC,
    (False, Operation.CP_ASYNC_READ): Kind.CP_ASYNC,
    (True, Operation.LOAD): Kind.SHARED_LOAD,
    (True, Operation.LDMATRIX): Kind.SHARED_LOAD,
}

ACCESSES = {*_KINDS.values(), Kind.SHARED_STORE}
BOXES = (Kind.TMA_LOAD, Kind.TMA_STORE)


@dataclass(slots=True)
class Step:
    """One instruction or line, as a warp executes it.

    Attributes:
        kind, site, operands: As for an `Event`. An access's operands are its `Operation` and width.
        weight: How many executions it stands for.
        lanes: How many lanes take part.
        work: For one warp: instructions, multiply-adds, wavefronts, rows, or beyond the SM, bytes.
        latency: For a load, the cycles until its data is back when no unit is busy.
    """

    kind: Kind
    site: int
    operands: tuple[Any, ...]
    weight: float
    lanes: int
    work: dict[Unit, float]
    latency: float = 0.0


@dataclass
class Role:
    """Warps that take the same steps.

    Attributes:
        warps: Their numbers in the block.
        steps: What each does.
        addresses: By the position of a step that accesses global memory: (warp, lane).
        shared_addresses: Likewise for a load from shared memory, but only of the first warp.
    """

    warps: list[int]
    steps: list[Step] = field(default_factory=list)
    addresses: dict[int, np.ndarray] = field(default_factory=dict)
    shared_addresses: dict[int, np.ndarray] = field(default_factory=dict)


def roles_of(sampler: Sampler, block: int, constants: Constants) -> list[Role]:
    """Sample a block."""
    size = sampler.block.size
    leaders = [sampler.log_of(block, thread) for thread in range(0, size, WARP_SIZE)]
    by_path: dict[tuple[Any, ...], list[int]] = {}
    for warp, log in enumerate(leaders):
        by_path.setdefault(_path(log, sampler.events), []).append(warp)
    roles = []
    for warps in by_path.values():
        first = WARP_SIZE * warps[0]
        others = range(first + 1, min(first + WARP_SIZE, size))
        table = line_up([leaders[warps[0]], *(sampler.log_of(block, each) for each in others)])
        roles.append(_role(warps, table, [leaders[each] for each in warps], sampler, constants))
    return roles


def _path(log: np.ndarray, events: list[Event]) -> tuple[Any, ...]:
    """What a thread does, without the addresses of its accesses and its boxes."""
    boxes = {~number: event.site for number, event in enumerate(events) if event.kind in BOXES}
    return tuple(boxes.get(each, each) for each in instructions_in(log).tolist())


def _wavefronts(examples: np.ndarray, addresses: np.ndarray, constants: Constants) -> np.ndarray:
    """The cycles of each access in L1 or shared memory, which have the same banks."""
    cycles = np.zeros(len(examples))
    tags = (examples >> records.WIDTH_SHIFT & 127) * (examples > 0)  # the operation and the width
    for tag in np.unique(tags[examples > 0]).tolist():
        chosen = (tags == tag) & (examples > 0)
        operation, width = tag >> 3, 1 << (tag & 7)
        if operation == Operation.ATOMIC:  # Lanes that name the same word take turns too.
            banks = np.where(addresses[chosen] < 0, ABSENT, addresses[chosen] // BANK_BYTES % BANKS)
            cycles[chosen] = (banks[..., None] == np.arange(BANKS)).sum(axis=1).max(axis=1)
        else:
            cycles[chosen] = wavefronts(addresses[chosen], width, operation == Operation.LOAD)[0]
    is_global = (examples > 0) & ~records.is_shared(examples)
    lookups = count_distinct(addresses // LINE_BYTES) / constants.l1_lines
    return np.maximum(cycles, lookups * is_global)


def _role(
    warps: list[int], table: np.ndarray, leaders: list[np.ndarray], sampler: Sampler, gpu: Constants
) -> Role:
    addresses = addresses_in(table)
    is_event = table.min(axis=1) < 0
    examples = np.where(is_event, table.min(axis=1), (table * (addresses >= 0)).max(axis=1))
    lanes = np.where(is_event[:, None], table != 0, addresses >= 0).sum(axis=1)
    cycles, sectors = (
        _wavefronts(examples, addresses, gpu),
        count_distinct(addresses // SECTOR_BYTES),
    )
    # Each other warp is as far from this one as their first lanes are from each other.
    firsts = addresses_in(np.stack(leaders, axis=1))
    shifts = np.zeros((len(table), len(warps)), np.int64)
    shifts[table[:, 0] != 0] = (firsts - firsts[:, :1]) * (firsts >= 0) * (firsts[:, :1] >= 0)

    role, weight = Role(warps), 1.0
    for row, example in enumerate(examples.tolist()):
        if example < 0 and (event := sampler.events[~example]).kind is Kind.WEIGHT:
            weight = event.operands[0]
        elif example < 0:
            role.steps.append(_step_of_event(event, weight, int(lanes[row]), gpu))
        elif example:
            step = _step_of_access(example, weight, int(lanes[row]), cycles[row], sectors[row])
            if step.operands[0] is Operation.LDMATRIX:
                step.work[Unit.TENSOR] = (
                    _as_multiply_adds(gpu.ldmatrix_cycles, gpu) * step.lanes / WARP_SIZE
                )
            if not records.is_shared(example):
                moved = addresses[row] + shifts[row, :, None]
                role.addresses[len(role.steps)] = np.where(addresses[row] < 0, ABSENT, moved)
            elif step.kind is Kind.SHARED_LOAD:
                role.shared_addresses[len(role.steps)] = addresses[row]
            role.steps.append(step)
    return role


def _step_of_access(record: int, weight: float, lanes: int, cycles: float, sectors: int) -> Step:
    operation, is_shared = Operation(records.operation_of(record)), records.is_shared(record)
    kind = _KINDS.get((is_shared, operation), Kind.SHARED_STORE)
    work = {Unit.ISSUE: 1.0, Unit.L1: float(cycles)}
    if operation is Operation.CP_ASYNC_WRITE:  # It is the same instruction as the read.
        work[Unit.ISSUE] = 0
    elif kind is Kind.CP_ASYNC:  # The data passes through the banks once, when it is written.
        work[Unit.L1] = 0
    if not is_shared:
        work |= {Unit.ISSUE: 1 + _ADDRESS_INSTRUCTIONS, Unit.INTEGER: _ADDRESS_INSTRUCTIONS}
        onward = Unit.L2_LOADS if kind in (Kind.LOAD, Kind.CP_ASYNC) else Unit.L2_STORES
        work[onward] = float(sectors * SECTOR_BYTES)
    operands = operation, 1 << records.log_width_of(record)
    return Step(kind, records.site_of(record), operands, weight, lanes, work)


def _as_multiply_adds(cycles: float, gpu: Constants) -> float:
    """What one tensor core could have done in some cycles."""
    return cycles * gpu.wgmma_multiply_adds / SCHEDULERS


def _step_of_event(event: Event, weight: float, lanes: int, gpu: Constants) -> Step:
    work: dict[Unit, float] = {Unit.ISSUE: 1}
    match event.kind, event.operands:
        case Kind.ARITHMETIC, counts:
            work = {Unit.ISSUE: sum(count for _, count in counts), **dict(counts)}
        case Kind.SHUFFLE, _:
            work[Unit.L1] = 1
        case Kind.MMA, (multiply_adds,):
            work[Unit.TENSOR] = multiply_adds + _as_multiply_adds(gpu.mma_extra_cycles, gpu)
        case Kind.WGMMA, (multiply_adds, nbytes):
            work |= {Unit.TENSOR: multiply_adds, Unit.L1: nbytes / LINE_BYTES}
        case Kind.TMA_LOAD, (_, nbytes, rows, _, receivers):
            work |= {
                Unit.TMA: rows,
                Unit.L2_LOADS: nbytes,
                Unit.L1: receivers * nbytes / LINE_BYTES,
            }
        case Kind.TMA_STORE, (_, nbytes, rows):
            work |= {Unit.TMA: rows, Unit.L2_STORES: nbytes, Unit.L1: nbytes / LINE_BYTES}
    return Step(event.kind, event.site, event.operands, weight, lanes, work)


def at_full_length(role: Role, sampler: Sampler, block: int, gpu: Constants) -> Role:
    """A role with its pipelines' loops in full, which keeps producers and consumers in step.

    Only its first lane is run again. The other lanes are taken to do as they did at each place.
    """
    positions: dict[tuple[int, Any], list[int]] = {}
    for position, step in enumerate(role.steps):
        what = step.operands[0] if step.kind in ACCESSES else step.kind
        positions.setdefault((step.site, what), []).append(position)
    earlier = {place: itertools.cycle(each) for place, each in positions.items()}

    whole, weight = Role(role.warps), 1.0
    for entry in sampler.log_of(block, WARP_SIZE * role.warps[0], cut_pipelines=False).tolist():
        if entry < 0 and (event := sampler.events[~entry]).kind is Kind.WEIGHT:
            weight = event.operands[0]
        elif entry < 0:
            alike = earlier.get((event.site, event.kind))
            lanes = role.steps[next(alike)].lanes if alike else 1
            whole.steps.append(_step_of_event(event, weight, lanes, gpu))
        elif alike := earlier.get((records.site_of(entry), records.operation_of(entry))):
            step = role.steps[position := next(alike)]
            if (addresses := role.addresses.get(position)) is not None:
                address, before = int(addresses_in(np.array(entry))), addresses[0, 0]
                moved = addresses + (address - before) * (min(address, before) != ABSENT)
                whole.addresses[len(whole.steps)] = np.where(addresses == ABSENT, ABSENT, moved)
            whole.steps.append(replace(step, weight=weight, work=dict(step.work)))
    return whole
