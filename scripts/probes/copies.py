"""Loads, stores and copies. Memory starts out numbered, so a result says where each part was."""

from functools import partial
from itertools import product

import numpy as np
from numba import cuda

from cutlass_edu import arch
from cutlass_edu.runtime import Launch
from cutlass_edu.thread import Fragment
from probes.probe import Probe, integers, random_bits

LANES = 32
UNTOUCHED = 0xEE


def _numbered(*shape, dtype=np.uint16):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def _loads_and_stores(nbytes, random):
    """Rows 0 to 4 are loaded under a guard, with each hint; row 5 goes through shared memory."""

    @cuda.jit
    def kernel(out, source, guards):
        lane, staged = cuda.threadIdx.x, arch.shared_buffer((LANES, nbytes), np.uint8)
        values = Fragment((6, nbytes), np.uint8)
        values.fill(1)
        arch.global_load(values[0], source, (lane, 0), guards[0, lane])
        arch.global_load(values[1], source, (lane, 16), guards[1, lane], "global")
        arch.global_load(values[2], source, (lane, 0), guards[2, lane], "streaming")
        arch.global_load(values[3], source, (lane, 16), guards[3, lane], "last_use")
        arch.global_load_nc(values[4], source, (lane, 0), guards[4, lane])
        arch.shared_store(staged, lane, values[0])
        cuda.syncwarp()
        arch.shared_load(values[5], staged, (lane + 1) % LANES)
        for row in range(6):
            arch.global_store(out, (row, lane), values[row], guards[5, lane])

    out = np.full((6, LANES, 16), UNTOUCHED, np.uint8)
    source, guards = random_bits(random, (LANES, 32), np.uint8), integers(random, 0, 4, (6, LANES))
    return Launch(kernel, 1, LANES, (out, source, guards), LANES * nbytes)


def _matrix_moves(is_store, count, transpose, random):
    @cuda.jit
    def load(out, source, rows):
        lane, tile = cuda.threadIdx.x, arch.shared_buffer((LANES, 8), np.uint16)
        for i in range(8):
            tile[lane, i] = source[lane, i]
        cuda.syncwarp()
        values = Fragment(2 * count, np.uint16)
        arch.ldmatrix(values, tile, rows[lane], transpose)
        arch.global_store(out, lane, values)

    @cuda.jit
    def store(out, source, rows):
        lane, tile = cuda.threadIdx.x, arch.shared_buffer((LANES, 8), np.uint16)
        for i in range(8):
            tile[lane, i] = UNTOUCHED
        cuda.syncwarp()
        values = Fragment(2 * count, np.uint16)
        arch.global_load(values, source, lane)
        arch.stmatrix(tile, rows[lane], values, transpose)
        cuda.syncwarp()
        for i in range(8):
            out[lane, i] = tile[lane, i]

    arguments = np.zeros((LANES, 8), np.uint16), _numbered(LANES, 8), random.permutation(LANES)
    return Launch(store if is_store else load, 1, LANES, arguments, LANES * 16)


def _async_copies(nbytes, random):
    """Each lane copies a whole piece, and then one with its own number of valid bytes."""

    @cuda.jit
    def kernel(out, source):
        lane, staged = cuda.threadIdx.x, arch.shared_buffer((LANES, 32), np.uint8)
        for i in range(32):
            staged[lane, i] = UNTOUCHED
        arch.cp_async(staged, (lane, 0), source, (lane, 0), nbytes=nbytes)
        arch.cp_async_commit()
        arch.cp_async(staged, (lane, 16), source, (lane, 16), lane % (nbytes + 1), nbytes)
        arch.cp_async_commit()
        arch.cp_async_wait(1)
        for i in range(16):
            out[lane, i] = staged[lane, i]
        arch.cp_async_wait(0)
        for i in range(16, 32):
            out[lane, i] = staged[lane, i]

    arguments = np.zeros((LANES, 32), np.uint8), random_bits(random, (LANES, 32), np.uint8)
    return Launch(kernel, 1, LANES, arguments, LANES * 32)


IMAGE_WORDS = 1024
IMAGE_BYTES = 4 * IMAGE_WORDS


@cuda.jit
def _tma_load(out, tensor_map, corner, offset, nbytes):
    """With a cluster of two, block 0 loads the box for both."""
    lane, image = cuda.threadIdx.x, arch.shared_buffer(IMAGE_WORDS, np.uint32)
    arrived = arch.shared_buffer(1, np.uint64, IMAGE_BYTES)
    for word in range(lane, IMAGE_WORDS, LANES):
        image[word] = UNTOUCHED
    if lane == 0:
        arch.tensor_map_prefetch(tensor_map)
        arch.mbarrier_init(arrived, 0, 1)
        arch.mbarrier_init_fence()
    arch.async_proxy_fence()
    arch.cluster_sync()
    if lane == 0:
        arch.mbarrier_arrive_expect_tx(arrived, 0, nbytes)
        if cuda.gridDim.x == 1:
            arch.tma_load(image, offset // 4, tensor_map, corner, arrived, 0)
        elif arch.cluster_rank() == 0:
            arch.tma_load_multicast(
                image, offset // 4, tensor_map, corner, arrived, 0, 0b11, "last"
            )
    arch.mbarrier_wait(arrived, 0, 0)
    for word in range(lane, IMAGE_WORDS, LANES):
        out[cuda.blockIdx.x, word] = image[word]
    arch.cluster_sync()


@cuda.jit
def _tma_store(whole, tensor_map, corner, offset):
    lane, image = cuda.threadIdx.x, arch.shared_buffer(2 * IMAGE_WORDS, np.uint16)
    for half in range(lane, 2 * IMAGE_WORDS, LANES):
        image[half] = half + 1
    arch.async_proxy_fence()
    cuda.syncthreads()
    if lane == 0:
        arch.tma_store(tensor_map, corner, image, offset // 2)
        arch.tma_store_commit()
        arch.tma_store_wait(0)


# The array's type and shape; the box, its swizzle and its corner; its place in shared memory.
_BOXES = {
    "plain": (np.uint16, (20, 72), (9, 24), 0, (3, 8), 128),
    "swizzle_32": (np.uint16, (20, 72), (16, 16), 32, (1, 16), 0),
    "swizzle_64": (np.uint16, (20, 72), (16, 32), 64, (2, 8), 1024),
    "swizzle_128": (np.uint16, (20, 72), (16, 64), 128, (3, 8), 1024),
    "swizzle_128_off_the_pattern": (np.uint16, (20, 72), (12, 64), 128, (0, 0), 384),
    "bytes": (np.uint8, (20, 144), (16, 128), 128, (1, 16), 0),
    "doubles": (np.float64, (20, 18), (16, 16), 128, (1, 2), 0),
    "past_the_ends": (np.uint16, (13, 35), (16, 64), 128, (4, 0), 0),
    "wholly_outside": (np.uint16, (13, 35), (8, 64), 128, (16, 64), 0),
    "one_axis": (np.float32, (50,), (32,), 0, (24,), 0),
    "three_axes": (np.float32, (3, 10, 22), (2, 8, 16), 64, (2, 4, 12), 0),
}
_BEFORE_THE_START = np.uint16, (20, 72), (16, 64), 128, (-3, -8), 0


def _padded_map(dtype, shape, box, swizzle):
    """A tensor map of the corner of a larger array, so that a stray access shows."""
    whole = _numbered(
        *[extent + 2 for extent in shape[:-1]], shape[-1] // 16 * 16 + 32, dtype=dtype
    )
    return whole, arch.TensorMap(whole[tuple(map(slice, shape))], box, swizzle)


def _box_load(case, blocks, random):
    dtype, shape, box, swizzle, corner, offset = case
    _, tensor_map = _padded_map(dtype, shape, box, swizzle)
    nbytes = int(np.prod(box)) * np.dtype(dtype).itemsize
    arguments = np.zeros((blocks, IMAGE_WORDS), np.uint32), tensor_map, corner, offset, nbytes
    return Launch(_tma_load, blocks, LANES, arguments, IMAGE_BYTES + 8, cluster=blocks)


def _box_store(case, random):
    dtype, shape, box, swizzle, corner, offset = case
    whole, tensor_map = _padded_map(dtype, shape, box, swizzle)
    whole[...] = UNTOUCHED
    return Launch(_tma_store, 1, LANES, (whole, tensor_map, corner, offset), IMAGE_BYTES)


@cuda.jit
def _swap_with_neighbour(out, source, rows):
    """Each block of a cluster of two stores its lanes' 16 bytes in the other, at shuffled rows."""
    lane, rank = cuda.threadIdx.x, arch.cluster_rank()
    inbox = arch.shared_buffer((LANES, 4), np.uint32)
    arrived = arch.shared_buffer(1, np.uint64, LANES * 16)
    if lane == 0:
        arch.mbarrier_init(arrived, 0, 1)
        arch.mbarrier_arrive_expect_tx(arrived, 0, LANES * 16)
        arch.mbarrier_init_fence()
        arch.l2_prefetch(source, rank, LANES * 16)
    arch.cluster_sync()
    values = Fragment(4, np.uint32)
    arch.global_load(values, source, (rank, lane))
    arch.remote_store(inbox, rows[lane], values, arrived, 0, 1 - rank)
    arch.mbarrier_wait(arrived, 0, 0)
    for word in range(4):
        out[rank, lane, word] = inbox[lane, word]


def _remote_stores(random):
    source = _numbered(2, LANES, 4, dtype=np.uint32)
    arguments = np.zeros_like(source), source, random.permutation(LANES)
    return Launch(_swap_with_neighbour, 2, LANES, arguments, LANES * 16 + 8, cluster=2)


def probes():
    """One for each width, count and kind of box."""
    for nbytes in (1, 2, 4, 8, 16):
        yield Probe(f"loads_and_stores.{nbytes}", partial(_loads_and_stores, nbytes))
    for is_store, count, transpose in product((False, True), (1, 2, 4), (False, True)):
        name = f"{'st' if is_store else 'ld'}matrix.x{count}{'.trans' * transpose}"
        yield Probe(name, partial(_matrix_moves, is_store, count, transpose))
    for nbytes in (4, 8, 16):
        yield Probe(f"cp_async.{nbytes}", partial(_async_copies, nbytes))
    yield Probe("remote_store", _remote_stores)
    for name, case in _BOXES.items():
        yield Probe(f"tma_load.{name}", partial(_box_load, case, 1))
        yield Probe(f"tma_store.{name}", partial(_box_store, case))
    yield Probe("tma_load.before_the_start", partial(_box_load, _BEFORE_THE_START, 1))
    yield Probe("tma_load_multicast", partial(_box_load, _BOXES["past_the_ends"], 2))
