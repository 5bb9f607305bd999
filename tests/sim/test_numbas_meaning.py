"""Programs written for Numba mean on the simulator what they mean on a GPU."""

import enum
import math

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32
from numba.extending import overload, register_jitable

from cutlass_edu import sim


@pytest.fixture(autouse=True)
def either_way(backend):
    """The GPU runs these through Numba's own launcher, which holds each test to the truth."""
    if backend == "gpu":
        yield
    else:
        with sim.enable():
            yield


@pytest.fixture
def simulated(backend):
    if backend == "gpu":
        pytest.skip("is about the simulator alone")


pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")


def value_of(function, *arrays, dtype=np.float64):
    """What a device function gives for the first element of each array."""
    device, out = cuda.jit(device=True)(function), np.zeros(1, dtype)

    @cuda.jit
    def kernel(out, x, y):
        out[0] = device(x[0], y[0])

    kernel[1, 1](out, arrays[0], arrays[-1])
    return out[0]


KEY, FACTOR = 123456789012345, 0xD1342543DE82EF95
MIXED = KEY * FACTOR % 2**64 >> 40


@pytest.mark.parametrize(
    ("function", "x", "y", "expected"),
    [
        (lambda x, y: (x * y) >> numba.uint64(40), np.uint64(KEY), np.uint64(FACTOR), MIXED),
        (lambda x, y: (x - y) >> 60, np.uint32(1), np.uint32(2), 15),
        (lambda x, y: x * y, np.float16(40), np.int32(3000), 120_000),
        (lambda x, y: x * 3000, np.float16(40), np.int32(0), 120_000),
        (lambda x, y: x * y, np.float16(40), np.float16(3000), math.inf),
        (lambda x, y: x + y, np.float32(1), np.int32(2**24), 2**24 + 1),
        (lambda x, y: cuda.clz(x) - cuda.clz(y), np.int64(5), np.int32(5), 32),
        (lambda x, y: cuda.clz(cuda.threadIdx.x), np.int64(0), np.int32(0), 32),
        (lambda x, y: round(x, 4), np.float32(3e12), np.int32(0), np.float32(3e12)),
        (lambda x, y: len(range(math.ceil(x / y))), np.int64(20), np.int64(8), 3),
        (lambda x, y: max(x, y), np.float32(math.nan), np.float32(2), 2),
        (lambda x, y: (x > 0) + (x > y), np.float32(3), np.float32(1), 2),
        (lambda x, y: (x > y) - (x < y), np.float64(0), np.float64(1), -1),
        (lambda x, y: x // y + x / y, np.int32(1), np.int32(0), math.inf),
        (lambda x, y: x + 1 - y, np.float32(2**24), np.float32(2**24), 1),
        (lambda x, y: x**2 / y, np.float32(1e30), np.float32(1), math.inf),
        (lambda x, y: ~(cuda.grid(1) < cuda.blockDim.x), np.int32(0), np.int32(0), 0),
        (lambda x, y: divmod(x, y)[1], np.int32(7), np.int32(0), 0),
        (lambda x, y: numba.int32(x), np.float16(2.75), np.int32(0), 3),
        (lambda x, y: numba.uint8(x), np.float32(300), np.int32(0), 300),
        (lambda x, y: math.sqrt(x), np.int8(2), np.int32(0), math.sqrt(2)),
        (lambda x, y: cuda.float32x2(x, y).x, np.float64(0.1), np.float64(0), np.float32(0.1)),
    ],
)  # fmt: skip
def test_arithmetic(function, x, y, expected):
    assert value_of(function, np.array([x]), np.array([y])) == expected


def test_a_negative_float_is_stored_as_an_unsigned_zero():
    assert value_of(lambda x, y: x, np.float32([-3.5]), dtype=np.uint32) == 0


def test_one_signature_reads_integers_of_the_other_sign():
    x = np.uint32([2**32 - 2])
    cuda.jit("void(int32[:])")(lambda x: x.fill(x[0] // 2))[1, 1](x)
    assert x[0] == 2**32 - 1


class Refusal(Exception):
    pass


@pytest.mark.parametrize(("divisor", "error"), [(0.0, ZeroDivisionError), (-1.0, Refusal)])
def test_a_debug_kernel_raises_and_names_the_thread(divisor, error):
    @cuda.jit(debug=True, opt=False)
    def kernel(x):
        if x[0] < 0:
            raise Refusal("negative")
        x[0] = 1 / x[0]

    with pytest.raises(error, match=r"tid=\[0, 0, 0\] ctaid=\[0, 0, 0\]: "):
        kernel[1, 1](np.array([divisor]))


@cuda.jit
def reverse(x, waits):
    mine = x[cuda.grid(1)]
    if waits:
        cuda.cg.this_grid().sync()
    x[len(x) - 1 - cuda.grid(1)] = mine


def test_a_grid_barrier_orders_all_the_blocks():
    x = np.arange(12)
    reverse[3, 4](x, True)
    assert x.tolist() == list(range(11, -1, -1))


def test_a_grid_barrier_is_needed_and_needs_its_blocks_resident(simulated):
    with pytest.raises(sim.RaceError):
        reverse[3, 4](np.arange(12), False)
    most = next(iter(reverse.overloads.values())).max_cooperative_grid_blocks(1024)
    with pytest.raises(sim.DeadlockError, match=f"only {most} fit"):
        reverse[most + 1, 1024](np.arange(12), True)


def test_an_extension_prepares_each_argument():
    class Doubling:
        def prepare_args(self, ty, val, stream, retr):
            retr.append(lambda: finished.append(ty))
            return ty, 2 * val if isinstance(val, int) else val

    x, finished = np.zeros(1), []
    cuda.jit(extensions=[Doubling()])(lambda x, n: x.fill(n))[1, 1](x, 21)
    assert x[0] == 42 and len(finished) == 2


def test_a_tuple_prints_as_plain_numbers(simulated, capsys):
    cuda.jit(lambda pair: print(cuda.threadIdx, pair))[1, 1]((1, (2.5,)))
    assert capsys.readouterr().out == "(0, 0, 0) (1, (2.5,))\n"


@pytest.mark.slow
def test_a_kernels_signatures_and_ptx():
    kernel = cuda.jit(bump.py_func)
    kernel[1, 1](np.zeros(1, np.float64))
    ((signature, ptx),) = kernel.inspect_asm().items()
    assert kernel.signatures == [signature] == [(numba.float64[::1],)] and "add.f64" in ptx


def test_what_needs_a_driver_is_refused_by_name(simulated):
    assert cuda.cudadrv.devices.get_context().device.compute_capability == (9, 0)
    with pytest.raises(sim.UnsupportedError, match="a kernel's get_regs_per_thread"):
        bump.get_regs_per_thread()
    with pytest.raises(sim.UnsupportedError, match="a context's memalloc"):
        cuda.current_context().memalloc(8)


def test_rounding_a_huge_float_leaves_it(simulated):
    """An H100 gives 9.2e14, since Numba's code rounds by way of an int64."""
    assert value_of(lambda x, y: round(x, 4), np.float32([1e36])) == np.float32(1e36)


def test_a_device_functions_signature_casts():
    @cuda.jit("int64(int64, int64)", device=True)
    def area(w, h):
        return w * h

    assert value_of(lambda w, h: area(w, h), np.array([2.75]), np.array([3.5])) == 6


def test_the_nearest_signature_wins_and_its_numbers_wrap():
    @cuda.jit(["void(float64[:], float32)", "void(float64[:], float64)"])
    def fill(out, value):
        out[0] = value

    out = np.zeros(1)
    fill[1, 1](out, 0.1)
    assert out[0] == 0.1
    cuda.jit("void(float64[:], int32)")(fill.py_func)[1, 1](out, 0xF0000000)
    assert out[0] == -(2**28)


def test_captured_values_are_frozen_for_each_set_of_types():
    step = 1

    @cuda.jit
    def advance(x):
        x[0] += step

    x, y = np.zeros(1, np.int64), np.zeros(1, np.int32)
    advance[1, 1](x)
    step = 50
    advance[1, 1](x)
    advance[1, 1](y)
    assert (x[0], y[0]) == (2, 50)


def test_match_all_names_only_the_lanes_that_exist():
    @cuda.jit
    def kernel(out):
        out[cuda.laneid] = cuda.match_all_sync(-1, 9)[0]

    out = np.zeros(6, np.int32)
    kernel[1, 6](out)
    assert out.tolist() == [63] * 6


@pytest.mark.slow
def test_random_numbers_are_those_of_numbas_generator():
    @cuda.jit
    def draw(out, states):
        out[cuda.grid(1)] = xoroshiro128p_uniform_float32(states, cuda.grid(1))

    out, states = np.zeros(4, np.float32), create_xoroshiro128p_states(4, seed=3)
    on_host = states.copy_to_host()
    draw[1, 4](out, states)
    assert out.tolist() == [xoroshiro128p_uniform_float32(on_host, i) for i in range(4)]
    assert (states.copy_to_host() == on_host).all()


PARTICLE = np.dtype([("mass", "f4"), ("place", "f8", 2), ("hits", "i2")], align=True)


@cuda.jit
def collide(particles):
    mine = particles[cuda.blockIdx.x]
    mine.place[1] += mine["mass"]
    mine.hits = 3


def test_records():
    particles = np.ones(2, PARTICLE)
    collide[1, 1](particles)
    assert (particles["place"].tolist(), particles["hits"].tolist()) == ([[1, 2], [1, 1]], [3, 1])


def test_a_race_on_a_field_names_it(simulated):
    with pytest.raises(sim.RaceError, match=r"particles\[0\]"):
        collide[1, 2](np.ones(2, PARTICLE))


def test_an_overload_is_chosen_by_type():
    def describe(x):
        raise NotImplementedError

    @register_jitable
    def twice(x):
        return 2 * x

    @overload(describe)
    def _(x):
        return (lambda x: twice(x)) if isinstance(x, numba.types.Integer) else (lambda x: -x)

    assert value_of(lambda x, y: describe(x) + describe(y), np.array([4]), np.array([0.5])) == 7.5


class Side(enum.IntEnum):
    LEFT = 3


def test_enums_and_recursion():
    @cuda.jit("i8(i8)", device=True)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert value_of(lambda x, y: fibonacci(x + Side.LEFT), np.array([7])) == 55


def test_an_arrays_members_and_ufuncs():
    @cuda.jit
    def kernel(z, out):
        cuda.atomic.add(z.real, 0, 1.0)
        if cuda.threadIdx.x == 0:
            np.cos(0.0, out)

    z, out = np.array([2j]), np.zeros(2)
    kernel[1, 3](z, out)
    assert (z[0], out.tolist()) == (3 + 2j, [1, 1])


def test_a_member_that_is_not_modelled_is_refused_by_name(simulated):
    with pytest.raises(sim.UnsupportedError, match="an array's argsort"):
        cuda.jit(lambda x: x.argsort())[1, 1](np.zeros(2))


@cuda.jit
def bump(x):
    x[cuda.grid(1)] += 1


def test_as_cuda_array_shares_a_tensors_memory(backend):
    x = pytest.importorskip("torch").zeros(3, device="cuda" if backend == "gpu" else "cpu")
    bump[1, 3](cuda.as_cuda_array(x))
    cuda.synchronize()
    assert x.tolist() == [1, 1, 1]


def test_contexts_and_device_arrays():
    with cuda.gpus[0]:
        x = cuda.to_device(np.ones((2, 1, 3)))
        assert x.flags["C_CONTIGUOUS"] and x.squeeze().shape == (2, 3)
        assert cuda.device_array_like(cuda.device_array((4, 6), order="F")[::2]).strides == (8, 16)
        assert cuda.current_context().get_memory_info().total > 0


@pytest.mark.parametrize(("wrapper", "expected"), [("InOut", 7), ("In", 6)])
def test_argument_wrappers(wrapper, expected):
    x = np.array([6])
    bump[1, 1](getattr(cuda, wrapper)(x))
    assert x[0] == expected


def test_a_block_past_its_launch_bounds_is_refused(simulated):
    with pytest.raises(ValueError, match="launch_bounds allow 32"):
        cuda.jit(launch_bounds=32)(bump.py_func)[1, 64](np.zeros(64))
