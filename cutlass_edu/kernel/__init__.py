"""Whole kernels: a scheduler, a mainloop and an epilogue, and the choices that pick them."""

from cutlass_edu.kernel.config import GemmConfig
from cutlass_edu.kernel.problem import Problem
from cutlass_edu.kernel.reduction import LastArrival
from cutlass_edu.kernel.schedulers import DataParallel, Persistent, SplitK, StreamK, TileOrder
from cutlass_edu.kernel.tiled import Task, tiled_gemm
from cutlass_edu.kernel.warp_specialized import Roles, warp_specialized_gemm

__all__ = [
    "DataParallel", "GemmConfig", "LastArrival", "Persistent", "Problem", "Roles", "SplitK",
    "StreamK", "Task", "TileOrder", "tiled_gemm", "warp_specialized_gemm",
]  # fmt: skip
