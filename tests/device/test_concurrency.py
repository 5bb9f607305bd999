"""Calls among streams, threads and CUDA graphs, and what they do with memory."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.kernel import remembered as plans
from cutlass_edu.runtime.compiling import compiler

LONG = 2 * 10**8  # Clock cycles: far longer than the host takes to make a call.


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def ones(torch, *shape):
    return torch.ones(shape, dtype=torch.float16, device="cuda")


def test_threads_share_a_plan(backend, integers):
    pairs = [(integers(9, 15), integers(15, 8)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: ce.gemm(*pair, backend=backend), pairs))
    np.testing.assert_array_equal(results, [a @ b for a, b in pairs])


@pytest.mark.gpu
@pytest.mark.parametrize("split_k", [None, 4, "stream"])
def test_threads_on_their_own_streams(torch, split_k):
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = value * ones(torch, 300, 255), ones(torch, 255, 264)
            results = [ce.gemm(a, b, split_k=split_k) for _ in range(200)]
            return torch.stack(results).unique().tolist()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(work, range(6))) == [[255 * value] for value in range(6)]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [64, 65], ids=["in place", "repacked"])
@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_pytorchs_stream_is_used_without_waiting(torch, k, named):
    a, b, side = 0 * ones(torch, 64, k), ones(torch, k, 64), torch.cuda.Stream()
    for warm_up in True, False:
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(LONG)
            a.fill_(not warm_up)
            d = None if named else ce.gemm(a, b)
        d = ce.gemm(a, b, stream=side) if named else d
        assert warm_up or not side.query()
    with torch.cuda.stream(side):
        assert d.unique().tolist() == [k]


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True], ids=["current", "named"])
def test_cupys_stream_is_used_without_waiting(torch, cupy, named):
    a, b = cupy.zeros((64, 65), "e"), cupy.ones((65, 64), "e")
    side = cupy.cuda.Stream(non_blocking=True)
    for warm_up in True, False:
        torch.cuda.synchronize()
        with side, torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(LONG)
            a.fill(not warm_up)
            d = None if named else ce.gemm(a, b)
        d = ce.gemm(a, b, stream=side) if named else d
        assert warm_up or not side.done
    assert (d.get(side) == 65).all()


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [3, 300])
def test_queued_groups_each_keep_their_own_arguments(torch, groups):
    x = [value * ones(torch, 8, 8) for value in (1, 2)]
    ce.grouped_gemm([x[0]] * groups, [x[0]] * groups)
    torch.cuda._sleep(LONG)
    results = [ce.grouped_gemm([each] * groups, [x[0]] * groups) for each in x]
    assert not torch.cuda.current_stream().query()
    assert [torch.stack(each).unique().tolist() for each in results] == [[8], [16]]


@pytest.mark.gpu
def test_two_libraries_on_two_streams(torch, cupy):
    a, b, side = cupy.ones((64, 64), "e"), 0 * ones(torch, 64, 64), torch.cuda.Stream()
    ce.gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
        b.fill_(1)
        d = ce.gemm(a, b)
        b.fill_(2)
    assert (d.get() == 64).all()


@pytest.mark.gpu
def test_an_arrays_own_stream_is_waited_for_on_a_named_one(torch):
    a, own, named = 0 * ones(torch, 64, 64), torch.cuda.Stream(), torch.cuda.Stream()
    interface = a.__cuda_array_interface__ | {"version": 3, "stream": own.cuda_stream}
    x, out = SimpleNamespace(__cuda_array_interface__=interface), ce.gemm(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(own):
        torch.cuda._sleep(LONG)
        a.fill_(1)
    ce.gemm(x, x, out=out, stream=named)
    named.synchronize()
    assert out.unique().tolist() == [64]


@pytest.mark.gpu
def test_temporaries_outlive_their_kernel_on_a_named_stream(torch):
    a, b, side = ones(torch, 512, 513), ones(torch, 513, 512), torch.cuda.Stream()
    size, out = ce.plan(a, b).workspace_bytes, ce.gemm(a, b).zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG)
    ce.gemm(a, b, out=out, stream=side)
    neighbour = torch.zeros(size, dtype=torch.uint8, device="cuda")  # Would take the same memory.
    torch.cuda.synchronize()
    assert out.unique().tolist() == [513] and not neighbour.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: ce.gemm(a, b),
        lambda a, b: ce.gemm(a[:, 1:], b[1:], split_k=3) + a[0, 0],
        lambda a, b: ce.gemm(a, b, split_k="stream", activation=lambda x: x + 0),
        lambda a, b: ce.grouped_gemm([a[:7], a], [b, b])[1],
    ],
    ids=["plain", "repacked and split", "stream-K", "grouped"],
)
def test_a_graph_captures_even_a_first_call(torch, call):
    a, b, graph = ones(torch, 136, 520), ones(torch, 520, 72), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = call(a, b)
    for value in 2, 3:
        a.fill_(value)
        call(5 * a, b)  # The same plan, on other arrays.
        graph.replay()
        assert d.unique().tolist() == [520 * value]


@pytest.mark.gpu
def test_out_of_memory_is_an_ordinary_exception(torch):
    x, huge = ones(torch, 8, 8), ones(torch, 1, 1).expand(2**20, 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        ce.gemm(huge[:, :8], huge[:8])  # The result.
    with pytest.raises(torch.OutOfMemoryError):
        ce.gemm(huge[: 2**18], huge[:, :8])  # The workspace.
    tall = np.ones((2**20, 8), np.float16)
    with pytest.raises(MemoryError):
        ce.gemm(tall, tall.T)
    assert ce.gemm(x, x).unique().tolist() == [8]


def test_a_plan_keeps_no_array_alive(backend, integers):
    a = integers(8, 7)
    before = sys.getrefcount(a)
    ce.gemm(a, a.T, backend=backend)
    gc.collect()
    assert sys.getrefcount(a) == before


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_100000_calls_over_changing_shapes_leak_nothing(torch):
    x = ones(torch, 256, 256)

    def memory_after(calls):
        for i in calls:  # Ten calls of each of 10,000 shapes, so that old plans are dropped.
            lap, m = divmod(i // 10, 100)
            k = (m + 37 * lap) % 100  # Each lap has every M and K, so early ones meet every kernel.
            ce.gemm(x[: 1 + m, 1 : 2 + k], x[: 1 + k, :64])
        assert len(plans.BY_ARRAYS) == len(plans.BY_VIEWS) == 1024
        plans.forget_plans()  # Those are bounded, but differ in size from shape to shape.
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    blocks, *device = memory_after(range(30_000))
    kernels = len(compiler._COMPILED)
    later_blocks, *later_device = memory_after(range(30_000, 100_000))
    assert len(compiler._COMPILED) == kernels  # Compiling one keeps thousands of objects.
    assert later_device == device
    assert later_blocks - blocks < 7000  # Less than one object for each new shape.
