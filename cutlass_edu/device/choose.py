"""Choosing a kernel: the best family that the GPU has, then the likeliest of its candidates."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from cutlass_edu.device.cost import estimate_table
from cutlass_edu.kernel import GemmConfig, Problem
from cutlass_edu.kernel.candidates import candidate_table, shapes_of
from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.kernel.fitted_cost import fitted_model
from cutlass_edu.kernel.fitted_tiles import unclipped_if_whole
from cutlass_edu.kernel.workload import Estimate, KernelTable, Workload
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend

MOST_WORKSPACE = 64 * 2**20
"""The bytes of workspace that a schedule may take, unless the caller asked for it."""


def choose(
    problems: Sequence[Problem], backend: Backend, split_k: int | str | None = None
) -> tuple[GemmConfig, str]:
    """Choose the configuration for one problem or a group, and say why.

    Args:
        problems: What one launch is to compute.
        backend: The GPU, real or simulated.
        split_k: As for `gemm`: None, a number of slices, or "stream".
    """
    table, work = candidate_table(problems, backend, split_k), workload(problems)
    if not table.is_fitted:
        return _fastest(table, estimate_table, work, split_k is None)
    # Every tile's height is a multiple of 8, so eight values of M can share one estimate.
    ((batch, m, n, k),) = work.shapes
    work = work._replace(shapes=((batch, m + -m % 8, n, k),))
    best, why = _remembered_fastest(table, fitted_model().estimate, work, split_k is None)
    return unclipped_if_whole(best, problems[0]), why


def _fastest(
    table: KernelTable, estimate: Callable[..., Estimate], work: Workload, may_split: bool
) -> tuple[GemmConfig, str]:
    slices = table.useful_slices(work.shapes) if may_split else table.split_k
    found, is_offered = estimate(table, np.maximum(slices, 1), work), slices > 0
    # The last key counts most. So it is the fastest of those offered whose workspace is modest.
    row = np.lexsort((found.cycles, found.workspace > MOST_WORKSPACE, ~is_offered))[0]
    best, blocks = table.config(row, slices[row]), int(found.work_tiles[row] * table.blocks[row])
    why_this_family = FAMILIES[best.family].reason.format(work.element)
    return best, (
        f"{why_this_family}; of {np.count_nonzero(is_offered)} candidates this is estimated "
        f"fastest, with {blocks} pieces of work for {table.sm_count} multiprocessors"
    )


_remembered_fastest = lru_cache(maxsize=2**14)(_fastest)


def workload(problems: Sequence[Problem]) -> Workload:
    """What the cost model needs to know of one problem or a group."""
    first = problems[0]
    (a_is_mn_major, a_pitch), (b_is_mn_major, b_pitch) = _rows_of(first.a), _rows_of(first.b)
    return Workload(
        shapes_of(problems),
        first.a_type,
        first.output_bytes / len(first.bs),
        first.fusion.is_heavy,
        (math.gcd(a_pitch, 128), math.gcd(b_pitch, 128)),
        first.promote,
        (a_is_mn_major, b_is_mn_major),
    )


def _rows_of(operand: View) -> tuple[bool, int]:
    """Whether an operand is read along M or N, and the pitch of its rows: 0 if it is repacked."""
    if operand.has_aligned_rows(16):
        return False, operand.strides[1]
    is_mn_major = operand.T.has_aligned_rows(16)
    return is_mn_major, operand.strides[2] * is_mn_major
