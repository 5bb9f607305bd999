"""Hopper's matrix instruction: four warps multiply tiles straight out of shared memory.

It is asynchronous. The order is always `wgmma_fence`, any number of `wgmma`, `wgmma_commit`, and
a `wgmma_wait` before the sums are read or the tiles overwritten.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import int64

from cutlass_edu.arch.tensor_core import multiply_accumulate
from cutlass_edu.arch.tma import SWIZZLES
from cutlass_edu.dtypes import BF16, E4M3, E5M2, F16, S8, TF32, U8, ElementType
from cutlass_edu.layout import Layout
from cutlass_edu.runtime.instruction import (
    Predicate,
    Registers,
    Static,
    U64Reg,
    Updates,
    instruction,
)
from cutlass_edu.runtime.parts import device_function
from cutlass_edu.sim import machine
from cutlass_edu.sim.machine import CHUNK

WGMMA_M = 64
"""The rows of one instruction's product."""

WGMMA_K_BYTES = 32
"""One instruction's depth: 16 elements of 16 bits, or 32 of 8."""

# The types that can be multiplied by each other.
_FAMILIES = ((F16,), (BF16,), (TF32,), (E4M3, E5M2), (S8, U8))


def wgmma_accumulator_layout(n: int) -> Layout:
    """Map (thread of the warpgroup, register) to ``row + 64 * column`` of a 64 x n product.

    Example:
        >>> [divmod(wgmma_accumulator_layout(16)(5, register), 64)[::-1] for register in range(6)]
        [(1, 2), (1, 3), (9, 2), (9, 3), (1, 10), (1, 11)]
    """
    return Layout(((4, 8, 4), (2, 2, n // 8)), ((2 * 64, 1, 16), (64, 8, 8 * 64)))


@device_function
def matrix_descriptor(address: int, leading_bytes: int, stride_bytes: int, swizzle: int) -> Any:
    """Pack where a tile is in shared memory, and how it is laid out, into wgmma's 64 bits.

    A tile is made of atoms: 8 rows of `swizzle` bytes, as TMA writes them.

    Args:
        address: The tile's `shared_address`.
        leading_bytes: MN-major: from an atom to the next along M or N. Unused for K-major.
        stride_bytes: From an atom to the one with the next 8 rows.
        swizzle: 128, 64 or 32 bytes.
    """
    mode = 1 if swizzle == 128 else 2 if swizzle == 64 else 3
    # Each field counts units of 16 bytes. In a cluster, an address's high bits name the block.
    return (
        int64(address % 2**18 // 16)
        + (int64(leading_bytes // 16) << 16)
        + (int64(stride_bytes // 16) << 32)
        + (int64(mode) << 62)
    )


@cache
def _accumulator_places(n: int) -> np.ndarray:
    """By thread and register, the place of each sum in a row-major product."""
    column, row = np.divmod(wgmma_accumulator_layout(n)(*np.indices((128, n // 2))), WGMMA_M)
    return row * n + column


def _read_tile(
    core: Any, descriptor: int, rows: int, kind: ElementType, is_mn_major: bool
) -> np.ndarray:
    """Decode a descriptor as the hardware does, and fetch the `rows` x K tile that it names."""
    start, leading, stride = (CHUNK * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    swizzle = (0, 128, 64, 32)[descriptor >> 62 & 3]
    width = swizzle or CHUNK  # Of an atom's row.
    if is_mn_major:  # A row of an atom runs along M or N, and there is one for each k.
        k, byte = np.ix_(np.arange(16), np.arange(0, rows * kind.bytes, CHUNK))
        down, across = (stride, leading) if swizzle else (leading, stride)
        offsets = k % 8 * width + k // 8 * down + byte % width + byte // width * across
    else:
        row, byte = np.ix_(np.arange(rows), np.arange(0, WGMMA_K_BYTES, CHUNK))
        offsets = row % 8 * width + row // 8 * stride + byte % width + byte // width * leading
    chunks = core.read(SWIZZLES[swizzle](start + offsets))
    tile = chunks.reshape(len(offsets), -1).view(kind.numpy)
    return tile.T if is_mn_major else tile


def _wgmma_ptx(
    acc: Registers, a_type: ElementType, b_type: ElementType, a_mn_major: bool, b_mn_major: bool
) -> str:
    n, total = 2 * acc.size, a_type.accumulator
    if not any(a_type in family and b_type in family for family in _FAMILIES):
        raise TypeError(f"there is no wgmma of {a_type} by {b_type}")
    if acc.dtype != total.storage or n > 256 or n % (16 if a_type.is_integer and n > 24 else 8):
        raise ValueError(f"no wgmma of {a_type} has {acc.size} accumulators of {acc.dtype}")
    if a_type.bytes != 2 and (a_mn_major or b_mn_major):
        raise ValueError(f"only 16-bit operands can be MN-major, not {a_type}")
    shape = f"m{WGMMA_M}n{n}k{WGMMA_K_BYTES // a_type.bytes}"
    signs = "" if a_type.is_integer else ", 1, 1"
    transposes = f", {a_mn_major:d}, {b_mn_major:d}" if a_type.bytes == 2 else ""
    return (
        f"wgmma.mma_async.sync.aligned.{shape}.{total}.{a_type}.{b_type} "
        f"{{acc}}, {{a}}, {{b}}, {{accumulate}}{signs}{transposes};"
    )


@instruction(_wgmma_ptx, since=90)
def wgmma(
    acc: Updates,
    a: U64Reg,
    b: U64Reg,
    accumulate: Predicate,
    a_type: Static,
    b_type: Static,
    a_mn_major: Static = False,
    b_mn_major: Static = False,
) -> None:
    """Start ``acc += A @ B`` with a whole warpgroup, or ``acc = A @ B`` if not `accumulate`.

    A is 64 x K and B is K x N, where N is twice the length of `acc` and K is 32 bytes.

    Args:
        acc: This thread's share of the sums, by `wgmma_accumulator_layout`.
        a: A's `matrix_descriptor`.
        b: B's.
        accumulate: Whether `acc` holds anything yet.
        a_type: An `ElementType`.
        b_type: The same, or the other fp8 or 8-bit integer type.
        a_mn_major: Whether A's rows in shared memory run along M, not K. For 16-bit types only.
        b_mn_major: Likewise along N.
    """

    def multiply(operands: list[tuple[Any, int, int]]) -> None:
        machine.require_sm(90, "wgmma")
        _wgmma_ptx(Registers(acc.dtype, acc.size), a_type, b_type, a_mn_major, b_mn_major)
        if any(operand[1:] != (a, b) for operand in operands):
            raise ValueError("the threads of a warpgroup must all give wgmma the same descriptors")
        core, n = machine.tensor_core(), 2 * acc.size
        a_tile = _read_tile(core, a, WGMMA_M, a_type, a_mn_major)  # (M, K)
        b_tile = _read_tile(core, b, n, b_type, b_mn_major)  # (N, K)

        def step(registers: np.ndarray) -> np.ndarray:
            sums, places = np.zeros(WGMMA_M * n, acc.dtype), _accumulator_places(n)
            if accumulate:
                sums[places] = registers
            sums = multiply_accumulate(a_tile, b_tile.T, sums.reshape(WGMMA_M, n), a_type, b_type)
            return sums.ravel()[places]

        core.accumulate([operand[0] for operand in operands], step, depth=a_tile.shape[1])

    machine.warpgroup_collective("wgmma", (acc, a, b), multiply)


@instruction("wgmma.fence.sync.aligned;", since=90)
def wgmma_fence(acc: Updates = None) -> None:
    """Hand registers over to the `wgmma` that follow. Name `acc` if other code has written it."""
    machine.fence_accumulators()


@instruction("wgmma.commit_group.sync.aligned;", since=90)
def wgmma_commit() -> None:
    """Close a group: the warpgroup's `wgmma` since the last one."""
    machine.warpgroup_collective("wgmma_commit", None, lambda _: machine.tensor_core().commit())


@instruction("wgmma.wait_group.sync.aligned {pending};", since=90)
def wgmma_wait(pending: Static, acc: Updates = None) -> None:
    """Wait until only the newest `pending` groups are unfinished.

    Name `acc` before reading it, or the compiler may move the reads above the wait.
    """
    machine.warpgroup_collective("wgmma_wait", None, lambda _: machine.tensor_core().wait(pending))
