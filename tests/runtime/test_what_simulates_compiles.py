"""What a kernel author writes as Python compiles, or is refused in a sentence."""

import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda, float32, int32

import cutlass_edu as ce
from cutlass_edu.runtime import compile_kernel
from cutlass_edu.thread import Fragment, Part, device_function, unrolled

X = np.float32([3, -1, 4, 1, -5, 9, 2, 6])


class Work(NamedTuple):
    row: int
    scale: float


@cuda.jit
def whole_fragments(out, x):
    values, counts = Fragment(8, float32), Fragment((2, 2), int32)
    for i in unrolled(8):
        values[i] = x[i]
    counts.fill(-2)
    counts[1][0] = 7
    low, high = values[:4], values[4:8]
    low *= x[0]
    high -= low
    high /= 2
    counts += 1
    out[0], out[1], out[2] = values.max(), high.min(), values[-1]
    out[3], out[4] = counts[1:].max(), counts.min()
    work = Work(1, x[0])._replace(scale=x[2])
    out[5], out[6] = work.row, work.scale


def test_whole_fragments_and_replace(backend):
    out = np.zeros(7, np.float32)
    ce.launch(whole_fragments, 1, 1, out, X, backend=backend)
    assert out.tolist() == [12, -7, 1.5, 8, -1, 1, 4]


def test_they_stay_in_registers_and_in_float32():
    compiled = compile_kernel(whole_fragments, (X, X))
    assert compiled.stack_bytes == 0 and ".f64" not in compiled.ptx


@dataclass(frozen=True)
class Cut(Part):
    at: int


@cuda.jit
def sliced_by_a_part(cut, out, x):
    values = Fragment(8, float32)
    for i in unrolled(8):
        values[i] = x[i]
    out[0], out[1] = values[: cut.at].max(), values[cut.at + 1 :].min()
    out[2] = x[cut.at :][0]


def test_a_slice_whose_bounds_come_from_a_part(backend):
    out = np.zeros(3, np.float32)
    ce.launch(sliced_by_a_part, 1, 1, Cut(4), out, X, backend=backend)
    assert out.tolist() == [4, 2, -5]


def test_such_a_slice_stays_in_registers():
    assert compile_kernel(sliced_by_a_part, (Cut(4), X, X)).stack_bytes == 0


class Range(NamedTuple):
    first: int
    step: int = 2
    scale: object = None


@cuda.jit
def with_defaults(out, x):
    plain, named = Range(x[0]), Range(scale=x[1], first=5)
    out[0], out[1], out[2] = plain.step, plain.scale is None, named.first + named.step
    out[3] = named.scale


def test_a_named_tuples_defaults(backend):
    out = np.zeros(4, np.float32)
    ce.launch(with_defaults, 1, 1, out, X, backend=backend)
    assert out.tolist() == [2, 1, 7, -1]
    assert compile_kernel(with_defaults, (out, X)).ptx.count("st.global") == 4


@dataclass(frozen=True)
class Times(Part):
    factor: int

    @device_function
    def __call__(self, x):
        return x * self.factor


@dataclass(frozen=True)
class Plus(Part):
    factor: float

    def __call__(self, x, times=1):  # With no decorator.
        return x + float32(self.factor) * float32(times)


STEPS = Times(2), Plus(0.5), Times(3)


def successor(x):
    return x + 1


def second_successor(x):
    return successor(successor(x))


@cuda.jit(device=True)
def third_successor(x):
    return second_successor(x) + 1


@cuda.jit
def undecorated_calls(out, x):
    out[0], out[1], out[2] = second_successor(x[0]), third_successor(x[0]), STEPS[1](x[0], 4)


@cuda.jit
def loops_over_parts(out, x, steps):
    value = x[0]
    for step in STEPS:
        value = float32(step(value))
    out[0] = value
    for i in unrolled(3):
        out[1 + i] = STEPS[i](x[i])
    for i, step in enumerate(steps):
        out[4 + i] = step.factor


def test_functions_need_no_decorator(backend):
    out = np.zeros(3, np.float32)
    ce.launch(undecorated_calls, 1, 1, out, X, backend=backend)
    assert out.tolist() == [5, 6, 5]


def test_a_loop_goes_over_unlike_parts(backend):
    out = np.zeros(6, np.float32)
    ce.launch(loops_over_parts, 1, 1, out, X, (Plus(0.25), Times(7)), backend=backend)
    assert out.tolist() == [19.5, 6, -0.5, 12, 0.25, 7]


@pytest.mark.slow
def test_both_compile():
    assert not re.search(r"\bcall\b", compile_kernel(undecorated_calls, (X, X)).ptx)
    compiled = compile_kernel(loops_over_parts, (X, X, (Plus(0.25), Times(7))))
    assert compiled.stack_bytes == 0
    two, half, three, seven = (f"0f{x:08X}" for x in np.float32([2, 0.5, 3, 7]).view(np.uint32))
    assert re.search(rf"fma.*{two}, {half};\s+mul.*{three};", compiled.ptx), "the steps, in order"
    assert seven in compiled.ptx


def test_brackets_warn_of_a_function_that_numba_alone_would_not_compile():
    @cuda.jit
    def kernel(x):
        x[0] = successor(x[0])

    x = X.copy()
    with ce.sim.enable(), pytest.warns(ce.sim.KernelWarning, match="successor is a plain Python"):
        kernel[1, 1](x)
    assert x[0] == 4


WEIGHTS, MIXED = [1, 2], (1, Times(2))


def reads_a_list(x):
    x[0] = WEIGHTS[0]


def calls_the_standard_library(x):
    x[0] = fmean((x[0], x[1]))


def loops_over_a_mixture(x):
    for member in MIXED:
        x[0] = member


def gives_a_variable_two_types(x):
    either = x if x[0] > 0 else x[1]
    x[0] = either


def calls_what_is_not_there(x):
    x[0] = math.factorial(3)


def sizes_an_array_at_run_time(x):
    x[0] = cuda.shared.array(len(x), float32)[0]


def indexes_with_a_float(x):
    x[0] = x[len(x) / 2]


def allocates(x):
    x[0] = (x + x)[0]


def returns(x):
    return x[0]


def takes_a_mean(x):
    x[0] = Fragment(2, float32).mean()


def makes_a_new_fragment(x):
    x[0] = (2 * Fragment(2, float32))[0]


@pytest.mark.parametrize(
    ("kernel", "sentence"),
    [
        (reads_a_list, "WEIGHTS is a list"),
        (calls_the_standard_library, "A kernel cannot use fmean"),
        (loops_over_a_mixture, "A loop needs one type"),
        (gives_a_variable_two_types, ".* a variable has one type"),
        (calls_what_is_not_there, "A kernel has no math.factorial"),
        (sizes_an_array_at_run_time, "The shape of a shared or local array must be a constant"),
        (indexes_with_a_float, "An index must be an integer"),
        (allocates, "A kernel cannot make a new array"),
        (returns, "A kernel cannot return a value"),
        (takes_a_mean, "There is no mean. A Fragment has"),
        (makes_a_new_fragment, "A Fragment has"),
    ],
)
def test_the_error_opens_with_what_to_write(kernel, sentence):
    with pytest.raises(Exception, match=f"^{sentence}"):
        compile_kernel(cuda.jit(kernel), (X,))
