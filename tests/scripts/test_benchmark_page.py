import benchmark_page
import pytest

from cutlass_edu import recorded
from cutlass_edu.profiler.benchmark import tables


@pytest.mark.parametrize("path", benchmark_page.PAGES, ids=lambda path: path.name)
def test_the_pages_hold_the_recorded_figures(path):
    text = path.read_text(encoding="utf-8")
    assert text == benchmark_page.refreshed(path), "run scripts/benchmark_page.py"
    assert tables.tally(recorded.load("benchmark")) in text


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda values: values.pop("host"), "host was not measured"),
        (lambda values: values["skinny"].popitem(), "skinny was not measured"),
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
