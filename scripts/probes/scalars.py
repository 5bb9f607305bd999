"""Arithmetic and conversions. Each is probed from its declaration, on edges and random values."""

from functools import partial

import numpy as np
from numba import cuda

from cutlass_edu.arch import arithmetic, convert
from cutlass_edu.dtypes import BF16
from cutlass_edu.runtime import Launch
from cutlass_edu.runtime.instruction import Instruction, Operand
from probes.probe import Probe, integers, random_bits, random_floats, special_floats

COUNT = 1536
THREADS = 128


def _kernel(operation, arity, mode):
    @cuda.jit
    def kernel(out, a, b, c):
        i = cuda.grid(1)
        if arity == 1:
            out[i] = operation(a[i]) if mode is None else operation(a[i], mode)
        elif arity == 2:
            out[i] = operation(a[i], b[i]) if mode is None else operation(a[i], b[i], mode)
        else:
            out[i] = operation(a[i], b[i], c[i])

    return kernel


def _floats(random, dtype, position):
    """Every combination of edge values across three operands, then ever wider ranges."""
    edges = special_floats(dtype)
    crossed = edges[np.indices([len(edges)] * 3)[position].ravel()]
    ranges = (-3, 3), (-27, 33), (-160, 130), (-1030, 1030)
    rest = [random_floats(random, 240, dtype, *each, short=True) for each in ranges]
    return np.concatenate([crossed, *rest, random_bits(random, 64, dtype)])


def _operand(random, operation, kind, position):
    name = repr(operation)
    if kind in (Operand.F32, Operand.F64):
        return _floats(random, np.dtype(kind.value), position)
    if kind is Operand.U16:
        return _floats(random, BF16.numpy if "bf16" in name else np.float16, position).view("u2")
    if "f16x2" in name:
        low, high = (_floats(random, np.float16, position) for _ in range(2))
        return np.stack([low, high[::-1]], axis=1).view(np.uint32).ravel()
    return random_bits(random, COUNT, kind.value) >> integers(random, 0, 32, COUNT).astype(
        kind.value
    )


def _prepare(operation, mode, random):
    kinds = [kind for kind in operation.operands.values() if kind is not Operand.STATIC]
    operands = [_operand(random, operation, kind, i) for i, kind in enumerate(kinds)]
    out = np.zeros(COUNT, operation.results[0].value)
    arguments = out, *operands, *[None] * (3 - len(operands))
    return Launch(_kernel(operation, len(kinds), mode), COUNT // THREADS, THREADS, arguments)


def probes():
    """One for each instruction and rounding mode."""
    for module in (arithmetic, convert):
        for name, operation in vars(module).items():
            if isinstance(operation, Instruction):
                for mode in ("rn", "rz") if "mode" in operation.operands else (None,):
                    yield Probe(
                        f"{name}.{mode}" if mode else name, partial(_prepare, operation, mode)
                    )
