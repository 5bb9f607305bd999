"""The rungs that are the library's own kernels, each held to one configuration.

`gemm` would choose a configuration to suit the shape. A rung shows what one idea is worth, so it
keeps the same one whatever the shape.
"""

from collections.abc import Callable
from typing import Any

from cutlass_edu import device
from cutlass_edu.dtypes import F16
from cutlass_edu.kernel import GemmConfig
from cutlass_edu.ladder.rung import Rung

FFMA = GemmConfig(family="simt", tile=(128, 128, 16), stages=2)
MULTISTAGE = GemmConfig(family="multistage", tile=(128, 128, 64), stages=3)
SPECIALISED = GemmConfig(family="hopper", tile=(128, 128, 64), stages=4, schedule="data_parallel")
PERSISTENT = GemmConfig(
    family="hopper", tile=(128, 256, 64), stages=4, cluster=(2, 1), schedule="persistent"
)


def _held_to(config: GemmConfig) -> Callable[..., None]:
    def gemm(a: Any, b: Any, d: Any, backend: Any = None) -> None:
        device.gemm(a, b, out=d, config=config, backend=backend)

    return gemm


ffma = Rung("double-buffered", 7, "warp tiles, loads in flight", _held_to(FFMA), (128, 128, 32))
multistage = Rung(
    "multistage", 11, "a cp.async pipeline", _held_to(MULTISTAGE), (128, 128, 256), F16, needs=80
)
specialised = Rung(
    "warp-specialised", 14, "one warp loads, others multiply", _held_to(SPECIALISED),
    (128, 128, 256), F16, needs=90,
)  # fmt: skip
persistent = Rung(
    "wide persistent", 14, "wider tiles, on resident clusters", _held_to(PERSISTENT),
    (256, 256, 256), F16, needs=90,
)  # fmt: skip
