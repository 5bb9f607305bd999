"""``cutlass-edu benchmark``."""

import importlib.util
import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from cutlass_edu.recorded import Recording


def benchmark(
    parts: Annotated[
        list[str] | None, typer.Argument(help="Rows to run, such as random or host. Default: all.")
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write the figures, versions and method as JSON."),
    ] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Keep the record's rows that are not run again.")
    ] = False,
    show: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Print a record, and run nothing.")
    ] = None,
    details: Annotated[bool, typer.Option("--details", help="Print every shape too.")] = False,
    jobs: Annotated[
        int | None,
        typer.Option(min=0, help="Processes that compile ahead. Default: one for each core."),
    ] = None,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Fill the disk caches, and time nothing.")
    ] = False,
    seed: Annotated[
        int | None,
        typer.Option(min=0, help="Draw other random shapes, and other lengths of request."),
    ] = None,
) -> None:
    """Race gemm against cuBLAS, and the kernels of models and a whole model against PyTorch.

    It needs a GPU, PyTorch and Triton, and for the model, transformers. With no GPU it prints
    the recorded figures.
    """
    from rich.console import Console

    from cutlass_edu import recorded
    from cutlass_edu.profiler.benchmark import measuring, tables
    from cutlass_edu.profiler.benchmark.random_shapes import DEFAULT_SEED
    from cutlass_edu.profiler.benchmark.rows import MODEL_PARTS, PARTS
    from cutlass_edu.runtime import has_gpu

    if unknown := [part for part in parts or () if part not in PARTS]:
        raise ValueError(f"there is no row {unknown[0]!r}; the rows are {', '.join(PARTS)}")
    if append and not record:
        raise ValueError("--append needs --record, to name the file")
    if record and not record.parent.is_dir():
        raise ValueError(f"--record must name a file in a folder that exists, not {record}")
    chosen, console = parts or PARTS, Console(highlight=False, markup=False)
    if show or not has_gpu():
        if record or compile_only or seed is not None:
            raise ValueError(
                "--record, --seed and --compile-only need a GPU, and cannot go with --show"
            )
        run = tables.read_run(show) if show else recorded.load("benchmark")
    else:
        measuring.require_peers()
        if set(chosen) & set(MODEL_PARTS) and not importlib.util.find_spec("transformers"):
            console.print("Leaving out the Llama model, which needs: pip install transformers")
            chosen = [part for part in chosen if part not in MODEL_PARTS]
        seed, machine = DEFAULT_SEED if seed is None else seed, measuring.describe_machine()
        kept = _kept(record, machine) if record and append else {}
        if jobs != 0:
            began = time.perf_counter()
            with console.status("Compiling"):
                measuring.compile_ahead(chosen, jobs, seed)
            _say_how_long(Console(stderr=True), "compiling", time.perf_counter() - began)
        if compile_only:
            return
        run = recorded.Recording(machine, None, kept | {"method": measuring.METHOD})
        _fill(run, list(chosen), seed, record)
    if parts and not append:
        run = recorded.Recording(run.machine, run.date, {x: run.values.get(x, {}) for x in parts})
    _print(run, details, console)
    if tables.faults(run):
        raise typer.Exit(1)


def _kept(record: Path, machine: dict[str, str]) -> dict:
    from cutlass_edu.profiler.benchmark.tables import read_run

    if not record.exists():
        return {}
    earlier = read_run(record)
    for name in sorted(earlier.machine):
        if (then := earlier.machine.get(name)) != (now := machine.get(name)):
            raise ValueError(
                f"{record} was measured with {name} {then}, and this is {now}; "
                "name another file, or leave out --append"
            )
    return earlier.values


def _fill(run: "Recording", parts: list[str], seed: int, record: Path | None) -> None:
    """Measure, saving after every figure so that an interrupted run loses nothing."""
    from rich.console import Console
    from rich.progress import track

    from cutlass_edu.profiler.benchmark import measuring, random_shapes
    from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS

    rows: list[Any] = [*measuring.selected_rows(parts)]
    rows += [row for row in WORKLOAD_ROWS if row.name in parts]
    total = sum(len(row.cases) for row in rows) + len(set(parts)) - len(rows)
    total += random_shapes.COUNT * ("random" in parts)
    console, began = Console(stderr=True), time.perf_counter()
    figures = track(
        measuring.measure(parts, seed), "Measuring", total,
        console=console, transient=True, disable=not console.is_terminal,
    )  # fmt: skip
    for part, of_this_part in itertools.groupby(figures, key=lambda figure: figure[0]):
        run.values[part] = {}
        for _, values in of_this_part:
            run.values[part] |= values
            ended = time.perf_counter()
            if record:
                run.save(record)
        _say_how_long(console, part, ended - began)
        began = ended


def _say_how_long(console: "Console", what: str, seconds: float) -> None:
    console.print(f"{what} took {seconds:.1f} s", style="dim", highlight=False)


def _print(run: "Recording", details: bool, console: "Console") -> None:
    from cutlass_edu.profiler.benchmark import tables
    from cutlass_edu.profiler.benchmark.rows import ROWS
    from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS
    from cutlass_edu.profiler.text_table import print_table

    wanted = [(row.work, tables.shape_table(run, row)) for row in ROWS if details]
    wanted += [(x.work, tables.workload_shape_table(run, x)) for x in WORKLOAD_ROWS if details]
    wanted += [
        ("Speed, over the peer's", tables.speed_table(run)),
        ("The headline shapes", tables.headline_table(run)),
        ("Our speed over cuBLAS's", tables.random_table(run)),
        ("Random shapes, from the worst", tables.random_shape_table(run, None if details else 5)),
        ("The kernels of models, over the peer's speed", tables.workload_table(run)),
        ("In a program", tables.program_table(run)),
        ("Costs", tables.cost_table(run)),
    ]
    for title, table in wanted:
        if table.rows:
            plain = [[cell.replace("`", "") for cell in row] for row in table.rows]
            print_table(console, title.replace("`", ""), table.headings, plain)
    for fault in tables.faults(run):
        console.print(f"FAILED {fault}", style="red", soft_wrap=True)
    console.print(f"{run.origin}.", soft_wrap=True)
