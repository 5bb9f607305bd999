"""The figures of lanes, stages and schedules say what their layouts, traces and tables do."""

import numpy as np
import pytest
from numba import cuda

from cutlass_edu import arch, sim
from cutlass_edu.dtypes import F16, F32
from cutlass_edu.sim.timeline import COPY_LATENCY, MMA_CYCLES
from cutlass_edu.thread import Fragment
from cutlass_edu.threadblock import Work
from cutlass_edu.viz.lanes import lane_ownership
from cutlass_edu.viz.schedules import footprint_picture, work_per_sm
from cutlass_edu.viz.stages import tile_times

MMA = arch.Mma((16, 8, 16), F16, F16)


def test_each_element_has_the_holder_that_ptx_gives_it():
    html = lane_ownership(MMA)._repr_html_()
    assert html.count('data-note="') == 16 * 16 + 16 * 8 + 16 * 8
    assert "A[9, 11] is a[7] of lane 5." in html
    assert "B[10, 1] is b[2] of lane 5." in html
    assert "D[9, 2] is acc[2] of lane 5." in html


@cuda.jit
def three_tiles_of_two_mmas(x):
    smem = arch.shared_buffer(128, F32)
    acc, a, b = Fragment(4, F32), Fragment(8, F16), Fragment(4, F16)
    for fragment in (acc, a, b):
        fragment.fill(0)
    for _ in range(3):
        arch.cp_async(smem, 4 * cuda.threadIdx.x, x, 0)
        arch.cp_async_commit()
        arch.cp_async_wait(0)
        MMA(acc, a, b)
        MMA(acc, a, b)


def test_a_timeline_is_cut_into_its_tiles():
    report = sim.run(three_tiles_of_two_mmas, 1, 32, np.ones(4, np.float32), shared_bytes=512)
    for (sets_out, lands), (start, end) in tile_times(report, 3):
        assert sets_out + COPY_LATENCY <= lands == start == end - 2 * MMA_CYCLES
    with pytest.raises(ValueError, match="between 2 tiles"):
        tile_times(report, 2)


def test_a_wave_reads_its_rows_and_columns():
    down_the_columns = [(row, column) for column in range(4) for row in range(3)]
    assert "down: 3 + 2 strips" in footprint_picture({"down": down_the_columns}, wave=5).alt


def test_a_block_goes_to_the_first_free_sm():
    blocks = [[Work(0, row, 0, 0, length)] for row, length in enumerate([6, 2, 2, 2])]
    assert "Done after 6 K tiles, with the SMs 100% busy" in work_per_sm({"x": blocks}, sms=2).alt
