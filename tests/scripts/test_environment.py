import runpy
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
script = runpy.run_path(str(ROOT / "scripts" / "environment.py"))


@pytest.mark.parametrize(
    ("when", "driver", "extras"),
    [
        ("if-gpu", None, []),
        ("always", None, ["cu13"]),
        ("if-gpu", 12, ["cu12", "cublas12"]),
        ("always", 12, ["cu12", "cublas12"]),
        ("if-gpu", 13, ["cu13", "cublas13"]),
        ("if-gpu", 14, ["cu13", "cublas13"]),
        ("never", 13, []),
    ],
)
def test_the_wheels_suit_the_driver(when, driver, extras):
    assert script["cuda_extras"](when, driver) == extras
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(extras) <= set(project["optional-dependencies"])


def test_an_old_driver_gets_a_plain_message():
    with pytest.raises(SystemExit, match="runs CUDA 11"):
        script["cuda_extras"]("if-gpu", 11)


def test_an_old_python_gets_a_plain_message(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"needs Python 3\.11"):
        patch.setattr(sys, "version_info", (3, 10, 0))
        script["main"]()
