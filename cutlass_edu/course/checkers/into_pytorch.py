"""The exercises of the lesson on PyTorch. Only `wire_the_gradient` needs it installed."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from cutlass_edu.course.exercises import build, exercise
from cutlass_edu.course.judging import (
    expect,
    expect_close,
    expect_prediction,
    unwritten,
)
from cutlass_edu.course.reviewing import Review
from cutlass_edu.ladder.model_gradients import softmax_backward
from cutlass_edu.ladder.model_reductions import THREADS, row_tile
from cutlass_edu.runtime import launch

SECTOR_BYTES = 32
TIMED_SHAPE = 16384, 4096


@build("partial")
def build_softmax_backward(review: Review, kernel: Any) -> str:
    """The backward pass of softmax, as one kernel."""
    for shape in (2, 40), (1, 2048):
        y, to_y, exact = _problem(*shape)
        to_x = unwritten(*shape, dtype=np.float16)
        with review.case(f"rows of {shape[1]}", exact=False):
            report = review.run(kernel, len(y), THREADS, row_tile(y), y, to_y, to_x)
            _expect_close(to_x, exact, "to_x")
    review.at_most(
        report, "global_load_sectors", 2 * y.nbytes // SECTOR_BYTES,
        "Load each of the two rows once, and keep both in fragments.",
    )  # fmt: skip
    review.registers(64)

    def yours(y: Any, *others: Any) -> None:
        launch(kernel, y.shape[0], THREADS, row_tile(y), y, *others)

    review.race(yours, softmax_backward, lambda: list(np.ones((3, *TIMED_SHAPE), np.float16)))
    return "Two reads, one reduction and one write."


@exercise("fill in")
def wire_the_gradient(remember: Callable[..., None], backward: Callable[..., Any]) -> str:
    """The two functions that connect the backward kernel to autograd."""
    import torch

    y, to_y, exact = _problem(2, 8)
    x, output = torch.from_numpy(np.log(y)), torch.from_numpy(y)
    saved: list[Any] = []
    context = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
    remember(context, (x,), output)
    expect(
        saved,
        "Keep tensors with ctx.save_for_backward. Autograd then frees them after the backward "
        "pass, and notices if one is changed before it.",
    )
    expect(
        all(tensor is not x for tensor in saved),
        "It saves x, which the formula does not use. That would keep x in memory for nothing.",
    )
    context.saved_tensors = tuple(saved)
    to_x = backward(context, torch.from_numpy(to_y))
    to_x = to_x[0] if isinstance(to_x, tuple) and len(to_x) == 1 else to_x
    expect(isinstance(to_x, torch.Tensor), "backward must return the gradient of x, a tensor.")
    _expect_close(to_x.numpy(), exact, "the gradient")
    return "Autograd keeps y, and gives it back when the gradient arrives."


@exercise("predict")
def when_the_gpu_waits(rows: float) -> str:
    """The size below which a softmax's time is the host's."""
    truth = 30e-6 * 3e12 / (2 * 4096 * 2)
    expect_prediction(
        rows, truth, "How many bytes move in 30 µs, and how many does one row need?",
        slips={2 * truth: "A row is both read and written, and an element has 2 bytes."},
    )  # fmt: skip
    return "A model that is generating text often has fewer than 100 rows."


def _problem(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A softmax and its gradient in FP16, and from them the exact gradient of its input."""
    x, to_y = np.random.default_rng(columns).standard_normal((2, rows, columns))
    y = (np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)).astype(np.float16)
    to_y = (100 * (to_y + 1)).astype(np.float16)
    shares = y.astype(np.float64)
    return y, to_y, shares * (to_y - (shares * to_y).sum(axis=1, keepdims=True))


def _expect_close(found: np.ndarray, exact: np.ndarray, name: str) -> None:
    """Allow two roundings to FP16, and FP32's error in a mean near 100."""
    expect_close(found, exact, name, floor=100 * 2**-20)
