"""Every scheduler deals out each K tile of each tile exactly once."""

from collections import Counter, defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda

import cutlass_edu as ce
from cutlass_edu.kernel import DataParallel, Persistent, SplitK, StreamK, TileOrder
from cutlass_edu.kernel.division import ceil_div, divide, divisor
from cutlass_edu.threadblock import Work


@cuda.jit
def note_work(scheduler, schedule, notes):
    for turn in range(scheduler.count(schedule)):
        work = scheduler.work(schedule, turn)
        for field in range(len(work)):
            notes[cuda.blockIdx.x, turn, field] = work[field]


def work_by_block(scheduler, schedule, workers):
    notes = np.full((workers * scheduler.order.blocks, 600, len(Work._fields)), -1, np.int32)
    ce.launch(note_work, len(notes), 1, scheduler, schedule, notes, backend="sim")
    return [[Work(*row) for row in block[block[:, 0] >= 0].tolist()] for block in notes]


@given(
    kind=st.sampled_from([DataParallel, Persistent, SplitK, StreamK]),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 18), st.integers(1, 18), st.integers(1, 40)),
    cluster=st.sampled_from([(1, 1), (2, 1), (1, 2), (3, 2)]),
    band=st.integers(1, 5),
    workers=st.integers(1, 7),
    slices=st.integers(1, 5),
    data=st.data(),
)
def test_all_work_is_dealt_out_once(kind, shape, cluster, band, workers, slices, data):
    scheduler = kind(TileOrder((2, 3, 4), cluster, band))
    first_worker = data.draw(st.integers(0, workers - 1)) if scheduler.is_persistent else 0
    schedule = scheduler.schedule(shape, workers, slices if kind is SplitK else 1, first_worker)
    workers = workers if scheduler.is_persistent else int(schedule.pieces)
    blocks = work_by_block(scheduler, schedule, workers)

    tiles, slots = defaultdict(list), Counter()
    for block, pieces in enumerate(blocks):
        for work in pieces:
            tiles[work.batch, work.row, work.column].append(work)
            slots[work.first_slot + work.slice, block % scheduler.order.blocks] += work.slices > 1
    batch, m, n, k = shape
    rows, columns = (
        ceil_div(x, t * c) * t * c for x, t, c in zip((m, n), (2, 3), cluster, strict=True)
    )
    assert set(tiles) == {
        (b, i, j) for b in range(batch) for i in range(0, rows, 2) for j in range(0, columns, 3)
    }
    for pieces in tiles.values():
        pieces.sort(key=lambda work: work.slice)
        assert [(w.slice, w.slices) for w in pieces] == [
            (i, len(pieces)) for i in range(len(pieces))
        ]
        assert min(work.k_count for work in pieces) >= 1
        covered = [w.first_k + i for w in pieces for i in range(w.k_count)]
        assert covered == list(range(ceil_div(k, 4)))
    assert all(count == 1 and slot < schedule.slots for (slot, _), count in (+slots).items())


def test_stream_k_evens_out_a_partial_wave():
    scheduler = StreamK(TileOrder((1, 1, 1)))
    blocks = work_by_block(scheduler, scheduler.schedule((1, 3, 3, 16), workers=4), 4)
    assert [sum(work.k_count for work in block) for block in blocks] == [36] * 4


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**30), st.integers(-1, 1))
def test_division_by_reciprocal_is_exact(dividend, by, nudge):
    at_a_multiple = min(max(dividend // by * by + nudge, 0), 2**31 - 1)
    for number in dividend, at_a_multiple, 2**31 - 1:
        assert tuple(map(int, divide(number, divisor(by)))) == divmod(number, by)
