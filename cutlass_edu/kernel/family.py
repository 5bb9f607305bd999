"""A family of kernels: all that `gemm`, the cost model and the profiler know of one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cutlass_edu.dtypes import ElementType
from cutlass_edu.epilogue import Epilogue
from cutlass_edu.hardware import WARP_SIZE
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.kernel.schedulers import SCHEDULERS, Scheduler, TileOrder
from cutlass_edu.kernel.stores import choose_epilogue
from cutlass_edu.kernel.tiled import tiled_gemm
from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.launcher import Launch
from cutlass_edu.threadblock import SharedStorage
from cutlass_edu.threadblock.two_products import Twice

if TYPE_CHECKING:
    from cutlass_edu.kernel.config import GemmConfig

FAMILIES: dict[str, "Family"] = {}
"""Every family by name, the most preferred first."""


class Description(NamedTuple):
    """How a kernel is built, for the profiler's columns.

    Attributes:
        stages: The K tiles that shared memory holds.
        warps: The warps that multiply, along (M, N).
        instruction: The (m, n, k) of the instruction that multiplies.
        oldest: The oldest architecture that can run it, such as 80.
        newest: The newest, or None if every later one can.
    """

    stages: int
    warps: tuple[int, int]
    instruction: tuple[int, int, int] = (1, 1, 1)
    oldest: int = 75
    newest: int | None = None


class Family(ABC):
    """One way to multiply, with the tiles that suit it. Subclass it, and `register_family` it.

    By default its mainloop is a `TiledMainloop`, and its kernel is `tiled_gemm`.

    Attributes:
        name: What a `GemmConfig` calls it.
        reason: Why `gemm` chose it, with ``{}`` for the type of A.
        rank: Among the families that support a product, `gemm` takes the one of highest rank. The
            library's have 10, 20 and 30.
        needs: What a product must have for the family to support it, in words.
        has_clusters: Whether its configurations may have clusters and ping-pong.
        schedule: The schedule that it runs whole tiles in. With several blocks on a multiprocessor,
            one block's epilogue overlaps another's mainloop with no help from the scheduler.
    """

    name: str
    reason = "this family has the highest rank for {}"
    rank = 0
    needs = ""
    has_clusters = False
    schedule = "data_parallel"

    @abstractmethod
    def supports(self, a_type: ElementType, b_type: ElementType, backend: Backend) -> bool:
        """Whether it can multiply these types on this GPU."""

    @abstractmethod
    def can_read(self, view: View, element: ElementType) -> bool:
        """Whether it takes an operand of shape (batch, M or N, K) as that lies in memory.

        Any other is repacked into rows along K that start on multiples of 16 bytes.
        """

    @abstractmethod
    def candidates(self, problem: Problem, backend: Backend) -> list["GemmConfig"]:
        """The tiles worth trying, the best for large problems first."""

    @abstractmethod
    def mainloop(self, config: "GemmConfig", problem: Problem, backend: Backend) -> Any:
        """Build the mainloop, or raise a ValueError that says why the configuration cannot work."""

    def check(self, config: "GemmConfig") -> None:
        """Refuse a configuration that is wrong for any problem and GPU."""
        if not self.has_clusters and (config.cluster != (1, 1) or config.pingpong):
            having = " or ".join(name for name, family in FAMILIES.items() if family.has_clusters)
            raise ValueError(f"cluster and pingpong are for the {having} family, not {self.name}")
        for name in "transposed", "clipped", "chunk", "tma_scales":
            if getattr(config, name):
                raise ValueError(f"{name} is for the hopper family, not {self.name}")

    def multiply_cycles(self, config: "GemmConfig", element: ElementType, promotes: bool) -> float:
        """The cycles that a block's arithmetic takes for one K tile; by default, in FMAs."""
        m, n, k = config.tile
        # A smaller tile spends more of its time on loading fragments.
        return m * n * k / 128 * (1 + 16 / math.sqrt(m * n))

    def describe(self, mainloop: Any, backend: Backend) -> Description:
        """Say how a mainloop of this family is built."""
        return Description(1, (mainloop.accumulators.threads // WARP_SIZE, 1))

    def scheduler(self, config: "GemmConfig", order: TileOrder) -> Scheduler:
        """The scheduler that `config` names, which visits tiles in this `order`."""
        return SCHEDULERS[config.schedule](order)

    def for_two_products(self, mainloop: Any) -> Any:
        """Make the mainloop of a problem that has two Bs take both."""
        return Twice(mainloop)

    def kernel(
        self, config: "GemmConfig", mainloop: Any, problems: Sequence[Problem], backend: Backend
    ) -> tuple[Launch, Epilogue]:
        """Choose the kernel's block and its epilogue.

        Returns:
            A launch of one block, with the arguments that come before the scheduler; and the
            epilogue.
        """
        threads = mainloop.accumulators.threads
        # The mainloop is over when the epilogue starts, so the two use the same shared memory.
        smem = SharedStorage(mainloop.shared_bytes)
        epilogue = choose_epilogue(mainloop.accumulators, problems, threads // WARP_SIZE, smem)
        launch = Launch(tiled_gemm, 1, threads, (), smem.capacity, 1, mainloop.blocks_per_sm, True)
        return launch, epilogue


def best_family(problem: Problem, backend: Backend) -> Family:
    """The family of highest rank that can multiply a problem's types on this GPU."""
    return next(f for f in FAMILIES.values() if f.supports(problem.a_type, problem.b_type, backend))


def register_family(family: Family) -> None:
    """Let a `GemmConfig` name a family, and `gemm` choose it."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be an instance of a Family, not {family!r}")
    if family.name in FAMILIES:
        raise ValueError(f"there is already a family called {family.name!r}")
    ranked = sorted([*FAMILIES.values(), family], key=lambda each: -each.rank)
    FAMILIES.clear()
    FAMILIES.update({each.name: each for each in ranked})
    forget_plans()


def unregister_family(name: str) -> None:
    """Take a family away again, as a notebook must before it registers a changed one."""
    if FAMILIES.pop(name, None) is None:
        raise ValueError(f"there is no family called {name!r}; there are {', '.join(FAMILIES)}")
    forget_plans()
