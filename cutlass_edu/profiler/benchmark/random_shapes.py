"""Seeded random bf16 products, like those that people bring: few of them are whole tiles."""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

from cutlass_edu.dtypes import BF16
from cutlass_edu.timing.case import Case, Matrix

COUNT = 150
DEFAULT_SEED = 1
KINDS = ("decode", "forward", "input gradient", "weight gradient", "ragged")
BATCHED, PREFILL, NARROW = "batched", "prefill", "narrow"
"""Further kinds, for fitting the cost model. The last two have few waves, so the tile matters."""

ALL_KINDS = (*KINDS, BATCHED, PREFILL, NARROW)
MOST_TOKENS, MOST_DECODE_TOKENS = 16384, 256
WIDTHS = (
    512, 768, 896, 1024, 1280, 1536, 1792, 2048, 2304, 2560, 3072, 3584, 4096, 4864, 5120, 5632,
    6144, 7168, 8192, 8960, 11008, 12288, 13824,
)  # fmt: skip
RAGGED = range(64, 8192 + 1, 8)
BATCHED_SIDES = 64, 128, 256, 384, 512, 768, 1024, 1536, 2048
_ORDERS = {
    "A @ B.T": ("row", "column"),
    "A @ B": ("row", "row"),
    "A.T @ B": ("column", "row"),
}


class RandomShape(NamedTuple):
    """One product. A record keeps these fields, so that reading it needs no seed.

    Attributes:
        product: How row-major arrays are multiplied, such as ``"A @ B.T"``.
    """

    kind: str
    m: int
    n: int
    k: int
    product: str
    batch: int = 1

    @property
    def case(self) -> Case:
        """What to measure."""
        a, b = (Matrix(BF16, order) for order in _ORDERS[self.product])
        return Case(self.m, self.n, self.k, a, b, Matrix(BF16), batch=self.batch)


def draw(seed: int, kinds: Sequence[str] = KINDS) -> dict[str, RandomShape]:
    """The shapes of a seed, by name. Kinds take turns, so a run cut short is a fair sample."""
    generator = random.Random(seed)
    turns = itertools.islice(itertools.cycle(kinds), COUNT)
    return {
        f"{kind} {index // len(kinds) + 1}": _one(kind, generator)
        for index, kind in enumerate(turns)
    }


def _one(kind: str, generator: random.Random) -> RandomShape:
    if kind == "ragged":
        m, n, k = generator.choices(RAGGED, k=3)
        return RandomShape(kind, m, n, k, generator.choice(list(_ORDERS)))
    if kind == BATCHED:
        (m, n, k), batch = generator.choices(BATCHED_SIDES, k=3), 2 ** generator.randint(2, 7)
        return RandomShape(kind, m, n, k, generator.choice(list(_ORDERS)), batch)
    if kind == NARROW:
        m, n = (8 * log_uniform(256 // 8, 8192 // 8, generator) for _ in range(2))
        return RandomShape(kind, m, n, generator.choice(RAGGED), generator.choice(list(_ORDERS)))
    if kind == PREFILL:
        tokens, (n, k) = log_uniform(128, 8192, generator), generator.choices(WIDTHS, k=2)
        return RandomShape(kind, tokens, n, k, generator.choice(["A @ B.T", "A @ B"]))
    tokens = log_uniform(1, MOST_DECODE_TOKENS if kind == "decode" else MOST_TOKENS, generator)
    outputs, inputs = generator.choices(WIDTHS, k=2)
    if kind == "input gradient":
        return RandomShape(kind, tokens, inputs, outputs, "A @ B")
    if kind == "weight gradient":
        return RandomShape(kind, outputs, inputs, tokens, "A.T @ B")
    return RandomShape(kind, tokens, outputs, inputs, "A @ B.T")


def log_uniform(least: int, most: int, generator: random.Random) -> int:
    """Draw a whole number whose logarithm is uniform."""
    return round(least * (most / least) ** generator.random())
