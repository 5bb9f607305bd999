"""What a block does: copy tiles into shared memory, and loop over K."""

from cutlass_edu.threadblock.double_buffered import DoubleBufferedMainloop
from cutlass_edu.threadblock.mainloop import Mainloop
from cutlass_edu.threadblock.multistage import MultistageMainloop
from cutlass_edu.threadblock.tile_copy import TileCopy
from cutlass_edu.threadblock.work import Work

__all__ = ["DoubleBufferedMainloop", "Mainloop", "MultistageMainloop", "TileCopy", "Work"]
