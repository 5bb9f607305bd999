"""Finding the work that only the last of some blocks does, as at the end of a reduction.

Such blocks count themselves with an atomic. A sampled block would always be the first to arrive,
so its counter is set to each value that the last one could find there.
"""

import itertools
import math

import numpy as np

from cutlass_edu.sim.errors import KernelError, TooLargeError
from cutlass_edu.sim.estimating.events import Kind
from cutlass_edu.sim.estimating.sampling import Sampler
from cutlass_edu.sim.estimating.steps import Role

_MOST_COUNTER_BYTES = 2**20


def make_last(sampler: Sampler, block: int, first_role: Role) -> float:
    """Make a block the last to arrive, if it then does more. Give the mean work as a share of its.

    The counters are taken to count the blocks along some axes of the grid.
    """
    if (counters := _counters(sampler, first_role)) is None:
        return 1
    before = counters.copy()

    def work_after(arrivals: int) -> float:
        sampler.preset = counters, arrivals
        try:
            return sampler.work_of(block, 0)
        except (KernelError, TooLargeError):  # The value is something else, such as an index.
            return 0

    groups = {math.prod(axes) for axes in itertools.product(*((1, n) for n in sampler.grid))}
    work = {blocks: work_after(blocks - 1) for blocks in sorted(groups)}
    blocks = max(work, key=work.__getitem__)
    if blocks == 1 or not work[1]:
        sampler.preset, counters[:] = None, before
        return 1
    sampler.preset = counters, blocks - 1
    return ((blocks - 1) * work[1] + work[blocks]) / (blocks * work[blocks])


def _counters(sampler: Sampler, role: Role) -> np.ndarray | None:
    """The array that a role's first atomic in global memory updates, if it is a small one."""
    for position, addresses in role.addresses.items():
        if (step := role.steps[position]).kind is Kind.ATOMIC:
            data = sampler.memory.allocations[
                int(sampler.memory.allocation_numbers(addresses.max()))
            ].data
            width = step.operands[1]
            is_counters = width >= 4 and data.size % width == 0 and data.size <= _MOST_COUNTER_BYTES
            return data.view(f"u{width}") if is_counters else None
    return None
