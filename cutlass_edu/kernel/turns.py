"""How a kernel steps through the work that a scheduler gives its block.

A scheduler either counts its turns, which are then numbered from 0, or finds each from the one
before. These functions give a kernel one loop for both.
"""

from typing import Any, NamedTuple

from numba import int32

from cutlass_edu.thread import device_function


class Turn(NamedTuple):
    """Where a block is in its work.

    Attributes:
        has_work: False once the block has done all of it.
        place: What the scheduler's ``work`` takes: a number, or any tuple of numbers.
    """

    has_work: bool
    place: Any


@device_function
def most_turns(scheduler: Any, schedule: Any) -> int:
    """The bound of the loop over turns: their number, if the scheduler counts them.

    The loop has a bound so that the compiler can remove it when that is 1. A ``while`` loop stays,
    and takes registers from the mainloop.
    """
    return int32(2**31 - 1) if hasattr(scheduler, "first") else scheduler.count(schedule)


@device_function
def first_turn(scheduler: Any, schedule: Any) -> Turn:
    """Start on a problem."""
    return scheduler.first(schedule) if hasattr(scheduler, "first") else Turn(True, int32(0))


@device_function
def next_turn(scheduler: Any, schedule: Any, turn: Turn) -> Turn:
    """Go on to the next work tile."""
    if hasattr(scheduler, "first"):
        return scheduler.next(schedule, turn.place)
    return Turn(True, int32(turn.place + 1))


@device_function
def current_turn(scheduler: Any, schedule: Any, last: Turn, taken: int) -> Turn:
    """The turn to take at the top of a loop, after `taken` others. `last` starts as the first.

    A counted turn comes from the loop's own counter. Given a second one, the compiler for sm_100
    keeps a loop of one turn, and moves the epilogue's addresses above the mainloop, which spills.
    """
    if hasattr(scheduler, "first"):
        return last if taken == 0 else scheduler.next(schedule, last.place)
    return Turn(True, int32(taken))
