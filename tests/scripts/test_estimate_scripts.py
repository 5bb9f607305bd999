"""The microbenchmarks and the cases by which the estimate is judged."""

import dataclasses
import importlib
from pathlib import Path

import measure_constants as script
import pytest

from cutlass_edu import recorded
from cutlass_edu.runtime.gpu import toolchain
from cutlass_edu.sim.estimating import constants

pytestmark = pytest.mark.skipif(not toolchain.is_installed(), reason="there is no compiler")


@pytest.fixture
def validation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("estimate")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", script.MICROBENCHMARKS)
def test_a_microbenchmarks_loop_has_what_it_counts(name):
    microbenchmark = script.MICROBENCHMARKS[name]
    opcodes = microbenchmark.opcodes()
    assert opcodes[microbenchmark.opcode] == microbenchmark.count
    assert not opcodes["LDL"] and not opcodes["STL"]


def test_readings_become_rates():
    names = [*script.MICROBENCHMARKS, "blocks together", "blocks in turn"]
    readings = dict.fromkeys(names, script.Reading(8 * script.COUNT, 1e-6 + 4e-9 * script.COUNT))
    readings |= {"one block": script.Reading(0, 1e-6), "tma latency": script.Reading(9e4, 1)}
    levels = {name: {"cycles": 100, "GB/s": 5} for name in ("L1", "L2", "DRAM")}
    found = script.constants_from(readings, levels)
    assert (found.clock_hertz, found.fp32_lanes) == pytest.approx((2e9, 128))
    assert (found.shared_cycles, found.dram_bytes_per_second) == (8, 5e9)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_the_stored_constants_are_near_what_an_h100_gives():
    gpu = script.resolve_backend("gpu")
    if "H100" not in gpu.name:
        pytest.skip("they are an H100's")
    found = script.constants_from(script.take_readings(gpu), script.lesson_02._measure(gpu))
    assert dataclasses.asdict(found) == pytest.approx(dataclasses.asdict(constants.load()), rel=0.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("which", ["held_out", "development"])
def test_the_cases_compute_what_they_claim(validation, which):
    validation.check(which)


@pytest.mark.slow
def test_the_report_compares_estimates_with_recorded_times(
    validation, tmp_path, monkeypatch, capsys
):
    case = validation.CASES["development"][0]
    monkeypatch.setattr(validation, "CASES", {"one": [case]})
    monkeypatch.setattr(validation, "TIMES", tmp_path)
    seconds = validation.report("one")[case.name]
    assert recorded.NOT_RECORDED in capsys.readouterr().out

    recorded.Recording({"gpu": "a GPU"}, None, {case.name: 2 * seconds}).save(tmp_path / "one.json")
    validation.report("one")
    assert "1 cases: median 50%, worst -50%" in capsys.readouterr().out
