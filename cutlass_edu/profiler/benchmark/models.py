"""A whole model with its linear layers swapped for ours, against the same model in stock PyTorch.

Run as a module, it serves requests and prints their times: a cold start needs a process of its own.
"""

import copy
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from cutlass_edu.profiler.benchmark.overheads import Times, in_cold_processes
from cutlass_edu.profiler.benchmark.random_shapes import RandomShape, log_uniform
from cutlass_edu.timing.case import Case

LLAMA = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
TOKENS = 512
REQUESTS = 12
MOST_REQUEST_TOKENS = 2048
_ROUNDS = 15
_MOST_ERROR = 0.1  # Both round to bf16 in every layer, so two right models differ a little.


def cases() -> list[Case]:
    """The products of `model_seconds`, for compiling ahead."""
    hidden, wide = LLAMA["hidden_size"], LLAMA["intermediate_size"]
    keys = hidden * LLAMA["num_key_value_heads"] // LLAMA["num_attention_heads"]
    weights = [(n, hidden) for n in (hidden, keys, wide, LLAMA["vocab_size"])] + [(hidden, wide)]
    return [
        shape.case
        for n, k in weights
        for shape in (
            RandomShape("decode", 1, n, k, "A @ B.T"),
            RandomShape("forward", TOKENS, n, k, "A @ B.T"),
            RandomShape("input gradient", TOKENS, k, n, "A @ B"),
            RandomShape("weight gradient", n, k, TOKENS, "A.T @ B"),
        )
    ]


def llama(device: str) -> Any:
    """The stock model, with random weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**LLAMA)).bfloat16()


class _Pair:
    """Two models with equal random weights, as "ours" and "peer"."""

    def __init__(self, device: str) -> None:
        import torch

        from cutlass_edu.torch import swap_linear_layers

        torch.manual_seed(0)
        stock = llama(device)
        self.prompt = torch.randint(LLAMA["vocab_size"], (1, MOST_REQUEST_TOKENS), device=device)
        self.models = {"peer": stock, "ours": swap_linear_layers(copy.deepcopy(stock))}
        self._synchronize = torch.get_device_module(device).synchronize

    def timed(self, step: Callable[[Any], Any], name: str) -> tuple[float, Any]:
        """The wall time of one step of one model, and its result."""
        self._synchronize()
        began = time.perf_counter()
        result = step(self.models[name])
        self._synchronize()
        return time.perf_counter() - began, result

    def once(self, step: Callable[[Any], Any]) -> Times:
        """Time one step of each model, and check that they agree."""
        (theirs, expected), (ours, found) = (self.timed(step, name) for name in ("peer", "ours"))
        error = float((found.float() - expected.float()).norm() / expected.float().norm())
        if not error < _MOST_ERROR:
            raise RuntimeError(f"the swapped model differs from the stock one by {error:.1%}")
        return {"ours": ours, "peer": theirs}

    def prefill(self, tokens: int) -> Callable[[Any], Any]:
        """A step that reads a prompt of this length."""
        import torch

        return torch.no_grad()(lambda model: model(self.prompt[:, :tokens]).logits)

    def decode(self) -> Callable[[Any], Any]:
        """A step that reads the token that follows a prompt, whose keys and values are cached."""
        import torch

        with torch.no_grad():
            cache = self.models["peer"](self.prompt[:, :TOKENS]).past_key_values

        def step(model: Any) -> Any:
            # By position, since the name for the cache differs between versions of transformers.
            logits = model(self.prompt[:, TOKENS : TOKENS + 1], None, None, cache).logits
            cache.crop(-1)
            return logits

        return torch.no_grad()(step)

    def train(self, model: Any) -> Any:
        """Both passes. It gives the embedding's gradient, which has been through every layer."""
        model.zero_grad()
        tokens = self.prompt[:, :TOKENS]
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad


def model_seconds(device: str = "cuda") -> Iterator[tuple[str, Times]]:
    """The wall time of each kind of step, once all is compiled."""
    pair = _Pair(device)
    steps = {"prefill": pair.prefill(TOKENS), "decode": pair.decode(), "training step": pair.train}
    for kind, step in steps.items():
        pair.once(step)
        rounds = [{x: pair.timed(step, x)[0] for x in pair.models} for _ in range(_ROUNDS)]
        yield kind, {x: statistics.median(times[x] for times in rounds) for x in pair.models}


def serve(seed: int, device: str = "cuda") -> dict[str, Times]:
    """The wall time of a first request, and of the next ones together. Their lengths are random."""
    pair, generator = _Pair(device), random.Random(seed)
    lengths = [log_uniform(1, MOST_REQUEST_TOKENS, generator) for _ in range(1 + REQUESTS)]
    first, *rest = (pair.once(pair.prefill(tokens)) for tokens in lengths)
    return {
        "first request": first,
        f"next {REQUESTS} requests": {x: sum(times[x] for times in rest) for x in first},
    }


def serving_seconds(seed: int) -> Iterator[tuple[str, Times]]:
    """`serve`, in a new process whose disk cache is empty."""
    (last_line,) = in_cold_processes(["-m", __name__, str(seed)], count=1)
    yield from json.loads(last_line).items()


if __name__ == "__main__":
    print(json.dumps(serve(int(sys.argv[1]))))
