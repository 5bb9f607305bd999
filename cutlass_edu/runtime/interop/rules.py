"""The rules on arrays and streams that `gemm` and every other operation share."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from cutlass_edu.runtime.arrays import View
from cutlass_edu.runtime.gpu import driver
from cutlass_edu.runtime.interop.library import Library, is_instance


def needs_gradient(array: Any) -> bool:
    """Whether PyTorch expects a call on it to be recorded, which no call of a kernel is."""
    is_learning = is_instance(array, "torch", "Tensor") and array.requires_grad
    return is_learning and sys.modules["torch"].is_grad_enabled()


def check_writable(view: View, name: str) -> None:
    """Refuse an array that cannot take a result."""
    if view.readonly:
        raise ValueError(f"{name} is read-only, as every JAX array is; pass a writable array")
    if view.overlaps_itself:
        raise ValueError(
            f"{name} overlaps itself: shape {view.shape} with byte strides {view.strides}"
        )


def common_device(views: Mapping[int, View], name_of: Callable[[int], str]) -> int | None:
    """The device of the array in slot 0, on which all the others must be."""
    first = views[0]
    for slot, view in views.items():
        if view.device != first.device:
            raise ValueError(
                f"{name_of(0)} is on {first.place} and {name_of(slot)} on {view.place}; move "
                "them to the same device"
            )
    return first.device


@contextmanager
def working_on(
    views: Mapping[int, View], library: Library, stream: int, other_streams: Collection[int]
) -> Iterator[None]:
    """Within this block, work goes to the arrays' GPU, in order with all of their streams."""
    if (device := views[0].device) is None:
        yield
        return
    with driver.using(device), library.on_stream(stream, device):
        with driver.between(other_streams, stream):
            yield
        # A DLPack producer may reuse its memory as soon as it gets its capsule back.
        if any(type(view.owner).__name__ == "PyCapsule" for view in views.values()):
            driver.synchronize(stream)
