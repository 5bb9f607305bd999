"""The end of a GEMM: turning each sum into an element of D, and moving the tile to memory."""

from cutlass_edu.epilogue.activations import ACTIVATIONS
from cutlass_edu.epilogue.direct import DirectStore
from cutlass_edu.epilogue.functors import (
    LinearCombination,
    LinearCombinationGeneric,
    LinearCombinationRelu,
    ScaleType,
)
from cutlass_edu.epilogue.fusion import Fusion, fuse, plain
from cutlass_edu.epilogue.output_op import OutputOp, Params
from cutlass_edu.epilogue.staged import StagedStore, TmaStore
from cutlass_edu.epilogue.store import TileStore

__all__ = [
    "ACTIVATIONS", "DirectStore", "Fusion", "LinearCombination", "LinearCombinationGeneric",
    "LinearCombinationRelu", "OutputOp", "Params", "ScaleType", "StagedStore", "TileStore",
    "TmaStore", "fuse", "plain",
]  # fmt: skip
