import json
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from cutlass_edu import cli, runtime
from cutlass_edu.profiler.benchmark import measuring, models, overheads, random_shapes, tables
from cutlass_edu.profiler.benchmark.rows import PARTS, ROWS, SUITE, SUSTAINED
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS, Workload
from cutlass_edu.profiler.compiling import compiling
from cutlass_edu.recorded import Recording
from cutlass_edu.timing import Timing
from cutlass_edu.timing.arrays import TorchArrays
from cutlass_edu.timing.peers import torch_peer
from cutlass_edu.timing.verification import Trial

BY_NAME = {row.name: row for row in ROWS}
TINY_LLAMA = dict(zip(models.LLAMA, (1, 8, 16, 2, 1, 8), strict=True))


def timed(ratio, workspace=0):
    each = dict.fromkeys(("ours", "peer"), 0.01)
    seconds = {"ours": 1e-3, "peer": 1e-3 * ratio}
    return {
        "kernel": "k",
        "workspace": workspace,
        "seconds": seconds,
        "ratio": {"ours": ratio},
        "spread": each,
        "error": each,
    }


def run_of(**ratios):
    values = {
        part: dict(zip(BY_NAME[part].cases, map(timed, found), strict=False))
        for part, found in ratios.items()
    }
    return Recording({"gpu": "G"}, None, values | {"method": {}})


def summary(run):
    return {line[0]: (line[3], line[4]) for line in tables.speed_table(run).rows}


def test_the_bf16_rows_hold_every_shape_of_the_suite_once():
    names = [
        name for part in ("large", "medium", "skinny", "unaligned") for name in BY_NAME[part].cases
    ]
    assert sorted(names) == sorted(shape.name for shape in SUITE) and len(set(names)) == 22


def test_a_row_is_a_geometric_mean_and_is_never_rounded_up():
    assert summary(run_of(unaligned=[1, 9], int8=[1.2999], f64=[0.95])) == {
        "bf16, unaligned": ("3.000", "1.000 (GPT-2 head)"),
        "int8, 4096³": ("1.299", "-"),
        "f64, 4096³": ("0.950", "-"),
    }


def test_a_row_that_lacks_a_shape_is_not_judged():
    assert summary(run_of(unaligned=[9])) == {}


def test_the_worst_shape_is_named_and_a_fault_fails_its_rows():
    run = run_of(large=[2] * 7, medium=[2] * 7, skinny=[2, 0.8, 2, 2, 2, 2], unaligned=[3, 3])
    assert summary(run)["bf16, skinny"][1] == "0.800 (decode 16)"
    run.values["medium"]["thin K"] = {"fault": "ours: d[0, 0] is nan"}
    assert summary(run)["bf16, medium"] == ("-", "- (thin K)")
    assert tables.faults(run) == ["bf16, medium, thin K: ours: d[0, 0] is nan"]


def test_costs():
    run = run_of()
    run.values["host"] = {"ours": 31e-6, "peer": 20e-6}
    run.values["first-call"] = {"cold": 4.0, "cached": 1.1}
    run.values["f32"] = {"cube 4096": timed(1, workspace=65 * 2**20)}
    assert [line[1] for line in tables.cost_table(run).rows] == ["4.00 s", "1.10 s", "65.0 MiB"]
    assert tables.program_table(run).rows == [
        ["host time of `gemm`", "31.0 µs", "20.0 µs", "0.645"]
    ]


def test_random_shapes_follow_their_seed_and_their_kinds():
    shapes = list(random_shapes.draw(3).values())
    assert shapes == list(random_shapes.draw(3).values()) != list(random_shapes.draw(4).values())
    assert [x.kind for x in shapes] == list(random_shapes.KINDS) * 30
    assert all(1 <= x.m <= 256 for x in shapes if x.kind == "decode")
    assert all(x.m % 8 == x.n % 8 == x.k % 8 == 0 for x in shapes if x.kind == "ragged")
    assert len({x.product for x in shapes if x.kind == "ragged"}) == 3


def test_the_random_shapes_are_summed_up_from_the_record_alone():
    run, shape = run_of(), random_shapes.RandomShape("decode", 1, 8, 8, "A @ B")._asdict()
    ratios = [0.25, 0.5] + [1] * 17 + [2, 4]
    run.values["random"] = {str(i): timed(x) | {"shape": shape} for i, x in enumerate(ratios)}
    assert tables.random_table(run).rows[0] == ["all", "21", "1.000", "0.500", "0.250"]
    assert [line[4] for line in tables.random_shape_table(run, 2).rows] == ["0.250", "0.500"]
    run.values["random"]["9"] = {"shape": shape, "fault": "wrong"}
    assert tables.random_table(run).rows[0] == ["all", "21", "-", "-", "-"]
    assert tables.faults(run) == ["random, 9: wrong"]


@pytest.fixture
def tiny_llama(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("cutlass_edu.torch.Linear.forward", lambda layer, x: x @ layer.weight.T)
    monkeypatch.setattr(models, "LLAMA", TINY_LLAMA)
    for name, value in ("TOKENS", 3), ("MOST_REQUEST_TOKENS", 4), ("REQUESTS", 1), ("_ROUNDS", 1):
        monkeypatch.setattr(models, name, value)


@pytest.mark.slow
def test_a_model_is_timed_and_served(tiny_llama):
    found = dict(models.model_seconds("cpu")) | models.serve(0, "cpu")
    assert list(found)[:4] == ["prefill", "decode", "training step", "first request"]
    assert all(times["ours"] > 0 < times["peer"] for times in found.values())


@pytest.mark.slow
def test_a_wrong_model_is_not_timed(tiny_llama, monkeypatch):
    from cutlass_edu.torch import Linear

    monkeypatch.setattr(Linear, "forward", lambda layer, x: 2 * x @ layer.weight.T)
    with pytest.raises(RuntimeError, match="differs from the stock one"):
        next(models.model_seconds("cpu"))


def test_each_kind_of_call_is_timed_and_no_m_comes_twice(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim")
    for name, value in ("SIZE", 8), ("_CALLS", 1), ("_ROUNDS", 2), ("_NEW_ROWS", 2):
        monkeypatch.setattr(overheads, name, value)
    rows = []
    monkeypatch.setattr(overheads, "gemm", lambda a, b: rows.append(len(a)))
    found = dict(overheads.call_seconds("cpu"))
    assert len(found) == 4 and sorted(rows) == [9, 10, 11, 12]
    assert overheads.host_seconds("cpu").keys() == {"ours", "peer"}


@pytest.mark.parametrize(
    "part", ["large", "f16-nn", "gelu", "fp8-fast", "int8", "grouped", "batched"]
)
def test_each_peer_computes_what_ours_does(part):
    pytest.importorskip("torch")
    full = next(iter(BY_NAME[part].cases.values()))
    case = replace(full, m=32, n=16, k=48, batch=min(full.batch, 2), groups=full.groups and (8, 24))
    trial = Trial(case, TorchArrays(0, "cpu"))
    assert trial.check(case.gemm(backend="sim")).fault is None
    assert trial.check(torch_peer(case)).error < 2**-8


@pytest.fixture
def command(monkeypatch, capsys):
    """The command, on a machine whose every case takes the same time."""

    times = {"ours": 1e-3, "peer": 2e-3}
    monkeypatch.setattr(runtime, "has_gpu", lambda: True)
    monkeypatch.setattr(measuring, "require_peers", lambda: None)
    monkeypatch.setattr(measuring, "describe_machine", lambda: {"gpu": "G"})
    monkeypatch.setattr(measuring, "resolve_backend", lambda _: runtime.resolve_backend("sim"))
    monkeypatch.setattr(measuring, "_measure_case", lambda *_: timed(2))
    monkeypatch.setattr(measuring, "_measure_workload", lambda *_: timed(3))
    monkeypatch.setattr(measuring, "_gpu_still_works", lambda: True)
    monkeypatch.setattr(overheads, "host_seconds", lambda: times)
    monkeypatch.setattr(overheads, "first_call_seconds", lambda: {"cold": 2, "cached": 1})
    monkeypatch.setattr(overheads, "call_seconds", lambda: [("`linear`", times)])
    monkeypatch.setattr(models, "model_seconds", lambda: [("prefill", times)])
    monkeypatch.setattr(models, "in_cold_processes", lambda *_, count: [json.dumps({"one": times})])

    def run(line):
        monkeypatch.setattr(sys, "argv", ["cutlass-edu", "benchmark", "--jobs=0", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


def test_rows_are_merged_only_on_the_same_machine(command, tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    assert command(f"f32 --record {path}")[0] == 0
    status, text = command(f"f64 --record {path} --append --details")
    assert status == 0 and "true f32" in text and "Measured on G." in text
    assert json.loads(path.read_text())["format"] == 1
    assert "Recorded on G" in command(f"--show {path}")[1]
    monkeypatch.setattr(measuring, "describe_machine", lambda: {"gpu": "H"})
    assert "with gpu G, and this is H" in command(f"int8 --record {path} --append")[0]


@pytest.mark.slow
def test_a_whole_run_keeps_every_part_and_every_shape(command, tmp_path):
    pytest.importorskip("transformers")
    status, text = command(f"--seed 5 --record {tmp_path}/run.json")
    values = tables.read_run(tmp_path / "run.json").values
    assert status == 0 and list(values) == ["method", *PARTS] and "5th percentile" in text
    kept = {name: random_shapes.RandomShape(**x["shape"]) for name, x in values["random"].items()}
    assert kept == random_shapes.draw(5)
    lines = tables.workload_table(tables.read_run(tmp_path / "run.json")).rows
    assert [line[2] for line in lines] == ["3.000"] * len(WORKLOAD_ROWS)


def test_a_part_that_fails_costs_no_other(command, tmp_path, monkeypatch):
    monkeypatch.setattr(overheads, "host_seconds", lambda: 1 / 0)
    status, text = command(f"f32 host calls --record {tmp_path}/run.json")
    assert status == 1 and "FAILED host: ZeroDivisionError" in text
    assert tables.read_run(tmp_path / "run.json").values["calls"]["`linear`"]["ours"] == 1e-3


def test_the_parts_after_a_lost_gpu_go_to_a_new_process(command, tmp_path, monkeypatch):
    said = f"{measuring._MODULE} {json.dumps(['host', {'ours': 1, 'peer': 4}])}"
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho noise\necho '{said}'\nexit 3\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(measuring, "_gpu_still_works", lambda: False)
    status, text = command(f"f32 host calls --record {tmp_path}/run.json")
    values = tables.read_run(tmp_path / "run.json").values
    assert status == 1 and "FAILED calls: its process ended with status 3" in text
    assert values["f32"]["cube 4096"]["ratio"] == {"ours": 2} and values["host"]["peer"] == 4


def test_mistakes(command, tmp_path):
    assert "there is no row 'fp4'" in command("fp4")[0]
    assert "folder that exists" in command(f"f32 --record {tmp_path}/no/x.json")[0]
    for text, says in ("{", "damaged"), ("[]", "damaged"), ('{"format": 2}', "in format 2"):
        (tmp_path / "x.json").write_text(text)
        assert says in command(f"--show {tmp_path}/x.json")[0]
        assert says in command(f"f32 --append --record {tmp_path}/x.json")[0]
        assert (tmp_path / "x.json").read_text() == text


def test_a_case_is_timed_only_if_every_contender_is_right(monkeypatch):
    pytest.importorskip("torch")
    row = replace(SUSTAINED, backend="sim")
    case = replace(next(iter(row.cases.values())), m=32, n=16, k=48)
    contenders = {"ours": case.gemm(backend="sim"), "peer": torch_peer(case)}
    timings = {"ours": Timing((1.0, 2.0, 1.0)), "peer": Timing((3.0, 6.0, 2.0))}
    monkeypatch.setattr(measuring, "_contenders", lambda *_: contenders)
    monkeypatch.setattr(measuring, "_kernel_facts", lambda *_: {})
    monkeypatch.setattr(measuring, "_in_bursts", lambda *_: timings)
    found = measuring._measure_case(row, case, TorchArrays(0, "cpu"))
    assert found["seconds"] == {"ours": 1, "peer": 3} and found["ratio"] == {"ours": 3, "peer": 1}
    assert 0 < found["error"]["ours"] < 2**-8
    for name in "peer", "ours":
        contenders[name] = lambda *operands: None
        found = measuring._measure_case(row, case, TorchArrays(0, "cpu"))
        assert list(found) == ["fault"] and found["fault"].startswith(f"{name}: d[0, 0] is nan")


def test_sustained_turns_are_mirrored_and_only_their_second_halves_count(monkeypatch):
    turns = []

    def batch(contender, operands):
        return SimpleNamespace(name=contender, run=lambda: 1e-3, resize=lambda calls: None)

    monkeypatch.setattr(measuring, "GraphBatch", batch)
    monkeypatch.setattr(measuring, "_keep_busy", lambda x, _: turns.append(x.name) or len(turns))
    timings = measuring._sustained({"ours": "a", "peer": "b"}, [])
    assert "".join(turns) == "ab" + "aabbbbaa"
    assert (timings["ours"].samples, timings["peer"].samples) == ((4, 10), (6, 8))


SMALL = {
    "swiglu": (2, 8, 8),
    "gelu_mlp": (2, 8, 8),
    "custom_epilogue": (2, 8, 8),
    "block_scaled": (2, 16, 256, "row"),
    "experts": (2, 8, 8, 8),
    "int4": (2, 8, 128),
    "attention": (1, 1, 3, 64, True),
    "softmax": (2, 8),
    "rms_norm": (2, 8),
    "fused_llama": (2,),
}


def test_every_kind_of_workload_is_tried_below():
    makers = {x.maker for row in WORKLOAD_ROWS for x in row.cases.values()}
    assert makers == set(SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("maker", SMALL)
def test_each_kernel_of_a_model_agrees_with_its_answer(maker, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    from cutlass_edu.profiler.benchmark import judging

    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim")
    if maker == "fused_llama":
        pytest.importorskip("transformers")
        monkeypatch.setattr(models, "LLAMA", TINY_LLAMA)
    contest = judging.contest_of(Workload(maker, SMALL[maker]), "cpu")
    if maker == "block_scaled":  # PyTorch has block scales only on a GPU.
        contest = contest._replace(peer=contest.answer)
    verdicts = judging.verdicts(contest, contest.draw())
    assert [x.fault for x in verdicts.values()] == [None, None] and verdicts["ours"].error > 0


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda x: x, None),
        (lambda x: x + 0.1 * (x == x[1, 2]), "ours: result 0[1, 2] is"),
        (lambda x: x.where(x != x[3, 0], float("nan")), "ours: result 0[3, 0] is nan"),
        (lambda x: x[:1], "ours: result 0 has shape (1, 64)"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_workload_is_timed_only_if_every_element_is_right(spoil, fault, monkeypatch):
    torch = pytest.importorskip("torch")
    from cutlass_edu.profiler.benchmark import contests

    contest = contests.Contest(spoil, torch.clone, torch.clone, lambda: [torch.randn(4, 64)])
    monkeypatch.setattr(contests, "softmax", lambda device: contest)
    monkeypatch.setattr(measuring, "resolve_backend", lambda _: runtime.resolve_backend("sim"))
    eager = next(row for row in WORKLOAD_ROWS if row.is_eager)
    found = measuring._measure_workload(eager, Workload("softmax", ()), "cpu")
    assert found["fault"].startswith(fault) if fault else found["ratio"]["ours"] > 0
    contest = contest._replace(ours=torch.clone, peer=torch.neg)
    found = measuring._measure_workload(eager, Workload("softmax", ()), "cpu")
    assert found == {"fault": "peer: it is off by 200.0%"}


@pytest.mark.slow
def test_workers_share_the_tasks_and_outlive_one_that_fails(tmp_path):
    marks = [partial(tempfile.mkdtemp, dir=tmp_path)] * 5
    with compiling([], 2, [partial(divmod, 1, 0), *marks]):
        pass
    assert len(list(tmp_path.iterdir())) == 5


def test_one_pool_gets_every_part_s_work_once_and_rows_take_turns(monkeypatch):
    pools, here = [], []
    monkeypatch.setattr(measuring, "resolve_backend", lambda _: runtime.resolve_backend("sim"))
    monkeypatch.setattr(measuring, "compiling", lambda *x: pools.append(x) or nullcontext())
    monkeypatch.setattr(measuring, "_compile_peer", lambda *_: 1 / 0)
    monkeypatch.setattr(measuring, "_call_once", lambda x, side: here.append((x.maker, side)))
    measuring.compile_ahead(["f32", "swiglu", "experts", "experts-eager"], 3, 1)
    ((jobs, workers, calls),) = pools
    assert (len(jobs), workers) == (1, 3) and here == [("swiglu", "peer")] * 4
    assert [call.args[0].maker for call in calls] == ["swiglu", "experts"] * 4 + ["experts"]
