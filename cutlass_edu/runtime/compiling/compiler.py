"""Compiling a kernel to a cubin, with or without a GPU, and remembering the result."""

import base64
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cutlass_edu.runtime.arguments import TupleSignature, signature_of
from cutlass_edu.runtime.compiling import cache as disk
from cutlass_edu.runtime.compiling.cache import BoundedCache
from cutlass_edu.runtime.compiling.disk_key import disk_key
from cutlass_edu.runtime.compiling.fingerprint import Survey
from cutlass_edu.runtime.gpu import toolchain


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel in machine code.

    Attributes:
        name: Its name in the PTX, and in profilers.
        arch: The architecture of the cubin.
        ptx: The text that was assembled.
        cubin: The binary that the driver loads.
        log: What ptxas reported.
    """

    name: str
    arch: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)

    @property
    def registers(self) -> int:
        """Registers per thread at launch."""
        return self._reported(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        """Bytes of registers that did not fit, and are stored to local memory."""
        return self._reported(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        """Local memory per thread: spills, and local arrays indexed at run time."""
        return self._reported(r"(\d+) bytes stack frame")

    @cached_property
    def static_shared_bytes(self) -> int:
        """Shared memory that the kernel declares, beside what a launch gives it."""
        return self._reported(r"(\d+) bytes smem")

    def sass(self) -> str:
        """The disassembled machine code."""
        return toolchain.disassemble(self.cubin)

    def _reported(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)


class Request(NamedTuple):
    """All that is needed to compile a kernel, here or in another process."""

    kernel: Any
    signature: TupleSignature
    arch: str
    bounds: tuple[int, int] | None
    assemble_for: str


class NotCompiledError(Exception):
    """Raised inside `without_compiling`, for a kernel that is in neither cache.

    Attributes:
        request: What would compile it.
        key: What the disk cache would call it.
        is_ours: Whether all of its code is this package's.
    """

    def __init__(self, request: Request, key: str, is_ours: bool) -> None:
        super().__init__(key)
        self.request, self.key, self.is_ours = request, key, is_ours


_thread = threading.local()


@contextmanager
def without_compiling() -> Iterator[None]:
    """Within this block, this thread gets kernels from the caches or not at all."""
    _thread.only_fetches = True
    try:
        yield
    finally:
        _thread.only_fetches = False


_MISSING: BoundedCache[str] = BoundedCache(1024)  # The key on disk of each that was not there.
_COMPILED: BoundedCache[CompiledKernel] = BoundedCache(1024)
_COMPILING = threading.RLock()


def compile_kernel(
    kernel: Any,
    args: Sequence[Any],
    arch: str = "sm_90a",
    threads: int | None = None,
    blocks_per_sm: int = 1,
    *,
    assemble_for: str | None = None,
) -> CompiledKernel:
    """Compile a kernel for arguments like these, or fetch it from the cache. No GPU is needed.

    Args:
        kernel: A ``@cuda.jit`` function.
        args: Arguments as for `launch`. Only their types matter, and the values of Parts.
        arch: The architecture whose instructions it may use, such as "sm_80".
        threads: The most threads in a block, which bounds the registers that each may use.
        blocks_per_sm: How many such blocks must fit on a multiprocessor at once.
        assemble_for: A newer architecture to make the machine code for.
    """
    for target in arch, assemble_for or arch:
        if not re.fullmatch(r"sm_\d{2,3}a?", str(target)):
            raise ValueError(f"arch must be like 'sm_80' or 'sm_90a', not {target!r}")
    bounds = None if threads is None else (int(threads), int(blocks_per_sm))
    signature = signature_of(tuple(args))
    return compile_request(Request(kernel, signature, arch, bounds, assemble_for or arch))


def compile_request(request: Request) -> CompiledKernel:
    """`compile_kernel`, once its arguments have been checked and described."""
    only_fetches = getattr(_thread, "only_fetches", False)
    with suppress(TypeError):  # A user's part may not be hashable.
        if compiled := _COMPILED.get(request):
            return compiled
        # Each shape that wants a missing kernel asks for it, and a survey would slow them all.
        if only_fetches and (key := _MISSING.get(request)) and disk.load(key) is None:
            raise NotCompiledError(request, key, is_ours=True)
    survey = Survey(request, into_library=False)
    compiled = _COMPILED.get(survey.digest)
    if compiled is None and only_fetches:
        if (compiled := _fetch(key := disk_key(request, afresh=False).digest)) is None:
            if survey.is_constant:
                with suppress(TypeError):
                    _MISSING.put(request, key)
            raise NotCompiledError(request, key, survey.is_constant)
        _COMPILED.put(survey.digest, compiled)
    if compiled is None:
        with _COMPILING:
            compiled = _COMPILED.get(survey.digest) or fetch_or_build(request)
            _COMPILED.put(survey.digest, compiled)
    if survey.is_constant:  # Then equal requests need no survey, which takes a millisecond.
        with suppress(TypeError):
            _COMPILED.put(request, compiled)
    return compiled


def is_settled(request: Request) -> bool:
    """Whether it has been compiled, and holds nothing that could change and make that stale."""
    try:
        return _COMPILED.get(request) is not None
    except TypeError:  # A user's part may not be hashable.
        return False


def _fetch(key: str) -> CompiledKernel | None:
    entry = disk.load(key)
    return CompiledKernel(cubin=base64.b64decode(entry.pop("cubin")), **entry) if entry else None


def fetch_or_build(request: Request) -> CompiledKernel:
    """Read a kernel from the disk cache, or else compile it and put it there."""
    kernel, signature, arch, bounds, assemble_for = request
    key = disk_key(request, afresh=True)
    if compiled := _fetch(key.digest):
        return compiled

    from cutlass_edu.runtime.compiling.to_ptx import to_ptx

    # The suffix keeps a kernel called "add" or "max" from being a PTX keyword.
    name = re.sub(r"\W", "_", kernel.__name__, flags=re.ASCII).strip("_").removesuffix("_kernel")
    name += "_kernel"
    ptx = to_ptx(kernel, signature, arch, bounds, name, key.dispatchers)
    limit = getattr(kernel, "targetoptions", {}).get("max_registers")
    options = (f"--maxrregcount={limit}",) if limit else ()
    cubin, log = toolchain.assemble(ptx, assemble_for, options)
    compiled = CompiledKernel(name, assemble_for, ptx, cubin, log)
    disk.store(key.digest, asdict(compiled) | {"cubin": base64.b64encode(cubin).decode()})
    return compiled
