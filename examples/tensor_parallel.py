"""A perceptron split over two processes: ours do the local products, torch.distributed the rest.

    python examples/tensor_parallel.py

Each process holds half of the hidden units: rows of the first weight, and the matching columns of
the second. The halves' outputs add up to the whole, so one all-reduce is all the communication.
With two GPUs each process takes one, under NCCL. Otherwise they share what there is, under Gloo.
"""

import tempfile
from pathlib import Path

import torch
from torch import distributed
from torch.nn import functional

from cutlass_edu.torch import linear

PROCESSES = 2
TOKENS, WIDTH, HIDDEN = 8, 16, 64


def work(rank: int, meeting_place: str) -> None:
    """Compute one share of the output and its gradients, and check them against the whole."""
    gpus = torch.cuda.device_count()
    device = torch.device(f"cuda:{rank % gpus}" if gpus else "cpu")
    backend = "nccl" if gpus >= PROCESSES else "gloo"
    distributed.init_process_group(backend, meeting_place, rank=rank, world_size=PROCESSES)

    torch.manual_seed(0)  # So that every process makes the same whole.
    shapes = (TOKENS, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    x, up, down = (torch.randn(shape).div(4).to(device).requires_grad_() for shape in shapes)
    expected = functional.linear(functional.gelu(functional.linear(x, up)), down)
    expected_gradients = torch.autograd.grad(expected.square().sum(), (x, up))

    mine = slice(rank * HIDDEN // PROCESSES, (rank + 1) * HIDDEN // PROCESSES)
    share = linear(linear(x, up[mine], activation="gelu"), down[:, mine])
    output = share.detach().clone()
    distributed.all_reduce(output)

    share.backward(2 * output)  # The loss is the sum of the output's squares.
    distributed.all_reduce(x.grad)  # Every share used x. A weight's gradient stays with its owner.

    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(x.grad, expected_gradients[0])
    torch.testing.assert_close(up.grad[mine], expected_gradients[1][mine])
    print(f"Process {rank}, on {device}, agrees with the unsplit perceptron.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (Path(folder, "meeting").as_uri(),), nprocs=PROCESSES)
