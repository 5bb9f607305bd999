"""Take out each barrier, wait and fence of the library's kernels in turn: each must be missed.

The lines are found by reading the source, so a new one is tested as soon as it is written. A line
is taken out by making its call do nothing, wherever it is called from.
"""

import ast
import functools
import math
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu import arch, ladder
from cutlass_edu.ladder import model_attention, model_epilogues, model_four_bit, model_reductions
from cutlass_edu.ladder.model_attention_overlapped import OverlappedTiling, attend_overlapped
from cutlass_edu.ladder.rung06_with_tensors import tensor_gemm
from cutlass_edu.ladder.rung07_without_prefetch import stages_gemm
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.sim.language import cuda as simulated_cuda
from cutlass_edu.timing.exact import small_integers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mutations")]

PACKAGE = Path(ce.__file__).parent
FOLDERS = ("thread", "warp", "threadblock", "epilogue", "kernel", "device", "ladder")
SYNCHRONIZES = re.compile(
    r"sync(threads|warp)|(?!shfl|any_).*(_sync|fence|wait|_commit|_arrive|_acquire).*"
)

# Calls that another one makes needless, so that taking them out is no fault.
COVERED = {
    ("rung11_tma_epilogue", "arch.tma_store_wait(0)", "store_tile"),  # By the wait before each box.
    ("rung08_wgmma", "cuda.syncwarp()", "release"),  # By wgmma_wait, which every lane passes.
    ("rung12_clusters", "cuda.syncwarp()", "release"),  # Likewise.
    ("capstone_kernel", "cuda.syncwarp()", "release"),  # Likewise.
    ("quantized_wgmma", "arch.wgmma_fence(acc)", "consume"),  # By the first batch's fence.
}


def lines_that_synchronize():
    paths = [path for folder in FOLDERS for path in (PACKAGE / folder).glob("*.py")]
    # A branch's kernel is not a plain GEMM. Its lesson has mistakes of its own.
    for path in sorted(path for path in paths if not path.name.startswith("branch_")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            for node in ast.walk(function):
                match node:
                    case ast.Call(func=ast.Attribute(ast.Name(id="arch" | "cuda"), attr=name)):
                        is_covered = (path.stem, ast.unparse(node), function.name) in COVERED
                        if SYNCHRONIZES.fullmatch(name) and not is_covered:
                            yield str(path), node.lineno, name


LINES = sorted(set(lines_that_synchronize()))


def gemm(config, shape, dtype=np.float16, sm=90, groups=0, **options):
    """A product on a GPU so small that a persistent block meets several tiles."""
    (m, n, k), gpu = shape, resolve_backend(f"sim:sm_{sm}")
    backend = replace(gpu, sm_count=math.prod(config.cluster))
    a, b = small_integers(m, k, dtype=dtype), small_integers(n, k, dtype=dtype, seed=1).T

    def run():
        if groups:
            d = ce.grouped_gemm(
                [a] * groups, [b] * groups, config=config, backend=backend, **options
            )[-1]
        else:
            d = ce.gemm(a, b, config=config, backend=backend, **options)
        np.testing.assert_array_equal(d, (np.float32(a) @ np.float32(b)).astype(d.dtype))

    return run


def rung(rung, shape, gemm=None):
    backend = replace(resolve_backend("sim"), sm_count=2)
    return lambda: rung.trial(shape, backend).check(
        functools.partial(gemm or rung.gemm, backend=backend), rung.name
    )


def quantized(family, shape, groups=0, schedule="persistent", split_k=1):
    """Likewise with a quantized B, whose weights are its codes less 8."""
    m, n, k = shape
    config = ce.GemmConfig(family, (16, 64, 128), 2, schedule=schedule, split_k=split_k)
    keywords = {"config": config, "backend": replace(resolve_backend("sim"), sm_count=split_k)}
    a, b = small_integers(m, k, dtype=np.float16), small_integers(k, n, dtype=np.int8, seed=1)

    def run():
        q = ce.QuantizedMatrix(b + 8, np.ones((1, n), np.float16), group=None)
        if groups:
            d = ce.grouped_gemm([a] * groups, [q] * groups, out_dtype="f4", **keywords)[-1]
        else:
            d = ce.gemm(a, q, out_dtype="f4", **keywords)
        np.testing.assert_array_equal(d, np.float32(a) @ b)

    return run


def four_bit():
    x, codes = small_integers(16, 384, dtype=np.float16), small_integers(384, 64, dtype=np.int8) + 8
    blocks, d = model_four_bit.pack(codes, np.ones((3, 64), np.float16)), np.empty((16, 64), "f4")
    model_four_bit.four_bit_gemm(x, blocks, d, stages=2, backend="sim")
    np.testing.assert_array_equal(d, np.float32(x) @ (codes - 8))


def residual():
    a, d = small_integers(8, 8, dtype=np.float16), np.empty((8, 8), np.float16)
    model_epilogues.residual(a, a, a, d, np.empty((1, 8), np.float32), "sim")
    np.testing.assert_array_equal(d, a @ a + a)


def softmax():
    x = np.zeros((1, 1024), np.float16)
    model_reductions.softmax(x, x, backend="sim")
    assert (x == 1 / 1024).all()


def column_sums():
    summed = ce.epilogue.custom(lambda x: x, outputs=[], reductions={"sums": ("column", "sum")})
    a, b = small_integers(130, 8, dtype=np.float32), small_integers(8, 8, dtype=np.float32)
    np.testing.assert_array_equal(ce.gemm(a, b, epilogue=summed, backend="sim"), (a @ b).sum(0))


def attention(queries, **options):
    """Two heads and three tiles of keys, on one block or one cluster."""
    config = ce.AttentionConfig((queries, 16), **options)
    backend = replace(resolve_backend("sim"), sm_count=config.cluster)
    q, v = np.zeros((1, 2, 1, 64), np.float16), small_integers(1, 1, 48, 64, dtype=np.float16)

    def run():
        o = ce.attention(q, v, v, config=config, backend=backend)
        np.testing.assert_allclose(o[0, 1, 0], v[0, 0].mean(0, float), rtol=2**-10)

    return run


def experts():
    """A warp stores chunks by TMA, and then needs their buffers for chunks past its group's end."""
    a, b = small_integers(40, 8, dtype=np.float16), small_integers(1, 8, 64, dtype=np.float16)
    config = hopper((256, 64, 64), stages=5, chunk=32)
    d = ce.grouped_gemm(a, b, offsets=np.int32([40]), config=config, backend="sim")
    np.testing.assert_array_equal(d, np.float32(a) @ np.float32(b[0]))


def lesson_attention(tiling, attend):
    """Three tiles of keys with equal scores, so that each row of the result is V's mean."""
    q, v = np.zeros((1, 1, 64), np.float16), small_integers(1, 48, 64, dtype=np.float16)

    def run():
        o = np.empty_like(q)
        model_attention.attention(q, v, v, o, tiling, attend, backend="sim")
        np.testing.assert_allclose(o[0, 0], v[0].mean(0, float), rtol=2**-10)

    return run


def hopper(tile=(64, 32, 64), **options):
    return ce.GemmConfig("hopper", tile, **{"stages": 2, "schedule": "persistent", **options})


TWO_WARPS = {"warps": (2, 1), "schedule": "persistent"}
KERNELS = {
    "simt": gemm(ce.GemmConfig("simt", (32, 32, 8), **TWO_WARPS), (32, 32 * 9, 16), np.float32),
    "multistage": gemm(
        ce.GemmConfig("multistage", (32, 64, 32), stages=3, **TWO_WARPS), (32, 64 * 9, 96), sm=80
    ),
    "turing": gemm(ce.GemmConfig("multistage", (32, 64, 32), **TWO_WARPS), (32, 64, 64), sm=75),
    "split": gemm(ce.GemmConfig("multistage", (16, 32, 32), warps=(1, 1)), (16, 32, 64), split_k=2),
    "hopper": gemm(hopper(), (128, 32, 192)),
    "hopper, odd rows": gemm(hopper((64, 128, 64)), (64, 100, 64)),
    "hopper, few buffers": gemm(hopper((64, 256, 64), stages=5), (64, 256, 64), out_dtype="f4"),
    "hopper, transposed": gemm(hopper((136, 64, 64), stages=8, transposed=True), (272, 64, 16)),
    "hopper, cluster": gemm(hopper(cluster=(2, 1)), (128, 32, 192)),
    "hopper, ping-pong": gemm(hopper(pingpong=True), (192, 32, 192)),
    "hopper, stream-K": gemm(hopper(schedule="stream_k"), (64, 32, 192)),
    "hopper, grouped": gemm(hopper(), (64, 32, 64), groups=2),
    "hopper, fp8": gemm(hopper((64, 32, 128)), (64, 32, 384), ml_dtypes.float8_e4m3fn),
    "clipped_copy": gemm(hopper(clipped=True), (72, 32, 64), groups=2),
    "scale_loaders": gemm(
        hopper((64, 8, 128), tma_scales=True), (8, 8, 512), ml_dtypes.float8_e4m3fn, groups=2,
        scale_a=np.ones((4, 8), np.float32).T,
    ),
    "column sums": column_sums,
    "quantized_wgmma": quantized("quantized_wgmma", (16, 64, 384)),
    "quantized_wgmma, grouped": quantized("quantized_wgmma", (1, 8, 8), groups=2),
    "streaming": quantized("quantized_streaming", (2, 64, 256), 0, "split_k_serial", 2),
    "quantized_mma_sync": quantized("quantized_mma_sync", (48, 64, 128)),
    "offsets": experts,
    "block_scaled": gemm(
        hopper((64, 8, 128), tma_scales=True), (8, 8, 384), ml_dtypes.float8_e4m3fn,
        scale_a=np.ones((8, 3), np.float32),
    ),
    "attention": attention(128),
    "attention, cluster": attention(64, cluster=2, overlap=False, hold_queries=True),
    # A rung's name here is its file's, so that it is tried first for that file's lines.
    "model_epilogues": residual,
    "model_four_bit": four_bit,
    "model_reductions": softmax,
    "rung03_tiled": rung(ladder.tiled, (2, 2, 33)),
    "rung04_register_tiles": rung(ladder.register_tiles, (8, 8, 32)),
    "rung05_double_buffered": rung(ladder.double_buffered, (8, 8, 32)),
    "rung06_tensor_cores": rung(ladder.tensor_cores, (128, 128, 128)),
    "rung06_with_tensors": rung(ladder.tensor_cores, (128, 128, 128), tensor_gemm),
    "rung07_multistage": rung(ladder.pipelined, (128, 128, 320)),
    "rung07_without_prefetch": rung(ladder.pipelined, (128, 128, 320), stages_gemm),
    "rung08_wgmma": rung(ladder.wgmma, (128, 128, 320)),
    "rung09_warp_specialised": rung(ladder.warp_specialised, (128, 128, 512)),
    "rung10_wide_persistent": rung(ladder.wide_persistent, (128, 256, 384)),
    "rung11_tma_epilogue": rung(ladder.tma_epilogue, (384, 256, 64)),
    "rung12_clusters": rung(ladder.clusters, (512, 256, 192)),
    "model_attention": lesson_attention(model_attention.Tiling(16, 2), model_attention.attend),
    "model_attention_overlapped": lesson_attention(OverlappedTiling(16, 3), attend_overlapped),
    "capstone_kernel": rung(ladder.capstone, (512, 256, 192)),
}  # fmt: skip


def intercept(patch, should_run):
    """Ask ``should_run((file, line, name))`` at each call that synchronises."""

    def asking(name, function):
        def call(*args, **keywords):
            caller = sys._getframe(1)
            if should_run((caller.f_code.co_filename, caller.f_lineno, name)):
                function(*args, **keywords)

        return call

    for name in {name for _, _, name in LINES}:
        if hasattr(arch, name):
            patch.setattr(getattr(arch, name), "meaning", asking(name, getattr(arch, name).meaning))
        else:
            patch.setitem(simulated_cuda.MEMBERS, name, asking(name, simulated_cuda.MEMBERS[name]))


@functools.cache
def lines_run_by(kernel):
    seen = set()
    with pytest.MonkeyPatch.context() as patch:
        intercept(patch, lambda line: seen.add(line) is None)
        KERNELS[kernel]()
    return seen


@pytest.mark.parametrize(
    "seed",
    [
        1,
        pytest.param(2, marks=pytest.mark.exhaustive),
        pytest.param(3, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sound_kernel_gets_no_report(kernel, seed):
    assert lines_run_by(kernel) & set(LINES)
    with ce.sim.reports(seed=seed):
        KERNELS[kernel]()


def label(line):
    return f"{Path(line[0]).relative_to(PACKAGE).as_posix()}:{line[1]}:{line[2]}"


@pytest.mark.parametrize("line", LINES, ids=label)
def test_a_line_is_missed(line, monkeypatch):
    tried = []
    for kernel in sorted(KERNELS, key=lambda name: name.split(",")[0] != Path(line[0]).stem):
        if line in lines_run_by(kernel):
            tried.append(kernel)
            with monkeypatch.context() as patch:
                intercept(patch, line.__ne__)
                try:
                    KERNELS[kernel]()
                except ce.sim.KernelError:
                    return
    pytest.fail(f"no report from {tried}" if tried else "none of the kernels runs this line")


ATTENTION_LOOP = PACKAGE / "threadblock" / "attention.py"
USES_OF_PIPELINES = [
    node.lineno
    for node in ast.walk(ast.parse(ATTENTION_LOOP.read_text(encoding="utf-8")))
    if isinstance(node, ast.Call) and re.search(r"pipeline.(wait|release)$", ast.unparse(node.func))
]


@pytest.mark.parametrize("number", USES_OF_PIPELINES)
def test_attention_misses_each_use_of_a_pipeline(number, monkeypatch):
    """Its three pipelines share their code, so take that out for one calling line at a time."""

    def should_run(line):
        places = (
            (frame.f_code.co_filename, at) for frame, at in traceback.walk_stack(sys._getframe())
        )
        return "mbarrier" not in line[2] or (str(ATTENTION_LOOP), number) not in places

    intercept(monkeypatch, should_run)
    with pytest.raises(ce.sim.KernelError):
        KERNELS["attention"]()
        KERNELS["attention, cluster"]()
