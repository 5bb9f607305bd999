"""The exercises on hiding attention's softmax behind its products."""

import re
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from cutlass_edu import arch, sim
from cutlass_edu.course.checkers._attention import check_loop, full_size
from cutlass_edu.course.checkers._hopper import MOST_REGISTERS
from cutlass_edu.course.exercises import build, exercise
from cutlass_edu.course.judging import WrongAnswerError, expect, expect_prediction
from cutlass_edu.course.reviewing import Review
from cutlass_edu.ladder.model_attention import Rows, attention, softmax_step
from cutlass_edu.ladder.model_attention_overlapped import OverlappedTiling, attend_overlapped
from cutlass_edu.sim import machine
from cutlass_edu.thread import device_function
from cutlass_edu.viz.attention import play

TURNS = 3


@exercise("predict")
def depth_128(in_step: int, overlapped: int) -> str:
    """The cycles for a tile of keys, with no overlap and with a perfect one."""
    for what, answer, hides in ("in_step", in_step, False), ("overlapped", overlapped, True):
        longer, shorter = (
            play(tiles, product=512, softmax=512, overlap=hides, pingpong=hides)[-1].end
            for tiles in (9, 8)
        )
        slips = {
            (longer - shorter) // 2: "That is for one warpgroup, and the SM has two.",
            4096: "The number of scores, and so of exponentials, does not depend on the depth.",
        }
        nudge = "The busier of the two kinds of unit sets the pace." if hides else "Add both up."
        expect_prediction(answer, longer - shorter, nudge, what=what, slips=slips)
    return "At depth 128 the tensor cores set the pace, and the softmax can be hidden with room."


@exercise("fill in")
def take_turns(await_turn: Any, pass_turn: Any) -> str:
    """Two warpgroups that alternate, by named barriers."""

    @cuda.jit
    def sign(count: Any, log: Any) -> None:
        for turn in range(TURNS):
            await_turn(turn == 0)
            if cuda.threadIdx.x % 128 == 0:
                log[count[0]] = cuda.threadIdx.x // 128
                count[0] += 1
            pass_turn(turn == TURNS - 1)

    count, log = np.zeros(1, np.int32), np.full(2 * TURNS, -1)
    try:
        sim.run(sign, 1, 256, count, log)
    except sim.RaceError as race:  # its own advice is about the checker's kernel
        raise WrongAnswerError(
            "The warpgroups race: both had the turn at once. Each must wait at its own barrier, "
            "whose count includes the threads that only arrive."
        ) from race
    order = log.tolist()
    expect(order == [0, 1] * TURNS, f"The turns went to warpgroups {order}, and not 0, 1, 0, 1...")
    return "Each warpgroup waits at its own barrier, and only arrives at the other's."


@build("partial")
def build_overlapped(review: Review, attend: Any) -> str:
    """Attention's loop, with each softmax hidden behind a product."""
    in_flight: list[int] = []

    @arch.instruction("")
    def note_groups() -> None:
        in_flight.append(machine.tensor_core().groups_in_flight)

    @device_function
    def watched(scores: Any, rows: Rows, keys_left: int) -> None:
        if cuda.threadIdx.x == 0:
            note_groups()
        softmax_step(scores, rows, keys_left)

    check_loop(review, OverlappedTiling(32, 3), attend, keys=27)
    check_loop(review, OverlappedTiling(16, 3), attend, keys=57, softmax=watched)
    review.require(
        "overlap",
        all(in_flight[1:]),
        "a product runs during every softmax but the first",
        "The tensor cores have nothing to do during a softmax. Start Q @ K.T, then P @ V of the "
        "tile before, and call the softmax after wgmma_wait(1) and before wgmma_wait(0).",
    )
    check_loop(review, OverlappedTiling(), attend, keys=100)
    review.registers(MOST_REGISTERS, "Keep one fragment of scores, and one of weights.")
    if code := review.compiled():
        sass, wanted = "\n".join(code.sass.lines), OverlappedTiling().bn // 2
        during = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)
        found = during[1].count("MUFU.EX2") if during else 0
        review.require(
            "order",
            found >= wanted,
            f"{found} exponentials lie between the two waits",
            f"In the SASS, only {found} of the {wanted} exponentials come before the wait for "
            "P @ V. Keep them there with arch.compute_here and a branch, as the lesson shows.",
        )
        review.require(
            "turns",
            code.sass.count(r"BAR\.ARV"),
            "the warpgroups take turns",
            "Call await_turn before the two products, and pass_turn after them.",
        )
    overlapped = partial(attention, tiling=OverlappedTiling())
    review.race(
        partial(overlapped, attend=attend), partial(overlapped, attend=attend_overlapped), full_size
    )
    return "This is the schedule of FlashAttention-3."
