"""Rewrite the list of developers in CONTRIBUTORS.md from git's history."""

import re
import subprocess
import sys
from pathlib import Path

LIST = re.compile(r"(?<=<!-- developers -->\n).*(?=<!-- end of developers -->)", re.DOTALL)


def git(repository: Path, *arguments: str) -> str:
    """Run git in the repository, and return what it prints."""
    return subprocess.check_output(["git", *arguments], cwd=repository, encoding="utf-8")


def developers(repository: Path) -> list[str]:
    """List the authors in order of first contribution. A .mailmap can join two spellings."""
    if git(repository, "rev-parse", "--is-shallow-repository").strip() == "true":
        sys.exit("This clone lacks the early history. Fetch it first: git fetch --unshallow")
    log = git(repository, "log", "--reverse", "--author-date-order", "--no-merges", "--format=%aN")
    return list(dict.fromkeys(log.splitlines()))


def update(repository: Path) -> None:
    """Replace the list, and leave the rest of the page alone."""
    page = repository / "CONTRIBUTORS.md"
    names = "".join(f"- {name}\n" for name in developers(repository))
    text, found = LIST.subn(lambda _: f"\n{names}\n", page.read_text(encoding="utf-8"))
    if not found:
        sys.exit(f"{page} has lost the two comments that mark its list of developers")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    update(Path(__file__).resolve().parents[1])
