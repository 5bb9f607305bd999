"""The page of GPUs and types says what `gemm` does."""

import re
from pathlib import Path

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.dtypes import ELEMENT_TYPES, TF32
from cutlass_edu.runtime.backend import SIMULATED, resolve_backend

PAGE = (Path(__file__).parents[2] / "docs/reference/support.md").read_text(encoding="utf-8")
ELEMENTS = {element.name: element for element in ELEMENT_TYPES if element.name != "s32"}


def row(start):
    return re.search(rf"^\| {start} \| (.*) \|$", PAGE, re.MULTILINE)[1].split(" | ")[1:]


def operands(element):
    a, bt = np.random.default_rng(0).integers(0, 4, (2, 8, 32)).astype(element.numpy)
    return a, bt.T


@pytest.mark.parametrize("sm", SIMULATED)
def test_each_type_is_multiplied_by_the_family_in_the_table(sm):
    for names, family in zip(row("Architecture"), row(f"sm_{sm}"), strict=True):
        for element in map(ELEMENTS.get, names.split(", ")):
            plan = ce.plan(*operands(element), tf32=element is TF32, backend=f"sim:sm_{sm}")
            assert plan.config.family == family, element


@pytest.mark.parametrize(
    "element",
    [
        pytest.param(element, id=name, marks=() if name == "f16" else pytest.mark.exhaustive)
        for name, element in ELEMENTS.items()
    ],
)
@pytest.mark.parametrize("sm", SIMULATED)
def test_each_type_is_right_on_each_architecture(backend, sm, element):
    own = resolve_backend(backend).sm
    if backend == "gpu" and sm != own and (sm > own or sm == 90):
        pytest.skip(f"this GPU cannot be held to sm_{sm}")
    a, b = operands(element)
    options = {"tf32": element is TF32, "out_dtype": element.accumulator.numpy}
    d = ce.gemm(a, b, backend=f"{backend}:sm_{sm}", **options)
    np.testing.assert_array_equal(d, a.astype(float) @ b.astype(float))
