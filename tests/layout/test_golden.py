"""Every result of the algebra equals CuTe's."""

import json
from pathlib import Path

import pytest

from cutlass_edu import layout as algebra
from cutlass_edu.layout import Layout, Swizzle

CASES = json.loads((Path(__file__).parents[1] / "data" / "layouts.json").read_text())["cases"]


def cases(operation):
    found = [case for case in CASES if case["op"] == operation]
    assert found
    return found


def tiler(entry):
    return tuple(map(tiler, entry["modes"])) if "modes" in entry else Layout(**entry)


def coordinate(entry):
    return tuple(map(coordinate, entry)) if isinstance(entry, list) else entry


def check_values(layout, case):
    if "values" in case:
        assert [layout(index) for index in range(layout.size)] == case["values"], case


@pytest.mark.parametrize("operation", sorted({c["op"] for c in CASES} - {"evaluate", "swizzle"}))
def test_operation(operation):
    for case in cases(operation):
        operands = [tiler(case[name]) for name in "ab" if name in case]
        if "cotarget" in case:
            operands.append(case["cotarget"])
        result = getattr(algebra, operation)(*operands)
        assert result == Layout(**case["out"]), case
        check_values(result, case)


def test_evaluate():
    for case in cases("evaluate"):
        layout = Layout(**case["a"])
        assert (layout.size, layout.cosize) == (case["size"], case["cosize"]), case
        check_values(layout, case)
        for where, offset in case["coords"]:
            assert layout(coordinate(where)) == offset, case


def test_swizzle():
    for case in cases("swizzle"):
        assert list(map(Swizzle(*case["bms"]), case["in"])) == case["values"], case
