"""What a warp, or a warpgroup, does: load fragments and multiply them."""

from cutlass_edu.warp.shared_tile import SharedTile
from cutlass_edu.warp.simt import SimtWarpTile
from cutlass_edu.warp.tensor_core import FragmentLoader, TensorCoreWarpTile
from cutlass_edu.warp.warp_tile import WarpTile

__all__ = ["FragmentLoader", "SharedTile", "SimtWarpTile", "TensorCoreWarpTile", "WarpTile"]
