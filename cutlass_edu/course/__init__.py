"""What the notebooks stand on: the set-up cell, measurements, and checked exercises."""

from cutlass_edu.course.exercises import Verdict
from cutlass_edu.course.judging import small_integers, unwritten
from cutlass_edu.course.lesson import Lesson, start
from cutlass_edu.course.listings import Listing
from cutlass_edu.course.results import Measurement, Speeds, Sweep

__all__ = [
    "Lesson", "Listing", "Measurement", "Speeds", "Sweep", "Verdict", "small_integers", "start",
    "unwritten",
]  # fmt: skip
