"""Fast GEMM, from first kernel to Hopper, in Python that also runs on any CPU.

Everything loads on first use, so importing the package needs neither a GPU nor CUDA.
"""

import gc
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cutlass_edu import aliases

aliases.install()  # Before any other module of the package is imported.

from cutlass_edu import compiler_hook  # noqa: E402
from cutlass_edu.runtime.compiling.compat import bridge_numpy  # noqa: E402
from cutlass_edu.runtime.compiling.for_estimates import compile_for_h100  # noqa: E402

if TYPE_CHECKING:
    from cutlass_edu.device import GemmConfig, gemm, plan
    from cutlass_edu.kernel.attention_config import AttentionConfig
    from cutlass_edu.models.dot_product_attention import attention
    from cutlass_edu.models.grouped import grouped_gemm
    from cutlass_edu.models.quantized_matrix import QuantizedMatrix
    from cutlass_edu.models.quantizing import quantize
    from cutlass_edu.runtime import finish_compiling, launch

bridge_numpy()  # Now, so that users' own kernel[grid, block] launches compile too.
compiler_hook.compile_for_h100 = compile_for_h100

__version__ = "0.1.0"
__all__ = [
    "AttentionConfig", "GemmConfig", "QuantizedMatrix", "attention", "finish_compiling", "gemm",
    "grouped_gemm", "launch", "plan", "quantize",
]  # fmt: skip

_HOMES = {
    "AttentionConfig": "kernel.attention_config",
    "GemmConfig": "device",
    "QuantizedMatrix": "models.quantized_matrix",
    "attention": "models.dot_product_attention",
    "finish_compiling": "runtime",
    "gemm": "device",
    "grouped_gemm": "models.grouped",
    "launch": "runtime",
    "plan": "device",
    "quantize": "models.quantizing",
}
_SUBMODULES = (
    "arch", "course", "device", "dtypes", "epilogue", "kernel", "ladder", "layout", "numeric",
    "profiler", "runtime", "sim", "thread", "threadblock", "timing", "torch", "viz", "warp",
)  # fmt: skip


def _load(module: str) -> ModuleType:
    """Import with the garbage collector paused.

    Numba's modules and ours make many objects, which all stay. So many would also set off a search
    of the whole heap, PyTorch's included, which takes a quarter of a first call's time.
    """
    name = f"{__name__}.{module}"
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()  # This pair moves every object to the oldest generation, unsearched.
            gc.unfreeze()
        gc.enable()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _load(name)
    if name in _HOMES:
        globals()[name] = getattr(_load(_HOMES[name]), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    # Not torch, which is optional: help() and completion fetch every name that is listed.
    return sorted({*__all__, *_SUBMODULES, "__version__"} - {"torch"})
