"""Write the table and the chart of docs/ladder.md from the recorded ladder."""

import re
from pathlib import Path

from cutlass_edu import ladder, recorded
from cutlass_edu.ladder import RUNGS, climbing
from cutlass_edu.timing.racing import figures
from cutlass_edu.viz import ladder_chart

PAGE = Path(__file__).parents[1] / "docs" / "ladder.md"
GENERATED = re.compile(r"(?<=<!-- recorded -->\n).*?(?=<!-- end -->)", re.DOTALL)


def table(recording: recorded.Recording) -> str:
    """The figures, with where and how they were measured."""
    speeds = climbing.speeds_in(recording)
    names = {id(rung): name for name, rung in vars(ladder).items()}
    lines = [
        "",
        "| rung | in `ce.ladder` | lesson | adds | type | TFLOP/s | cuBLAS | ratio |",
        "|---|---|---|---|---|--:|--:|--:|",
    ]
    for rung in RUNGS:
        speed = speeds[rung.name]
        lines.append(
            f"| {rung.name} | `{names[id(rung)]}` | {rung.lesson:02} | {rung.idea} | {rung.dtype} "
            f"| {figures(speed.tflops)} | {figures(speed.cublas_tflops)} | {speed.ratio:.2f} |"
        )
    machine = dict(recording.machine)
    gpu, shape = machine.pop("gpu"), " × ".join(map(str, recording.values["shape"]))
    versions = ", ".join(f"{name} {version}" for name, version in machine.items())
    method = f"Recorded on an {gpu} at {shape}: {recording.values['method']}."
    return "\n".join([*lines, "", method, f"Versions: {versions}.", "", ""])


def refreshed(page: str) -> str:
    """The page with its figures brought up to date."""
    return GENERATED.sub(lambda _: table(recorded.load("ladder")), page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    ladder_chart(recorded.load("ladder")).save(PAGE.with_suffix(".png"))
