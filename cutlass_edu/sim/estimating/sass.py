"""Reading a kernel's SASS: its loops, and what each instruction uses."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cutlass_edu.sim.estimating.events import Kind, Unit

_LINE = re.compile(
    r"^(\.L_\w+):|/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)\s*([^;]*);", re.MULTILINE
)
_PIPES = {
    r"F(FMA|ADD|MUL)|H(FMA|ADD|MUL)2|IMAD": Unit.FP32,  # which also multiplies integers
    r"D(FMA|ADD|MUL|SETP)": Unit.FP64,
    r"MUFU|[IF]2[IF]\b|POPC|FLO|FRND": Unit.SPECIAL,
    r"IADD|VIADD|LOP|SHF\b|LEA|[IF]SETP|F?SEL|PRMT|MOV|V?[IF]MNMX|IABS|[IF]2FP": Unit.INTEGER,
    r"LDL|STL": Unit.L1,  # local memory, which the simulator does not log
}
LANDMARKS = {
    r"LDGSTS": Kind.CP_ASYNC,
    r"LDG\b": Kind.LOAD,
    r"STG": Kind.STORE,
    r"ATOMG|RED": Kind.ATOMIC,
    r"LDS": Kind.SHARED_LOAD,
    r"STS|ATOMS": Kind.SHARED_STORE,
    r"[HID]MMA": Kind.MMA,
    r"[HIQ]GMMA": Kind.WGMMA,
    r"UTMALDG": Kind.TMA_LOAD,
    r"UTMASTG": Kind.TMA_STORE,
    r"BAR": Kind.BARRIER,
    r"SHFL": Kind.SHUFFLE,
    r"SYNCS.PHASECHK": Kind.MBARRIER_WAIT,
}
"""The instructions that a sampled thread logs too."""

_HUGE_ANGLE = "105615"
"""``sin`` and ``cos`` compare their argument with this, and branch over a long reduction of it."""


class Instruction(NamedTuple):
    """One line of SASS, without its guard."""

    opcode: str
    operands: str

    @property
    def pipe(self) -> Unit | None:
        """The pipe that it goes to, if the sampled threads cannot tell."""
        return _pipe_and_landmark(self.opcode)[0]

    @property
    def landmark(self) -> Kind | None:
        """The kind of step that a sampled thread logs for it."""
        return _pipe_and_landmark(self.opcode)[1]

    @property
    def nbytes(self) -> int:
        """What one lane moves."""
        if self.opcode.startswith(("LDSM", "STSM")):
            return 16
        bits = re.search(r"\.[USF]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4

    def registers(self) -> tuple[range, list[int]]:
        """The numbers of the registers that it writes, and of the first of each that it reads.

        >>> Instruction("LDS.64", "R8, [R0+0x10]").registers()
        (range(8, 10), [0])
        >>> Instruction("ISETP.GE.AND", "P2, PT, R14, UR21, PT").registers()
        (range(0, 0), [14])
        """
        named = [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]
        if "SETP" in self.opcode or not re.match(r"(P\w, )?R\d", self.operands):
            return range(0), named
        words = max(self.nbytes // 4, 1) if self.opcode.startswith("LD") else 1
        return range(named[0], named[0] + words), named[1:]


@functools.cache
def _pipe_and_landmark(opcode: str) -> tuple[Unit | None, Kind | None]:
    def look_up(table: dict[str, Any]) -> Any:
        return next((value for pattern, value in table.items() if re.match(pattern, opcode)), None)

    return look_up(_PIPES), look_up(LANDMARKS)


def _usual_path(sass: str) -> Iterator[tuple[str, str, str]]:
    """Each line's label, or its opcode and operands; but for those for huge angles."""
    is_at_an_angle, resumes_at = False, None
    for label, opcode, operands in _LINE.findall(sass):
        if resumes_at in (None, label):
            resumes_at = None
            yield label, opcode, operands
            is_at_an_angle |= _HUGE_ANGLE in operands
            if is_at_an_angle and (target := _target(opcode, operands)):
                is_ahead = sass.find(f"({target})") < sass.find(f"{target}:")
                is_at_an_angle, resumes_at = False, target if is_ahead else None


def _target(opcode: str, operands: str) -> str | None:
    """The label that a branch goes to."""
    label = re.search(r"\.L_\w+", operands)
    return label[0] if label and opcode.startswith("BRA") else None


def bodies_of(sass: str) -> list[list[Instruction]]:
    """The instructions outside any loop, and then those of each loop but for its inner loops."""
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    loops: dict[int, int] = {}  # By its start, each one's end.
    end = 0
    for label, opcode, operands in _usual_path(sass):
        if label:
            labels[label] = len(code)
            continue
        code.append(Instruction(opcode, operands))
        # What follows the last EXIT is subroutines for rare cases, and the retries of waits.
        end = len(code) if opcode == "EXIT" else end
        if (target := _target(opcode, operands)) in labels:
            loops.setdefault(labels[target], len(code))
    loops = {start: stop for start, stop in loops.items() if stop <= end}
    owners = np.zeros(end, int)
    for number, start in enumerate(sorted(loops, key=lambda each: each - loops[each]), start=1):
        owners[start : loops[start]] = number
    return [[code[at] for at in np.flatnonzero(owners == each)] for each in range(len(loops) + 1)]
