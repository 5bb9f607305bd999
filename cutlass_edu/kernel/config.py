"""The choices that make one GEMM kernel."""

import operator
from dataclasses import dataclass
from typing import Any

from cutlass_edu.kernel.family import FAMILIES
from cutlass_edu.kernel.schedulers import SCHEDULERS

_LARGEST_CLUSTER = 8
_LENGTHS = {"tile": 3, "cluster": 2, "warps": 2, "stages": 0, "split_k": 0, "band": 0, "chunk": 0}


@dataclass(frozen=True)
class GemmConfig:
    """A kernel's family, tile, pipeline and schedule. It checks what needs no GPU to check.

    Attributes:
        family: "hopper" (TMA and wgmma), "multistage" (``mma.sync``) or "simt" (no tensor cores);
            or the name of one from `kernel.register_family`.
        tile: The (m, n, k) that a block works on at a time. Hopper's k is 128 bytes. With two
            Bs, Hopper's n is shared between them, and the other families compute n of each.
        stages: How many K tiles shared memory holds. None leaves it to the family.
        cluster: Hopper only: the blocks along (M, N) that share their loads.
        schedule: How the tiles are shared among blocks:

            - "data_parallel": one block for each.
            - "persistent": as many blocks as fit on the GPU take them in turn.
            - "split_k_serial": each is cut into `split_k` slices, and the last to finish adds
              them all up, in order.
            - "split_k_parallel": likewise, but a second kernel adds them up.
            - "stream_k": every block gets an equal number of K tiles.
            - the name of one from `kernel.register_scheduler`.
        split_k: The slices of a split-K schedule. There is at most one for each K tile.
        warps: Not for Hopper: the warps along (M, N). None leaves it to the family.
        pingpong: Hopper only: two warpgroups take alternate tiles, so that each one's epilogue
            runs beside the other's mainloop. Otherwise they share every tile.
        band: Tiles are visited in bands of this many rows, so that neighbours share L2. None
            chooses it from the tile.
        transposed: Hopper only: wgmma computes D's transpose. The tile's n is then a multiple of
            64 and its m any multiple of 8, and not the other way round. Not with two Bs.
        clipped: Hopper only: a tile at an edge of A or B is fetched only as far as that edge,
            and not filled with zeros.
        chunk: Hopper only: how many of the tile's columns (its rows, if `transposed`) a warp
            stages and stores at a time, where the output's type and order allow it. It is a
            multiple of 8 that divides their number. None leaves it to the family.
        tma_scales: Hopper only: block scales come through the pipeline, beside the tiles that
            they scale, if one of their axes is contiguous and the other has a pitch of whole 16
            bytes. Consumers load any others, and a row-major A's, ahead from global memory.

    Example:
        >>> print(GemmConfig("hopper", (128, 256, 64), stages=4, cluster=(2, 1)))
        hopper_128x256x64_4stage_2x1cluster_data_parallel
    """

    family: str
    tile: tuple[int, int, int]
    stages: int | None = None
    cluster: tuple[int, int] = (1, 1)
    schedule: str = "data_parallel"
    split_k: int = 1
    warps: tuple[int, int] | None = None
    pingpong: bool = False
    band: int | None = None
    transposed: bool = False
    clipped: bool = False
    chunk: int | None = None
    tma_scales: bool = False

    def __post_init__(self) -> None:
        for name, known in (("family", tuple(FAMILIES)), ("schedule", tuple(SCHEDULERS))):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}")
        for name, length in _LENGTHS.items():
            value = getattr(self, name)
            if value is not None or name not in ("warps", "stages", "band", "chunk"):
                object.__setattr__(self, name, _positive(name, value, length))
        for name in "transposed", "clipped", "tma_scales":
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.split_k > 1 and not self.schedule.startswith("split_k"):
            raise ValueError(
                f"split_k={self.split_k} needs a split-K schedule, not {self.schedule}"
            )
        FAMILIES[self.family].check(self)
        if self.cluster[0] * self.cluster[1] > _LARGEST_CLUSTER:
            raise ValueError(f"cluster {self.cluster} has more than {_LARGEST_CLUSTER} blocks")

    def __str__(self) -> str:
        """A name for the kernel, such as the profiler lists."""
        words = [
            self.family,
            _crossed(self.tile),
            self.warps and f"{_crossed(self.warps)}warp",
            self.stages and f"{self.stages}stage",
            self.cluster != (1, 1) and f"{_crossed(self.cluster)}cluster",
            self.pingpong and "pingpong",
            self.schedule,
            self.split_k > 1 and f"{self.split_k}slice",
            self.band and f"{self.band}band",
            self.transposed and "transposed",
            self.clipped and "clipped",
            self.chunk and f"{self.chunk}chunk",
            self.tma_scales and "tmascales",
        ]
        return "_".join(str(word) for word in words if word)


def _crossed(extents: tuple[int, ...]) -> str:
    return "x".join(map(str, extents))


def _positive(name: str, value: Any, length: int) -> Any:
    """A positive integer, or a tuple of `length` of them."""
    wanted = f"{length} positive integers" if length else "a positive integer"
    try:
        numbers = tuple(map(operator.index, value if length else [value]))
    except TypeError:
        raise TypeError(f"{name} must be {wanted}, not {value!r}") from None
    if len(numbers) != max(length, 1) or min(numbers) < 1:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return numbers if length else numbers[0]
