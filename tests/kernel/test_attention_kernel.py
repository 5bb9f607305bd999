"""The attention kernel's order of work, and its machine code, neither of which needs a GPU."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.kernel.attention_config import attention_launch, choose_attention
from cutlass_edu.kernel.attention_scheduler import AttentionScheduler
from cutlass_edu.runtime import View, resolve_backend

H100 = resolve_backend("sim")


@cuda.jit
def list_work(scheduler, schedule, found):
    for turn in range(scheduler.count(schedule)):
        work = scheduler.work(schedule, turn)
        for field in range(5):
            found[cuda.blockIdx.x, turn, field] = work[field]


def dealt(scheduler, q_shape, k_shape, workers, section_bytes):
    """By block and turn, the fields of each `QueryTile`, or -1 where there is none."""
    schedule = scheduler.schedule(q_shape, k_shape, workers, section_bytes)
    workers = int(schedule.workers.value)
    found = np.full((workers * scheduler.blocks, schedule.pieces // workers + 1, 5), -1)
    ce.sim.run(list_work, len(found), 1, scheduler, schedule, found, cluster=scheduler.blocks)
    return found


@pytest.mark.parametrize("seed", range(12))
def test_every_tile_is_dealt_once_with_all_its_keys(seed):
    random = np.random.default_rng(seed)
    batch, key_heads, group, workers = map(int, random.integers(1, [4, 4, 3, 9]))
    (m, n), causal, blocks = map(int, random.integers(1, 500, 2)), seed % 3 > 0, 1 + seed % 2
    shapes = (batch, key_heads * group, m, 64), (batch, key_heads, n, 64)
    scheduler = AttentionScheduler(64, 48, causal, blocks)
    found = dealt(scheduler, *shapes, workers, int(random.integers(300_000))).reshape(-1, 5)
    expected = [
        [b, h, h // group, row + 64 * rank, -(-(min(n, row + 64 * blocks) if causal else n) // 48)]
        for b, h in itertools.product(range(batch), range(key_heads * group))
        for row, rank in itertools.product(range(0, m, 64 * blocks), range(blocks))
    ]
    assert sorted(found[found[:, 0] >= 0].tolist()) == expected


@pytest.mark.parametrize(("batch", "length"), [(8, 2048), (4, 4096), (2, 8192), (1, 16384)])
def test_causal_work_is_balanced_within_three_per_cent(batch, length):
    shape, scheduler = (batch, 16, length, 128), AttentionScheduler(128, 128, causal=True)
    found = dealt(scheduler, shape, shape, H100.sm_count, H100.l2_bytes // 2)
    key_tiles = found[..., 4].clip(0).sum(1)
    assert key_tiles.mean() > 0.97 * key_tiles.max()


SWEEP = pytest.mark.exhaustive


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "depth", "causal", "dtype"),
    [
        (4096, 128, False, ml_dtypes.bfloat16),
        pytest.param(4096, 128, True, np.float16, marks=SWEEP),
        pytest.param(100, 128, False, np.float16, marks=SWEEP),
        pytest.param(4096, 64, False, np.float16, marks=SWEEP),
        pytest.param(4096, 64, True, ml_dtypes.bfloat16, marks=SWEEP),
        pytest.param(1, 128, False, ml_dtypes.bfloat16, marks=SWEEP),
    ],
)
def test_the_softmax_starts_during_a_product(queries, depth, causal, dtype):
    config = choose_attention(queries, depth, causal)
    arrays = (View.placeholder((1, 8, queries, depth), dtype),) * 4
    compiled = attention_launch(config, arrays, np.float32(1), H100, causal=causal).compile(H100)
    assert not re.search(r"C75\d\d", compiled.log), compiled.log
    assert compiled.stack_bytes == 0 and ".f64" not in compiled.ptx
    sass = compiled.sass()
    assert "CALL" not in sass
    # From the wait for Q @ K.T, which leaves one group running, to the wait for that group.
    during = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)[1]
    scores = config.tile[1] // 2  # A thread's, in two rows.
    assert during.count("FMNMX") >= scores - 2
