"""Small kernels that show what one instruction does, on a GPU or on the simulator.

A probe knows nothing of the right answer: it feeds an instruction fixed bits and gives back the
registers or memory that result. So a mistake that a model shares with our kernels still shows.
"""

from pathlib import Path

from probes import copies, matrices, scalars, waits

FORMAT_VERSION = 1
RECORDING = Path(__file__).parents[2] / "tests" / "data" / "h100_instructions.npz"

PROBES = {
    probe.name: probe for module in (scalars, copies, waits, matrices) for probe in module.probes()
}
