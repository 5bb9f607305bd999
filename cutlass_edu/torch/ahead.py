"""Compiling a model's kernels before it runs."""

import operator
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn

from cutlass_edu.device.stand_ins import rehearsal
from cutlass_edu.runtime import finish_compiling
from cutlass_edu.torch.blocks import (
    Block,
    FusedMlp,
    FusedSequence,
    TransposedLinear,
    block_of,
    blocks_in,
)
from cutlass_edu.torch.layers import Linear


def compile_ahead(
    model: nn.Module, rows: Iterable[int], *, training: bool = False, progress: bool = True
) -> None:
    """Compile the kernels of a swapped model's layers and MLPs, in parallel, into the disk cache.

    The model is neither run nor changed. Call this under the autocast that it will run under.

    Args:
        model: Any module, already on its GPU. Layers on the CPU need no compiling.
        rows: The numbers of rows (batch times length) that its layers will be given.
        training: Compile the backward pass too.
        progress: Count the kernels as they are compiled.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    counts = sorted(set(map(operator.index, rows)))
    if counts and counts[0] < 0:
        raise ValueError(f"rows cannot be negative, as {counts[0]} is")
    blocks = {_kind(block): block for block in _blocks(model) if block.up.is_cuda}
    # A rehearsal holds for one thread, so the backward pass has to stay on this one.
    one_thread = torch.autograd.set_multithreading_enabled
    with one_thread(False), torch.set_grad_enabled(training), rehearsal():
        for block in blocks.values():
            for count in counts:
                _call(block, count, training)
    finish_compiling(progress)


def _blocks(module: nn.Module) -> Iterator[Block]:
    """What a module and those inside it compute on our kernels. A lone layer is a block too."""
    skipped: list[str | None] = []  # The children that a fused module does not call.
    if isinstance(module, Linear):
        yield Block(None, module.weight, module.bias, None, None, module.activation)
    elif isinstance(module, TransposedLinear):
        yield Block(None, module.weight.t(), module.bias, None, None, None)
    elif isinstance(module, FusedSequence):
        for position, block in blocks_in(module).items():
            yield block
            skipped += list(module._modules)[position : position + 3]
    elif isinstance(module, FusedMlp):
        if not isinstance(found := block_of(module, steps := module._steps), str):
            yield found
            skipped += steps.gate, steps.up, *steps.rest[: found.down is not None]
    for name, child in module.named_children():
        if name not in skipped:
            yield from _blocks(child)


def _kind(block: Block) -> Hashable:
    """What is equal for two blocks that run the same kernels."""
    return tuple(
        (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in block
    )


def _call(block: Block, rows: int, training: bool) -> None:
    given = block.up.new_zeros(rows, block.up.shape[1]), *block
    x, *leaves = (
        t.detach().requires_grad_(training) if isinstance(t, Tensor) else t for t in given
    )
    result = Block(*leaves).apply(x)
    if training:
        result.backward(torch.zeros_like(result))
