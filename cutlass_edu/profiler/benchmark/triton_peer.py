"""The Python peer: an autotuned Triton matmul, for ``A @ B.T`` of row-major 16-bit operands.

Aligned operands get a persistent kernel that loads and stores through TMA, which is Triton's best
on Hopper. Others get masked loads. Like most Triton matmuls, it does not split K.
"""

from typing import Any

import torch
import triton
import triton.language as tl
import triton.testing
from triton.tools.tensor_descriptor import TensorDescriptor


def _briefly(launch: Any, quantiles: Any) -> Any:
    return triton.testing.do_bench(launch, warmup=1, rep=5, quantiles=quantiles)


def _configs(choices: list[tuple[int, int, int, int, int]], hook: Any = None) -> list[Any]:
    return [
        triton.Config({"M": m, "N": n, "K": k}, num_stages=stages, num_warps=warps, pre_hook=hook)
        for m, n, k, stages, warps in choices
    ]


def _set_boxes(arguments: dict[str, Any]) -> None:
    m, n, k = (arguments[axis] for axis in "MNK")
    for name, box in ("a", [m, k]), ("b", [n, k]), ("d", [m, n // 2]):
        arguments[name].block_shape = box


_ALIGNED = [
    (128, 256, 64, 4, 8), (128, 256, 64, 3, 8), (256, 128, 64, 4, 8), (128, 128, 64, 5, 4),
    (128, 128, 64, 6, 8), (64, 128, 128, 4, 4), (64, 64, 128, 6, 4), (64, 32, 256, 4, 4),
]  # fmt: skip
_UNALIGNED = [(128, 256, 64, 3, 8), (128, 128, 64, 3, 8), (128, 128, 32, 4, 4)]


@triton.jit
def _tile_at(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """Visit tiles in bands of eight rows, so that neighbours share L2."""
    top = tile // (8 * across) * 8
    height = tl.minimum(down - top, 8)
    within = tile % (8 * across)
    return top + within % height, within // height


@triton.autotune(_configs(_ALIGNED, _set_boxes), key=["m", "n", "k"], do_bench=_briefly)
@triton.jit(do_not_specialize=["m", "n", "k"])
def _by_tma(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, d: tl.tensor_descriptor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor,
    WORKERS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    down, across, steps = tl.cdiv(m, M), tl.cdiv(n, N), tl.cdiv(k, K)
    stored = tl.program_id(0) - WORKERS  # A counter of its own lets the next tile's loads start.
    for tile in tl.range(tl.program_id(0), down * across, WORKERS, flatten=True):
        i, j = _tile_at(tile, down, across)
        sums = tl.zeros((M, N), tl.float32)
        for step in range(steps):
            sums = tl.dot(a.load([i * M, step * K]), b.load([j * N, step * K]).T, sums)
        stored += WORKERS
        row, column = _tile_at(stored, down, across)
        # Storing in halves leaves shared memory for one more stage.
        left, right = tl.split(tl.permute(tl.reshape(sums, (M, 2, N // 2)), (0, 2, 1)))
        d.store([row * M, column * N], left.to(d.dtype))
        d.store([row * M, column * N + N // 2], right.to(d.dtype))


@triton.autotune(_configs(_UNALIGNED), key=["m", "n", "k"], do_bench=_briefly)
@triton.jit
def _by_pointers(
    a: tl.tensor, b: tl.tensor, d: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, j = _tile_at(tl.program_id(0), tl.cdiv(m, M), tl.cdiv(n, N))
    rows, columns, depths = i * M + tl.arange(0, M), j * N + tl.arange(0, N), tl.arange(0, K)
    a_at = a + (rows % m)[:, None] * k + depths[None, :]
    b_at = b + (columns % n)[None, :] * k + depths[:, None]
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, k, K):
        a_tile = tl.load(a_at + start, mask=depths[None, :] < k - start, other=0.0)
        b_tile = tl.load(b_at + start, mask=depths[:, None] < k - start, other=0.0)
        sums = tl.dot(a_tile, b_tile, sums)
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(d + rows[:, None] * n + columns[None, :], sums.to(d.dtype.element_ty), mask=inside)


def matmul(a: Any, b: Any, c: None, bias: None, d: Any) -> None:
    """Compute ``d = a @ b``, where `b` is column-major. A new shape is tuned on its first call."""
    (m, k), n = a.shape, b.shape[1]
    gpu = torch.cuda.get_device_properties(a.device)

    def tiles(config: dict[str, Any]) -> int:
        return triton.cdiv(m, config["M"]) * triton.cdiv(n, config["N"])

    if n % 8 or k % 8 or gpu.major < 9:
        _by_pointers[lambda config: (tiles(config),)](a, b, d, m, n, k)
    else:
        maps = [TensorDescriptor.from_tensor(x, [1, 1]) for x in (a, b.T, d)]
        workers = gpu.multi_processor_count
        _by_tma[lambda config: (min(tiles(config), workers),)](*maps, m, n, k, workers)


@triton.jit
def _quick_gelu(d: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(d + at, mask=at < size).to(tl.float32)
    tl.store(d + at, x / (1 + tl.exp(-1.702 * x)), mask=at < size)


def mm_then_quick_gelu(a: Any, b: Any, c: None, bias: None, d: Any) -> None:
    """The best that a user can do without fusing: cuBLAS, then one pass over D in place."""
    torch.mm(a, b, out=d)
    _quick_gelu[(triton.cdiv(d.numel(), 2048),)](d, d.numel(), 2048)
