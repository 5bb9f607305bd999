"""Calling `gemm` once, and repeating that call on tensors like the first ones without it.

`gemm` remembers its plans too. But to find one it needs transposed views, a dictionary of inputs
and a look at each of its keywords, and those take the host longer than the launch does.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_edu.device import gemm
from cutlass_edu.device.api import sort_keywords
from cutlass_edu.device.call import prepared_before
from cutlass_edu.device.options import Options
from cutlass_edu.device.prepared import PreparedCall
from cutlass_edu.kernel.remembered import BY_ARRAYS
from cutlass_edu.runtime.arrays import ALLOCATION_ALIGNMENT
from cutlass_edu.runtime.backend import backend_setting
from cutlass_edu.thread.packing import PackedMatrix

Recipe = Callable[..., dict[str, Any]]
"""From a variant and some tensors to `gemm`'s arguments. It must pass on each tensor, or a view
that starts where that does, in the order of `gemm`'s own ports."""

_FLOAT32 = torch.float32


class _Repeat(NamedTuple):
    """A prepared call, with the slot that takes each tensor's address, and the count of slots."""

    prepared: PreparedCall
    options: Options
    slots: tuple[int, ...]
    slot_count: int

    def run(self, key: Hashable, addresses: list[int]) -> list[Tensor]:
        """Call it, and leave its shortcut under `key` if it has one by now."""
        pointers = [0] * self.slot_count
        for slot, address in zip(self.slots, addresses, strict=True):
            pointers[slot] = address
        results = self.prepared((), self.options, pointers, None)
        if shortcut := self.prepared.shortcut(self.slots):
            BY_ARRAYS.put(key, shortcut)
        return results


def multiply(recipe: Recipe, variant: Hashable, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of ``gemm(**recipe(variant, *tensors))``, with nothing recorded for autograd."""
    first = tensors[0]
    tf32 = first.dtype is _FLOAT32 and first.is_cuda and is_tf32_allowed()
    key, addresses = [recipe, variant, tf32, backend_setting()], []
    try:
        for x in tensors:
            addresses.append(address := x.data_ptr())
            # A tensor with no memory has address 0, and must not pass for an aligned one.
            alignment = address % ALLOCATION_ALIGNMENT if address else None
            key += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), alignment
        repeat = BY_ARRAYS.get(tuple(key))
    except (AttributeError, TypeError, RuntimeError):  # No dense tensor. `gemm` will say so.
        return _through_gemm(recipe, variant, tensors, tf32, None)
    if repeat is None:
        return _through_gemm(recipe, variant, tensors, tf32, tuple(key))
    return repeat(addresses)


def _through_gemm(
    recipe: Recipe, variant: Hashable, tensors: Sequence[Tensor], tf32: bool, key: Hashable
) -> Sequence[Tensor]:
    with torch.no_grad():
        arguments = recipe(variant, *tensors)
        results = gemm(**arguments, tf32=tf32)
        if key is not None and (repeat := recall(**arguments, tf32=tf32)):
            BY_ARRAYS.put(key, partial(repeat.run, key))
    return results if isinstance(results, tuple) else (results,)


def recall(a: Any, b: Any, **keywords: Any) -> _Repeat | None:
    """What `gemm` has kept of this call. It keeps nothing if it had to copy the tensors."""
    arguments, options = sort_keywords(a, b, None, keywords)
    values = options.formula.values(arguments)
    if (prepared := prepared_before(values, options)) is None:
        return None
    slots = tuple(slot for slot, x in enumerate(values) if isinstance(x, Tensor | PackedMatrix))
    return _Repeat(prepared, options, slots, len(values))


def is_tf32_allowed() -> bool:
    """Whether PyTorch's settings let a product of float32 use the tensor cores."""
    settings = torch.backends.cuda.matmul
    if hasattr(settings, "fp32_precision"):  # From PyTorch 2.9, where the older name may raise.
        return settings.fp32_precision == "tf32"
    return settings.allow_tf32
