"""The CUDA driver, as far as we use it. Nothing here runs until a GPU is asked for."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.gpu import advice
from cutlass_edu.runtime.gpu.advice import SetupError

TENSOR_MAP_BYTES = 128
_NOT_INITIALIZED, _STUB_LIBRARY, _NO_DEVICE = 3, 34, 100
_OneInt, _OnePointer = ctypes.c_int * 1, ctypes.c_void_p * 1


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


@cache
def _library() -> ctypes.CDLL | None:
    # By hand, so that a GPU is noticed even where the CUDA wheels are missing.
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def version() -> int | None:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor; None with no driver."""
    library, found = _library(), ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(found)):
        return None
    return found.value


def major_version() -> int | None:
    """The major part of `version`, which decides the wheels to install."""
    found = version()
    return found // 1000 if found else None


def version_text() -> str:
    """`version` as people write it."""
    found = version()
    return f"{found // 1000}.{found % 1000 // 10}" if found else "none"


@cache
def device_count() -> int:
    """How many GPUs are visible. A driver that is there but broken is a `SetupError`."""
    library, count = _library(), ctypes.c_int()
    if library is None:
        return 0
    status = library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALIZED:
        raise SetupError(advice.forked())
    if status not in (0, _STUB_LIBRARY, _NO_DEVICE):
        raise SetupError(advice.broken_driver(status))
    return count.value


@cache
def api() -> Any:
    """``cuda.bindings.driver``, ready for use."""
    if not device_count():
        raise SetupError(advice.no_gpu())
    if (version() or 0) < advice.OLDEST_DRIVER:
        raise SetupError(advice.old_driver(version_text()))
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise SetupError(advice.missing_tool("cuda-bindings", major_version())) from error
    check(driver.cuInit(0))
    return driver


@cache
def direct(name: str, pointers: int = 0) -> Callable[..., int]:
    """One of the driver's functions, which gives a status: 0, or one for `fail`.

    It is for the calls that every launch makes, which `api`'s wrappers would make slower.

    Args:
        name: The function's name in the driver.
        pointers: Its number of arguments, if any of these pointers will be passed as an integer.
            By default nothing is converted, which is faster: pass only ctypes objects or None.
    """
    api()
    library = _library()
    assert library is not None
    function = library[name]
    if pointers:
        function.argtypes = [ctypes.c_void_p] * pointers
    return function


def _forget_the_driver() -> None:
    """A forked child cannot use its parent's CUDA. Asking the driver afresh makes it say so."""
    device_count.cache_clear()
    api.cache_clear()
    direct.cache_clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_forget_the_driver)


def check(result: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, and otherwise give what it returned."""
    status = result[0]
    if status:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError("the GPU is out of memory")
        raise DriverError(f"the CUDA driver reported {status.name}")
    return result[1] if len(result) > 1 else None


def fail(status: int) -> None:
    """Raise the error for a status that is not 0."""
    check((api().CUresult(status),))


def attribute(device: int, name: str) -> int:
    """One of the driver's ``CU_DEVICE_ATTRIBUTE_`` figures."""
    cu = api()
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(which, check(cu.cuDeviceGet(device)))))


def device_name(device: int) -> str:
    """What the GPU is sold as."""
    cu = api()
    name: bytes = check(cu.cuDeviceGetName(128, check(cu.cuDeviceGet(device))))
    return name.split(b"\0")[0].decode().strip()


def current_device() -> int:
    """The GPU that this thread is using, or else the first."""
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


def device_of(pointer: int, name: str) -> int:
    """The GPU that an address belongs to."""
    cu = api()
    which = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = cu.cuPointerGetAttribute(which, pointer)  # It needs no context.
    if status:
        raise ValueError(f"{name} claims to be on a GPU, but no GPU has the address {pointer:#x}")
    return int(ordinal)


@cache
def primary_context(device: int) -> Any:
    """The context that PyTorch, CuPy, JAX and Numba all share on a GPU."""
    cu = api()
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(device))))


def is_using(device: int) -> bool:
    """Whether this thread's driver calls go to a GPU already. Asking is cheaper than `using`."""
    current = _OnePointer()
    direct("cuCtxGetCurrent")(current)  # If it fails there is no context, and `using` says why.
    return current[0] == _context_handle(device)


@cache
def _context_handle(device: int) -> int:
    return int(primary_context(device))


@contextmanager
def using(device: int) -> Iterator[None]:
    """Direct this thread's driver calls to a GPU, and then back to the one it had.

    A thread that had none means GPU 0 by that, so there GPU 0 alone is left current.
    """
    cu = api()
    before = check(cu.cuCtxGetCurrent())
    check(cu.cuCtxSetCurrent(primary_context(device)))
    try:
        yield
    finally:
        if int(before) or device != 0:
            check(cu.cuCtxSetCurrent(before))


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow calls that are no part of any CUDA graph that is being captured."""
    cu = api()
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        check(cu.cuThreadExchangeStreamCaptureMode(before))


def is_capturing(stream: int) -> bool:
    """Whether work on a stream is being recorded into a CUDA graph."""
    if not stream:  # The default stream cannot be.
        return False
    capture_status = _OneInt()
    if status := direct("cuStreamIsCapturing", 2)(stream, capture_status):
        fail(status)
    return capture_status[0] != 0


def capture_id(stream: int) -> int:
    """A number for the capture that a stream is in, which no other capture in this process has."""
    found = api().cuStreamGetCaptureInfo(stream)
    check(found)
    return int(found[2])


@cache
def load_function(cubin: bytes, entry: str, device: int) -> Any:
    """Load a kernel, allowed all the shared memory there is.

    It is never unloaded, since a CUDA graph may go on using it.
    """
    cu = api()
    names = cu.CUfunction_attribute
    with using(device), _outside_capture():
        module = check(cu.cuModuleLoadData(cubin))
        function = check(cu.cuModuleGetFunction(module, entry.encode()))
        static = check(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, limit, dynamic))
    return function


def launch_config(
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int,
    cluster: Sequence[int] | None,
    dependent: bool = False,
) -> Any:
    """Everything about a launch but its kernel, arguments and stream."""
    config = api().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared_bytes
    if extras := _launch_attributes(None if cluster is None else tuple(cluster), dependent):
        config.attrs, config.numAttrs = extras, len(extras)
    return config


@cache  # A configuration takes a copy of them.
def _launch_attributes(cluster: tuple[int, ...] | None, dependent: bool) -> list[Any]:
    cu, extras = api(), []
    if cluster is not None:
        extra = cu.CUlaunchAttribute()
        extra.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        extents = extra.value.clusterDim
        extents.x, extents.y, extents.z = cluster
        extras.append(extra)
    if dependent:
        extra = cu.CUlaunchAttribute()
        extra.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        extra.value.programmaticStreamSerializationAllowed = 1
        extras.append(extra)
    return extras


def launcher(config: Any, function: Any, addresses: Any) -> Callable[[], int]:
    """What starts a kernel and gives a status. The caller must keep `config` alive.

    Args:
        config: From `launch_config`. It is read again at each start.
        function: From `load_function`.
        addresses: A ctypes array, with the address of each argument.
    """
    handles = map(ctypes.c_void_p, (config.getPtr(), int(function)))
    return partial(direct("cuLaunchKernelEx"), *handles, addresses, None)


class _Allocation:
    """Device memory that is freed when the last reference goes."""

    def __init__(self, size: int, device: int, stream: int | None) -> None:
        cu = api()
        pooled = stream is not None and attribute(device, "MEMORY_POOLS_SUPPORTED")
        with using(device):
            if pooled:
                self.pointer = int(check(cu.cuMemAllocAsync(size, stream)))
            else:
                with _outside_capture():
                    self.pointer = int(check(cu.cuMemAlloc(size)))
        weakref.finalize(
            self, _free, self.pointer, device, stream if pooled else None
        ).atexit = False


def _free(pointer: int, device: int, stream: int | None) -> None:
    with using(device), _outside_capture():
        check(api().cuMemFree(pointer) if stream is None else api().cuMemFreeAsync(pointer, stream))


def allocate(size: int, device: int, stream: int | None = 0) -> View:
    """Uninitialised bytes, freed in the order of `stream`; with None, once the GPU is idle."""
    memory = _Allocation(max(size, 1), device, stream)
    return View.dense(memory.pointer, (size,), np.uint8, device, memory)


_READ_BY_GRAPHS: list[View] = []


def upload(device_pointer: int, source: View, stream: int) -> None:
    """Copy the bytes that a host array spans. It may be changed as soon as this returns."""
    start, end = source.span
    if end > start:
        if is_capturing(stream):
            _READ_BY_GRAPHS.append(source)  # Every replay reads it again.
        check(api().cuMemcpyHtoDAsync(device_pointer, start, end - start, stream))


def download(destination: View, device_pointer: int, stream: int) -> None:
    """Fill the bytes that a host array spans, once the stream's work is done."""
    start, end = destination.span
    if end > start:
        check(api().cuMemcpyDtoHAsync(start, device_pointer, end - start, stream))
    synchronize(stream)


@contextmanager
def between(others: Collection[int], stream: int) -> Iterator[None]:
    """Put the work that is queued on `stream` meanwhile in order with that of some others."""
    for other in others:
        order(other, stream)
    yield
    for other in others:
        order(stream, other)


def fill(pointer: int, word: int, count: int, stream: int) -> None:
    """Write the same 32 bits `count` times."""
    check(api().cuMemsetD32Async(pointer, word, count, stream))


def synchronize(stream: int) -> None:
    """Wait for a stream's work."""
    check(api().cuStreamSynchronize(stream))


def order(first: int, then: int) -> None:
    """Make later work on stream `then` wait for the work now on `first`. The host goes on."""
    if first != then:
        cu = api()
        event = check(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        try:
            check(cu.cuEventRecord(event, first))
            check(cu.cuStreamWaitEvent(then, event, 0))
        finally:
            check(cu.cuEventDestroy(event))
