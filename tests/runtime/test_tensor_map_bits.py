"""What is done to a tensor map after the driver has encoded it."""

from unittest import mock

import numpy as np
import pytest

from cutlass_edu.runtime import TensorMap, View, resolve_backend
from cutlass_edu.runtime.gpu import driver, encoding
from cutlass_edu.runtime.parameters import PackedRows
from cutlass_edu.runtime.program import in_slot


@pytest.mark.parametrize(
    ("major", "rows", "cleared"), [(10, 8, True), (12, 8, True), (10, 2048, False), (9, 8, False)]
)
def test_blackwell_gets_the_workaround_for_small_arrays(major, rows, cleared, monkeypatch):
    encoded, written = np.full(128, 0xFF, np.uint8), np.zeros(128, np.uint8)
    monkeypatch.setattr(driver, "api", mock.MagicMock)
    monkeypatch.setattr(driver, "check", lambda _: mock.Mock(getPtr=lambda: encoded.ctypes.data))
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "attribute", lambda device, name: major)
    for name in (
        "_is_blackwell",
        "_encoded",
        "_backwards",
        "_map_options",
    ):  # None may remember what the mocks say.
        monkeypatch.setattr(encoding, name, getattr(encoding, name).__wrapped__)
    view = View.of_numpy(np.zeros((rows, 64), np.float16)[:, :32])
    encoding.encode_tensor_map(written.ctypes.data, view, (8, 32), 0)
    assert np.flatnonzero(np.unpackbits(written, bitorder="little") == 0).tolist() == [85] * cleared


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100, 4096])
@pytest.mark.parametrize(("columns", "swizzle"), [(64, 128), (32, 64), (8, 0)])
def test_a_moved_map_is_what_the_driver_would_make_of_it(rows, columns, swizzle):
    gpu = resolve_backend("gpu")
    if gpu.sm < 90:
        pytest.skip("needs TMA")
    with driver.using(gpu.device):
        memories = [driver.allocate(size, gpu.device) for size in (2**20, 2**20, 2**26)]
        array = in_slot(View.dense(0, (rows, 72), np.float16, gpu.device), 0)
        tensor_map = TensorMap(array, (8, columns), swizzle)
        ours, drivers = (PackedRows([(tensor_map,)], [memories[0].pointer]) for _ in range(2))
        for pointer in (x.pointer + offset for x in memories for offset in (0, 16, 4096)):
            ours.move([pointer])
            assert encoding.address_replacer(drivers.memory.pointer)(pointer) == 0
            assert ours.memory.numpy().tobytes() == drivers.memory.numpy().tobytes()
