"""Cases that have been used to find the model's faults. Its errors on them prove little."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from estimate_cases import development_kernels as kernels
from estimate_cases.development_kernels import THREADS
from estimate_cases.problems import Case, Problem, blank, keys, problem, values


def _copy(stride: int, threads: int, n: int) -> Problem:
    x = values(n * stride)
    args = blank(n), x, stride
    return problem(kernels.strided_copy, n // threads, threads, *args, expected=lambda: x[::stride])


def _triad(each: int, n: int) -> Problem:
    x, y, blocks = values(n), values(n)[::-1].copy(), n // THREADS // each
    return problem(kernels.triad, blocks, THREADS, blank(n), x, y, expected=lambda: x + 3 * y)


def _gather(shrink: int, n: int) -> Problem:
    x, at = values(n // shrink), keys(n, n // shrink)
    return problem(kernels.gather, n // THREADS, THREADS, blank(n), x, at, expected=lambda: x[at])


def _transpose(kernel: Any, rows: int, n: int) -> Problem:
    x = values(n, n)
    return problem(kernel, (n // 32, n // rows), (32, 4), blank(n, n), x, expected=lambda: x.T)


def _tree_sum(n: int) -> Problem:
    x, blocks = values(n), n // THREADS
    sums = partial(np.sum, x.reshape(blocks, THREADS), 1)
    return problem(kernels.tree_sum, blocks, THREADS, blank(blocks), x, expected=sums)


def _row_sums(columns: int, n: int) -> Problem:
    x = values(n, columns)
    return problem(kernels.row_sums, n // 4, 128, blank(n), x, expected=lambda: x.sum(1))


def _stencil(width: int, n: int) -> Problem:
    x = values(n + width - 1, n + width - 1)
    squares = sliding_window_view(x, (n, n))
    launch = kernels.box_filter, (n // 32, n // 8), (32, 8), blank(n, n), x, width
    return problem(*launch, expected=lambda: squares.sum((0, 1)))


def _histogram(kernel: Any, bins: int, each: int, n: int) -> Problem:
    x, counts = keys(n, bins), blank(bins, dtype=np.int32)
    expected = partial(np.bincount, x, minlength=bins)
    return problem(kernel, n // THREADS // each, THREADS, counts, x, expected=expected)


def _softmax(columns: int, n: int) -> Problem:
    x = values(n, columns)
    launch = kernels.softmax, n // 4, 128, blank(n, columns), x
    return problem(*launch, expected=lambda: np.exp(x) / np.exp(x).sum(1, keepdims=True))


def _polynomial(dtype: Any, degree: int, n: int) -> Problem:
    x = values(n, dtype=dtype) / 2
    launch = kernels.polynomial, n // THREADS, THREADS, blank(n, dtype=dtype), x, degree
    return problem(*launch, expected=lambda: x * (1 - x**degree) / (1 - x))


def _potentials(n: int) -> Problem:
    x = values(n)
    launch = kernels.potentials, n // 64, 64, blank(n), x
    return problem(*launch, expected=lambda: [np.sum(((x - at) ** 2 + 1) ** -0.5) for at in x])


def _small_tiles(n: int) -> Problem:
    a, b = values(n, n), values(n, n).T.copy()
    launch = kernels.small_tiles_gemm, (n // 16, n // 16), (16, 16), blank(n, n), a, b
    return problem(*launch, expected=lambda: a @ b)


def _staged(stages: int, n: int) -> Problem:
    at, b = values(2 * n, n), values(2 * n, n)[::-1].copy()
    launch = kernels.staged_gemm(stages), (n // 64, n // 64), THREADS, blank(n, n), at, b
    return problem(*launch, expected=lambda: at.T @ b, shared_bytes=stages * kernels.STAGE_BYTES)


def cases() -> Iterator[Case]:
    """Every case."""
    yield Case("copy, 64 KiB", partial(_copy, 1, 256), 2**14, 256)
    for threads in (64, 1024):
        yield Case(f"copy, blocks of {threads}", partial(_copy, 1, threads), 2**24, 1024)
    for stride in (3, 16):
        yield Case(f"load with stride {stride}", partial(_copy, stride, 256), 2**21, 256)
    for each in (4, 512):
        yield Case(f"triad, {each} a thread", partial(_triad, each), 2**24, 256 * each)
    for shrink in (1, 32):
        yield Case(f"gather from {32 // shrink} MiB", partial(_gather, shrink), 2**23, 256)
    yield Case("transpose, direct", partial(_transpose, kernels.direct_transpose, 4), 3072, 32)
    for pitch in (32, 33):
        tiled = partial(_transpose, kernels.tiled_transpose(pitch), 32)
        yield Case(f"transpose, pitch {pitch}", tiled, 5120, 64)
    yield Case("sum by a tree", _tree_sum, 2**24, 512)
    for rows, columns in ((256, 32768), (16384, 1024)):
        yield Case(f"sums of {rows} rows", partial(_row_sums, columns), rows, 4)
    for width in (3, 7):
        yield Case(f"stencil, {width} x {width}", partial(_stencil, width), 2048, 32)
    for bins in (256, 2**16):
        direct = partial(_histogram, kernels.global_histogram, bins, 1)
        yield Case(f"histogram, {bins} bins", direct, 2**22, 512)
    shared = partial(_histogram, kernels.shared_histogram, THREADS, 64)
    yield Case("histogram in shared memory", shared, 2**24, 2**14)
    for rows, columns in ((32768, 256), (2048, 8192)):
        yield Case(f"softmax, rows of {columns}", partial(_softmax, columns), rows, 4)
    for dtype in (np.float32, np.float64):
        yield Case(f"polynomial, {dtype.__name__}", partial(_polynomial, dtype, 500), 2**22, 256)
    yield Case("all pairs", _potentials, 2**14, 64)
    for n in (512, 2048):
        yield Case(f"GEMM, tiles of 16, {n}", _small_tiles, n, 32)
    for stages in (1, 2, 3, 4):
        for n in (704, 2048):
            yield Case(f"GEMM, {stages} stages, {n}", partial(_staged, stages), n, 64)
