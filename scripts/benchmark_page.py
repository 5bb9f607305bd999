"""Write the benchmark's figures into its page and the README.

Given a file from ``cutlass-edu benchmark --record``, first make that the package's recording.
"""

import re
import sys
from pathlib import Path

from cutlass_edu import recorded
from cutlass_edu.profiler.benchmark import tables
from cutlass_edu.profiler.benchmark.rows import ROWS, SUITE_PARTS
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS

ROOT = Path(__file__).parents[1]
GENERATED = re.compile(r"(?<=<!-- benchmark -->\n).*?(?=<!-- end -->)", re.DOTALL)
IN_README = ("large", "medium", "skinny", "unaligned", "gelu", "fp8-fast", "int8", "f32")
WORST_SHOWN = 5


def random_shapes(run: recorded.Recording) -> list[str]:
    """The paragraphs on the random shapes, if the run has any."""
    if not (results := run.values.get("random")):
        return []
    seed = next(iter(results.values()))["seed"]
    return [
        f"Our speed over cuBLAS's, on {len(results)} random bf16 shapes (seed {seed}):",
        tables.random_table(run).markdown(),
    ]


def titled(table: tables.Table, *introduction: str) -> list[str]:
    """A table after its introduction, or nothing if the run has none of its rows."""
    return [*introduction, table.markdown()] if table.rows else []


def page(run: recorded.Recording) -> list[str]:
    """The paragraphs of the reference page."""
    machine = dict(run.machine)
    gpu = machine.pop("gpu")
    sample, worst = random_shapes(run), tables.random_shape_table(run, WORST_SHOWN).markdown()
    blocks = [
        f"Recorded on an {gpu} on {run.date}.",
        *(["## Random shapes", "<!-- chart: random_shapes -->", *sample] if sample else []),
        *(["The worst of them, in TFLOP/s:", worst] if sample else []),
        "## The fixed suite",
        "Each figure is a speed over the peer's in the same run, in bursts, as a geometric mean "
        "over the row's shapes, rounded down. The product is `A @ B.T` of row-major operands "
        "unless the row says otherwise. The cost model was fitted to these shapes.",
        "<!-- chart: fixed_suite -->",
        tables.speed_table(run).markdown(),
        "## In bursts and sustained",
        "A GPU that multiplies for seconds reaches its power limit and slows its clock.",
        tables.headline_table(run).markdown(),
        *titled(
            tables.workload_table(run),
            "## The kernels of models",
            "Each figure is a speed over the peer's in the same run, in bf16 unless the row says "
            "otherwise. A shape is M x N x K, after the number of experts if there are any. For "
            "attention it is batch x heads x length x depth, and for softmax and RMSNorm rows x "
            "columns. The kernels were developed on these shapes.",
        ),
        "## In a program",
        tables.program_table(run).markdown(),
        "## First call and workspace",
        tables.cost_table(run).markdown(),
        "## Method",
        "\n".join(f"- **{x.capitalize()}.** {text}" for x, text in run.values["method"].items()),
        "Large products run at the power limit, so their ratios move by 1 to 4% from one run or "
        "card to the next. A ratio that close to 1 is a tie.",
        f"Machine: {', '.join(f'{name} {version}' for name, version in machine.items())}.",
        "## Shape by shape",
        "Speeds are in TFLOP/s (TOP/s for int8). The spread is the range of the middle half of the "
        "turns, over their median, for whichever of us and the peer varied more. The error is the "
        "norm of our difference from the answer, over the norm of the answer.",
    ]
    for row in ROWS:
        blocks += [f"### {row.work} (`{row.name}`)", tables.shape_table(run, row).markdown()]
    for work in WORKLOAD_ROWS:
        blocks += titled(tables.workload_shape_table(run, work), f"### {work.work} (`{work.name}`)")
    if sample:
        blocks += ["### Random shapes (`random`)", tables.random_shape_table(run).markdown()]
    return blocks


def headlines(run: recorded.Recording) -> list[str]:
    """The paragraphs of the README."""
    table, wanted = tables.speed_table(run), [row.work for row in ROWS if row.name in IN_README]
    lines = [[work, peer, *ours] for work, peer, _, *ours in table.rows if work in wanted]
    return [
        *random_shapes(run),
        "Our speed over a peer's, on the fixed shapes that we developed it with:",
        tables.Table(["work", "peer", "geometric mean", "worst shape"], lines).markdown(),
        *titled(tables.workload_table(run), "The kernels of models, likewise:"),
        "Inside a program, where Python's time and compiling count too:",
        tables.program_table(run).markdown(),
        f"Recorded by `cutlass-edu benchmark` on an {run.machine['gpu']}: untuned, on normal "
        "random inputs, with products timed in short bursts.",
    ]


PAGES = {ROOT / "docs/reference/benchmarks.md": page, ROOT / "README.md": headlines}


def refreshed(path: Path) -> str:
    """A page's text, with its figures brought up to date."""
    blocks = PAGES[path](recorded.load("benchmark"))
    return GENERATED.sub(lambda _: "\n\n".join(["", *blocks, ""])[1:], path.read_text("utf-8"))


def install(path: Path) -> None:
    """Make a run the package's recording, if it has the whole suite and all of it verified."""
    run = tables.read_run(path)
    missing = [part for part in SUITE_PARTS if part not in run.values]
    begun = [row for row in (*ROWS, *WORKLOAD_ROWS) if row.name in run.values]
    missing += [row.name for row in begun if not tables.is_complete(run, row)]
    if problems := tables.faults(run) + [f"{part} was not measured" for part in missing]:
        sys.exit(f"{path} cannot be the recording:\n" + "\n".join(problems))
    run.save(recorded.FOLDER / "benchmark.json")


if __name__ == "__main__":
    for given in sys.argv[1:2]:
        install(Path(given))
    for path in PAGES:
        path.write_text(refreshed(path), encoding="utf-8")
