"""The cost models: the sweep, the fit, and what `gemm` chooses by the fit that it has."""

import importlib.util
import itertools
import random
import statistics
from dataclasses import replace
from pathlib import Path

import fit_cost_model as fitting
import numpy as np
import propose_tiles
import pytest

from cutlass_edu import GemmConfig, recorded
from cutlass_edu.device import choose
from cutlass_edu.device.cost import estimate, estimate_each
from cutlass_edu.dtypes import BF16, E4M3, F32
from cutlass_edu.kernel import candidates, fitted_tiles
from cutlass_edu.kernel.fitted_cost import FittedModel, fitted_model
from cutlass_edu.kernel.remembered import forget_plans
from cutlass_edu.kernel.workload import KernelTable
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape, draw
from cutlass_edu.recorded import Recording
from cutlass_edu.runtime import resolve_backend
from cutlass_edu.timing import Timing
from cutlass_edu.timing.arrays import Arrays, arrays_for
from cutlass_edu.timing.case import Matrix
from cutlass_edu.timing.verification import Trial

H100 = resolve_backend("sim")
PRODUCTS = "A @ B.T", "A @ B", "A.T @ B"
SWEEPS = Path(__file__).parents[2] / "benchmarks" / "sweeps"
FITTED, HELD_OUT = sorted(SWEEPS.glob("*.json")), sorted(SWEEPS.glob("held_out/*.json"))
TRUE = {"per_fetched_row": 4, "storing": 15, "second_kernel": 4000, "transposed_store": 1.8}
SLOW_TILE = 128, 128, 64
PLAIN = GemmConfig("hopper", (64, 64, 64), schedule="persistent", clipped=True)
TRANSPOSED = replace(PLAIN, transposed=True)
SPLIT = replace(PLAIN, schedule="split_k_parallel")
PAIR = replace(PLAIN, cluster=(2, 1))


@pytest.fixture(scope="module")
def sweep():
    path = Path(__file__).parents[2] / "benchmarks" / "sweep_tiles.py"
    spec = importlib.util.spec_from_file_location("sweep_tiles", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def own_recordings(tmp_path, monkeypatch):
    """A folder for a test's own model, and a function that makes `gemm` read that afresh."""

    def forget():
        for remembering in fitted_tiles.paces, fitted_model, candidates._fitted_table:
            remembering.cache_clear()
        forget_plans()

    monkeypatch.setenv("CUTLASS_EDU_RECORD", str(tmp_path))
    yield forget
    forget()


def made_up_record(sweep, path, count, slow_tile=None):
    """What a GPU would record whose constants are `TRUE`, at 1.7 GHz and with 1% of noise.

    A kernel with `slow_tile` takes 20% longer than the constants say.
    """
    noise, entries, truth = np.random.default_rng(0), {}, FittedModel(**TRUE)
    shapes = (shape for seed in itertools.count(5) for shape in draw(seed).values())
    for name, shape in enumerate(itertools.islice(shapes, count)):
        configs = sweep.shortlist(shape, H100)
        table = KernelTable(configs, BF16, False, H100.sm_count)
        seconds = truth.estimate(table, table.split_k, fitting.workload_of(shape)).cycles / 1.7e9
        seconds *= [noise.lognormal(0, 0.01) * 1.2 ** (x.tile == slow_tile) for x in configs]
        times = dict(zip(map(str, configs), seconds, strict=True))
        entries[name] = {"shape": shape._asdict(), "cublas": seconds.min(), "seconds": times}
    Recording({"gpu": "made up"}, None, {"sm_count": H100.sm_count, "shapes": entries}).save(path)
    return path


def kept_paces():
    return {(x, config): pace for x in PRODUCTS for config, pace in fitted_tiles.paces(x).items()}


@pytest.mark.slow
def test_the_fit_finds_known_constants(sweep, tmp_path):
    timings, _ = fitting.read([made_up_record(sweep, tmp_path / "sweep.json", 100)])
    model = fitting.fit(timings, list(TRUE))
    assert {name: getattr(model, name) for name in TRUE} == pytest.approx(TRUE, rel=0.03)


@pytest.mark.slow
def test_the_paces_find_a_slow_kernel_and_the_choices_avoid_it(sweep, tmp_path):
    """Part of its cost leaks into the constants, so here the choices are what is judged."""
    timings, _ = fitting.read([made_up_record(sweep, tmp_path / "sweep.json", 450, SLOW_TILE)])
    model = fitting.fit(timings, list(TRUE))
    paces = fitting.fit_paces(timings, model)
    assert max(paces, key=paces.get)[1].tile == SLOW_TILE
    paced, unpaced = (
        statistics.geometric_mean(fitting.speeds(timings, model, x)["chosen over the best timed"])
        for x in (paces, dict.fromkeys(paces, 1))
    )
    assert unpaced < 0.99 < paced


@pytest.mark.slow
def test_the_model_chooses_well_on_shapes_that_it_was_not_fitted_to():
    assert not {path.name for path in FITTED} & {path.name for path in HELD_OUT}
    speeds = fitting.speeds(fitting.read(HELD_OUT)[0], fitted_model(), kept_paces())
    assert statistics.geometric_mean(speeds["chosen over the best timed"]) > 0.97
    assert statistics.geometric_mean(speeds["chosen over cuBLAS"]) > 1.02


@pytest.mark.exhaustive
def test_the_committed_sweeps_give_the_committed_model(tmp_path, own_recordings):
    constants, paces = vars(fitted_model()), kept_paces()
    fitting.main([*map(str, FITTED), "--save"])
    own_recordings()
    assert (tmp_path / "cost_model.json").exists()
    assert vars(fitted_model()) == pytest.approx(constants, rel=0.05)
    assert len(kept_paces().keys() & paces.keys()) > 0.9 * len(paces)


def test_the_kernel_that_is_missed_least_is_dropped():
    large, small = (replace(PLAIN, tile=tile) for tile in ((128, 256, 64), (64, 32, 64)))
    paces = {
        ("A @ B.T", config): 1.0 for config in (large, replace(large, tile=(256, 128, 64)), small)
    }
    shapes = [RandomShape("", m, 4096, 4096, "A @ B.T") for m in (1, 128, 4224)]
    kept = fitting.keep_kernels(shapes, H100.sm_count, FittedModel(), paces, most=2)
    assert [config for _, config in kept] == [large, small]


def test_the_model_knows_the_stages_and_chunks_that_kernels_are_built_with():
    case, configs = RandomShape("", 1024, 1024, 1024, "A @ B.T").case, fitted_tiles.paces("A @ B.T")
    whole = [config for config in configs if config.schedule == "persistent"][::4]
    expected = fitted_tiles.stages_and_chunks(KernelTable(whole, BF16, False, H100.sm_count))
    for config, stages, chunks in zip(whole, *expected, strict=True):
        _, _, mainloop, _, store, _ = case.plan(config=config, backend=H100).launches[0].args
        built = mainloop.accumulators.count // store.registers if config.transposed else 0
        assert (mainloop.stages, built) == (stages, chunks), config


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_kernel_that_is_proposed_can_be_built(product):
    case = RandomShape("", 1024, 1024, 1024, product).case
    for config in random.Random(0).sample(list(propose_tiles.every_kernel(product)), 20):
        assert case.plan(config=config, backend=H100).config == config


def test_the_kernel_that_is_proposed_first_fits_the_shape(tmp_path, own_recordings):
    values = fitting.stored(fitted_model(), {("A @ B.T", PLAIN): 1})
    recorded.Recording({"gpu": "made up"}, None, values).save(tmp_path / "cost_model.json")
    own_recordings()
    (config,) = propose_tiles.most_missed([RandomShape("", 208, 132 * 192, 8192, "A @ B.T")], 1)
    assert config.tile[0] in (104, 208)


def test_a_record_cannot_judge_a_fit_to_itself(capsys):
    with pytest.raises(SystemExit):
        fitting.main([str(FITTED[0]), "--judge", str(FITTED[0])])
    assert "cannot both be fitted to and judge" in capsys.readouterr().err


def test_a_shortlist_starts_with_what_gemm_chooses_and_takes_other_kernels(sweep):
    for shape in itertools.islice(draw(5).values(), 5):
        chosen = shape.case.plan(backend=H100).config
        assert sweep.shortlist(shape, H100)[0] == replace(chosen, clipped=True)
    other = sweep.kernel_named("hopper_248x64x64_persistent_transposed_clipped")
    for product in PRODUCTS:  # An MN-major tile cannot be 248 long.
        shortlist = sweep.shortlist(RandomShape("", 248, 132 * 64, 4096, product), H100, [other])
        assert (other in shortlist) == (product != "A.T @ B")


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "is in format 2"), ('{"format": 1}', "not the record of a sweep")],
)
def test_a_bad_record_is_refused(text, message, tmp_path, capsys):
    (path := tmp_path / "sweep.json").write_text(text)
    with pytest.raises(SystemExit):
        fitting.main([str(path)])
    assert message in capsys.readouterr().err


def test_a_sweep_writes_what_the_fit_reads(sweep, tmp_path, monkeypatch):
    def race(contenders, operands, **_):
        return {name: Timing((1.0 + place,) * 2) for place, name in enumerate(contenders)}

    monkeypatch.setattr(sweep.timing, "race", race)
    monkeypatch.setattr(sweep.timing, "machine", lambda: {"gpu": "made up"})
    monkeypatch.setattr(sweep, "cublas_peer", lambda case: None)
    monkeypatch.setattr(Arrays, "rotation", lambda *_: [])
    shape, path = RandomShape("batched", 3, 8, 8, "A @ B.T", batch=2), tmp_path / "sweep.json"
    assert sweep.sweep(dict.fromkeys("ab", (shape, [PLAIN, TRANSPOSED])), H100, 5, 0, path)
    (timings,), record = fitting.read([path])
    assert list(record.values["shapes"]) == ["a"]  # The time was up after one.
    assert timings.table.configs == [PLAIN, TRANSPOSED]
    assert np.transpose(timings.work.shapes[0]).tolist() == [[2, 3, 8, 8]] * 2
    assert (timings.seconds.tolist(), timings.cublas.tolist()) == ([1, 2], [3])


def test_each_row_of_a_table_is_estimated_as_it_would_be_alone():
    problems = RandomShape("ragged", 520, 1000, 4000, "A @ B").case.plan(backend=H100).problems
    configs, work = candidates.candidates(problems, H100, 3), choose.workload(problems)
    configs += [
        *candidates.candidates(problems, H100),
        replace(configs[0], schedule="split_k_serial"),
    ]
    configs += candidates.candidates(problems, H100, "stream")
    alone = [estimate(config, work, H100) for config in configs]
    np.testing.assert_allclose(np.transpose(estimate_each(configs, work, H100)), alone)


@pytest.mark.parametrize(
    ("changes", "keywords", "expected"),
    [
        ({}, {}, PAIR),
        ({"k": 8192}, {}, replace(SPLIT, split_k=32)),
        ({"k": 8192}, {"split_k": 1}, PAIR),
        ({}, {"sm_count": 1}, TRANSPOSED),
        ({"bias": True}, {"sm_count": 1}, TRANSPOSED),
        ({"c": Matrix(BF16), "beta": 1}, {"sm_count": 1}, PLAIN),
        ({"d": Matrix(F32)}, {"sm_count": 1}, PLAIN),
        ({"n": 100}, {"sm_count": 1}, PLAIN),
        ({"m": 128}, {}, replace(PAIR, clipped=False)),
        ({"m": 5, "d": Matrix(F32)}, {"sm_count": 1}, replace(PLAIN, clipped=False)),
        ({"m": 33, "d": Matrix(F32)}, {"sm_count": 1}, PLAIN),
        ({}, {"split_k": 2}, None),
        ({"b": Matrix(BF16)}, {}, None),
        ({"a": Matrix(E4M3), "b": Matrix(E4M3, "column")}, {}, None),
    ],
)
def test_a_problem_gets_the_fitted_kernels_that_suit_it(
    changes, keywords, expected, tmp_path, own_recordings
):
    paces = {PLAIN: 1, SPLIT: 1, TRANSPOSED: 0.7, PAIR: 0.5}
    values = fitting.stored(FittedModel(), {("A @ B.T", config): x for config, x in paces.items()})
    recorded.Recording({"gpu": "made up"}, None, values).save(tmp_path / "cost_model.json")
    own_recordings()
    case = replace(RandomShape("ragged", 120, 128, 64, "A @ B.T").case, **changes)
    backend = replace(H100, sm_count=keywords.get("sm_count", H100.sm_count))
    config = case.plan(backend=backend, split_k=keywords.get("split_k")).config
    assert config == expected if expected else not config.clipped


@pytest.mark.exhaustive
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("changes", [{}, {"d": Matrix(F32)}, {"a": Matrix(BF16, "column")}])
def test_every_fitted_kernel_can_be_planned(product, changes):
    case = replace(RandomShape("ragged", 200, 296, 4000, product).case, **changes)
    for config in candidates.candidates(case.plan(backend=H100).problems, H100):
        assert case.plan(config=config, backend=H100).config == config


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize(("product", "config"), kept_paces(), ids=str)
def test_every_fitted_kernel_is_right(product, config):
    case = RandomShape("ragged", 2184, 1560, 1000, product).case
    config = replace(config, split_k=1 if config.schedule == "persistent" else 3)
    trial = Trial(case, arrays_for(resolve_backend("gpu"), 0))
    assert trial.check(case.gemm(config=config, backend="gpu")).fault is None
