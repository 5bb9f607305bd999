"""Having the driver encode a tensor map, and change its address."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

from cutlass_edu.runtime.arrays import Shape, View
from cutlass_edu.runtime.gpu import driver

BLACKWELL = (10, 11, 12)  # major compute capabilities


def address_replacer(tensor_map: int) -> Callable[[int], int]:
    """What points the tensor map at this host address to another array, and gives a status."""
    return partial(driver.direct("cuTensorMapReplaceAddress", 2), ctypes.c_void_p(tensor_map))


def is_address_first(first_word: int, view: View) -> bool:
    """Whether the tensor map of `view` can be pointed elsewhere by writing its first word.

    That spares a repeated call a trip to the driver for each map. The format is not documented,
    so this looks at what the driver wrote. On Blackwell, another bit is known to vary too.
    """
    return first_word == view.pointer != 0 and not _is_blackwell(view.device)


def encode_tensor_map(
    address: int, view: View, box: Sequence[int], swizzle: int, rounds_to_tf32: bool = False
) -> None:
    """Write a tensor map's 128 opaque bytes at a host address."""
    array = view.device, view.pointer, view.shape, view.strides, view.dtype.itemsize
    encoded = _encoded(*array, tuple(box), swizzle, rounds_to_tf32)
    ctypes.memmove(address, encoded, driver.TENSOR_MAP_BYTES)
    if _is_blackwell(view.device) and view.span[1] - view.span[0] < 128 * 1024:
        # With this bit set, TMA may fault on a small array that has gaps. Drivers set it wrongly,
        # and the release notes of 595.71.05 say to clear it. It may mean otherwise on other GPUs.
        (ctypes.c_uint64 * 2).from_address(address)[1] &= ~(1 << 21)


@lru_cache(maxsize=256)  # A weight's maps are the same for every M.
def _encoded(
    device: int | None,
    pointer: int,
    shape: Shape,
    strides: Shape,
    itemsize: int,
    box: tuple[int, ...],
    swizzle: int,
    rounds_to_tf32: bool,
) -> bytes:
    # The driver lists axes fastest first, and checks even a stride that is never taken.
    steps = [s if n > 1 else 16 for n, s in zip(shape[:-1], strides[:-1], strict=True)]
    # Fetching ahead helps a stream from memory, but hinders rows that straddle L2's lines.
    fetch_bytes = 128 if steps and strides[-2] % 128 else 256
    kind, *options = _map_options(itemsize, box, swizzle, rounds_to_tf32, fetch_bytes)
    extents, pitches = _backwards(*shape), _backwards(*steps or [16])
    encode = driver.api().cuTensorMapEncodeTiled
    encoded = driver.check(encode(kind, len(extents), pointer, extents, pitches, *options))
    return ctypes.string_at(encoded.getPtr(), driver.TENSOR_MAP_BYTES)


@lru_cache(maxsize=256)
def _backwards(*numbers: int) -> list[Any]:
    return [driver.api().cuuint64_t(number) for number in reversed(numbers)]


@lru_cache(maxsize=256)
def _map_options(
    itemsize: int, box: tuple[int, ...], swizzle: int, rounds_to_tf32: bool, fetch_bytes: int
) -> tuple[Any, ...]:
    """The arguments of ``cuTensorMapEncodeTiled`` that arrays of any shape and place share."""
    cu = driver.api()
    # A copy that does not round only moves bits, so an element's size is all that matters.
    kind = "TFLOAT32" if rounds_to_tf32 else f"UINT{8 * itemsize}"
    pattern = f"{swizzle}B" if swizzle else "NONE"
    return (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        [cu.cuuint32_t(extent) for extent in reversed(box)],
        [cu.cuuint32_t(1) for _ in box],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{pattern}"),
        getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch_bytes}B"),
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@cache
def _is_blackwell(device: int | None) -> bool:
    return driver.attribute(device or 0, "COMPUTE_CAPABILITY_MAJOR") in BLACKWELL
