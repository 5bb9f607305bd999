"""The mainloops' machine code is no longer than it was when it was last timed."""

import json
from collections import Counter

import pytest
from record_mainloops import FORMAT, KERNELS, RECORDING, mainloops

from cutlass_edu.runtime.gpu import toolchain

pytestmark = pytest.mark.slow
RECORDED = json.loads(RECORDING.read_text(encoding="utf-8"))
COSTLY = [
    "HGMMA",
    "QGMMA",
    "HMMA",
    "FFMA",
    "UTMALDG",
    "LDG",
    "LDGSTS",
    "LDS",
    "LDSM",
    "STS",
    "LDL",
    "STL",
    "BAR",
    "SYNCS",
    "WARPGROUP",
]


@pytest.mark.parametrize("name", KERNELS)
def test_a_mainloop_has_the_recorded_instructions(name):
    assert RECORDED["format"] == FORMAT
    if toolchain.ptxas_version().split(".")[:2] != RECORDED["ptxas"].split(".")[:2]:
        pytest.skip(f"the counts are those of ptxas {RECORDED['ptxas']}")
    loops, recorded = (list(map(Counter, x)) for x in (mainloops(name), RECORDED["kernels"][name]))

    def costly(loops):
        return sorted([loop[opcode] for opcode in COSTLY] for loop in loops)

    assert costly(loops) == costly(recorded)
    # Register allocation adds or removes a move or two whenever the code around a loop changes.
    for loop, before in zip(loops, recorded, strict=True):
        assert loop.total() <= before.total() + 2, (loop - before, before - loop)
