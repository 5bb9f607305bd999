"""The base of the mainloops that are built around another."""

from dataclasses import dataclass
from typing import Any

from cutlass_edu.thread import Part


@dataclass(frozen=True)
class WrappingMainloop(Part):
    """Runs another `TiledMainloop`, and so has that one's tile and needs.

    Attributes:
        mainloop: One in which every thread both copies and multiplies.
    """

    mainloop: Any

    @property
    def tile(self) -> tuple[int, int, int]:
        """The block's m, n and k."""
        return self.mainloop.tile

    @property
    def shared_bytes(self) -> int:
        """The shared memory that it takes."""
        return self.mainloop.shared_bytes

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks should fit on a multiprocessor."""
        return self.mainloop.blocks_per_sm
