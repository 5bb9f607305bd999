"""Hopper's copy engine, the Tensor Memory Accelerator: one thread moves a whole box.

A `TensorMap` describes the array and the box. Coordinates name the box's first element, in the
array's own order of axes. In shared memory the box is dense and row-major before it is swizzled,
and starts on a multiple of 128 bytes.
"""

import math
from typing import Any

import numpy as np

from cutlass_edu.layout import Swizzle
from cutlass_edu.runtime.instruction import (
    Coordinates,
    GlobalArray,
    Index,
    Reads,
    SharedArray,
    Static,
    U16Reg,
    U32Reg,
    U64Reg,
    instruction,
)
from cutlass_edu.sim import machine
from cutlass_edu.sim.machine import CHUNK

# What `createpolicy` gives for these priorities.
_EVICTION_POLICIES = {"first": 0x12F0000000000000, "last": 0x14F0000000000000}


def _with_policy(opcode: str, operands: str, evict: str) -> str:
    if evict == "normal":
        return f"{opcode} {operands};"
    if evict not in _EVICTION_POLICIES:
        raise ValueError(f"evict must be 'normal', 'first' or 'last', not {evict!r}")
    return f"{opcode}.L2::cache_hint {operands}, {_EVICTION_POLICIES[evict]:#x};"


SWIZZLES = {width: Swizzle(bits, 4, 3) for bits, width in enumerate((0, 32, 64, 128))}
"""By its width in bytes, how each of TMA's and wgmma's swizzles permutes shared addresses."""


def _shared_chunks(shared: Any, index: Any, tensor_map: Any) -> np.ndarray:
    """Where each 16 bytes of a box lie in shared memory. A row is as long as the swizzle."""
    start = machine.shared_offset(shared, index)
    machine.require_alignment(start, 128, "a TMA box in shared memory")
    machine.require_swizzle_alignment(start, tensor_map.swizzle)
    *outer, columns = tensor_map.box
    row_bytes = columns * tensor_map.array.itemsize
    rows = start + np.arange(math.prod(outer)) * (tensor_map.swizzle or row_bytes)
    return SWIZZLES[tensor_map.swizzle](rows[:, None] + np.arange(0, row_bytes, CHUNK)).ravel()


def _global_chunks(tensor_map: Any, coordinates: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The address of each 16 bytes of a box, and whether they start inside the array."""
    array, box = tensor_map.array, tensor_map.box
    if len(coordinates) != len(box):
        raise ValueError(f"a box of shape {box} needs {len(box)} coordinates, not {coordinates}")
    machine.require_acquired(tensor_map)
    machine.require_alignment(array.address, CHUNK, "a tensor map's array")
    machine.require_alignment(coordinates[-1] * array.itemsize, CHUNK, "the start of a box's row")
    positions = np.indices(box)[..., :: CHUNK // array.itemsize].reshape(len(box), -1).T
    positions += coordinates
    is_inside = ((positions >= 0) & (positions < array.shape)).all(axis=1)
    return array.address + positions @ (*array.strides[:-1], array.itemsize), is_inside


def _rounded_to_tf32(values: np.ndarray) -> np.ndarray:
    """Round float32 values to 10 fraction bits, with ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
    return np.where(np.isnan(values), np.uint32(0x7FFFE000), rounded).view(np.float32)


def _load(shared: Any, index: Any, tensor_map: Any, coordinates: Any, barriers: list[Any]) -> None:
    addresses, is_inside = _global_chunks(tensor_map, coordinates)
    array, corner = tensor_map.array, np.array(coordinates)
    box = np.zeros(tensor_map.box, array.dtype)
    low, high = np.clip([corner, corner + box.shape], 0, array.shape)
    if (low < high).all():
        inside = array.data[tuple(map(slice, low, high))]
        box[tuple(map(slice, low - corner, high - corner))] = inside
    if tensor_map.rounds_to_tf32:
        box = _rounded_to_tf32(box)
    offsets = _shared_chunks(shared, index, tensor_map)
    machine.bulk_load(
        offsets, box.view(np.uint8).reshape(-1, CHUNK), addresses[is_inside], barriers
    )


_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
_LOAD_OPERANDS = "[{shared}], [{tensor_map}, {coordinates}], [{barriers}]"


@instruction(
    lambda coordinates, evict: _with_policy(_LOAD.format(coordinates), _LOAD_OPERANDS, evict),
    since=90,
)
def tma_load(
    shared: SharedArray,
    index: Index,
    tensor_map: U64Reg,
    coordinates: Coordinates,
    barriers: SharedArray,
    barrier_index: Index,
    evict: Static = "normal",
) -> None:
    """Start copying a box into shared memory. What lies outside the array arrives as zero.

    The mbarrier is credited with the whole box's bytes as they land. `evict` hints how soon L2
    should forget the data: "first", "normal" or "last".
    """
    _load(shared, index, tensor_map, coordinates, [machine.mbarrier(barriers, barrier_index)])


@instruction(
    lambda coordinates, evict: _with_policy(
        _LOAD.format(coordinates) + ".multicast::cluster", _LOAD_OPERANDS + ", {ranks}", evict
    ),
    since=90,
)
def tma_load_multicast(
    shared: SharedArray,
    index: Index,
    tensor_map: U64Reg,
    coordinates: Coordinates,
    barriers: SharedArray,
    barrier_index: Index,
    ranks: U16Reg,
    evict: Static = "normal",
) -> None:
    """`tma_load`, read once and delivered to each block of the cluster whose bit is in `ranks`.

    It lands at the same place in each, and credits the mbarrier at the same place in each.
    """
    receivers = [rank for rank in range(16) if ranks >> rank & 1]
    credited = [machine.mbarrier(barriers, barrier_index, rank) for rank in receivers]
    _load(shared, index, tensor_map, coordinates, credited)


@instruction(
    lambda coordinates, evict: _with_policy(
        f"cp.async.bulk.tensor.{coordinates}d.global.shared::cta.bulk_group",
        "[{tensor_map}, {coordinates}], [{shared}]",
        evict,
    ),
    since=90,
)
def tma_store(
    tensor_map: U64Reg,
    coordinates: Coordinates,
    shared: SharedArray,
    index: Index,
    evict: Static = "normal",
) -> None:
    """Start copying a box out of shared memory. What lies outside the array is dropped.

    Rows are clipped at a multiple of 16 bytes, not at the element: if the array's rows are not
    whole 16 bytes, what follows them is overwritten.
    """
    addresses, is_inside = _global_chunks(tensor_map, coordinates)
    offsets = _shared_chunks(shared, index, tensor_map)
    machine.bulk_store(offsets[is_inside], tensor_map.array, addresses[is_inside])


@instruction("cp.async.bulk.commit_group;", since=90)
def tma_store_commit() -> None:
    """Close a group: this thread's stores since the last one."""
    machine.bulk_store_groups().commit()


@instruction("cp.async.bulk.wait_group.read {pending};", since=90)
def tma_store_wait(pending: Static) -> None:
    """Wait until only this thread's newest `pending` groups still read shared memory."""
    machine.bulk_store_groups().wait(pending)


@instruction(
    ".reg .b32 place, barrier; mapa.shared::cluster.u32 place, {shared}, {rank}; "
    "mapa.shared::cluster.u32 barrier, {barriers}, {rank}; "
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
    "[place], {fragment}, [barrier];",
    since=90,
)
def remote_store(
    shared: SharedArray,
    index: Index,
    fragment: Reads,
    barriers: SharedArray,
    barrier_index: Index,
    rank: U32Reg,
) -> None:
    """Start storing a `fragment` of 16 bytes at this place in block `rank` of the cluster.

    As with `tma_load`, the mbarrier at the same place in that block is credited as they land.
    """
    if fragment.nbytes != CHUNK:
        raise ValueError(f"a remote store moves {CHUNK} bytes, not {fragment.nbytes}")
    offset, barrier = machine.shared_offset(shared, index), (barriers, barrier_index)
    machine.require_alignment(offset, CHUNK, "a remote store")
    chunk = np.frombuffer(fragment.tobytes(), np.uint8).reshape(1, CHUNK)
    machine.bulk_load(np.array([offset]), chunk, np.empty(0), [machine.mbarrier(*barrier, rank)])


@instruction("cp.async.bulk.prefetch.L2.global [{array}], {nbytes};", since=90)
def l2_prefetch(array: GlobalArray, index: Index, nbytes: U32Reg) -> None:
    """Have L2 fetch `nbytes` from an element on. Both the address and the size are whole 16 bytes.

    Every write to global memory goes through L2. So unlike a load, this may come before
    `griddepcontrol_wait`, whatever the kernel before writes.
    """


@instruction("prefetch.tensormap [{tensor_map}];", since=90)
def tensor_map_prefetch(tensor_map: U64Reg) -> None:
    """Fetch a tensor map into the copy engine's cache, ahead of its first use."""


@instruction("fence.proxy.tensormap::generic.acquire.sys [{tensor_map}], 128;", since=90)
def tensor_map_acquire(tensor_map: U64Reg) -> None:
    """Make the copy engine read afresh a tensor map that lies in global memory."""
    machine.acquire_tensor_map(tensor_map)
