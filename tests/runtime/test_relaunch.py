"""A launch like an earlier one only fills in addresses and numbers, and is never stale."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from numba import cuda

import cutlass_edu as ce
from cutlass_edu import arch
from cutlass_edu.runtime import TensorMap, View, launcher, relaunch
from cutlass_edu.runtime.parameters import PackedRows
from cutlass_edu.runtime.parts import Part

OFFSET = 0


class Terms(NamedTuple):
    x: Any
    scale: Any
    unused: Any


@dataclass(frozen=True)
class Power(Part):
    exponent: Any


@cuda.jit
def affine(out, power, terms, shift):
    i = cuda.grid(1)
    out[i] = terms.x[i] ** power.exponent * terms.scale + shift + OFFSET


@cuda.jit
def first_of_box(out, tiles):
    memory = cuda.shared.array(0, np.float32)
    barriers = memory[32:].view(np.uint64)
    arch.mbarrier_init(barriers, 0, 1)
    arch.async_proxy_fence()
    arch.mbarrier_arrive_expect_tx(barriers, 0, 16)
    arch.tma_load(memory, 0, tiles, (0,), barriers, 0)
    arch.mbarrier_wait(barriers, 0, 0)
    out[0] = memory[0]


def arguments(address=256, n=8, dtype=np.float32, exponent=2, scale=0.5, shift=1):
    out, x = (View.dense(at, (n,), dtype, 0) for at in (address, 2 * address))
    return out, Power(exponent), Terms(x, scale, None), shift


@pytest.mark.parametrize(
    "values",
    [(0.5, -0.0), (1, -(2**63)), (True, False), (np.float32(1), np.float32("nan")),
     (np.int8(1), np.int8(-3)), (np.float16(2), np.float16(-7))],
)  # fmt: skip
def test_filling_in_gives_the_bytes_that_packing_afresh_does(values):
    first = arguments(256, scale=values[0], shift=values[1])
    second = arguments(4096, scale=values[1], shift=values[0])
    key, addresses, numbers = relaunch.split(affine, second)
    assert key == relaunch.split(affine, first).key
    packed = PackedRows([relaunch.in_slots(first)])
    for slot, field in enumerate(relaunch.number_fields(first), start=len(addresses)):
        packed.vary(field, slot)
    packed.move(addresses + numbers)
    assert packed.memory.numpy().tobytes() == PackedRows([second]).memory.numpy().tobytes()


def test_whatever_changes_the_kernel_or_a_shape_changes_the_key(monkeypatch):
    changes = [
        {},
        {"n": 9},
        {"dtype": np.int32},
        {"exponent": 3},
        {"exponent": 2.0},
        {"shift": 1.0},
    ]
    keys = [relaunch.split(affine, arguments(**change)).key for change in changes]
    monkeypatch.setitem(globals(), "OFFSET", 1)
    keys.append(relaunch.split(affine, arguments()).key)
    assert len(set(keys)) == len(keys)


@pytest.fixture(params=["torch", "cupy", "numba", "numpy"])
def library(request):
    """Functions to and from the library's arrays."""
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        return lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()
    if request.param == "cupy":
        return pytest.importorskip("cupy").asarray, lambda x: x.get()
    if request.param == "numba":
        return cuda.to_device, lambda x: x.copy_to_host()
    return np.array, np.array


@pytest.mark.gpu
def test_repeated_launches_are_packed_once_and_see_every_change(library, monkeypatch):
    upload, download = library
    packings, pack = [], launcher._pack
    monkeypatch.setattr(launcher, "_pack", lambda *args: packings.append(1) or pack(*args))
    launcher._REMEMBERED.clear()
    outs, expected = [], []
    for step in range(6):
        monkeypatch.setitem(globals(), "OFFSET", step // 3)
        x = np.arange(8.0) + step
        outs.append(upload(np.zeros(8)))
        ce.launch(affine, 2, 4, outs[-1], Power(2), Terms(upload(x), step / 2, None), -step)
        expected.append(x**2 * step / 2 - step + step // 3)
    np.testing.assert_array_equal([download(out) for out in outs], expected)
    assert len(packings) == 2


@pytest.mark.gpu
def test_a_tensor_map_is_pointed_at_each_launch_s_array(library):
    if ce.runtime.resolve_backend("gpu").sm < 90:
        pytest.skip("needs sm_90")
    upload, download = library
    sources = [upload(np.full(64, value, np.float32)) for value in range(3)]
    for value, source in enumerate(sources):
        out = upload(np.full(1, -1, np.float32))
        ce.launch(first_of_box, 1, 1, out, TensorMap(source, (4,), 0), shared_bytes=256)
        assert download(out)[0] == value


@pytest.mark.gpu
def test_a_remembered_launch_keeps_no_array_alive():
    torch = pytest.importorskip("torch")
    x = torch.ones(8, device="cuda")
    for _ in range(2):
        ce.launch(affine, 1, 8, x, Power(1), Terms(x, 2.0, None), 0)
    assert x.tolist() == [4] * 8
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
