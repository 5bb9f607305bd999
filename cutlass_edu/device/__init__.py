"""The top of the hierarchy: check the arguments, choose a kernel, repack, and launch."""

from cutlass_edu.device.api import gemm, grouped_gemm, plan
from cutlass_edu.device.plans import Plan
from cutlass_edu.kernel import GemmConfig

__all__ = ["GemmConfig", "Plan", "gemm", "grouped_gemm", "plan"]
