"""The timing helper's bookkeeping. Nothing here depends on how fast anything is."""

from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

from cutlass_edu import timing
from cutlass_edu.ladder import tiled
from cutlass_edu.runtime import has_gpu
from cutlass_edu.timing import racing


class FakeBatch:
    host_seconds = 20e-6

    def __init__(self, name, seconds, log):
        self.name, self.seconds, self.log, self.calls = name, seconds, log, 1

    def run(self):
        self.log.append(self.name)
        return self.seconds

    def resize(self, calls):
        self.calls = calls


def test_turns_reverse_and_a_slow_contender_sits_out():
    log = []
    times = racing.take_turns([FakeBatch("a", 1.0, log), FakeBatch("b", 2.0, log)], [4, 2])
    assert "".join(log) == "abbaaa"
    assert [each.samples for each in times] == [(1.0,) * 4, (2.0,) * 2]


@pytest.mark.parametrize(
    ("seconds", "calls", "rounds"), [(1e-6, 100, 7), (1e-3, 4, 7), (0.02, 1, 3), (0.5, 1, 1)]
)
def test_a_batch_fits_the_time_allowed(seconds, calls, rounds):
    batch = FakeBatch("a", seconds, [])
    assert (racing._fit(batch, 0.03, 7), batch.calls) == (rounds, calls)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="0 contenders"):
        timing.race({})
    with pytest.raises(ValueError, match="b_order='diagonal'"):
        timing.gemm_operands(1, 1, 1, "f32", b_order="diagonal")


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_the_simulator_is_never_timed():
    with pytest.raises(RuntimeError, match="needs a GPU"):
        timing.race({"nothing": lambda: None})


@pytest.mark.gpu
def test_a_race_has_samples_for_everyone():
    times = timing.race_cublas({"tiled": tiled.gemm}, (256, 384, 128), "f32")
    assert set(times) == ({"tiled", "cuBLAS"} if timing.cublas_library() else {"tiled"})
    assert all(min(each.samples) > 0 for each in times.values())


def test_a_contender_that_never_kept_ahead_of_the_gpu_is_pointed_out(monkeypatch):
    def batch(kept_ahead, operands):
        made = FakeBatch("a", 1e-3, [])
        made.kept_ahead = kept_ahead
        return made

    monkeypatch.setattr(racing, "QueuedBatch", batch)
    monkeypatch.setattr(racing, "cuda", SimpleNamespace(is_available=lambda: True, synchronize=int))
    with pytest.warns(RuntimeWarning, match="'impatient' waits for the GPU") as caught:
        timing.race({"patient": True, "impatient": False})
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_numbas_own_launcher_meets_every_set_of_operands():
    @cuda.jit
    def mark(a, b, d):
        d[0, 0] = 1234

    operands = timing.gemm_operands(1024, 2048, 1024, "f32")
    timing.race({"mark": timing.with_numba_arrays(mark[1, 1])}, operands)
    assert len(operands) > 1
    assert all(np.float32(float(d[0, 0])) == 1234 for _, _, d in operands)
