"""Hopper's copy engine, the Tensor Memory Accelerator: one thread moves a whole box.

A `TensorMap` describes the array and the box. Coordinates name the box's first element, in the
array's own order of axes. In shared memory the box is dense and row-major before it is swizzled,
and starts on a multiple of 128 bytes.
"""

from cutlass_edu.runtime.instruction import (
    Coordinates,
    Index,
    SharedArray,
    Static,
    U16Reg,
    U64Reg,
    instruction,
)

# What `createpolicy` gives for these priorities.
_EVICTION_POLICIES = {"first": 0x12F0000000000000, "last": 0x14F0000000000000}


def _with_policy(opcode: str, operands: str, evict: str) -> str:
    if evict == "normal":
        return f"{opcode} {operands};"
    if evict not in _EVICTION_POLICIES:
        raise ValueError(f"evict must be 'normal', 'first' or 'last', not {evict!r}")
    return f"{opcode}.L2::cache_hint {operands}, {_EVICTION_POLICIES[evict]:#x};"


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
    raise NotImplementedError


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
    raise NotImplementedError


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
    raise NotImplementedError


@instruction("cp.async.bulk.commit_group;", since=90)
def tma_store_commit() -> None:
    """Close a group: this thread's stores since the last one."""
    raise NotImplementedError


@instruction("cp.async.bulk.wait_group.read {pending};", since=90)
def tma_store_wait(pending: Static) -> None:
    """Wait until only this thread's newest `pending` groups still read shared memory."""
    raise NotImplementedError


@instruction("prefetch.tensormap [{tensor_map}];", since=90)
def tensor_map_prefetch(tensor_map: U64Reg) -> None:
    """Fetch a tensor map into the copy engine's cache, ahead of its first use."""


@instruction("fence.proxy.tensormap::generic.acquire.sys [{tensor_map}], 128;", since=90)
def tensor_map_acquire(tensor_map: U64Reg) -> None:
    """Make the copy engine read afresh a tensor map that lies in global memory."""
