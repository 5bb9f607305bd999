"""Cases that have played no part in the model, and on which its errors are quoted.

Once the model is changed because of one of them, they belong in `development`, and the guide's
figures need other cases.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cutlass_edu import ladder
from cutlass_edu.ladder.rung07_without_prefetch import stages_gemm
from cutlass_edu.runtime.interop import view_of
from estimate_cases import held_out_kernels as kernels
from estimate_cases.held_out_kernels import THREADS
from estimate_cases.problems import Case, Problem, blank, keys, problem, values


def _for_each(kernel: Any, out: np.ndarray, *args: Any, expected: Any) -> Problem:
    """A thread for each element of `out`."""
    return problem(kernel, out.size // THREADS, THREADS, out, *args, expected=expected)


def _blend(n: int) -> Problem:
    (x, y), out = values(2, n, dtype=np.float64), blank(n, dtype=np.float64)
    return _for_each(kernels.blend, out, x, y, 0.25, expected=lambda: (x + 3 * y) / 4)


def _speeds(order: str, n: int) -> Problem:
    particles = np.asarray(values(n, 12), order=order)
    lengths = partial(np.linalg.norm, particles[:, :3], axis=1)
    return _for_each(kernels.speeds, blank(n), particles, expected=lengths)


def _matrix_vector(order: str, n: int) -> Problem:
    a, x = np.asarray(values(n, 320), order=order), values(320)
    return _for_each(kernels.matrix_vector, blank(n), a, x, expected=lambda: a @ x)


def _prefix_sums(n: int) -> Problem:
    x = values(n)
    by_block = x.reshape(-1, THREADS)
    return _for_each(kernels.prefix_sums, blank(n), x, expected=lambda: by_block.cumsum(1).ravel())


def _gram_matrices(pitch: int, n: int) -> Problem:
    x = values(n, 32, 32)
    launch = kernels.gram_matrices(pitch), n, (32, 8), blank(n, 32, 32), x
    return problem(*launch, expected=lambda: x @ x.transpose(0, 2, 1))


def _convolve(width: int, n: int) -> Problem:
    x, taps = values(n + width - 1), values(width)
    return _for_each(kernels.convolve, blank(n), x, taps, expected=partial(np.correlate, x, taps))


def _jacobi(n: int) -> Problem:
    u = values(n + 2, n + 2, n + 2)
    at = sliding_window_view(u, (n, n, n))
    launch = kernels.jacobi, (n // 16, n // 8, n // 2), (16, 8, 2), blank(n, n, n), u
    neighbours = at[::2, 1, 1], at[1, ::2, 1], at[1, 1, ::2]
    return problem(*launch, expected=lambda: sum(pair.sum(0) for pair in neighbours) / 6)


def _dot(each: int, n: int) -> Problem:
    x, y = values(2, n)
    launch = kernels.dot, n // THREADS // each, THREADS, blank(1), x, y
    return problem(*launch, expected=lambda: np.sum(x * y, dtype=np.float64))


def _normalise(columns: int, n: int) -> Problem:
    x = values(n, columns)
    launch = kernels.normalise, n, THREADS, blank(n, columns), x
    return problem(*launch, expected=lambda: x / np.linalg.norm(x, axis=1, keepdims=True))


def _sparse_product(n: int) -> Problem:
    entries, columns, x = values(12, n), keys(12 * n, n).reshape(12, n), values(n)
    args = blank(n), entries, columns, x
    return _for_each(kernels.sparse_product, *args, expected=lambda: (entries * x[columns]).sum(0))


def _scatter(n: int) -> Problem:
    x, places = values(n), np.random.default_rng(0).permutation(n).astype(np.int32)
    return _for_each(kernels.scatter, blank(n), x, places, expected=lambda: x[places.argsort()])


def _embed(n: int) -> Problem:
    table, tokens = values(2 * n, 768), keys(n, 2 * n)
    launch = kernels.embed, n, 128, blank(n, 768), table, tokens
    return problem(*launch, expected=lambda: table[tokens])


def _grey(n: int) -> Problem:
    image = keys(3 * n * n, 256).astype(np.uint8).reshape(n, n, 3)
    launch = kernels.grey, (n // 32, n // 16), (32, 16), blank(n, n, dtype=np.uint8), image
    return problem(*launch, expected=lambda: image @ np.int32([77, 150, 29]) >> 8)


def _max_pool(n: int) -> Problem:
    x = values(2 * n, 2 * n)
    launch = kernels.max_pool, (n // 16, n // 16), (16, 16), blank(n, n), x
    return problem(*launch, expected=lambda: x.reshape(n, 2, n, 2).max((1, 3)))


def _mish(n: int) -> Problem:
    x = values(n)
    return _for_each(
        kernels.softplus_tanh, blank(n), x, expected=lambda: x * np.tanh(np.log1p(np.exp(x)))
    )


def _logistic_map(steps: int, n: int) -> Problem:
    x, out = 0.1 + values(n, dtype=np.float64) / 2, blank(n, dtype=np.float64)
    return _for_each(kernels.logistic_map, out, x, steps, expected=lambda: 0.6)  # its fixed point


def _xorshift(n: int) -> Problem:
    def expected() -> np.ndarray:
        state = np.arange(1, n + 1, dtype=np.uint32)
        for _ in range(200):
            state ^= state << 13
            state ^= state >> 17
            state ^= state << 5
        return state >> 1

    return _for_each(kernels.xorshift, blank(n, dtype=np.int32), 200, expected=expected)


def _nearest_centre(n: int) -> Problem:
    points, centres = values(8, n), values(24, 8)

    def expected() -> np.ndarray:
        return np.min([((points.T - centre) ** 2).sum(1) for centre in centres], axis=0)

    return _for_each(kernels.nearest_centre, blank(n), points, centres, expected=expected)


def _densities(n: int) -> Problem:
    x = values(n)

    def expected() -> list[float]:
        return [np.exp(-((x - at) ** 2)).sum() for at in x]

    return _for_each(kernels.densities, blank(n), x, expected=expected)


def _gemm(gemm: Callable[..., None], b_order: str, shape: tuple[int, int, int]) -> Problem:
    m, n, k = shape
    a, b = values(m, k).astype(np.float16), values(k, n).astype(np.float16, order=b_order)

    def start(d: Any, a: Any, b: Any, backend: Any = None) -> None:
        # The `T` of one of Numba's device arrays is a copy, which takes far longer than the GEMM.
        gemm(a, b if isinstance(b, np.ndarray) else view_of(b, "b").specialized(), d, backend)

    # As in the ladder's races, the operands have both signs, which draws the most power.
    a, b = a - np.float16(0.5), b - np.float16(0.5)
    d = blank(m, n, dtype=np.float16)
    return Problem(start, (d, a, b), lambda: a.astype(np.float32) @ b.astype(np.float32))


def _plain_cases() -> Iterator[Case]:
    for n in (2**18, 3 * 2**22):
        yield Case(f"blend in float64, {n}", _blend, n, 256)
    for order, name in (("F", "coalesced"), ("C", "uncoalesced")):
        yield Case(f"speeds, {name}", partial(_speeds, order), 2**22, 256)
        yield Case(f"matrix times vector, {name}", partial(_matrix_vector, order), 3 * 2**15, 256)
    yield Case("prefix sums", _prefix_sums, 3 * 2**21, 256)
    for pitch, name in ((33, "padded"), (32, "bank conflicts")):
        yield Case(f"Gram matrices, {name}", partial(_gram_matrices, pitch), 6000, 1)
    for width in (9, 129):
        yield Case(f"convolution, {width} taps", partial(_convolve, width), 5 * 2**20, 256)
    for n in (96, 288):
        yield Case(f"Jacobi, {n} cubed", _jacobi, n, 16)
    for each in (8, 128):
        yield Case(f"dot product, {each} a thread", partial(_dot, each), 3 * 2**22, 256 * each)
    for rows, columns in ((20000, 768), (400, 20480)):
        yield Case(f"normalise rows of {columns}", partial(_normalise, columns), rows, 1)
    yield Case("sparse product", _sparse_product, 2**20, 256)
    yield Case("scatter", _scatter, 2**21, 256)
    yield Case("embedding", _embed, 12000, 2)
    yield Case("colour to grey", _grey, 4096, 32)
    yield Case("max pool", _max_pool, 2560, 16)
    yield Case("Mish", _mish, 5 * 2**21, 256)
    for n, steps in ((2**12, 8000), (2**20, 600)):
        yield Case(f"logistic map, {n} threads", partial(_logistic_map, steps), n, 256)
    yield Case("xorshift", _xorshift, 2**20, 256)
    yield Case("nearest centre", _nearest_centre, 2**19, 256)
    yield Case("densities", _densities, 20480, 256)


def _tensor_core_cases() -> Iterator[Case]:
    """The ladder's kernels, at shapes that no lesson has timed."""
    gemms = [
        ("mma.sync, 1 stage", ladder.tensor_cores.gemm, "F", (1280, 1408, 5120)),
        ("mma.sync, 3 stages", partial(stages_gemm, stages=3), "F", (1280, 1408, 5120)),
        ("mma.sync, prefetched", ladder.pipelined.gemm, "F", (6144, 2560, 768)),
        ("wgmma, 2 stages", partial(ladder.wgmma.gemm, stages=2), "F", (1280, 1408, 5120)),
        ("wgmma, 4 stages", partial(ladder.wgmma.gemm, stages=4), "F", (1280, 1408, 5120)),
        ("warp-specialised", ladder.warp_specialised.gemm, "C", (3072, 5120, 640)),
        ("wide persistent", ladder.wide_persistent.gemm, "C", (2560, 3584, 1792)),
        ("TMA epilogue", ladder.tma_epilogue.gemm, "C", (384, 12288, 3072)),
        ("clusters", ladder.clusters.gemm, "C", (5120, 3072, 2560)),
    ]
    for name, gemm, b_order, shape in gemms:
        label = f"{name}, {' x '.join(map(str, shape))}"
        yield Case(label, partial(_gemm, gemm, b_order), shape, (128, 128, 128))


def cases() -> Iterator[Case]:
    """Every case."""
    yield from _plain_cases()
    yield from _tensor_core_cases()
