"""The end of a GEMM: turning each sum into an element of D, and moving the tile to memory."""

from cutlass_edu.epilogue.activations import ACTIVATIONS
from cutlass_edu.epilogue.functors import (
    LinearCombination,
    LinearCombinationGeneric,
    LinearCombinationRelu,
    ScaleType,
)
from cutlass_edu.epilogue.fusion import Fusion, fuse, plain
from cutlass_edu.epilogue.output_op import OutputOp, Params

__all__ = [
    "ACTIVATIONS", "Fusion", "LinearCombination", "LinearCombinationGeneric",
    "LinearCombinationRelu", "OutputOp", "Params", "ScaleType", "fuse", "plain",
]  # fmt: skip
