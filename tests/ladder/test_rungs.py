"""Every rung is exact, on ragged shapes too unless it refuses them, and compiles cleanly."""

import itertools

import numpy as np
import pytest

from cutlass_edu import recorded
from cutlass_edu.ladder import RUNGS, climbing, library, naive
from cutlass_edu.ladder.trial import Trial, WrongResultError, small_integers
from cutlass_edu.runtime import Launch, resolve_backend
from cutlass_edu.runtime.backend import SIMULATED

each_rung = pytest.mark.parametrize("rung", RUNGS, ids=lambda rung: rung.name)


def operands(rung, m, n, k):
    dtype = rung.dtype.numpy
    return small_integers(m, k, dtype=dtype), small_integers(k, n, dtype=dtype, seed=1)


@pytest.mark.slow
@each_rung
@pytest.mark.parametrize("shape", [(1, 1, 1), (17, 33, 5), (35, 9, 70), (130, 2, 3), (2, 3, 0)])
def test_ragged_shapes_are_exact_or_refused(rung, shape, backend):
    if not rung.runs_on(resolve_backend(backend)):
        pytest.skip("this GPU lacks the rung's instructions")
    a, b = operands(rung, *shape)
    if not rung.takes(shape):
        with pytest.raises(ValueError, match="multiples of"):
            rung(a, b, backend)
    else:
        np.testing.assert_array_equal(rung(a, b, backend), a.astype("f8") @ b.astype("f8"))


@pytest.mark.slow
@pytest.mark.parametrize("rung", [r for r in RUNGS if max(r.multiples) > 1], ids=repr)
def test_the_most_awkward_shape_that_it_takes(rung, backend):
    if not rung.runs_on(resolve_backend(backend)):
        pytest.skip("this GPU lacks the rung's instructions")
    shape = tuple(step * times for step, times in zip(rung.multiples, (2, 1, 3), strict=True))
    climbing.verify(rung, shape, resolve_backend(backend))


@pytest.mark.gpu
@each_rung
def test_many_tiles_on_a_gpu(rung):
    if not rung.runs_on(resolve_backend("gpu")):
        pytest.skip("this GPU lacks the rung's instructions")
    shape = tuple(
        -(-x // step) * step for x, step in zip((1001, 2103, 777), rung.multiples, strict=True)
    )
    climbing.verify(rung, shape, resolve_backend("gpu"))


@pytest.mark.slow
@pytest.mark.parametrize("rung", [r for r in RUNGS if r not in vars(library).values()], ids=repr)
def test_it_compiles_for_its_oldest_gpu_with_no_spills_or_float64(rung, monkeypatch):
    """The library's kernels have tests of their own, which read their mainloops."""
    compiled = []
    monkeypatch.setattr(Launch, "simulate", lambda self, on: compiled.append(self.compile(on)))
    rung(*operands(rung, *rung.sample), SIMULATED[rung.needs])
    assert compiled
    for kernel in compiled:
        assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)
        assert ".f64" not in kernel.ptx


def test_the_recording_has_each_rung_faster_than_the_last():
    speeds = climbing.speeds_in(recorded.load("ladder"))
    assert list(speeds) == [rung.name for rung in RUNGS]
    assert all(low.tflops < high.tflops for low, high in itertools.pairwise(speeds.values()))
    assert [rung.lesson for rung in RUNGS] == sorted(rung.lesson for rung in RUNGS)


def test_wrong_operands_are_named():
    a, b = operands(naive, 2, 3, 4)
    with pytest.raises(TypeError, match="a is float64"):
        naive(a.astype("f8"), b, "sim")
    with pytest.raises(ValueError, match=r"\(2, 4\), \(3, 4\)"):
        naive(a, b.T, "sim")


def test_a_trial_finds_one_wrong_or_unwritten_element():
    def all_but_the_last(a, b, d):
        d.ravel()[:-1] = (a @ b).ravel()[:-1]

    trial = Trial((3, 4, 5), "f16", resolve_backend("sim"))
    trial.check(lambda a, b, d: np.matmul(a, b, out=d), "NumPy")
    with pytest.raises(WrongResultError, match=r"lazy at M, N, K = 3, 4, 5: d\[2, 3\] is NaN"):
        trial.check(all_but_the_last, "lazy")
