"""The simulated GPUs, and the limits that a launch must keep to."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_edu.sim.memory import SHARED_BASE
from cutlass_edu.sim.threads import Dim3

Extents = int | Sequence[int]

MAX_GRID = Dim3(2**31 - 1, 65535, 65535)
MAX_BLOCK = Dim3(1024, 1024, 64)
MAX_THREADS = 1024
MAX_CLUSTER = 8
MAX_BLOCKS_PER_SM = 32


class Gpu(NamedTuple):
    """What the simulator needs to know of a GPU."""

    sm: int
    sm_count: int
    shared_bytes: int
    threads_per_sm: int


GPUS = {
    f"sm_{sm}": Gpu(sm, sm_count, shared_kib * 1024, threads_per_sm)
    for sm, sm_count, shared_kib, threads_per_sm in (
        (75, 40, 64, 1024), (80, 108, 163, 2048), (86, 82, 99, 1536), (89, 128, 99, 1536),
        (90, 132, 227, 2048), (100, 148, 227, 2048), (120, 170, 99, 1536),
    )
}  # fmt: skip


def gpu_for(arch: str) -> Gpu:
    """The GPU that stands for an architecture such as "sm_80"."""
    if (name := str(arch).removesuffix("a")) not in GPUS:
        raise ValueError(f"arch must be one of {', '.join(GPUS)}, not {arch!r}")
    return GPUS[name]


def _as_dim3(name: str, extents: Extents, most: Dim3) -> Dim3:
    given = tuple(extents) if isinstance(extents, Sequence) else (extents,)
    try:
        found = Dim3(*map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} must be one to three integers, not {extents!r}") from None
    if min(found) < 1 or any(map(operator.gt, found, most)):
        raise ValueError(f"{name} must be from (1, 1, 1) to {tuple(most)}, not {extents!r}")
    return found


@dataclass(frozen=True)
class Geometry:
    """The shape of a launch."""

    gpu: Gpu
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int

    @staticmethod
    def checked(
        arch: str, grid: Extents, block: Extents, cluster: Extents, shared_bytes: int
    ) -> "Geometry":
        """Refuse what a GPU would."""
        gpu = gpu_for(arch)
        grid, block = _as_dim3("grid", grid, MAX_GRID), _as_dim3("block", block, MAX_BLOCK)
        cluster = _as_dim3("cluster", cluster, Dim3(MAX_CLUSTER, MAX_CLUSTER, MAX_CLUSTER))
        if block.size > MAX_THREADS:
            raise ValueError(f"block {tuple(block)} has more than {MAX_THREADS} threads")
        if cluster.size > MAX_CLUSTER or any(map(operator.mod, grid, cluster)):
            raise ValueError(
                f"cluster {tuple(cluster)} must divide grid {tuple(grid)}, "
                f"and have at most {MAX_CLUSTER} blocks"
            )
        if cluster.size > 1 and gpu.sm < 90:
            raise ValueError(f"cluster {tuple(cluster)} needs sm_90 or later, not {arch}")
        geometry = Geometry(gpu, grid, block, cluster, operator.index(shared_bytes))
        geometry.check_shared(static_bytes=0)
        return geometry

    def check_shared(self, static_bytes: int) -> None:
        """Refuse more shared memory than a block can have."""
        if not 0 <= (needed := self.shared_bytes + static_bytes) <= self.gpu.shared_bytes:
            raise ValueError(
                f"the launch needs {needed} bytes of shared memory a block, "
                f"and sm_{self.gpu.sm} has {self.gpu.shared_bytes}"
            )

    def resident_clusters(self, static_bytes: int) -> int:
        """How many clusters fit on the GPU at once, if registers are no obstacle."""
        shared = self.shared_bytes + static_bytes + SHARED_BASE
        per_sm = min(
            MAX_BLOCKS_PER_SM,
            self.gpu.threads_per_sm // self.block.size,
            (self.gpu.shared_bytes + SHARED_BASE) // shared,
        )
        return self.gpu.sm_count * per_sm // self.cluster.size
