"""The Hopper kernel assembles, with no GPU, to a mainloop with nothing in its way."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.epilogue import ACTIVATIONS
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.runtime import View

pytestmark = pytest.mark.slow
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
SIZE = 4096


def assembled(dtype=BF16, **options):
    a = View.placeholder((SIZE, SIZE), dtype)
    return ce.plan(a, a.T, backend="sim", **options).compile()[0]


def innermost_loops(sass):
    lines = sass.splitlines()
    labels = {line.rstrip(":"): number for number, line in enumerate(lines) if line.endswith(":")}
    jumps = ((end, re.search(r"BRA .*`\((\S+)\)", line)) for end, line in enumerate(lines))
    loops = [(labels[jump[1]], end) for end, jump in jumps if jump and labels[jump[1]] < end]
    return sorted(("\n".join(lines[start:end]) for start, end in loops), key=len)


def assert_clean(compiled, instruction):
    assert not re.search(r"C75(0[4-9]|1[0-5])", compiled.log), compiled.log
    assert ".f64" not in compiled.ptx
    assert "__local_depot" not in compiled.ptx
    loops = innermost_loops(compiled.sass())
    for wanted in instruction, "UTMALDG":
        loop = next((loop for loop in loops if re.search(wanted, loop)), None)
        assert loop, f"no loop has {wanted}"
        assert not re.search(r"\b(LDL|STL|CALL)\b", loop)


@pytest.mark.parametrize(
    ("dtype", "options", "instruction"),
    [
        (BF16, {}, r"HGMMA\.64x\d+x16\.F32\.BF16"),
        (np.float16, {}, r"HGMMA\.64x\d+x16\.F32 "),
        (np.float32, {"tf32": True}, r"HGMMA\.64x\d+x8\.F32\.TF32"),
        (E4M3, {"accumulate": "fast"}, r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3"),
        (E4M3, {"accumulate": "promoted"}, r"QGMMA\.64x\d+x32\.F32\.E4M3\.E4M3"),
        (np.int8, {}, r"IGMMA\.64x\d+x32\.S8\.S8"),
    ],
)
def test_each_type(dtype, options, instruction):
    assert_clean(assembled(dtype, **options), instruction)


def quick_gelu(x):
    return x / (1 + math.exp(-1.702 * x))


@pytest.mark.parametrize("activation", [*ACTIVATIONS, quick_gelu])
def test_each_activation(activation):
    assert_clean(assembled(activation=activation, bias=View.placeholder((SIZE,), BF16)), "HGMMA")


@pytest.mark.parametrize(
    "choices",
    [
        {"tile": (128, 192, 64), "schedule": "persistent", "pingpong": True},
        {"tile": (128, 256, 64), "schedule": "stream_k"},
    ],
    ids=["pingpong", "stream_k"],
)
def test_the_schedules_with_fewest_registers_to_spare(choices):
    assert_clean(assembled(config=GemmConfig("hopper", cluster=(2, 1), **choices)), "HGMMA")
