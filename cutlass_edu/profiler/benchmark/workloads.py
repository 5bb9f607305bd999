"""The benchmark's rows for the kernels of models, with their shapes.

Each shape names a function of `contests`, which makes its operands and contenders. That module
needs PyTorch, and this one does not, so a record can be shown anywhere.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

SWIGLU_SHAPES = (4096, 8192, 2048), (4096, 14336, 4096), (2048, 11008, 4096), (512, 14336, 4096)
"""The tokens, hidden units and width of Llama 3.2 1B, Llama 3 8B and Llama 2 7B."""

GELU_SHAPES = (4096, 8192, 2048), (8192, 4096, 1024), (16384, 3072, 768)
"""Likewise, for GPT-3 XL, BERT large and GPT-2."""

EPILOGUE_SHAPES = (4096, 4096, 4096), (8192, 2048, 2048), (2048, 4096, 14336)

DEEPSEEK_LAYERS = (4096, 7168), (2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048)
"""N and K."""

EXPERT_SHAPES = (
    (8, 8192, 4096, 4096), (32, 16384, 2048, 2048), (64, 16384, 1408, 2048),
    (128, 32768, 1536, 2048), (128, 1024, 1536, 2048),
)  # fmt: skip
"""The experts, and M, N and K."""

INT4_LAYERS = (14336, 4096), (4096, 14336), (11008, 4096), (4096, 4096)
"""N and K."""

ATTENTION_LENGTHS = 2048, 4096, 8192, 16384
ATTENTION_TOKENS, ATTENTION_WIDTH = 16384, 2048
"""Batch times length, and heads times depth. Each array is then larger than an H100's L2."""

ROW_SHAPES = (16384, 4096), (65536, 1024), (8192, 8192), (12000, 5120)
PROMPTS = 512, 1024, 2048


class Workload(NamedTuple):
    """The name of a function of `contests`, and its arguments."""

    maker: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class WorkloadRow:
    """Workloads that are reported together, by the geometric mean of our speed over a peer's.

    Attributes:
        name: What selects it on the command line.
        work: What the table calls it.
        peer: What the table calls the other side.
        cases: By the name of the shape.
        is_eager: Whether the host's time counts. Otherwise the calls are replayed from graphs.
        peer_compiles: Whether the peer's first call on a shape is slow.
    """

    name: str
    work: str
    peer: str
    cases: dict[str, Workload]
    is_eager: bool = False
    peer_compiles: bool = False


def _cases(maker: str, shapes: Iterable[tuple[int, ...]], *more: Any) -> dict[str, Workload]:
    return {" x ".join(map(str, shape)): Workload(maker, (*shape, *more)) for shape in shapes}


def _with_rows(rows: Iterable[int], layers: Iterable[tuple[int, int]]) -> list[tuple[int, ...]]:
    return [(m, n, k) for n, k in layers for m in rows]


_DEEPSEEK = _with_rows((4096, 128), DEEPSEEK_LAYERS)
_HEADS = [
    (ATTENTION_TOKENS // length, ATTENTION_WIDTH // depth, length, depth)
    for length in ATTENTION_LENGTHS
    for depth in (128, 64)
]
_COMPILED, _COPY = "cuBLAS, then `torch.compile`", "a copy of the same bytes"
_EXPERTS = WorkloadRow(
    "experts", "8 to 128 experts, uneven routing", "`torch._grouped_mm`",
    _cases("experts", EXPERT_SHAPES),
)  # fmt: skip
_LLAMA = WorkloadRow(
    "fused-llama", "Llama with `fuse=True`, prefill under graphs", "PyTorch",
    {f"{tokens} tokens": Workload("fused_llama", (tokens,)) for tokens in PROMPTS},
    peer_compiles=True,
)  # fmt: skip

WORKLOAD_ROWS = (
    WorkloadRow(
        "swiglu", "SwiGLU", _COMPILED, _cases("swiglu", SWIGLU_SHAPES), peer_compiles=True
    ),
    WorkloadRow(
        "mlp", "linear, GELU and linear, both passes", "PyTorch", _cases("gelu_mlp", GELU_SHAPES)
    ),
    WorkloadRow(
        "epilogue", "a custom epilogue: bias, residual, two outputs and a row sum", _COMPILED,
        _cases("custom_epilogue", EPILOGUE_SHAPES), peer_compiles=True,
    ),
    WorkloadRow(
        "block-scales", "block-scaled fp8, A's scales column-major", "cuBLASLt",
        _cases("block_scaled", _DEEPSEEK, "column"),
    ),
    WorkloadRow(
        "block-scales-row", "block-scaled fp8, A's scales row-major", "cuBLASLt",
        _cases("block_scaled", _DEEPSEEK, "row"),
    ),
    _EXPERTS,
    replace(
        _EXPERTS, name="experts-eager", work="experts, eager, with new routing at each call",
        is_eager=True,
    ),
    WorkloadRow(
        "int4-decode", "int4 weights, M up to 32", "bf16 cuBLAS",
        _cases("int4", _with_rows((1, 16, 32), INT4_LAYERS)),
    ),
    WorkloadRow(
        "int4-prefill", "int4 weights, M = 2048", "bf16 cuBLAS",
        _cases("int4", _with_rows([2048], INT4_LAYERS)),
    ),
    WorkloadRow(
        "attention", "attention", "cuDNN", _cases("attention", _HEADS, False), peer_compiles=True
    ),
    WorkloadRow(
        "causal", "causal attention", "cuDNN", _cases("attention", _HEADS, True),
        peer_compiles=True,
    ),
    WorkloadRow("softmax", "softmax", _COPY, _cases("softmax", ROW_SHAPES)),
    WorkloadRow("rms-norm", "RMSNorm", _COPY, _cases("rms_norm", ROW_SHAPES)),
    _LLAMA,
    replace(
        _LLAMA, name="fused-llama-eager", work="Llama with `fuse=True`, eager prefill",
        is_eager=True, peer_compiles=False,
    ),
)  # fmt: skip
