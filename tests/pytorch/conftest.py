"""PyTorch in the place of the simulator, for tests that make hundreds of calls."""

import numpy as np
import pytest

import cutlass_edu as ce
from cutlass_edu.epilogue import Acc, Input
from cutlass_edu.kernel.remembered import forget_plans


@np.errstate(over="ignore")  # Outside a kernel, NumPy warns of an overflow that is harmless.
def evaluate(node, accumulators, inputs):
    """A tree's values, by its own functions on one float64 at a time."""
    if isinstance(node, Acc):
        return accumulators[node.index]
    if isinstance(node, Input):
        return inputs[node.name].double().numpy()
    function = np.vectorize(lambda *x: node.function(*x), "d" * (node.results or 1))
    return function(*(evaluate(child, accumulators, inputs) for child in node.children))


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def products(request, monkeypatch):
    """The calls of `gemm`: each one's activation, or the names of its tree's results."""
    torch = pytest.importorskip("torch")
    from cutlass_edu.torch import repeating
    from cutlass_edu.torch.activations import activation_named

    def gemm(a, b, epilogue=None, inputs=None, **keywords):
        activation, bias, aux = map(keywords.get, ("activation", "bias", "aux"))
        gemm.calls.append(" ".join(x.name for x in epilogue.results) if epilogue else activation)
        if request.param == "gpu":
            return ce.gemm(a, b, epilogue=epilogue, inputs=inputs, **keywords)
        if epilogue is not None:
            bs = b if isinstance(b, tuple) else (b,)
            for each in bs:
                ce.plan(a, each, backend="sim")  # It refuses what gemm would.
            values = evaluate(epilogue.root, [(a @ each).double().numpy() for each in bs], inputs)
            values = values if isinstance(values, tuple) else (values,)
            sums = torch.promote_types(a.dtype, torch.float32)
            return tuple(
                x.to(a.dtype).contiguous() if result.axes == "mn" else x.sum(0).to(sums)
                for result, x in zip(epilogue.results, map(torch.from_numpy, values), strict=True)
            )
        ce.plan(a, b, aux, bias=bias, backend="sim")
        d = a @ b if bias is None else a @ b + bias
        if isinstance(activation, str):
            return activation_named(activation).on_tensors(d)
        if aux is not None:
            return d.map_(aux.detach(), activation)
        return d if activation is None else d.apply_(activation)

    monkeypatch.setattr(repeating, "gemm", gemm)
    monkeypatch.setattr(repeating, "recall", lambda **arguments: None)  # So each call is seen.
    forget_plans()
    torch.manual_seed(0)
    gemm.calls, gemm.device = [], "cuda" if request.param == "gpu" else "cpu"
    return gemm


@pytest.fixture
def draw(products):
    import torch

    return lambda *shapes: [torch.randn(s, dtype=torch.float64).to(products.device) for s in shapes]
