"""Each array library's arrays go in, and come back out, on the host and on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_array_equal

import cutlass_edu as ce
from cutlass_edu.device import call
from cutlass_edu.runtime import Array


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def only_interface(array):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__, owner=array)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.fixture
def place(backend):
    """Where the tensors are that this backend uses in place."""
    return "cuda" if backend == "gpu" else "cpu"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack], ids=["tensor", "dlpack"])
def test_narrow_types_are_not_lost_in_exchange(torch, backend, place, name, wrap):
    x = torch.full((32, 32), 1.5, device=place).to(getattr(torch, name))
    d = ce.gemm(wrap(x), wrap(x.T), backend=backend)
    assert isinstance(d, Array if wrap is OnlyDLPack else torch.Tensor)
    d = torch.from_dlpack(d)
    assert (d.dtype, d.device, d.unique().tolist()) == (torch.bfloat16, x.device, [72])


def test_an_anonymous_type_is_refused():
    interface = {"version": 3, "shape": (4, 4), "typestr": "<V2", "data": (256, False)}
    x = SimpleNamespace(__cuda_array_interface__=interface)
    with pytest.raises(TypeError, match="a has the anonymous type '<V2'"):
        ce.gemm(x, x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_stay_where_they_are_on_either_backend(torch, backend, device, integers):
    a, b = (torch.tensor(integers(*shape), device=device) for shape in ((5, 8), (8, 3)))
    expected = (a.float() @ b.float()).cpu()
    d = ce.gemm(a, b, out_dtype=torch.float32, backend=backend)
    assert d.device == a.device and torch.equal(d.cpu(), expected)
    border = torch.full((5, 6), 7.0, device=device)
    ce.gemm(a, b, out=border[:, 1::2], alpha=torch.tensor(2), backend=backend)
    assert torch.equal(border[:, 1::2].cpu(), 2 * expected) and (border[:, ::2] == 7).all()


def test_a_repeated_call_is_not_looked_at_again_yet_sees_every_change(
    torch, backend, place, integers, monkeypatch
):
    fresh = iter(torch.tensor(integers(20, 16, 16), device=place)).__next__  # Equally aligned.

    def check(a, b, out, alpha=1):
        expected = alpha * a.double() @ b.double()
        assert torch.equal(ce.gemm(a, b, out=out, alpha=alpha, backend=backend).double(), expected)

    x = fresh()
    for _ in range(2):  # A process's very first tensor only makes its library known.
        check(x, fresh(), fresh())
    with monkeypatch.context() as patch:
        patch.delattr(call, "Call")
        check(fresh(), x, fresh())
        check(x, x, x)
    check(x.sign(), fresh(), fresh(), alpha=2)
    check(fresh().T, fresh(), fresh())
    check(torch.cat([fresh(), fresh()]).ravel()[1:257].view(16, 16), fresh(), fresh())


def test_a_tensor_that_needs_gradients_is_pointed_to_the_operators(torch):
    x = torch.nn.Parameter(torch.ones(8, 8, dtype=torch.float16))
    with torch.no_grad():
        assert ce.gemm(x, x, backend="sim")[0, 0] == 8
    with pytest.raises(ValueError, match=r"a requires gradients.*cutlass_edu\.torch"):
        ce.gemm(x, x, backend="sim")


def test_autograd_hears_of_a_write_to_out(torch):
    x, saved = torch.ones(8, 8, dtype=torch.float16), torch.ones(8, 8, dtype=torch.float16)
    for _ in range(2):
        loss = (torch.ones(1, requires_grad=True) * saved).sum()
        ce.gemm(x, x, out=saved, backend="sim")
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tensors_with_no_plain_memory_are_refused(torch):
    x = torch.ones(2, 2)
    for strange, message in (
        (x.to("meta"), "b is on meta"),
        (x.to_sparse(), "b must be a dense tensor"),
        ((x * 1j).conj().imag, "b is a lazily negated view"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ce.gemm(x, strange, backend="sim")


def test_the_simulators_device_arrays(integers):
    a = integers(8, 8)
    with ce.sim.enable():
        x = cuda.to_device(a)
        d = ce.gemm(x, x, backend="sim")
        ce.gemm(x, d, out=x, backend="sim")
    assert_array_equal([d.copy_to_host(), x.copy_to_host()], [a @ a, a @ a @ a])


def test_jax(jax, backend, integers):
    device = jax.devices("gpu" if backend == "gpu" else "cpu")[0]
    a, b = integers(5, 8), integers(8, 3)
    x, y = (jax.device_put(v.astype(jax.numpy.bfloat16), device) for v in (a, b))
    d = ce.gemm(x, y, backend=backend)
    assert isinstance(d, jax.Array) and (d.dtype, d.device) == (x.dtype, device)
    assert_array_equal(np.asarray(d, np.float32), a @ b)
    assert ce.gemm(x[:0], y, backend=backend).shape == (0, 3)
    assert ce.gemm(x, y, out_dtype=np.float64, backend=backend).dtype == np.float64
    with pytest.raises(ValueError, match="out is read-only"):
        ce.gemm(x, y, out=d, backend=backend)
    with pytest.raises(TypeError, match="a is being traced"):
        jax.jit(lambda x: ce.gemm(x, y, backend=backend))(x)


@pytest.mark.gpu
def test_cupy(cupy, integers):
    a, b = integers(5, 8), integers(8, 6)
    for _ in range(2):
        d = ce.gemm(cupy.asarray(a)[::-1], cupy.asarray(b)[:, ::-2], alpha=cupy.asarray(2.0))
        assert isinstance(d, cupy.ndarray)
        assert_array_equal(d.get(), 2 * a[::-1] @ b[:, ::-2])
    narrow = ce.gemm(cupy.asarray(a), cupy.asarray(b), out_dtype="e5m2")
    assert isinstance(narrow, Array)
    assert_array_equal(narrow.numpy(), (a @ b).astype(narrow.dtype))
    wide = ce.gemm(cupy.asarray(a), cupy.asarray(b), out_dtype="bf16")
    assert wide.dtype.name == "bfloat16"


@pytest.mark.gpu
def test_numba(integers):
    a, b, stream = integers(5, 8), integers(8, 3), cuda.stream()
    d = ce.gemm(cuda.to_device(a, stream), cuda.to_device(b))
    assert cuda.is_cuda_array(d) and int(d.stream.handle) == int(stream.handle)
    assert_array_equal(d.copy_to_host(), a @ b)
    assert ce.gemm(cuda.to_device(a[:0]), cuda.to_device(b)).shape == (0, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [OnlyDLPack, only_interface])
def test_other_producers_get_our_own_array(cupy, integers, wrap):
    a = integers(8, 8)
    d = ce.gemm(wrap(cupy.asarray(a)), wrap(cupy.asarray(a)))
    assert isinstance(d, Array)
    for copy in cupy.from_dlpack(d).get(), cupy.asarray(d).get(), np.asarray(d):
        assert_array_equal(copy, a @ a)
    assert_array_equal(ce.gemm(d, cupy.eye(8, dtype="e")).numpy(), a @ a)


@pytest.mark.gpu
def test_mixed_devices_are_refused_by_name(torch):
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(ValueError, match="a is on cuda:0 and bias on the host"):
        ce.gemm(x, x, bias=np.ones(2, np.float32))
