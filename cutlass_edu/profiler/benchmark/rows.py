"""What the benchmark measures."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cutlass_edu.dtypes import BF16, E4M3, F16, F32, F64, S8, TF32, ElementType
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS
from cutlass_edu.profiler.shapes import NamedShape, read_shapes
from cutlass_edu.timing.case import Case, Matrix
from cutlass_edu.timing.yardstick import result_type

SHAPES_FILE = Path(__file__).with_name("shapes.csv")
SUITE = read_shapes(SHAPES_FILE)


@dataclass(frozen=True)
class Row:
    """Cases that are reported together, by the geometric mean of our speed over a peer's.

    Attributes:
        name: What selects it on the command line.
        work: What the table calls it.
        cases: By the name of the shape.
        peer: What the table calls the other side.
        backend: As for `gemm`.
        has_triton: Whether the Triton matmul runs too.
    """

    name: str
    work: str
    cases: dict[str, Case]
    peer: str = "cuBLAS"
    backend: str = "gpu"
    has_triton: bool = False


def _cases(
    shapes: list[NamedShape], element: ElementType, b_order: str = "column", **rest: Any
) -> dict[str, Case]:
    """``A @ B.T`` of row-major operands, unless B's order is given."""
    matrices = Matrix(element), Matrix(element, b_order), Matrix(result_type(element))
    return {x.name: Case(x.m, x.n, x.k, *matrices, batch=x.batch or 1, **rest) for x in shapes}


def _suite(group: str) -> list[NamedShape]:
    return [shape for shape in SUITE if shape.group == group]


_LARGE = _suite("large")
_CUBE = [NamedShape(4096, 4096, 4096, name="cube 4096")]
_GROUPS = (128, 256, 512, 1024, 1536, 2048, 3072, 4096)
_EXPERTS = [NamedShape(sum(_GROUPS), 4096, 4096, name="8 groups")]
_BATCH = [NamedShape(1024, 1024, 1024, 64, "64 of cube 1024")]
_LT = "cuBLASLt"

ROWS = (
    Row("large", "bf16, large", _cases(_LARGE, BF16), has_triton=True),
    Row("large-nn", "bf16, large, `A @ B`", _cases(_LARGE, BF16, "row")),
    Row("f16", "f16, large", _cases(_LARGE, F16)),
    Row("f16-nn", "f16, large, `A @ B`", _cases(_LARGE, F16, "row")),
    Row("medium", "bf16, medium", _cases(_suite("medium"), BF16), has_triton=True),
    Row("skinny", "bf16, skinny", _cases(_suite("skinny"), BF16), has_triton=True),
    Row("unaligned", "bf16, unaligned", _cases(_suite("unaligned"), BF16), has_triton=True),
    Row(
        "gelu", "bias and `gelu_tanh` fused, large",
        _cases(_LARGE, BF16, bias=True, activation="gelu_tanh"), f"{_LT}, fused",
    ),
    Row(
        "activation", "a user's `x / (1 + exp(-1.702 * x))`, 4096³",
        _cases(_CUBE, BF16, activation="quick_gelu"), "`mm`, then one kernel",
    ),
    Row("fp8-fast", "fp8 fast, large", _cases(_LARGE, E4M3, accumulate="fast"), _LT),
    Row("fp8", "fp8 promoted, large", _cases(_LARGE, E4M3), _LT),
    Row("int8", "int8, 4096³", _cases(_CUBE, S8)),
    Row("tf32", "tf32, 4096³", _cases(_CUBE, TF32)),
    Row("f64", "f64, 4096³", _cases(_CUBE, F64)),
    Row("f32", "true f32, 4096³", _cases(_CUBE, F32)),
    Row("mma", "bf16 by `mma.sync`, 4096³", _cases(_CUBE, BF16), backend="gpu:sm_80"),
    Row(
        "grouped", "grouped bf16, 8 groups", _cases(_EXPERTS, BF16, groups=_GROUPS),
        "`torch._grouped_mm`",
    ),
    Row("batched", "batched bf16, 64 of 1024³", _cases(_BATCH, BF16), "`torch.bmm`"),
)  # fmt: skip

SUSTAINED = replace(
    ROWS[0],
    name="sustained",
    cases={name: ROWS[0].cases[name] for name in ("cube 4096", "cube 8192")},
)
"""The headline shapes, which are also timed at the speed that the GPU can keep up."""

SUITE_PARTS = (*(row.name for row in ROWS), SUSTAINED.name, "host", "first-call")
"""The parts that every recording has."""

MODEL_PARTS = ("fused-llama", "fused-llama-eager", "model", "serving")
"""The parts that need Hugging Face's transformers."""

PARTS = (*SUITE_PARTS, "random", "calls", *(row.name for row in WORKLOAD_ROWS), "model", "serving")
"""All that can be selected, in the order in which it runs."""
