"""The table of GPUs and types says what `gemm` does."""

import re
from pathlib import Path

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.dtypes import ELEMENT_TYPES, TF32
from cutlass_edu.runtime.backend import SIMULATED

PAGE = (Path(__file__).parents[2] / "docs/reference/support.md").read_text(encoding="utf-8")
ELEMENTS = {element.name: element for element in ELEMENT_TYPES}


def row(start):
    return re.search(rf"^\| {start} \| (.*) \|$", PAGE, re.MULTILINE)[1].split(" | ")[1:]


@pytest.mark.parametrize("sm", SIMULATED)
def test_each_type_is_multiplied_by_the_family_in_the_table(sm):
    for names, family in zip(row("Architecture"), row(f"sm_{sm}"), strict=True):
        for element in map(ELEMENTS.get, names.split(", ")):
            a = (np.arange(8 * 32).reshape(8, 32) % 3).astype(element.dtype)
            plan = ce.plan(a, a.T, tf32=element is TF32, backend=f"sim:sm_{sm}")
            assert plan.config.family == family, element
            if element.name == "bf16":
                np.testing.assert_array_equal(plan(a, a.T), a.astype(float) @ a.T.astype(float))
