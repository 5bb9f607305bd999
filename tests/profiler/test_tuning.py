"""The tuning file, and the search that fills it."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.device import tuning
from cutlass_edu.kernel.candidates import candidates
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.profiler import search, selection, workbench
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape
from cutlass_edu.profiler.request import Request
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.timing import Timing

H100 = resolve_backend("sim")
ODD = ce.GemmConfig("hopper", (64, 24, 64), stages=3)


@pytest.fixture(autouse=True)
def fresh_plans():
    yield
    forget_plans()


def planned(m=8, dtype=np.float16, backend="sim", **keywords):
    return ce.plan(np.ones((m, 64), dtype), np.ones((16, 64), dtype).T, backend=backend, **keywords)


def store(m=8):
    return tuning.store(planned(m).problems[0], H100, ODD)


def test_a_winner_is_used_at_once_for_its_own_problem_and_gpu_only():
    path = store()
    plan = planned()
    assert plan.config == ODD and str(path) in plan.reason
    assert np.all(plan(np.ones((8, 64), np.float16), np.ones((16, 64), np.float16).T) == 64)
    others = [{"m": 9}, {"dtype": np.int8}, {"activation": "gelu"}, {"backend": "sim:sm_80"}]
    assert all(planned(**other).config != ODD for other in [*others, {"split_k": 1}])


def test_a_winner_for_operands_that_are_repacked():
    a, b = np.ones((8, 33), np.float16), np.ones((33, 5), np.float16)
    tuning.store(ce.plan(a, b, backend="sim").problems[0], H100, ODD)
    assert ce.plan(a, b, backend="sim").config == ODD


def test_tuning_can_be_ignored():
    store()
    with tuning.ignored():
        assert planned().config != ODD
        with pytest.raises(ValueError, match="nowhere to store"):
            store()
    assert planned().config == ODD


@pytest.mark.parametrize("damage", [b'{"format": 1, "winners": {"a', b"", b"\xff\xfe\0", b"[]"])
def test_a_damaged_file_is_reported_then_set_aside(damage):
    problem, path = planned().problems[0], store()
    for number in 1, 2:
        path.write_bytes(damage)
        forget_plans()
        with pytest.warns(tuning.TuningWarning, match="is damaged"):
            assert planned().config != ODD
        with pytest.warns(tuning.TuningWarning, match=f"damaged-{number}"):
            tuning.store(problem, H100, ODD)
        assert path.with_suffix(f".damaged-{number}").read_bytes() == damage
        assert planned().config == ODD


def test_a_newer_file_is_reported_and_left_alone():
    problem, path = planned().problems[0], store()
    path.write_text(newer := '{"format": 2, "something": "else"}')
    with pytest.warns(tuning.TuningWarning, match="format 2.*upgrade"):
        assert planned().config != ODD
    with pytest.raises(ValueError, match="format 2"):
        tuning.store(problem, H100, ODD)
    assert path.read_text() == newer


@pytest.mark.parametrize(
    "change", [{"tile": [64, 24, 7]}, {"family": "next"}, {"knob": 1}, {"stages": 30}], ids=str
)
def test_an_entry_that_cannot_run_is_ignored_and_the_others_kept(change):
    store(9)
    path, key = store(), tuning.key_of(planned().problems[0])
    stored = json.loads(path.read_text())
    stored["winners"][key]["config"] |= change
    path.write_text(json.dumps(stored))
    forget_plans()
    with pytest.warns(tuning.TuningWarning, match="tune that shape again"):
        assert "estimated" in planned().reason
    assert planned(9).config == ODD


@pytest.mark.slow
def test_two_processes_lose_none_of_each_others_winners():
    script = """
import sys, numpy as np, cutlass_edu as ce
from cutlass_edu.device import tuning
b = np.ones((64, 16), np.float16)
heights = range(int(sys.argv[1]), 61, 2)
plans = [ce.plan(np.ones((m, 64), np.float16), b, backend="sim") for m in heights]
print(flush=True)
input()
for plan in plans:
    tuning.store(plan.problems[0], plan.backend, plan.config)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    both = [subprocess.Popen([sys.executable, "-c", script, first], **pipes) for first in "12"]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.write(b"\n")
    for process in both:
        process.communicate()
    assert len(json.loads(tuning.file_for(H100).read_text())["winners"]) == 60


@pytest.mark.parametrize(("gain", "wins"), [(1.005, False), (1.2, True)])
def test_only_a_right_kernel_that_is_clearly_faster_wins(gain, wins, monkeypatch):
    (usual,) = ce.profiler.profile(m=8, n=16, k=64, A="f16", backend="sim")
    bench = workbench.Workbench(1, "", usual.case, Request(), H100)
    seconds = {usual.config: 1.0, ODD: 1 / gain}
    monkeypatch.setattr(bench, "race", lambda *configs: [Timing((seconds[x],)) for x in configs])
    results = [replace(usual, config=config, seconds=time) for config, time in seconds.items()]
    wrong = replace(usual, config=replace(ODD, stages=2), disposition="incorrect", seconds=0.1)
    search.crown(bench, [*results, wrong])
    assert planned().config == (ODD if wins else usual.config)
    near = search.neighbours(bench, results)
    assert near and not set(near) & set(seconds)


def test_a_search_starts_with_the_usual_kernel_and_compiles_only_the_likeliest():
    case = RandomShape("", 1000, 2000, 3000, "A @ B.T").case
    configs, _ = selection.select(Request(tune=True), case, H100)
    assert configs[0] == (usual := case.plan(backend=H100)).config
    assert len(configs) == selection.MOST_TUNED < len(candidates(usual.problems, H100))


@pytest.mark.gpu
def test_tuning_on_a_gpu():
    flags = {"m": 64, "n": 64, "k": 4096, "A": "f16", "backend": "gpu", "profiling_duration": 1}
    found = ce.profiler.profile(**flags, tune=True, kernels="64x64x*split", sleep_duration=0)
    (winner,) = [result for result in found if result.is_chosen]
    assert len(found) > 2 and not found.faults
    assert ce.profiler.profile(**flags, mode="dry_run")[0].config == winner.config
