"""Train a small transformer twice from the same weights: with PyTorch's linear layers, then ours.

    python examples/train_transformer.py            # on a GPU
    python examples/train_transformer.py --tiny     # small enough for the simulator

It learns to predict the next byte of Python's own standard library, in bf16 under autocast. The
exit status is 0 only if the two losses stay together at every step.
"""

import argparse
import copy
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutlass_edu.torch import swap_linear_layers

BYTES = 256
TOLERANCE = 0.02  # Relative. The runs round differently, and training amplifies that.


class Size(NamedTuple):
    """The model's, and the training run's."""

    layers: int
    width: int
    heads: int
    batch: int
    length: int
    steps: int


SMALL = Size(layers=6, width=768, heads=12, batch=32, length=512, steps=100)
TINY = Size(layers=1, width=16, heads=2, batch=2, length=8, steps=2)


class Block(nn.Module):
    """Causal attention, then a two-layer perceptron."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, length, width) to the same."""
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Transformer(nn.Module):
    """A decoder over bytes."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTES, size.width)
        self.places = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, BYTES))

    def forward(self, text: Tensor) -> Tensor:
        """Score every possible next byte, at each place of (batch, length)."""
        return self.head(self.blocks(self.bytes(text) + self.places))


def sample_batches(size: Size, device: str) -> Tensor:
    """Cut (steps, batch, length + 1) bytes out of the standard library's source."""
    sources = sorted(Path(argparse.__file__).parent.glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, sources)), dtype=torch.uint8)
    starts = torch.randint(len(text) - size.length - 1, (size.steps, size.batch, 1))
    return text[starts + torch.arange(size.length + 1)].long().to(device)


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """Give each step's loss, and the median step's milliseconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=batches.is_cuda)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=20)
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        with torch.autocast(batches.device.type, torch.bfloat16):
            loss = functional.cross_entropy(
                model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].ravel()
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())  # This waits for the GPU.
        seconds.append(time.perf_counter() - start)
    return losses, 1000 * statistics.median(seconds)


def main() -> None:
    """Train both, and compare."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", action="store_true", help="a model that the simulator can train")
    parser.add_argument("--fuse", action="store_true", help="fuse each GELU into its layer")
    arguments = parser.parse_args()
    size = TINY if arguments.tiny else SMALL
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not arguments.tiny:
        sys.exit("PyTorch sees no GPU here; add --tiny")

    torch.manual_seed(0)
    batches = sample_batches(size, device)
    stock = Transformer(size).to(device)
    swapped = swap_linear_layers(copy.deepcopy(stock), fuse=arguments.fuse)
    (theirs, their_time), (ours, our_time) = train(stock, batches), train(swapped, batches)

    print(f"{'step':>6} {'PyTorch':>9} {'ours':>9}")
    for step in sorted({*range(0, size.steps, 10), size.steps - 1}):
        print(f"{step + 1:>6} {theirs[step]:>9.4f} {ours[step]:>9.4f}")
    place = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{'ms':>6} {their_time:>9.2f} {our_time:>9.2f}   median step, on {place}")
    gap = (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().max().item()
    print(f"The losses differ by at most {gap:.3%}.")
    if not gap <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
