"""The lessons, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One lesson.

    Attributes:
        name: Its notebook's file name, without the suffix.
        needs: The oldest architecture on which it runs natively: 75 is a T4, 90 an H100.
    """

    name: str
    needs: int = 75

    @property
    def number(self) -> int:
        """Its place in the course."""
        return int(self.name[:2])


SYLLABUS = (
    Entry("00_start_here"),
    Entry("01_naive_gemm"),
    Entry("02_global_memory"),
    Entry("03_shared_memory"),
    Entry("04_fragments"),
    Entry("05_layouts"),
    Entry("06_banks_and_swizzles"),
    Entry("07_tiles_and_double_buffering"),
    Entry("08_epilogues"),
    Entry("09_tensor_cores"),
    Entry("10_multistage", needs=80),
    Entry("11_schedulers"),
    Entry("12_split_k"),
    Entry("13_tma", needs=90),
    Entry("14_wgmma", needs=90),
    Entry("15_warp_specialisation", needs=90),
    Entry("16_fp8", needs=90),
    Entry("17_profiling_and_tuning", needs=90),
)


def entry(number: int) -> Entry:
    """Look a lesson up by its number."""
    if not isinstance(number, int) or not 0 <= number < len(SYLLABUS):
        raise ValueError(f"there is no lesson {number!r}; they run from 0 to {len(SYLLABUS) - 1}")
    return SYLLABUS[number]
