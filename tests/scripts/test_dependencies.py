"""What we import is declared, and no install over older packages can leave a broken set."""

import ast
import sys
import tomllib
from pathlib import Path

import check_colab
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
DISTRIBUTIONS = {"IPython": "ipython", "PIL": "pillow"}
LINUX = {"sys_platform": "linux", "platform_machine": "x86_64"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(module):
    top, *below = module.split(".")
    return canonicalize_name(f"cuda-{below[0]}" if top == "cuda" else DISTRIBUTIONS.get(top, top))


def allows(name, version, extra=None, platform=LINUX):
    wanted = map(Requirement, PROJECT["dependencies"] + EXTRAS.get(extra, []))
    applying = [
        x for x in wanted if x.name == name and (not x.marker or x.marker.evaluate(platform))
    ]
    return all(version in requirement.specifier for requirement in applying)


@pytest.mark.slow
def test_every_imported_package_is_declared():
    files = [
        x for top in ("cutlass_edu", "docs/_ext", "scripts") for x in (ROOT / top).rglob("*.py")
    ]
    ours = {
        "cutlass_edu",
        "tests",
        "probes",
        *(x.stem for x in files if "cutlass_edu" not in x.parts),
    }
    modules = {module for path in files for module in imported(path)}
    used = {
        distribution(x) for x in modules if x.split(".")[0] not in ours | sys.stdlib_module_names
    }
    lines = [*PROJECT["dependencies"], *(line for extra in EXTRAS.values() for line in extra)]
    assert "numpy" in used
    assert used - {canonicalize_name(Requirement(line).name) for line in lines} == set()


@pytest.mark.parametrize("extra", [None, "cu12", "cu13"])
@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("cuda-bindings", "12.9.7"),  # cuda-core 1.3 refuses these two when it is imported.
        ("cuda-bindings", "13.0.3"),
        ("cuda-pathfinder", "1.8.0"),  # It cannot find ptxas.
        ("cuda-core", "1.4.0"),  # Never tried, and its floors rise unannounced.
    ],
)
def test_versions_that_break_numba_cuda_are_replaced(name, version, extra):
    assert not allows(name, version, extra)


def test_an_intel_mac_gets_the_last_numba_that_has_wheels_for_it():
    intel = {"sys_platform": "darwin", "platform_machine": "x86_64"}
    assert allows("numba", "0.62.1", platform=intel) and not allows(
        "numba", "0.63.0", platform=intel
    )
    assert allows("numba", "0.68.1", platform=intel | {"platform_machine": "arm64"})


def test_the_guide_s_steps_for_colab_can_be_read_by_the_script_that_follows_them():
    (line,) = check_colab.recipe("1.2.3")
    assert check_colab.as_shell(line).startswith('python -m pip install "./cutlass_edu-1.2.3-')
