"""Which level of memory serves each load: L1 within a block, and L2 between blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cutlass_edu.hardware import WARP_SIZE, Dim3
from cutlass_edu.sim.checking import records
from cutlass_edu.sim.checking.counts import SECTOR_BYTES
from cutlass_edu.sim.estimating.constants import Constants
from cutlass_edu.sim.estimating.events import Kind, Unit
from cutlass_edu.sim.estimating.lanes import ABSENT, addresses_in, count_distinct, distinct
from cutlass_edu.sim.estimating.sampling import Sampler
from cutlass_edu.sim.estimating.steps import BOXES, LINE_BYTES, Role, Step

L1_AND_SHARED_BYTES = 256 * 1024
DRAM_READ_BYTES = 64
"""L2 fetches sectors from DRAM in pairs."""
SLICE_BYTES = 512
"""About so many bytes in a row are in one slice of L2, which does one atomic at a time."""

_LOADS = (Kind.LOAD, Kind.CP_ASYNC, Kind.TMA_LOAD)


class _Stream(NamedTuple):
    """The loads from one array, or the stores to it."""

    array: int
    is_load: bool


def _touches(role: Role, positions: list[int], size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each piece of `size` bytes that a step touches: that step, and the last to touch it.

    Steps are numbered by their place in `positions`, and `ABSENT` stands for none.
    """
    pieces = distinct(np.stack([role.addresses[each].ravel() for each in positions]) // size)
    steps, pieces = np.nonzero(pieces != ABSENT)[0], pieces[pieces != ABSENT]
    order = np.argsort(pieces, kind="stable")
    steps, pieces = steps[order], pieces[order]
    is_repeat = np.concatenate([[False], pieces[1:] == pieces[:-1]])
    return steps, np.where(is_repeat, np.roll(steps, 1), ABSENT)


def _first_touches(role: Role, positions: list[int], size: int) -> np.ndarray:
    """The bytes that each step is the first to touch, in pieces of `size`."""
    steps, before = _touches(role, positions, size)
    return size * np.bincount(steps[before == ABSENT], minlength=len(positions))


def _passes_l1_by(step: Step) -> bool:
    return step.kind is Kind.TMA_LOAD or (step.kind is Kind.CP_ASYNC and step.operands[1] == 16)


def filter_through_l1(role: Role, capacity: float) -> None:
    """Leave each load with only the bytes that L1 must fetch from L2.

    A sector is still there if the role has brought in fewer than `capacity` bytes of other lines
    since it last asked for it.
    """
    steps = {each: role.steps[each] for each in role.addresses}
    loads = {at: step for at, step in steps.items() if step.kind in _LOADS}
    if not (positions := [at for at, step in loads.items() if not _passes_l1_by(step)]):
        return
    weights = [steps[each].weight for each in positions]
    brought_in = np.cumsum(_first_touches(role, positions, LINE_BYTES) * weights)
    asking, before = _touches(role, positions, SECTOR_BYTES)
    is_miss = (before == ABSENT) | (brought_in[asking] - brought_in[before] > capacity)
    misses = np.bincount(asking[is_miss], minlength=len(positions))
    for position, count in zip(positions, misses.tolist(), strict=True):
        steps[position].work[Unit.L2_LOADS] = count * SECTOR_BYTES / len(role.warps)


def price_requests(role: Role, gpu: Constants) -> None:
    """Charge for L2's requests, one for each line, where they take longer than their bytes."""
    if not role.addresses:
        return
    addresses = np.stack([each[0] for each in role.addresses.values()])
    words, sectors, lines = (count_distinct(addresses // n) for n in (4, SECTOR_BYTES, LINE_BYTES))
    bytes_per_request = SECTOR_BYTES * sectors / lines
    least = {
        Unit.L2_LOADS: gpu.l2_load_bytes_per_second / gpu.l2_loads_per_second,
        Unit.L2_STORES: gpu.l2_store_bytes_per_second / gpu.l2_stores_per_second,
    }
    for row, position in enumerate(role.addresses):
        step = role.steps[position]
        for unit in least.keys() & step.work.keys():
            step.work[unit] *= max(least[unit] / float(bytes_per_request[row]), 1)
        if step.kind is Kind.ATOMIC:  # L2 updates a sector at once, but each word only once.
            step.work[Unit.ATOMICS] = float(sectors[row] + step.lanes - words[row])


def _footprints(role: Role, sampler: Sampler) -> Iterator[tuple[_Stream, Step, float]]:
    """Each access to global memory, with the bytes that no earlier one of its role has touched."""
    array_at = sampler.memory.allocation_numbers
    for is_load, size in ((True, DRAM_READ_BYTES), (False, SECTOR_BYTES)):
        positions = [at for at in role.addresses if (role.steps[at].kind in _LOADS) == is_load]
        if positions:
            arrays = array_at(np.array([role.addresses[each][0].max() for each in positions]))
            new = _first_touches(role, positions, size)
            for position, array, nbytes in zip(
                positions, arrays.tolist(), new.tolist(), strict=True
            ):
                yield _Stream(array, is_load), role.steps[position], nbytes
    seen = set()
    for step in role.steps:
        if step.kind in BOXES:
            address, nbytes = step.operands[:2]
            stream = _Stream(int(array_at(address)), step.kind is Kind.TMA_LOAD)
            yield stream, step, nbytes * len(role.warps) * ((stream, address) not in seen)
            seen.add((stream, address))


def _addresses_by_array(sampler: Sampler, block: int, roles: list[Role]) -> dict[int, set[int]]:
    """Where in global memory the first thread of each role goes, in some block."""
    log = np.concatenate([sampler.log_of(block, WARP_SIZE * role.warps[0]) for role in roles])
    events = (sampler.events[~entry] for entry in np.unique(log[log < 0]).tolist())
    addresses = addresses_in(log[(log > 0) & ~records.is_shared(log)]).tolist()
    addresses += [event.operands[0] for event in events if event.kind in BOXES]
    found: dict[int, set[int]] = {}
    arrays = sampler.memory.allocation_numbers(np.array(addresses)).tolist()
    for array, address in zip(arrays, addresses, strict=True):
        found.setdefault(array, set()).add(address)
    return found


def _axes_that_move(sampler: Sampler, block: int, roles: list[Role]) -> dict[int, list[int]]:
    """By array, the axes of the grid along which blocks use different parts of it."""
    grid, own = sampler.grid, _addresses_by_array(sampler, block, roles)
    moving: dict[int, list[int]] = {array: [] for array in own}
    for axis, extent in enumerate(grid):
        if extent > 1:
            index = list(grid.position(block))
            index[axis] = (index[axis] + max(extent // 3, 1)) % extent
            others = _addresses_by_array(sampler, grid.number(Dim3(*index)), roles)
            for array, addresses in own.items():
                moving[array] += [axis] * (others.get(array) != addresses)
    return moving


def _written_first(role: Role, sampler: Sampler) -> set[int]:
    """The arrays that a role stores to before it loads from them."""
    starts = np.array([addresses[0].max() for addresses in role.addresses.values()])
    first: dict[int, Kind] = {}
    for at, array in zip(role.addresses, sampler.memory.allocation_numbers(starts), strict=True):
        first.setdefault(int(array), role.steps[at].kind)
    return {array for array, kind in first.items() if kind is Kind.STORE}


def share_out_dram(
    roles: list[Role], sampler: Sampler, block: int, wave: int, gpu: Constants
) -> None:
    """Give each access its share of the launch's DRAM traffic, and each load its latency.

    Blocks that run together, a `wave` of them, fetch what they have in common only once. If all
    that a wave touches fits in L2, the whole launch does so.
    """
    accesses = [(role, *each) for role in roles for each in _footprints(role, sampler)]
    footprints: dict[_Stream, float] = defaultdict(float)
    for _, stream, step, nbytes in accesses:
        footprints[stream] += step.weight * nbytes
    grid, moving = sampler.grid, _axes_that_move(sampler, block, roles)
    first_wave = np.array([grid.position(number) for number in range(wave)])

    by_a_wave, by_the_launch = {}, {}
    for stream, footprint in footprints.items():
        axes = moving.get(stream.array, [0, 1, 2])
        size = sampler.memory.allocations[stream.array].data.size
        parts = len({tuple(index) for index in first_wave[:, axes].tolist()})
        by_a_wave[stream] = min(footprint * parts, size)
        by_the_launch[stream] = min(footprint * math.prod(grid[axis] for axis in axes), size)
    # Each half of L2 keeps its own copy of what the SMs near it read.
    capacity = sampler.geometry.gpu.l2_bytes / 2
    fits, workspaces = sum(by_a_wave.values()) <= capacity, _written_first(roles[0], sampler)

    for role, stream, step, nbytes in accesses:
        if not footprints[stream]:
            continue
        every_wave = by_a_wave[stream] * grid.size / wave
        traffic = by_the_launch[stream] if fits else max(every_wave, by_the_launch[stream])
        if stream.is_load and stream.array in workspaces and by_a_wave[stream] <= capacity:
            traffic = 0  # What the launch has stored is still in L2.
        step.work[Unit.DRAM] = traffic / grid.size * nbytes / footprints[stream] / len(role.warps)
        if step.kind in _LOADS:
            # Blocks that share a line ask for it at about the same time, so all of them wait.
            from_dram = min(traffic / every_wave, 1) * (nbytes > 0)
            step.latency = _latency(step, from_dram, gpu)
        elif step.kind is Kind.ATOMIC:
            step.work[Unit.ATOMICS] /= math.ceil(by_a_wave[stream] / SLICE_BYTES)


def _latency(step: Step, from_dram: float, gpu: Constants) -> float:
    if not step.work[Unit.L2_LOADS]:
        return gpu.l1_cycles
    extra = gpu.tma_extra_cycles * (step.kind is Kind.TMA_LOAD)
    return gpu.l2_cycles + from_dram * (gpu.dram_cycles - gpu.l2_cycles) + extra
