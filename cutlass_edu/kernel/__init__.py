"""Whole kernels: a scheduler, a mainloop and an epilogue, and the choices that pick them."""

from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.family import Description, Family, register_family, unregister_family
from cutlass_edu.kernel.hopper import HOPPER
from cutlass_edu.kernel.multistage import MULTISTAGE
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.quantized import QUANTIZED_MMA_SYNC, QUANTIZED_STREAMING, QUANTIZED_WGMMA
from cutlass_edu.kernel.reduction import LastArrival
from cutlass_edu.kernel.schedulers import (
    DataParallel,
    Persistent,
    Schedule,
    Scheduler,
    SplitK,
    StreamK,
    TileOrder,
    register_scheduler,
)
from cutlass_edu.kernel.simt import SIMT
from cutlass_edu.kernel.tiled import Task, tiled_gemm
from cutlass_edu.kernel.turns import Turn
from cutlass_edu.kernel.warp_specialized import Roles, warp_specialized_gemm

for _family in HOPPER, MULTISTAGE, SIMT, QUANTIZED_WGMMA, QUANTIZED_STREAMING, QUANTIZED_MMA_SYNC:
    register_family(_family)

__all__ = [
    "DataParallel", "Description", "Family", "GemmConfig", "LastArrival", "Persistent", "Problem",
    "Roles", "Schedule", "Scheduler", "SplitK", "StreamK", "Task", "TileOrder", "Turn",
    "register_family", "register_scheduler", "tiled_gemm", "unregister_family",
    "warp_specialized_gemm",
]  # fmt: skip
