"""A call's launches, worked out once and then run on each call's addresses and numbers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cutlass_edu.runtime.arguments import ArgumentTable, Slot, fill_blanks, map_arrays, place_tables
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT, View
from cutlass_edu.runtime.backend import Backend
from cutlass_edu.runtime.compiling import background
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop.library import BYTE
from cutlass_edu.runtime.launcher import BoundLaunch, Launch

_MADE_UP_ADDRESS = 2**44


def in_slot(view: View, slot: int) -> View:
    """A stand-in for an array, and for any other of the same geometry and alignment."""
    pointer = _MADE_UP_ADDRESS + view.pointer % ALLOCATION_ALIGNMENT
    return View(pointer, view.shape, view.strides, view.dtype, view.device, Slot(slot, pointer))


def _relocate(view: View, pointers: Sequence[int]) -> View:
    slot, start = view.owner
    pointer = pointers[slot] + view.pointer - start
    return replace(view, pointer=pointer, owner=Slot(slot, pointers[slot]))


class _Fill(NamedTuple):
    offset: int
    word: int
    repeats: int


class Program:
    """Launches on stand-ins, and the workspace that they need, which is the last slot.

    Attributes:
        backend: Where it runs.
        launches: In the order in which they run.
        workspace_bytes: What each call must allocate.
    """

    def __init__(self, backend: Backend, workspace_slot: int) -> None:
        self.launches: list[Launch] = []
        self.workspace_bytes = 0
        self.backend = backend
        self._workspace = in_slot(View(0, (0,), (1,), BYTE, backend.device), workspace_slot)
        self._fills: list[_Fill] = []
        self._bound: list[BoundLaunch] | None = None

    def allocate(self, size: int, zeroed: bool = False) -> View:
        """Set aside some bytes of the workspace."""
        offset = self.workspace_bytes
        self.workspace_bytes += -(-max(size, 1) // ALLOCATION_ALIGNMENT) * ALLOCATION_ALIGNMENT
        if zeroed and size:
            self._fills.append(_Fill(offset, 0, -(-size // 4)))
        return self._workspace.restride((size,), (1,), offset)

    def constant(self, value: np.float32) -> View:
        """Set aside one element that holds `value`."""
        self._fills.append(_Fill(self.workspace_bytes, int(value.view(np.uint32)), 1))
        return self.allocate(4).view(np.float32)

    def add(self, launches: Sequence[Launch]) -> None:
        """Append launches, refusing any that the backend cannot start."""
        for launch in launches:
            launch.geometry(self.backend)
            if ArgumentTable in map(type, launch.args):
                launch = replace(launch, args=place_tables(launch.args, self.allocate))
            self.launches.append(launch)

    def order(self, backend: Backend) -> list[str] | None:
        """Have workers compile the kernels that a GPU lacks, as `background.order` does."""
        return background.order(partial(launch.compile, backend) for launch in self.launches)

    def run(self, pointers: Sequence[int], stream: int) -> None:
        """Start the launches. `pointers[i]` is the address, or the number's bits, of slot i."""
        device = self.backend.device
        if device is None:
            return self._simulate(pointers)
        if not driver.is_using(device):
            with driver.using(device):
                return self.run(pointers, stream)
        if self._bound is None:  # All are compiled before any starts.
            self._bound = [BoundLaunch(x, self.backend, pointers=pointers) for x in self.launches]
        for offset, word, count in self._fills:
            driver.fill(pointers[-1] + offset, word, count, stream)
        for launch in self._bound:
            launch.start(stream, pointers)
        return None

    def _simulate(self, pointers: Sequence[int]) -> None:
        if self.workspace_bytes:
            words = View.dense(pointers[-1], (self.workspace_bytes // 4,), np.uint32, None).numpy()
            words.fill(0xFFFFFFFF)  # NaN, so that using what nothing wrote shows.
            for offset, word, count in self._fills:
                words[offset // 4 :][:count] = word
        for launch in self.launches:
            args = map_arrays(launch.args, partial(_relocate, pointers=pointers))
            replace(launch, args=fill_blanks(args, pointers)).simulate(self.backend)
