"""The estimate of a launch, from start to finish."""

import math
import re
from collections import defaultdict
from types import FunctionType
from typing import Any

import numpy as np

from cutlass_edu import compiler_hook
from cutlass_edu.compiler_hook import MachineCode
from cutlass_edu.hardware import WARP_SIZE, Extents, Geometry, gpu_for
from cutlass_edu.sim import launch, source
from cutlass_edu.sim.errors import ranges
from cutlass_edu.sim.estimating import caches, constants, machine_code, sampling, waves
from cutlass_edu.sim.estimating.constants import Constants
from cutlass_edu.sim.estimating.events import Kind, Unit
from cutlass_edu.sim.estimating.last_block import make_last
from cutlass_edu.sim.estimating.pacing import Pace
from cutlass_edu.sim.estimating.replay import Replay, Stretch, cycles_per_amount
from cutlass_edu.sim.estimating.result import BUSY_ENOUGH, COLUMNS, LATENCY, LAUNCH, Estimate
from cutlass_edu.sim.estimating.sampling import Sampler
from cutlass_edu.sim.estimating.steps import Role, at_full_length, roles_of

_BLOCKS_TRIED = 8
_REPLAYS = 3
_LINES_BLAMED, _ROLES_SHOWN = 4, 3
_USED_ATOMIC = re.compile(r"ATOMG\S* \w+, R\d")

# What is assumed of a kernel that is not compiled.
_REGISTERS = 32
_PACE = Pace(cycles=2, loads_in_flight=8)


def estimate(
    kernel: Any,
    grid: Extents,
    block: Extents,
    *args: Any,
    shared_bytes: int = 0,
    cluster: Extents = 1,
    blocks_per_sm: int | None = None,
    compile: bool = True,
) -> Estimate:
    """Estimate how long a full-size launch would take on an H100, and what would limit it.

    A few of the kernel's threads are simulated, which takes seconds however large the grid is.
    They are not checked for races: use `run` for that, at a small size.

    Args:
        kernel: A ``@cuda.jit`` function, as for `run`.
        grid: The number of blocks, along one to three axes.
        block: The number of threads in a block, likewise.
        *args: As for `run`, at full size. The arrays are never written. Their contents matter only
            where they decide a branch or an index, so ``np.zeros`` will do for most.
        shared_bytes: Dynamic shared memory for each block.
        cluster: The number of blocks in a cluster.
        blocks_per_sm: What the compiler is told, as for `cutlass_edu.launch`. The default is what
            ``kernel[grid, block](...)`` tells it: nothing.
        compile: Whether to use the compiled kernel's registers and instructions, if there is a
            compiler here. Without them the estimate is quicker, and less accurate.

    Raises:
        KernelError: A sampled thread has a fault, or the kernel does what cannot be estimated.
        TooLargeError: A thread spins, or is in a very long ``while`` loop.

    Example:
        >>> import numpy as np
        >>> from numba import cuda
        >>> @cuda.jit
        ... def double(out, x):
        ...     out[cuda.grid(1)] = x[cuda.grid(1)] + x[cuda.grid(1)]
        >>> x, out = np.zeros(2**24, np.float32), np.zeros(2**24, np.float32)
        >>> found = estimate(double, 2**16, 256, out, x, compile=False)
        >>> found.limit, 40e-6 < found.seconds < 80e-6
        ('DRAM', True)
    """
    function = getattr(kernel, "py_func", kernel)
    if not isinstance(function, FunctionType):
        raise TypeError(f"kernel must be a @cuda.jit function, not {kernel!r}")
    geometry = Geometry.checked(gpu_for("sm_90"), grid, block, cluster, shared_bytes)
    launch._check_launch_bounds(kernel, geometry.block.size)
    gpu = constants.load()
    with sampling.sampling(function, geometry, args) as sampler:
        number, mean_work = _choose_block(sampler)
        roles = roles_of(sampler, number, gpu)
        if (share := make_last(sampler, number, roles[0])) < 1:
            roles, mean_work = roles_of(sampler, number, gpu), share * mean_work
        if sampler.has_cut_a_pipeline:
            roles = [at_full_length(role, sampler, number, gpu) for role in roles]
        code = None
        if compile:
            code = compiler_hook.compile_for_h100(kernel, args, geometry, blocks_per_sm)
        resident = _share_the_gpu(sampler, number, roles, code, gpu)
        sites, notes = source.all_sites(), _notes(sampler, code)

    pace = (code and machine_code.correct(roles, sites, code.sass, gpu)) or _PACE
    # Each replay tells the next the clock, and how busy L2 is. After the first wave SMs are out of
    # step, so each gets the L2 bandwidth that others leave unused.
    hertz, l2_crowding = gpu.clock_hertz, dict.fromkeys((Unit.L2_LOADS, Unit.L2_STORES), 1.0)
    for _ in range(_REPLAYS):
        prices = cycles_per_amount(gpu, hertz, min(geometry.grid.size, geometry.gpu.sm_count))
        replay = Replay(roles, prices, pace, l2_crowding, gpu)
        cycles, busy = _cycles_of_an_sm(replay, geometry, resident, mean_work, gpu)
        hertz = _clock(roles, mean_work * geometry.grid.size / geometry.gpu.sm_count / cycles, gpu)
        if geometry.grid.size > resident * geometry.gpu.sm_count:
            l2_crowding = {unit: busy.get(unit, 0) / cycles for unit in l2_crowding}

    seconds = gpu.launch_seconds + cycles / hertz
    units = sorted(busy, key=busy.__getitem__, reverse=True)
    limit = units[0] if busy[units[0]] >= BUSY_ENOUGH * cycles else None
    return Estimate(
        kernel=function.__name__,
        seconds=seconds,
        limit=LAUNCH if 2 * gpu.launch_seconds > seconds else str(limit or LATENCY),
        units={str(unit): busy[unit] / cycles for unit in units},
        lines=_blame(replay.stretches, limit, sites),
        timeline=_timeline(replay, roles),
        block_cycles=replay.cycles,
        resident_blocks=resident,
        waves=geometry.grid.size / (resident * geometry.gpu.sm_count),
        registers=code.registers if code else None,
        notes=notes,
    )


def _share_the_gpu(
    sampler: Sampler, block: int, roles: list[Role], code: MachineCode | None, gpu: Constants
) -> int:
    """Give the sampled block its share of the caches, and say how many blocks fit on an SM."""
    geometry = sampler.geometry
    static_bytes = code.static_shared_bytes if code else sampler.shared_plan.static_bytes
    registers = code.registers if code else _REGISTERS + sampler.fragment_registers
    geometry.check_shared(static_bytes)
    resident = waves.resident_blocks(geometry, static_bytes, registers)
    wave = min(geometry.grid.size, resident * geometry.gpu.sm_count)

    on_an_sm = math.ceil(wave / geometry.gpu.sm_count)
    l1_bytes = caches.L1_AND_SHARED_BYTES / on_an_sm - geometry.shared_bytes - static_bytes
    for role in roles:
        caches.filter_through_l1(role, l1_bytes * len(role.warps) * WARP_SIZE / geometry.block.size)
        caches.price_requests(role, gpu)
    caches.share_out_dram(roles, sampler, block, wave, gpu)
    return resident


def _choose_block(sampler: Sampler) -> tuple[int, float]:
    """The block with the most work among a few, and their mean work as a share of its."""
    count, golden = sampler.grid.size, (math.sqrt(5) - 1) / 2
    # Steps of the golden ratio spread the blocks over every axis of the grid.
    blocks = [int(count * (turn * golden % 1)) for turn in range(1, _BLOCKS_TRIED + 1)]
    is_one_wave = count <= sampler.geometry.gpu.sm_count  # The slowest block then sets the time.
    blocks += [0] * is_one_wave
    work = {each: sampler.work_of(each, sampler.block.size // 2) for each in dict.fromkeys(blocks)}
    heaviest = max(work, key=work.__getitem__)
    return heaviest, 1 if is_one_wave else float(np.mean([*work.values()])) / work[heaviest]


def _cycles_of_an_sm(
    replay: Replay, geometry: Geometry, resident: int, mean_work: float, gpu: Constants
) -> tuple[float, dict[Unit, float]]:
    """The time of the SM with the most blocks, and how much of it each unit is busy for."""
    busy: dict[Unit, float] = defaultdict(float, {Unit.STARTS: gpu.block_interval_cycles})
    for stretch in replay.stretches:
        if stretch.unit:
            busy[stretch.unit] += mean_work * stretch.cycles
    busiest = max(busy.values())
    alone = max(mean_work * replay.cycles + gpu.block_start_cycles, busiest)
    blocks = math.ceil(geometry.grid.size / geometry.gpu.sm_count)
    cycles = max(waves.cycles_of_an_sm(blocks, resident, alone, busiest), replay.cycles)
    return cycles, {unit: blocks * each for unit, each in busy.items()}


def _clock(roles: list[Role], blocks_per_cycle: float, gpu: Constants) -> float:
    """The clock, which tensor cores lower, and then so does the power that loads from L2 draw."""
    multiply_adds = l2_bytes = 0.0  # of the mean SM, in a cycle
    for role in roles:
        for step in role.steps:
            rate = step.weight * len(role.warps) * blocks_per_cycle
            multiply_adds += rate * step.operands[0] if step.kind in (Kind.MMA, Kind.WGMMA) else 0
            l2_bytes += rate * step.work.get(Unit.L2_LOADS, 0)
    if not multiply_adds:
        return gpu.clock_hertz
    load = min(multiply_adds / gpu.wgmma_multiply_adds, 1)
    fall = load * (gpu.clock_hertz - gpu.tensor_clock_hertz) + l2_bytes * gpu.hertz_per_l2_byte
    return min(gpu.clock_hertz - fall, gpu.mma_clock_hertz)


def _blame(
    stretches: list[Stretch], unit: Unit | None, sites: list[source.Site]
) -> tuple[tuple[source.Site, float], ...]:
    """The lines that keep a unit busiest, or with None, at which warps wait longest."""
    cycles: dict[source.Site, float] = defaultdict(float)
    first_on_line: dict[tuple[str, int], source.Site] = {}
    for stretch in stretches:
        if stretch.unit is unit:
            site = sites[stretch.site]
            cycles[first_on_line.setdefault((site.file, site.line), site)] += stretch.cycles
    worst = sorted(cycles, key=cycles.__getitem__, reverse=True)[:_LINES_BLAMED]
    shares = ((site, cycles[site] / sum(cycles.values())) for site in worst)
    return tuple((site, share) for site, share in shares if share >= 0.01)


def _timeline(replay: Replay, roles: list[Role]) -> dict[str, tuple[float, ...]]:
    rows: dict[str, list[tuple[float, float]]] = defaultdict(list)
    names = [f"warp{'s' * (len(x.warps) > 1)} {ranges(x.warps)}"[:24] + " waiting" for x in roles]
    for unit, role, _, start, cycles in replay.stretches:
        if unit or role < _ROLES_SHOWN:
            rows[str(unit or names[role])].append((start, cycles))
    edges = np.linspace(0, max(replay.cycles, 1), COLUMNS + 1)
    timeline = {}
    for name, stretches in rows.items():
        starts, lengths = np.transpose(stretches)
        busy_by = np.clip(edges[:, None] - starts, 0, lengths).sum(axis=1)
        timeline[name] = tuple(np.minimum(np.diff(busy_by) / np.diff(edges), 1).tolist())
    return timeline


def _notes(sampler: Sampler, code: MachineCode | None) -> tuple[str, ...]:
    notes = []
    if code is None:
        notes.append("The kernel was not compiled, so its registers and instructions are guessed.")
    elif _USED_ATOMIC.search(code.sass) and not sampler.preset:
        notes.append("It uses an atomic's result, so other threads may do more or less than these.")
    arrays = sampler.memory.origins()
    if large := [name for name, _, low, high in arrays if high - low > sampling.MOST_COPIED_BYTES]:
        limit = sampling.MOST_COPIED_BYTES // 2**20
        notes.append(f"Taken to hold zeros, being over {limit} MiB: {', '.join(large)}.")
    return tuple(notes)
