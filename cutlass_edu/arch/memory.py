"""Moving data between global memory, shared memory and registers.

An instruction names memory by an array and an index, or by a `Tensor` and a coordinate. The
`Fragment` decides how many bytes move. More than one element needs a contiguous last axis and an
address that is a multiple of the width. The destination always comes first.
"""

from typing import Any

import numpy as np

from cutlass_edu.runtime.instruction import (
    GlobalArray,
    Index,
    Predicate,
    Reads,
    Registers,
    SharedArray,
    Static,
    U32Reg,
    Updates,
    Writes,
    instruction,
)
from cutlass_edu.runtime.parts import builtin, storage_of
from cutlass_edu.sim import machine
from cutlass_edu.sim.machine import GLOBAL, SHARED, Operation

_CACHE_HINTS = {
    "always": ".L2::128B",
    "global": ".cg",
    "streaming": ".cs",
    "last_use": ".lu",
}


def _width(fragment: Registers) -> str:
    """The PTX suffix that moves a whole fragment, such as ``.v4.b32``."""
    if fragment.nbytes not in (1, 2, 4, 8, 16):
        raise ValueError(f"one access moves 1, 2, 4, 8 or 16 bytes, not {fragment.nbytes}")
    vector = f".v{fragment.register_count}" if fragment.register_count > 1 else ""
    return f"{vector}.b{fragment.bits}"


def _hint(cache: str) -> str:
    if cache not in _CACHE_HINTS:
        raise ValueError(f"cache must be one of {', '.join(_CACHE_HINTS)}, not {cache!r}")
    return _CACHE_HINTS[cache]


def _matrix_count(fragment: Registers) -> int:
    if fragment.nbytes not in (4, 8, 16):
        raise ValueError(f"the fragment must be 1, 2 or 4 registers, not {fragment.nbytes} bytes")
    return fragment.nbytes // 4


def _matrices(fragment: Registers, transpose: bool) -> str:
    """The PTX suffix for as many 8 x 8 matrices as the fragment has registers."""
    return f".sync.aligned.m8n8.x{_matrix_count(fragment)}{'.trans' * transpose}.shared.b16"


@builtin
def shared_buffer(shape: int | tuple[int, ...], dtype: Any, offset: int = 0) -> Any:
    """View part of the block's dynamic shared memory as a row-major array.

    That memory starts on a multiple of 1024 bytes, so a buffer is as aligned as its offset.

    Args:
        shape: Constants.
        dtype: A NumPy or Numba type, or an `ElementType`, which stands for its storage.
        offset: Where it starts, in bytes.
    """
    return machine.dynamic_shared_array(shape, storage_of(dtype), offset)


@instruction("mov.u32 {result}, {array};", pure=True)
def shared_address(array: SharedArray, index: Index) -> U32Reg:
    """Find the 32-bit address of an element of shared memory."""
    return machine.shared_offset(array, index)


@instruction(
    lambda fragment, cache: (
        f"@{{guard}} ld.global{_hint(cache)}{_width(fragment)} {{fragment}}, [{{array}}];"
    )
)
def global_load(
    fragment: Updates,
    array: GlobalArray,
    index: Index,
    guard: Predicate = True,
    cache: Static = "always",
) -> None:
    """Load 1 to 16 bytes. Under a false guard nothing is read, and the fragment keeps its value.

    `cache` is a hint: "always" (every level), "global" (L2 only), "streaming" or "last_use".
    """
    _hint(cache)
    if guard:
        machine.load(GLOBAL, fragment, array, index)
    else:
        machine.skip(Operation.LOAD)


@instruction(
    lambda fragment: f"@{{guard}} ld.global.nc{_width(fragment)} {{fragment}}, [{{array}}];",
    pure=True,
)
def global_load_nc(
    fragment: Updates, array: GlobalArray, index: Index, guard: Predicate = True
) -> None:
    """`global_load` for memory that the kernel never writes, so that equal loads may be merged.

    No fence orders it, not even `griddepcontrol_wait`. A kernel that is launched as dependent
    must not use it for anything that the kernel before it writes.
    """
    global_load(fragment, array, index, guard)


@instruction("mov.u32 {result}, 0;")
def ordering_token() -> U32Reg:
    """Give a value that the compiler cannot compute before the barriers that precede this call."""
    return 0


@instruction("")
def allow_unwritten_operands() -> None:
    """Tell the simulator that this kernel's wgmmas read unwritten shared memory on purpose.

    It reads as NaN there, so a result that does depend on it still shows.
    """
    machine.allow_unwritten_operands()


@instruction("")
def compute_here(fragment: Updates) -> None:
    """Keep the compiler from putting off the work that fills `fragment` until it is used.

    Putting it off would keep that work's operands in registers, and they may be far more. This
    leaves nothing in the PTX, so it binds NVVM and not ``ptxas``.
    """


@instruction(
    lambda fragment: f"@{{guard}} ld.global{_width(fragment)} {{fragment}}, [{{array}}];",
    pure=True,
)
def mergeable_load(
    fragment: Updates, array: GlobalArray, index: Index, guard: Predicate, token: U32Reg
) -> None:
    """A coherent `global_load` of memory that has not changed since an `ordering_token` was made.

    The compiler may merge equal loads. It cannot move one above the token, which it takes as an
    operand, and so not above the wait for the previous kernel.
    """
    global_load(fragment, array, index, guard)


@instruction(lambda fragment: f"@{{guard}} st.global{_width(fragment)} [{{array}}], {{fragment}};")
def global_store(
    array: GlobalArray, index: Index, fragment: Reads, guard: Predicate = True
) -> None:
    """Store 1 to 16 bytes, or nothing under a false guard."""
    if guard:
        machine.store(GLOBAL, array, index, fragment)
    else:
        machine.skip(Operation.STORE)


@instruction(lambda fragment: f"ld.shared{_width(fragment)} {{fragment}}, [{{array}}];")
def shared_load(fragment: Writes, array: SharedArray, index: Index) -> None:
    """Load 1 to 16 bytes of shared memory."""
    machine.load(SHARED, fragment, array, index)


@instruction(lambda fragment: f"st.shared{_width(fragment)} [{{array}}], {{fragment}};")
def shared_store(array: SharedArray, index: Index, fragment: Reads) -> None:
    """Store 1 to 16 bytes to shared memory."""
    machine.store(SHARED, array, index, fragment)


@instruction(
    lambda fragment, transpose: (
        f"ldmatrix{_matrices(fragment, transpose)} {{fragment}}, [{{array}}];"
    )
)
def ldmatrix(fragment: Writes, array: SharedArray, index: Index, transpose: Static = False) -> None:
    """Load, with a whole warp, one 8 x 8 matrix of 16-bit elements into each register.

    Lane ``8 * i + r`` supplies the address of the 16 bytes that are row r of matrix i. Lane t
    receives, in register i, columns ``2 * (t % 4)`` and the next of row ``t // 4``. With
    `transpose`, each matrix is transposed first.
    """
    count = _matrix_count(fragment)
    has_a_row = machine.lane() < 8 * count
    row = machine.read(SHARED, array, index, 16, Operation.LDMATRIX) if has_a_row else b""

    def distribute(rows: list[bytes]) -> bytes:
        matrices = np.frombuffer(b"".join(rows), np.uint16).reshape(count, 8, 8)
        if transpose:
            matrices = matrices.swapaxes(1, 2)
        return matrices.reshape(count, 32, 2).swapaxes(0, 1).tobytes()  # (lane, register, half)

    by_lane = machine.warp_collective("ldmatrix", row, distribute)
    first = machine.lane() * 4 * count
    fragment.data.cast("B")[:] = by_lane[first : first + 4 * count]


@instruction(
    lambda fragment, transpose: (
        f"stmatrix{_matrices(fragment, transpose)} [{{array}}], {{fragment}};"
    ),
    since=90,
)
def stmatrix(array: SharedArray, index: Index, fragment: Reads, transpose: Static = False) -> None:
    """Store, with a whole warp, one 8 x 8 matrix from each register: `ldmatrix` in reverse."""
    count, lane = _matrix_count(fragment), machine.lane()

    def collect(fragments: list[bytes]) -> bytes:
        halves = np.frombuffer(b"".join(fragments), np.uint16).reshape(32, count, 2)
        matrices = halves.swapaxes(0, 1).reshape(count, 8, 8)
        return (matrices.swapaxes(1, 2) if transpose else matrices).tobytes()

    rows = machine.warp_collective("stmatrix", fragment.tobytes(), collect)
    if lane < 8 * count:
        machine.write(SHARED, array, index, rows[16 * lane : 16 * lane + 16], Operation.STMATRIX)


def _cp_async_ptx(nbytes: int, valid_bytes: int | None) -> str:
    if nbytes not in (4, 8, 16):
        raise ValueError(f"cp.async copies 4, 8 or 16 bytes, not {nbytes}")
    level = "cg" if nbytes == 16 else "ca"  # Only whole 16 bytes can bypass L1.
    zero_fill = "" if valid_bytes is None else ", {valid_bytes}"
    return (
        f"cp.async.{level}.shared.global.L2::128B [{{shared}}], [{{source}}], {nbytes}{zero_fill};"
    )


@instruction(_cp_async_ptx, since=80)
def cp_async(
    shared: SharedArray,
    index: Index,
    source: GlobalArray,
    source_index: Index,
    valid_bytes: U32Reg = None,
    nbytes: Static = 16,
) -> None:
    """Start copying 4, 8 or 16 bytes from global to shared memory, through no register.

    Only the first `valid_bytes` are read (all, by default), and the rest become zero.
    """
    if nbytes not in (4, 8, 16):
        raise ValueError(f"cp.async copies 4, 8 or 16 bytes, not {nbytes}")
    valid_bytes = nbytes if valid_bytes is None else valid_bytes
    machine.cp_async(shared, index, source, source_index, nbytes, valid_bytes)


@instruction("cp.async.commit_group;", since=80)
def cp_async_commit() -> None:
    """Close a group: this thread's copies since the last one, which may be none."""
    machine.cp_async_groups().commit()


@instruction("cp.async.wait_group {pending};", since=80)
def cp_async_wait(pending: Static) -> None:
    """Wait until only this thread's newest `pending` groups are unfinished.

    Other threads see the data after a barrier.
    """
    machine.cp_async_groups().wait(pending)
