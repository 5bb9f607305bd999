import runpy
import subprocess
from pathlib import Path

update = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "contributors.py"))["update"]
PAGE = "Before\n<!-- developers -->\n{}<!-- end of developers -->\nAfter\n"


def test_developers_are_listed_once_in_order_of_first_commit(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for name in ("Z", "A", "Z", "M"):
        identity = ["-c", f"user.name={name}", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        commit = ["commit", "-qm", "Work", "--allow-empty", f"--author={name} <>"]
        subprocess.run(["git", *identity, *commit], cwd=tmp_path, check=True)
    page = tmp_path / "CONTRIBUTORS.md"
    page.write_text(PAGE.format("- Stale\n"))
    update(tmp_path)
    assert page.read_text() == PAGE.format("\n- Z\n- A\n- M\n\n")
