"""Turning a thread's codes into 16-bit weights, two at a time and with no conversion instruction.

An integer code is put into the lowest fraction bits of a float whose last bit is worth 1, such as
1024 in f16. That float is then 1024 + code, and one subtraction takes away both the 1024 and the
zero point. A float code is shifted until its exponent ends where the wider type's does, and one
multiplication makes up for the wider type's larger bias. Both are exact, so the only rounding is
in the multiplication by the scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numba import cuda, float32, int32, uint32

from cutlass_edu import arch
from cutlass_edu.arch.pairs import AND_OR, AND_XOR
from cutlass_edu.dtypes import BF16, E4M3, F16, F32, U8, ElementType
from cutlass_edu.hardware import WARPGROUP_SIZE
from cutlass_edu.numeric import Converter
from cutlass_edu.runtime.parts import Fragment, Part, device_function, unrolled
from cutlass_edu.thread.packing import BLOCK_N, STEP_K, Packing

_BOTH = 0x0001_0001  # Multiplying 16 bits by this puts them in both halves of a register.
_SIGNS = 0x8000 * _BOTH  # As a pair of floats it is -0, and adding that changes nothing.


@dataclass(frozen=True)
class Unpacker(Part):
    """Loads a thread's share of a block, and makes the tensor core's fragments of A from it.

    Attributes:
        packing: How the weights are stored.
        element: What they become: f16 or bf16.
        is_shared: Whether the blocks are in shared memory, and not in global.
    """

    packing: Packing
    element: ElementType
    is_shared: bool = False

    @device_function
    def load(self, codes: Any, scales: Any, zeros: Any, memory: Any, row: int, start: int) -> None:
        """Load this thread's share of a block.

        Args:
            codes: A fragment of `Packing.words` words.
            scales: A fragment of the scales' type, by (group, the thread's two columns).
            zeros: A fragment of bytes, likewise. Float codes leave it alone.
            memory: Rows of bytes.
            row: The row that holds the block.
            start: Where in that row it starts.
        """
        packing, thread = self.packing, cuda.threadIdx.x % WARPGROUP_SIZE
        vectors = codes.reshape(-1, 4)
        for vector in unrolled(len(vectors)):
            place = start + (vector * WARPGROUP_SIZE + thread) * 16
            self._load(vectors[vector], memory, (row, place))
        for group in unrolled(packing.groups):
            first = group * BLOCK_N + thread // 4 * 2
            place = start + packing.scales_offset + first * packing.scale.bytes
            self._load(scales[group], memory, (row, place))
            if self.packing.code.is_integer:
                self._load(zeros[group], memory, (row, start + packing.zeros_offset + first))

    @device_function
    def _load(self, fragment: Any, memory: Any, index: tuple[int, int]) -> None:
        if self.is_shared:
            arch.shared_load(fragment, memory, index)
        else:
            fragment.fill(0)  # A global load keeps the old value under a false guard.
            arch.global_load(fragment, memory, index)

    @device_function
    def unpack(
        self, a_frag: Any, factors: Any, codes: Any, scales: Any, zeros: Any, step: int
    ) -> None:
        """Make the four registers of weights for one step of 16 along K.

        A block's steps are taken in order. `factors` is a fragment of 2 x 2 words, in which the
        first step of a group leaves each column's offset and scale for the others.
        """
        group, within = divmod(step * STEP_K, self.packing.group)
        if within == 0:
            for column in unrolled(2):
                if self.packing.code.is_integer:
                    factors[column, 0] = self._offset(zeros[group, column])
                factors[column, 1] = self._scale(scales[group, column])
        for register in unrolled(4):
            word, field = divmod(4 * step + register, self.packing.fields)
            if self.packing.code.is_integer:
                pair = self._integers(codes[word], field, factors[register % 2, 0])
            else:
                pair = self._floats(codes[word], field)
            a_frag[register] = self._fma(pair, factors[register % 2, 1], _SIGNS)

    @device_function
    def _integers(self, word: int, field: int, offset: int) -> int:
        """Two codes, less their zero point."""
        lowest = word >> field * self.packing.code.bits
        if self._has_room:
            biased = arch.lop3(lowest, self._code_mask, self._magic, AND_OR)
        else:  # bf16 has 7 fraction bits. A code's eighth picks between -256 and -128.
            low = arch.lop3(lowest, 0x7F * _BOTH, self._magic, AND_OR)
            high = arch.lop3(lowest, 0x80 * _BOTH, self._minus_256, AND_XOR)
            biased = self._fma(low, self._one, high)  # code - 128
        return self._fma(biased, self._one, offset)

    @device_function
    def _offset(self, zero: int) -> int:
        """What `_integers` must add to both halves, for this zero point."""
        if self._has_room:
            return zero * _BOTH + (self._magic | _SIGNS)
        return self._twice(float32(128) - float32(zero))

    @device_function
    def _floats(self, word: int, field: int) -> int:
        """Two float codes, widened."""
        highest = uint32(word << 16 - (field + 1) * self.packing.code.bits)
        magnitudes = highest >> self._exponent_gap & self._magnitude_mask
        pair = arch.lop3(highest, _SIGNS, magnitudes, AND_OR)
        return pair if self._rebias == self._one else self._fma(pair, self._rebias, _SIGNS)

    @device_function
    def _scale(self, scale: Any) -> int:
        """A stored scale, times `_boost`, in both halves of a register."""
        if self.packing.scale is self.element and self._boost == 1:
            return scale * _BOTH
        if self.packing.scale is U8:  # An exponent of 0 means 2**-127, which is subnormal.
            return self._twice(arch.bits_to_f32(max(int32(scale) << 23, 1 << 22)))
        return self._twice(self._widen(scale) * float32(self._boost))

    @device_function
    def _twice(self, x: np.float32) -> int:
        values, pair = Fragment(2, F32), Fragment(2, self.element)
        values.fill(x)
        self._narrow.fragment(pair, values)
        return pair.view(np.uint32)[0]

    @cached_property
    def _boost(self) -> int:
        """In f16, 8-bit codes come out this many times too small, and the scale makes up for it.

        Their scales are so far below the weights that f16 would often hold them as subnormals.
        """
        return {U8: 2**6, E4M3: 2**8}.get(self.packing.code, 1) if self.element is F16 else 1

    @cached_property
    def _fma(self) -> Callable[[int, int, int], int]:
        return arch.fma_bf16x2 if self.element is BF16 else arch.fma_f16x2

    @cached_property
    def _widen(self) -> Converter:
        return Converter(self.packing.scale, F32)

    @cached_property
    def _narrow(self) -> Converter:
        return Converter(F32, self.element)

    def _pair(self, value: float) -> int:
        """The bits of a number, twice."""
        return int(self.element.numpy.type(value).view(np.uint16)) * _BOTH

    @cached_property
    def _one(self) -> int:
        return self._pair(1)

    @cached_property
    def _minus_256(self) -> int:
        return self._pair(-256)

    @cached_property
    def _magic(self) -> int:
        """The float whose last bit is worth one step of a code."""
        return self._pair(2 ** int(ml_dtypes.finfo(self.element.numpy).nmant) / self._boost)

    @cached_property
    def _has_room(self) -> bool:
        """Whether an integer code fits in the fraction of `_magic`."""
        return self.packing.code.bits <= int(ml_dtypes.finfo(self.element.numpy).nmant)

    @cached_property
    def _code_mask(self) -> int:
        return (2**self.packing.code.bits - 1) * _BOTH

    @cached_property
    def _exponent_gap(self) -> int:
        """How many more bits of exponent a weight has than a float code."""
        wide, narrow = (ml_dtypes.finfo(x.numpy) for x in (self.element, self.packing.code))
        return int(wide.nexp - narrow.nexp)

    @cached_property
    def _magnitude_mask(self) -> int:
        bits = self.packing.code.bits
        return (2 ** (bits - 1) - 1 << 16 - bits - self._exponent_gap) * _BOTH

    @cached_property
    def _rebias(self) -> int:
        """The power of two by which the two types' exponent biases differ."""
        wide, narrow = (ml_dtypes.finfo(x.numpy) for x in (self.element, self.packing.code))
        return self._pair(2.0 ** int(narrow.minexp - wide.minexp) / self._boost)
