"""What a probe is, and the inputs that probes share."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import cutlass_edu as ce
from cutlass_edu.runtime import Launch


class Probe(NamedTuple):
    """A launch whose first argument is the result.

    Attributes:
        name: Its key in the recording, and the seed of its inputs.
        prepare: Makes the launch from a random generator.
    """

    name: str
    prepare: Callable[[np.random.RandomState], Launch]

    def launch(self):
        """The launch. NumPy promises that `RandomState`'s integers will never change."""
        return self.prepare(np.random.RandomState(zlib.crc32(self.name.encode())))

    def run(self, backend):
        """Run it, and give the result."""
        it = self.launch()
        sizes = {"shared_bytes": it.shared_bytes, "cluster": it.cluster}
        ce.launch(it.kernel, it.grid, it.block, *it.args, **sizes, backend=backend)
        return it.args[0]


def integers(random, low, high, shape):
    """Uniform integers, the same on every platform."""
    return random.randint(low, high, shape, dtype=np.int64)


def random_bits(random, shape, dtype):
    """An array in which every bit is random."""
    return (
        np.frombuffer(random.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
        .reshape(shape)
        .copy()
    )


def random_floats(random, shape, dtype, lowest, highest, short=False):
    """Finite floats with exponents in a range; below the least normal one they are subnormal.

    With `short`, fractions end in a run of zeros, so that ties and exact results are common.
    """
    info = ml_dtypes.finfo(dtype)
    fraction_bits, bias = int(info.nmant), 1 - int(info.minexp)
    field = np.clip(integers(random, lowest, highest + 1, shape) + bias, 0, 2 * bias)
    fraction = integers(random, 0, 1 << fraction_bits, shape)
    if short:
        fraction &= -1 << integers(random, 0, fraction_bits + 1, shape)
    bits = integers(random, 0, 2, shape) << info.bits - 1 | field << fraction_bits | fraction
    return bits.astype(f"u{info.bits // 8}").view(dtype)


def special_floats(dtype):
    """The values at the edges of a type. One that has no infinity gets more NaNs."""
    info = ml_dtypes.finfo(dtype)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1, -info.max, info.smallest_subnormal]
    return np.array(edges, np.float64).astype(dtype)
