"""Each instruction's meaning on the CPU, against what an H100 did with the same bits."""

import importlib
import json
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from probes import FORMAT_VERSION, PROBES, RECORDING

from cutlass_edu import arch
from cutlass_edu.runtime.instruction import Instruction

RECORDED = np.load(RECORDING)
PAGE = Path(__file__).parents[2] / "docs" / "instructions.md"

# The relative error of the hardware's tables, against the exact functions that model them.
APPROXIMATE = {"ex2_approx": 2**-22, "rcp_approx": 2**-23, "tanh_approx": 2**-16}


def test_the_recording_is_of_these_probes_on_an_h100():
    about = json.loads(str(RECORDED["about"]))
    assert about["format"] == FORMAT_VERSION
    assert "H100" in about["gpu"]
    assert set(RECORDED) == {"about", *PROBES}, "run scripts/record_instructions.py again"


@pytest.mark.parametrize("name", PROBES)
def test_the_simulator_does_what_the_h100_did(name):
    result, recorded = PROBES[name].run("sim"), RECORDED[name]
    if name in APPROXIMATE:
        np.testing.assert_allclose(result, recorded, rtol=APPROXIMATE[name])
        return
    is_number = recorded == recorded  # Any NaN matches any NaN.
    np.testing.assert_array_equal(result == result, is_number)
    bits = f"u{recorded.itemsize}"
    np.testing.assert_array_equal(
        np.where(is_number, result.view(bits), 0), np.where(is_number, recorded.view(bits), 0)
    )


def declared():
    modules = [
        importlib.import_module(f"{arch.__name__}.{module.name}")
        for module in pkgutil.iter_modules(arch.__path__)
    ]
    found = [value for module in modules for value in vars(module).values()]
    return {repr(x) for x in found if isinstance(x, Instruction)} | {
        mma.name for mma in arch.mma_table()
    }


def probed():
    """What the probes' kernels name or capture."""
    names = set()
    for probe in PROBES.values():
        function = probe.launch().kernel.py_func
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        names |= {*function.__code__.co_names, *(getattr(x, "name", repr(x)) for x in captured)}
    return names


def test_every_instruction_is_probed_or_excused_in_the_docs():
    section = PAGE.read_text(encoding="utf-8").partition("## Not recorded")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.+`) \| \w.+ \|$", section, re.MULTILINE)
    excused = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert declared() - probed() == excused
