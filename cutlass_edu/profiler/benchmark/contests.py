"""The kernels of models, each beside its peer and its answer. Ours is the default public call."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_edu as ce
from cutlass_edu.ladder import model_reductions
from cutlass_edu.profiler.benchmark import models
from cutlass_edu.threadblock.operands import SCALE_BLOCK
from cutlass_edu.torch import gated_linear, mlp, swap_linear_layers

ROUTINGS = 8
_GROUP = 128
_EPSILON = 1e-6


class Contest(NamedTuple):
    """Functions of the same operands, each of which gives a tensor or several.

    Attributes:
        ours: What is measured.
        peer: What it is measured against.
        answer: The same in float32, by plain PyTorch.
        draw: Makes a set of operands. Enough sets are drawn to fill the L2 cache twice.
        nbytes: How much of a set a call must read or write, which says how many sets that takes.
        fewest_sets: How many to draw regardless.
        peer_answer: What the peer should give, if that is something else.
        tolerance: How far an element may be from its answer, beyond its own rounding, as a share
            of its row's root mean square. A chain of kernels rounds what passes between them.
    """

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    answer: Callable[..., Any]
    draw: Callable[[], Sequence[Any]]
    nbytes: float = math.inf
    fewest_sets: int = 1
    peer_answer: Callable[..., Any] | None = None
    tolerance: float = 2**-5


def _normal(device: str, *shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=deviation)


def _weight(device: str, *shape: int) -> Tensor:
    """(..., N, K), such that a layer's results are as large as its inputs."""
    return _normal(device, *shape, deviation=shape[-1] ** -0.5)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(x.float() for x in operands))


def _compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """For one shape, which is `torch.compile`'s best. One kernel needs no pool of compilers."""
    if device == "cpu":
        return function
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})


def _gate(products: Tensor) -> Tensor:
    gate, up = products.chunk(2, dim=1)
    return functional.silu(gate) * up


def swiglu(device: str, m: int, n: int, k: int) -> Contest:
    """The peer multiplies by both weights in one call."""
    gate = _compiled(_gate, device)
    return Contest(
        ours=lambda x, weights: gated_linear(x, weights[:n], weights[n:]),
        peer=lambda x, weights: gate(x @ weights.T),
        answer=_in_float32(lambda x, weights: _gate(x @ weights.T)),
        draw=lambda: (_normal(device, m, k), _weight(device, 2 * n, k)),
        nbytes=2 * (m * k + 2 * n * k + m * n),
    )


def gelu_mlp(device: str, m: int, n: int, k: int) -> Contest:
    """The result, and the gradients of the input, both weights and both biases."""

    def fused(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        return mlp(x, up, down, "gelu", up_bias=up_bias, down_bias=down_bias)

    def stock(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        hidden = functional.gelu(functional.linear(x, up, up_bias))
        return functional.linear(hidden, down, down_bias)

    def both_passes(forward: Callable[..., Tensor], gradient: Tensor, *given: Tensor) -> Any:
        leaves = [each.detach().requires_grad_() for each in given]
        y = forward(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, gradient)

    def draw() -> list[Tensor]:
        up = _weight(device, n, k), _normal(device, n)
        down = _weight(device, k, n), _normal(device, k)
        return [_normal(device, m, k), _normal(device, m, k), *up, *down]

    peer = partial(both_passes, stock)
    return Contest(partial(both_passes, fused), peer, _in_float32(peer), draw)


@ce.epilogue.custom(outputs=["d", "before"], reductions={"squares": ("row", "sum")})
def _residual(acc: float, bias: float, skip: float) -> tuple[float, ...]:
    x = acc + bias + skip
    return max(x, 0), x, x * x


def _residual_after(product: Tensor, bias: Tensor, skip: Tensor) -> tuple[Tensor, ...]:
    x = product.float() + bias.float() + skip.float()
    return x.relu().to(product.dtype), x.to(product.dtype), (x * x).sum(1)


def custom_epilogue(device: str, m: int, n: int, k: int) -> Contest:
    """Add a bias and a residual, keep what ReLU is given, and sum each row's squares."""
    after = _compiled(_residual_after, device)
    return Contest(
        ours=lambda x, w, bias, skip: ce.gemm(
            x, w.T, epilogue=_residual, inputs={"bias": bias, "skip": skip}
        ),
        peer=lambda x, w, bias, skip: after(x @ w.T, bias, skip),
        answer=_in_float32(lambda x, w, bias, skip: _residual_after(x @ w.T, bias, skip)),
        draw=lambda: (
            _normal(device, m, k), _weight(device, n, k), _normal(device, n), _normal(device, m, n)
        ),
        nbytes=2 * (m * k + n * k + 3 * m * n),
    )  # fmt: skip


def block_scaled(device: str, m: int, n: int, k: int, order: str) -> Contest:
    """`order` is that of our A's scales. cuBLASLt takes only "column", and is given those."""

    def draw() -> list[Tensor]:
        a, b = (_normal(device, rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        by_row, scale_b = (
            0.5 + torch.rand(rows, k // SCALE_BLOCK, device=device)
            for rows in (m, math.ceil(n / SCALE_BLOCK))
        )
        by_column = by_row.T.contiguous().T
        return [a, b.T, by_row if order == "row" else by_column, by_column, scale_b.T]

    def answer(a: Tensor, b: Tensor, scale_a: Tensor, _: Tensor, scale_b: Tensor) -> Tensor:
        of_b = scale_b.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)[:, :n]
        return (a * scale_a.repeat_interleave(SCALE_BLOCK, 1)) @ (b * of_b)

    return Contest(
        ours=lambda a, b, scale_a, _, scale_b: ce.gemm(a, b, scale_a=scale_a, scale_b=scale_b),
        peer=lambda a, b, _, *scales: torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16),
        answer=_in_float32(answer),
        draw=draw,
        nbytes=m * k + n * k + 2 * m * n,
    )


def experts(device: str, count: int, m: int, n: int, k: int) -> Contest:
    """Sets differ only in their routing, since the experts' weights alone outgrow the L2 cache."""
    a, b = _normal(device, m, k), _weight(device, count, n, k).mT

    def draw() -> list[Tensor]:
        shares = torch.distributions.Dirichlet(torch.full([count], 2.0)).sample()
        sizes = torch.multinomial(shares, m, replacement=True).bincount(minlength=count)
        return [sizes.cumsum(0).to(device, torch.int32)]

    def answer(ends: Tensor) -> Tensor:
        groups = enumerate(itertools.pairwise([0, *ends.tolist()]))
        return torch.cat([a[start:end].float() @ b[g].float() for g, (start, end) in groups])

    return Contest(
        ours=lambda ends: ce.grouped_gemm(a, b, offsets=ends),
        peer=lambda ends: torch._grouped_mm(a, b, ends),
        answer=answer,
        draw=draw,
        fewest_sets=ROUTINGS,
    )


@cache  # Packing is done on the host, and takes a second or two.
def _int4_layer(device: str, n: int, k: int) -> tuple[ce.QuantizedMatrix, Tensor]:
    """Random codes, zero points and scales; and the (N, K) weight that they stand for."""
    codes, zeros = (
        torch.randint(16, (rows, n), dtype=torch.uint8, device=device) for rows in (k, k // _GROUP)
    )
    scales = (0.01 + 0.01 * torch.rand(k // _GROUP, n, device=device)).bfloat16()
    steps = codes.unflatten(0, (-1, _GROUP)).float() - zeros[:, None]
    weight = (steps * scales[:, None]).flatten(0, 1).T.contiguous()
    return ce.QuantizedMatrix(codes, scales, zeros), weight


def int4(device: str, m: int, n: int, k: int) -> Contest:
    """The peer has the same weights in bf16."""
    q, weight = _int4_layer(device, n, k)
    return Contest(
        ours=lambda a, q, w: ce.gemm(a, q),
        peer=lambda a, q, w: a @ w.T,
        answer=lambda a, q, w: a.float() @ weight.T,
        draw=lambda: (_normal(device, m, k), q.to(weight), weight.bfloat16()),
        nbytes=q.nbytes + 2 * m * (n + k),
    )


def attention(
    device: str, batch: int, heads: int, length: int, depth: int, causal: bool
) -> Contest:
    """The forward pass."""
    stock = partial(functional.scaled_dot_product_attention, is_causal=causal)

    def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH if device == "cpu" else SDPBackend.CUDNN_ATTENTION):
            return stock(q, k, v)

    return Contest(
        ours=partial(ce.attention, causal=causal),
        peer=cudnn,
        answer=_in_float32(stock),
        draw=lambda: [_normal(device, batch, heads, length, depth) for _ in "qkv"],
    )


def _against_a_copy(
    device: str, shape: tuple[int, int], kernel: Callable[..., None], answer: Callable[..., Tensor]
) -> Contest:
    def ours(x: Tensor) -> Tensor:
        kernel(x, y := torch.empty_like(x))
        return y

    return Contest(
        ours, torch.clone, _in_float32(answer), lambda: [_normal(device, *shape)],
        nbytes=4 * math.prod(shape), peer_answer=Tensor.float,
    )  # fmt: skip


def softmax(device: str, rows: int, columns: int) -> Contest:
    """The course's kernel."""
    return _against_a_copy(
        device, (rows, columns), model_reductions.softmax, partial(torch.softmax, dim=1)
    )


def rms_norm(device: str, rows: int, columns: int) -> Contest:
    """Likewise."""
    weight = _normal(device, columns)
    return _against_a_copy(
        device, (rows, columns), lambda x, y: model_reductions.rms_norm(x, weight, y, _EPSILON),
        lambda x: functional.rms_norm(x, (columns,), weight.float(), _EPSILON),
    )  # fmt: skip


def fused_llama(device: str, tokens: int) -> Contest:
    """The model reads a prompt, and gives every token's logits."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # While a graph is captured, transformers builds a mask, and a mask slows attention. It builds
    # none for a name that it does not know, so this is the attention of a plain eager call.
    AttentionInterface.register("unmasked", sdpa_attention_forward)
    stock = models.llama(device)
    stock.set_attn_implementation("unmasked")

    @torch.no_grad()
    def prefill(model: Any, prompt: Tensor) -> Tensor:
        return model(prompt, use_cache=False).logits

    return Contest(
        ours=partial(prefill, swap_linear_layers(copy.deepcopy(stock), fuse=True)),
        peer=partial(prefill, stock),
        answer=lambda prompt: prefill(copy.deepcopy(stock).float(), prompt),
        draw=lambda: [torch.randint(models.LLAMA["vocab_size"], (1, tokens), device=device)],
        tolerance=2**-2,
    )
