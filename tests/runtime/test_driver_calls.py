"""What a launch hands the driver, as seen by functions that take its place."""

import ctypes
import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from cutlass_edu.dtypes import F32
from cutlass_edu.runtime import Launch, TensorMap, View, launcher, resolve_backend
from cutlass_edu.runtime.arguments import Blank, float_bits
from cutlass_edu.runtime.gpu import driver, encoding
from cutlass_edu.runtime.parameters import PackedRows
from cutlass_edu.runtime.program import Program, in_slot

cu = pytest.importorskip("cuda.bindings.driver")
CONTEXT, FUNCTION, FAR = 2**40 + 1, 2**40 + 2, 2**46  # None of them fits in a C int.


def word(address):
    return ctypes.c_uint64.from_address(address)


@pytest.fixture
def seen(monkeypatch):
    """Each launch. A tensor map here is its array's address, and nothing else, plus `seen.tag`."""
    seen, encoded = SimpleNamespace(launches=[], status=0, tag=0, encodings=0), cu.CUtensorMap()

    def launch(config, function, addresses, extra):
        config = cu.CUlaunchConfig(_ptr=config)
        values = [word(word(addresses + 8 * i).value).value for i in range(10)]
        seen.launches.append((config.gridDimX, int(config.hStream), function, extra, values))
        return seen.status

    def write(address, value):
        word(address).value = value + seen.tag
        return 0

    def current_context(address):
        word(address).value = CONTEXT
        return 0

    def encode(kind, rank, pointer, *rest):
        seen.encodings += 1
        return write(encoded.getPtr(), pointer), encoded

    def exported(function, count):
        pointer = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)(function)
        return ctypes.cast(pointer, ctypes.CFUNCTYPE(ctypes.c_int))  # A library declares no types.

    library = {
        "cuCtxGetCurrent": exported(current_context, 1),
        "cuLaunchKernelEx": exported(launch, 4),
        "cuTensorMapReplaceAddress": exported(write, 2),
    }
    api = SimpleNamespace(**{name: getattr(cu, name) for name in dir(cu)})
    api.cuTensorMapEncodeTiled = encode
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setattr(driver, "_library", lambda: library)
    monkeypatch.setattr(driver, "direct", driver.direct.__wrapped__)
    monkeypatch.setattr(driver, "_context_handle", lambda device: CONTEXT)
    monkeypatch.setattr(driver, "current_device", lambda: 0)
    monkeypatch.setattr(driver, "load_function", lambda *_: cu.CUfunction(FUNCTION))
    monkeypatch.setattr(encoding, "_is_blackwell", lambda device: False)
    monkeypatch.setattr(encoding, "_encoded", functools.cache(encoding._encoded.__wrapped__))
    compiled = SimpleNamespace(cubin=b"", name="", static_shared_bytes=0)
    monkeypatch.setattr(launcher, "compile_request", lambda request: compiled)
    return seen


@pytest.fixture
def program():
    program = Program(replace(resolve_backend("sim"), device=0), workspace_slot=3)
    a, b = (in_slot(View.placeholder((8, 32), np.float16), slot) for slot in range(2))
    args = np.int32(-2), (TensorMap(a[2:], (4, 32)), b[1]), Blank(2, F32)
    program.add([Launch(None, 7, 32, args)])
    return program


@pytest.mark.parametrize("tag", [0, 2**60], ids=["address first", "another format"])
def test_each_run_gives_its_own_addresses_numbers_and_stream(seen, program, tag):
    seen.tag = tag
    for a, b, number, stream in (FAR, 2 * FAR, 1.5, 0), (3 * FAR, 2 * FAR + 256, -3, FAR + 5):
        program.run([a, b, float_bits(number)], stream)
        bits = int(np.float32(number).view(np.uint32))
        values = [2**32 - 2, a + 128 + tag, 0, 0, 32, 2, b + 64, 32, 2, bits]
        assert seen.launches.pop() == (7, stream, FUNCTION, None, values)


def test_a_refused_launch_is_an_error(seen, program):
    seen.status = 1
    with pytest.raises(driver.DriverError, match="CUDA_ERROR_INVALID_VALUE"):
        program.run([FAR, FAR, 0], 0)


def test_only_an_equal_map_is_not_encoded_again(seen):
    a = View.placeholder((8, 32), np.float32)
    maps = [
        TensorMap(a, (4, 8)),
        TensorMap(a, (2, 8)),
        TensorMap(a, (4, 8), swizzle=64),
        TensorMap(a, (4, 8), rounds_to_tf32=True),
        TensorMap(a[:7], (4, 8)),
        TensorMap(replace(a, pointer=FAR), (4, 8)),
        TensorMap(replace(a, strides=(256, 4)), (4, 8)),
    ]
    for _ in range(2):
        PackedRows([tuple(maps)])
        assert seen.encodings == len(maps)
