"""The H100's rates and latencies. ``h100.json`` holds them, and says where each came from."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1
FILE = Path(__file__).with_name("h100.json")
SCHEDULERS = 4
"""An SM has four quarters, each with a warp scheduler, arithmetic pipes and a tensor core."""


@dataclass(frozen=True)
class Constants:
    """Rates are for one SM in one cycle, unless they are per second: those are the whole GPU's."""

    clock_hertz: float
    mma_clock_hertz: float  # the most that it is while any tensor core is in use
    tensor_clock_hertz: float  # with them all always busy, which reaches the power limit
    hertz_per_l2_byte: float  # how much further it falls, for each byte an SM loads in a cycle
    launch_seconds: float
    block_start_cycles: float  # from the end of one block to the first instruction of the next
    block_interval_cycles: float  # the least time between the starts of two blocks on an SM
    barrier_cycles: float

    fp32_lanes: float
    integer_lanes: float
    fp64_lanes: float
    special_lanes: float
    arithmetic_cycles: float  # from one instruction to another that needs its result
    fp64_cycles: float
    special_cycles: float
    branch_cycles: float
    wgmma_multiply_adds: float  # of 16-bit operands
    mma_extra_cycles: float  # for which mma.sync keeps a tensor core, beyond its multiply-adds
    ldmatrix_cycles: float  # for which a tensor core waits while ldmatrix fills four registers
    mma_cycles: float

    shared_cycles: float
    l1_cycles: float
    l1_lines: float  # the tags that L1 looks up
    l2_cycles: float
    dram_cycles: float
    tma_extra_cycles: float
    tma_rows: float
    sm_load_bytes: float  # from L2
    l2_load_bytes_per_second: float  # when several SMs want each line
    l2_store_bytes_per_second: float  # counted in whole sectors
    l2_loads_per_second: float  # of lines, however little of each is wanted
    l2_stores_per_second: float
    dram_bytes_per_second: float
    atomic_cycles: float  # between two atomics on one word of global memory


@functools.cache
def load(path: Path = FILE) -> Constants:
    """Read the constants from a file."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    if (found := stored.get("format")) != FORMAT:
        raise ValueError(f"{path} is in format {found}, and this version reads {FORMAT}")
    return Constants(**{name: entry["value"] for name, entry in stored["constants"].items()})
