import benchmark_page
import pytest

from cutlass_edu import recorded
from cutlass_edu.profiler.benchmark import tables
from cutlass_edu.profiler.benchmark.workloads import WORKLOAD_ROWS


@pytest.mark.parametrize("path", benchmark_page.PAGES, ids=lambda path: path.name)
def test_the_pages_hold_the_recorded_figures(path):
    text = path.read_text(encoding="utf-8")
    assert text == benchmark_page.refreshed(path), "run scripts/benchmark_page.py"
    assert tables.program_table(recorded.load("benchmark")).markdown() in text


@pytest.mark.parametrize("blocks_of", benchmark_page.PAGES.values())
def test_the_pages_lead_with_random_shapes_if_there_are_any(blocks_of):
    def first_table(run):
        return next(block for block in blocks_of(run) if block.startswith("|"))

    run = recorded.load("benchmark")
    run.values.pop("random", None)
    assert first_table(run).startswith("| work | peer |")
    shape = {"kind": "ragged", "m": 72, "n": 80, "k": 88, "product": "A @ B"}
    run.values["random"] = {
        "ragged 1": run.values["f32"]["cube 4096"] | {"shape": shape, "seed": 7}
    }
    assert first_table(run).startswith("| random shapes |")
    assert "(seed 7)" in "".join(blocks_of(run))


@pytest.mark.parametrize("blocks_of", benchmark_page.PAGES.values())
def test_the_kernels_of_models_are_shown_if_there_are_any(blocks_of):
    run, row = recorded.load("benchmark"), WORKLOAD_ROWS[0]
    for each in WORKLOAD_ROWS:
        run.values.pop(each.name, None)
    assert not any(block.startswith(("## The kernels", "The kernels")) for block in blocks_of(run))
    result = run.values["f32"]["cube 4096"]
    run.values[row.name] = {
        name: result | {"ratio": {"ours": 1 + i}} for i, name in enumerate(reversed(row.cases))
    }
    assert f"| 1.000 ({list(row.cases)[-1]}) |" in "".join(blocks_of(run))


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda values: values.pop("host"), "host was not measured"),
        (lambda values: values["skinny"].popitem(), "skinny was not measured"),
        (lambda values: values.update(swiglu={}), "swiglu was not measured"),
        (lambda values: values["f32"].update({"cube 4096": {"fault": "d[0, 0]"}}), "true f32"),
    ],
)
def test_a_partial_or_wrong_run_is_not_installed(spoil, says, tmp_path, monkeypatch):
    run = recorded.load("benchmark")
    spoil(run.values)
    run.save(tmp_path / "run.json")
    monkeypatch.setattr(recorded, "FOLDER", tmp_path)
    with pytest.raises(SystemExit, match=says):
        benchmark_page.install(tmp_path / "run.json")
    assert not (tmp_path / "benchmark.json").exists()
