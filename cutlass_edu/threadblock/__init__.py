"""What a block does: copy tiles into shared memory, and loop over K."""

from cutlass_edu.threadblock.work import Work

__all__ = ["Work"]
