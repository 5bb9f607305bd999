"""`attention` against float64, element by element, and `gemm`'s rules for it."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import cutlass_edu as ce
from cutlass_edu import AttentionConfig
from cutlass_edu.models import dot_product_attention
from cutlass_edu.runtime import resolve_backend

F16, BF16 = np.float16, ml_dtypes.bfloat16
SMALL = AttentionConfig((64, 16))  # Many tiles for little work.


@pytest.fixture
def hopper(backend):
    """The backend, if it is Hopper. A simulated one is so small that blocks get several tiles."""
    found = resolve_backend(backend)
    if found.sm != 90:
        pytest.skip("needs Hopper")
    return replace(found, sm_count=2) if found.is_simulated else found


def operands(m, n, depth=64, heads=(1, 1), batch=1, dtype=F16, seed=0, spread=1):
    random = np.random.default_rng(seed)
    q = spread * random.normal(size=(batch, heads[0], m, depth))
    k, v = random.normal(size=(2, batch, heads[1], n, depth))
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def assert_right(o, q, k, v, causal=False, scale=None, exact_scores=False):
    """The error is within that of rounding the scores, the weights and the result, once each."""
    assert (o.shape, o.dtype) == (q.shape, q.dtype)
    kind, group = ml_dtypes.finfo(q.dtype), q.shape[1] // k.shape[1]
    o, q, k, v = (x.astype(float) for x in (o, q, k.repeat(group, 1), v.repeat(group, 1)))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    scores = scale * q @ k.swapaxes(2, 3)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    largest = (abs(scale * q) @ abs(k).swapaxes(2, 3)).max(3, keepdims=True)
    relative = float(kind.eps) + 2**-20 * (1 + (0 if exact_scores else largest))
    subnormal = float(kind.smallest_subnormal) * (1 + abs(v).sum(2, keepdims=True))
    np.testing.assert_array_less(abs(o - weights @ v), relative * (weights @ abs(v)) + subnormal)


def check_at_random(data, backend, longest):
    draw = data.draw
    lengths = st.one_of(st.integers(1, longest), st.sampled_from([1, 15, 16, 17, 63, 64, 65]))
    m, n, causal = (
        draw(lengths, label="m"),
        draw(lengths, label="n"),
        draw(st.booleans(), label="causal"),
    )
    arrays = operands(
        m, n,
        depth=draw(st.sampled_from([64, 128]), label="depth"),
        heads=draw(st.sampled_from([(1, 1), (2, 1), (2, 2)]), label="heads"),
        dtype=draw(st.sampled_from([F16, BF16]), label="type"),
        seed=draw(st.integers(0, 99), label="seed"),
        spread=draw(st.sampled_from([1, 8, 300]), label="spread"),
    )  # fmt: skip
    scale = draw(st.sampled_from([None, 0.3]), label="scale")
    config = draw(st.sampled_from([SMALL, AttentionConfig((128, 32)), None]), label="config")
    o = ce.attention(*arrays, causal, scale, config=config, backend=backend)
    assert_right(o, *arrays, causal, scale)


ONCE_EACH = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}


@pytest.mark.slow
@settings(max_examples=6, **ONCE_EACH)
@given(st.data())
def test_at_random(hopper, data):
    check_at_random(data, hopper, longest=70)


@pytest.mark.exhaustive
@settings(max_examples=60, **ONCE_EACH)
@given(st.data())
def test_at_random_and_longer(hopper, data):
    check_at_random(data, hopper, longest=280)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "n", "depth", "causal"),
    [
        (129, 180, 128, False),
        pytest.param(130, 140, 128, True, marks=pytest.mark.exhaustive),
        pytest.param(200, 260, 64, True, marks=pytest.mark.exhaustive),
        pytest.param(70, 260, 64, False, marks=pytest.mark.exhaustive),
        pytest.param(70, 360, 128, False, marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_that_are_chosen(hopper, m, n, depth, causal):
    arrays = operands(m, n, depth, dtype=BF16, spread=3)
    assert_right(ce.attention(*arrays, causal, backend=hopper), *arrays, causal)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        {"tile": (192, 16), "overlap": False},
        pytest.param({"tile": (192, 16), "stages": 1}, marks=pytest.mark.exhaustive),
        pytest.param({"tile": (128, 16), "pingpong": False}, marks=pytest.mark.exhaustive),
        pytest.param({"hold_queries": True}, marks=pytest.mark.exhaustive),
        pytest.param({"cluster": 2, "stages": 3}, marks=pytest.mark.exhaustive),
        pytest.param({"query_stages": 2, "l2_share": 0}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_only_the_keys_in_a_tile_change_the_bits(hopper, choices):
    arrays = operands(140, 40, heads=(1, 1), spread=4)
    o = ce.attention(*arrays, True, config=replace(SMALL, **choices), backend=hopper)
    assert_right(o, *arrays, True)
    np.testing.assert_array_equal(o, ce.attention(*arrays, True, config=SMALL, backend=hopper))


@pytest.mark.slow
def test_each_head_of_each_sequence_gets_its_own_keys(hopper):
    arrays = operands(2, 3, heads=(4, 2), batch=2)
    assert_right(ce.attention(*arrays, True, config=SMALL, backend=hopper), *arrays, True)


@pytest.mark.parametrize("size", [30, 60_000])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores_choose_among_the_keys(hopper, size, sign):
    """Keys 3 and 17 tie, in different tiles, far above the rest: at up to 2e11, or below -1e11."""
    q, k, v = operands(2, 20)
    q[:], k[:] = sign * size, size * 3 // 4
    k[:, :, [3, 17]] = size if sign > 0 else size // 2
    o = ce.attention(q, k, v, scale=1, config=SMALL, backend=hopper)
    assert_right(o, q, k, v, scale=1, exact_scores=True)


@pytest.mark.slow
@pytest.mark.parametrize("step", [7.9, 8.1, 20])
def test_climbing_scores(hopper, step):
    """Row 0's scores rise by `step` powers of 2 a tile, row 1's by half that, and row 2's fall."""
    q, k, v = operands(3, 64)
    q[:], k[..., 0] = 0, np.arange(64) // 16
    q[..., 0], scale = [1, 0.5, -1], step * math.log(2)
    o = ce.attention(q, k, v, scale=scale, config=SMALL, backend=hopper)
    assert_right(o, q, k, v, scale=scale)
    alone = ce.attention(q[:, :, 1:], k, v, scale=scale, config=SMALL, backend=hopper)
    np.testing.assert_array_equal(alone, o[:, :, 1:])  # Row 0's moves change no bit of theirs.


@pytest.mark.parametrize("scale", [0, -0.5, np.float32(2)])
def test_any_scale(hopper, scale):
    arrays = operands(20, 19)
    o = ce.attention(*arrays, True, scale, config=SMALL, backend=hopper)
    assert_right(o, *arrays, True, float(scale))


def test_scores_of_minus_infinity_have_no_weight(hopper):
    q, k, v = operands(2, 20)
    q[..., 0], k[:, :, :16, 0] = 1, -np.inf
    o = ce.attention(q, k, v, config=SMALL, backend=hopper)
    assert_right(o, q, k[:, :, 16:], v[:, :, 16:])
    assert not ce.attention(q, k[:, :, :16], v[:, :, :16], config=SMALL, backend=hopper).any()


def test_nan_stays_in_its_row_and_unseen_keys_are_not_read(hopper):
    q, k, v = operands(3, 9)
    q[0, 0, 1, 5] = k[:, :, 3:] = v[:, :, 3:] = np.nan
    o = ce.attention(q, k, v, True, config=SMALL, backend=hopper)
    assert np.isnan(o[0, 0]).sum(1).tolist() == [0, 64, 0]


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x[:, :, ::-1].copy()[:, :, ::-1],
        lambda x: x.swapaxes(2, 3).copy().swapaxes(2, 3),
        lambda x: x.astype(">f2"),
    ],
    ids=["backwards", "depth first", "big-endian"],
)
def test_arrays_that_tma_cannot_read(hopper, lay_out):
    arrays = operands(3, 5)
    assert_right(ce.attention(*map(lay_out, arrays), config=SMALL, backend=hopper), *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["apart", "with gaps", "big-endian", "over v"])
def test_out(hopper, place):
    q, k, v = operands(2, 3, heads=(3, 1))  # On two blocks, so head 2 starts after head 0 ends.
    memory = np.full((1, 3, 2, 128), 9, ">f2" if place == "big-endian" else F16)
    out = memory[..., ::2] if place == "with gaps" else memory.reshape(2, 1, 3, 2, 64)[0]
    values = v
    if place == "over v":
        values = memory.reshape(-1, 1, 3, 64)[:1]
        values[...] = v
    assert ce.attention(q, k, values, out=out, config=SMALL, backend=hopper) is out
    assert_right(out.astype(F16), q, k, v)
    assert (memory == 9).sum() == out.size


@pytest.mark.parametrize(("batch", "m", "n"), [(0, 2, 2), (1, 0, 2), (1, 0, 0), (2, 3, 0)])
def test_empty_shapes(hopper, batch, m, n):
    q, k, v = operands(m, n, batch=batch, dtype=BF16)
    o = ce.attention(q, k, v, backend=hopper)
    assert (o.shape, o.dtype) == (q.shape, q.dtype) and not o.astype(float).any()


@pytest.mark.slow
def test_tensors_follow_pytorch_and_are_planned_once(hopper, monkeypatch):
    torch = pytest.importorskip("torch")
    plans, real = [], dot_product_attention.attention_launch
    monkeypatch.setattr(
        dot_product_attention,
        "attention_launch",
        lambda *args, **keywords: plans.append(args[1]) or real(*args, **keywords),
    )
    torch.manual_seed(0)
    memory = torch.empty(2, 1, 7, 4, 64, dtype=torch.bfloat16)  # The halves are aligned alike.
    memory = memory.normal_().to("cpu" if hopper.is_simulated else "cuda")
    for scale, qkv in zip((0.1, 0.4), memory, strict=True):
        # As one projection leaves them: (batch, length, heads of q, k and v, depth).
        q, k, v = qkv.transpose(1, 2).split([2, 1, 1], dim=1)
        q = q[:, :, :5]
        o = ce.attention(q, k, v, True, scale, config=SMALL, backend=hopper)
        expected = torch.nn.functional.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), is_causal=True, scale=scale, enable_gqa=True
        )
        assert (o.dtype, o.device) == (q.dtype, q.device)
        torch.testing.assert_close(o.double(), expected, rtol=0, atol=2**-7 * v.abs().max().item())
    (arrays,) = plans
    assert arrays[0].strides[1:] == (128, 512, 2), "q was copied"
    out = torch.empty_like(o)
    for _ in range(2):  # The second call takes the short path.
        out.zero_()
        assert ce.attention(q, k, v, True, scale, out=out, config=SMALL, backend=hopper) is out
        assert torch.equal(out, o)
    with pytest.raises(ValueError, match="q requires gradients"):
        ce.attention(q.requires_grad_(), k, v, True, 0.1, config=SMALL, backend=hopper)


def test_a_tensor_with_no_memory_is_refused_after_an_aligned_one():
    torch = pytest.importorskip("torch")
    memory = torch.zeros(512, dtype=torch.float16)
    q = memory[-memory.data_ptr() % 256 // 2 :][:256].view(1, 1, 4, 64)
    freed = torch.zeros_like(q)
    freed.untyped_storage().resize_(0)
    for _ in range(2):  # Only once a tensor's type is known is a call remembered.
        ce.attention(q, q, q, config=SMALL, backend="sim")
    with pytest.raises(TypeError, match="q is a Tensor with no memory"):
        ce.attention(freed, q, q, config=SMALL, backend="sim")


def zeros(*shape, dtype=F16):
    return np.zeros(shape, dtype)


X = zeros(1, 2, 4, 64)


@pytest.mark.parametrize(
    ("changes", "error", "says"),
    [
        ({"q": X.astype("f4")}, TypeError, "not float32, float16 and float16"),
        ({"v": X.astype(BF16)}, TypeError, "float16 and bfloat16"),
        ({"k": [[1]]}, TypeError, "k must be a NumPy"),
        ({"q": X[0]}, ValueError, r"q must be \(batch.*\(2, 4, 64\)"),
        (dict.fromkeys("qkv", zeros(1, 1, 4, 96)), ValueError, r"64 or 128.*96\)"),
        (dict.fromkeys("kv", zeros(2, 2, 4, 64)), ValueError, "q's batch and depth"),
        (dict.fromkeys("kv", zeros(1, 3, 4, 64)), ValueError, "2 heads .* k's 3"),
        (dict.fromkeys("kv", zeros(1, 0, 4, 64)), ValueError, "2 heads .* k's 0"),
        ({"v": X[:, :, :3]}, ValueError, r"one shape.*\(1, 2, 3, 64\)"),
        ({"out": zeros(1, 2, 5, 64)}, ValueError, r"out has shape \(1, 2, 5, 64\)"),
        ({"out": X.astype("f4")}, TypeError, "out has type float32"),
        ({"out": np.broadcast_to(X, X.shape)}, ValueError, "out is read-only"),
        ({"causal": X}, TypeError, "causal must be True or False"),
        ({"scale": "1"}, TypeError, "scale must be a real number"),
        ({"scale": math.nan}, ValueError, "finite.*nan"),
        ({"stream": "mine"}, TypeError, "stream must be"),
        ({"backend": "sim:sm_80"}, ValueError, "needs Hopper.*sm_80"),
        ({"config": (128, 128)}, TypeError, "must be an AttentionConfig"),
        ({"config": AttentionConfig((192, 256))}, ValueError, "248 registers"),
        ({"config": AttentionConfig((64, 256), stages=4)}, ValueError, "bytes of shared memory"),
    ],
)
def test_errors_name_the_fault(changes, error, says):
    with pytest.raises(error, match=says):
        ce.attention(**{"q": X, "k": X, "v": X, "backend": "sim"} | changes)


@pytest.mark.parametrize(
    "choices", [{"tile": (96, 64)}, {"tile": (64, 24)}, {"stages": 0}, {"cluster": 4}]
)
def test_a_config_is_checked(choices):
    ((name, value),) = choices.items()
    with pytest.raises(ValueError, match=name) as caught:
        replace(SMALL, **choices)
    assert str(value) in str(caught.value)


def test_the_simulator_refuses_a_full_size():
    q = np.broadcast_to(F16(0), (1, 32, 8192, 128))
    with pytest.raises(ce.sim.TooLargeError):
        ce.attention(q, q, q, backend="sim")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize(("m", "n"), [(1, 3001), (1100, 777), (2048, 2048)])
def test_full_sizes(m, n, depth, causal, dtype):
    if resolve_backend("gpu").sm != 90:
        pytest.skip("needs Hopper")
    q, k, v = operands(m, n, depth, heads=(12, 4), batch=3, dtype=dtype, spread=2)
    o, again = (ce.attention(q, k, v, causal, backend="gpu") for _ in range(2))
    assert o.tobytes() == again.tobytes()
    for batch in (slice(i, i + 1) for i in range(3)):
        assert_right(o[batch], q[batch], k[batch], v[batch], causal)


@pytest.mark.gpu
def test_streams_and_graphs():
    torch = pytest.importorskip("torch")
    if resolve_backend("gpu").sm != 90:
        pytest.skip("needs Hopper")
    q, k, v = torch.randn(3, 2, 8, 1000, 128, device="cuda").bfloat16()
    expected, side = ce.attention(q, k, v, True, backend="gpu"), torch.cuda.Stream()
    torch.cuda.synchronize()
    o = ce.attention(q, k, v, True, stream=side, backend="gpu")
    side.synchronize()
    assert torch.equal(o, expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o = ce.attention(q, k, v, True, backend="gpu")
    v.neg_()
    graph.replay()
    assert torch.equal(o, ce.attention(q, k, v, True, backend="gpu"))
    assert not torch.equal(o, expected)
