"""A repeated call takes a shortcut, which must put each tensor and each allocation in its slot."""

import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from cutlass_edu import sim  # noqa: E402
from cutlass_edu.device.prepared import PreparedCall  # noqa: E402
from cutlass_edu.kernel.remembered import forget_plans  # noqa: E402
from cutlass_edu.torch import kernels  # noqa: E402

# Ours and its definition, each of three matrices; and the distance between their columns.
CALLS = {
    "a product": (lambda a, b, c: [kernels.matmul(a, b)], lambda a, b, c: [a @ b], 1),
    "a bias": (
        lambda a, b, c: [kernels.linear(a, b, c[0])],
        lambda a, b, c: [a @ b.T + c[0]],
        1,
    ),
    "two results": (
        lambda a, b, c: kernels.fused_product(a, [b], [c[0]], "add_activate_and_save", "relu"),
        lambda a, b, c: [(a @ b.T + c[0]).relu(), a @ b.T + c[0]],
        1,
    ),
    "a workspace for repacking": (
        lambda a, b, c: [kernels.matmul(a, b)],
        lambda a, b, c: [a @ b],
        2,
    ),
}


@pytest.fixture
def draw(backend, monkeypatch):
    """Three matrices of small whole numbers. Each starts on a multiple of 256 bytes."""
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", backend)
    forget_plans()
    torch.manual_seed(0)

    def draw(step=1):
        size, device = 3 * 16 * 16 * step, "cuda" if backend == "gpu" else "cpu"
        memory = torch.randint(-4, 5, (size + 128,), device=device).half()
        start = -memory.data_ptr() % 256 // 2
        return memory[start : start + size].view(3, 16, 16 * step)[..., ::step]

    return draw


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_the_shortcut_reads_its_own_tensors(name, draw, monkeypatch):
    ours, defined, step = CALLS[name]
    inputs = [draw(step) for _ in range(5)]
    results = [ours(*matrices) for matrices in inputs[:3]]
    monkeypatch.delattr(PreparedCall, "__call__")
    results += [ours(*matrices) for matrices in inputs[3:]]
    for matrices, found in zip(inputs, results, strict=True):
        assert_close(found, defined(*matrices), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_shortcut_follows_the_current_stream():
    a, b = torch.randint(-4, 5, (2, 64, 64), device="cuda").half()
    for _ in range(3):
        kernels.matmul(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # It captures a stream of its own.
        d = kernels.matmul(a, b)
    a.neg_()
    graph.replay()
    assert_close(d, a @ b, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["sim"])
def test_the_shortcut_keeps_to_the_simulators_limit(draw, monkeypatch):
    a, b, _ = draw()
    for _ in range(3):
        kernels.matmul(a, b)
    monkeypatch.setattr(sim.limits, "multiply_adds", 1)
    with pytest.raises(sim.TooLargeError):
        kernels.matmul(a, b)
