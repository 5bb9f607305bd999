"""Which launch and which of its threads is running at this moment."""

from array import array
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cutlass_edu.sim.scheduler import Scheduler
    from cutlass_edu.sim.threads import Thread


class Now:
    """Set by the scheduler. One launch runs at a time, and one thread of it."""

    __slots__ = ("launch", "log", "thread")
    launch: "Scheduler"
    thread: "Thread"
    log: array  # The thread's, kept here to save a look-up on every memory access.


now = Now()


def current_thread() -> "Thread":
    """The running thread, or an error that says there is none."""
    try:
        return now.thread
    except AttributeError:
        raise RuntimeError(
            "this is device code, which only a kernel can run: call it from a @cuda.jit function, "
            "and start that with ce.launch or ce.sim.run"
        ) from None
