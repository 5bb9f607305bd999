"""What is done to a tensor map after the driver has encoded it."""

from unittest import mock

import numpy as np
import pytest

from cutlass_edu.runtime import View
from cutlass_edu.runtime.gpu import driver, encoding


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
        "_backwards",
        "_map_options",
    ):  # None may remember what the mocks say.
        monkeypatch.setattr(encoding, name, getattr(encoding, name).__wrapped__)
    view = View.of_numpy(np.zeros((rows, 64), np.float16)[:, :32])
    encoding.encode_tensor_map(written.ctypes.data, view, (8, 32), 0)
    assert np.flatnonzero(np.unpackbits(written, bitorder="little") == 0).tolist() == [85] * cleared
