"""CODEOWNERS covers the repository, and nothing else."""

import subprocess
from pathlib import Path

import pytest
from pathspec import GitIgnoreSpec

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


@pytest.fixture(scope="module")
def owners():
    lines = [line.split("#")[0].split() for line in (ROOT / "CODEOWNERS").read_text().splitlines()]
    return {pattern: names for pattern, *names in filter(None, lines)}


def matches(patterns):
    return set(GitIgnoreSpec.from_lines(patterns).match_files(git("ls-files")))


def test_every_path_has_an_owner(owners):
    assert all(owners.values())
    assert set(git("ls-files")) - matches(owners) == set()


def test_every_pattern_matches_a_path(owners):
    assert [pattern for pattern in owners if not matches([pattern])] == []


def test_every_owner_is_in_the_history(owners):
    if git("rev-parse", "--is-shallow-repository") == ["true"]:
        pytest.skip("needs the whole history")
    assert {name for names in owners.values() for name in names} <= set(git("log", "--format=%aE"))
