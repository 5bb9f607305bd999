"""Each public function and class can be called from its page of the API."""

import doctest
import re

import pytest

pytest.importorskip("griffe")
import public
import reference
import topics
import uses

from cutlass_edu import arch
from cutlass_edu.runtime.instruction import Instruction

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("api")]
LEVELS = ["top", *" ".join(public.GROUPS.values()).split()]


def things_of(level):
    """A page's names, by their public paths."""
    things = {home: public.find(path) for path, home in public.homes().items()}
    return {home: x for home, x in sorted(things.items()) if reference.level_of(x) == level}


def members_of(things):
    classes = {home: x for home, x in things.items() if x.is_class}
    return {
        f"{home}.{name}": member
        for home, owner in classes.items()
        for name, member in public.shown_members(owner).items()
    }


def faults_of(thing):
    text, function = reference.text_of(thing), reference.wrapped(thing)
    if not (function.is_function or function.is_class):
        return
    if names := reference.unexplained(thing, text.prose):
        yield f"does not explain {names}"
    written = {x.name: x.annotation for x in public.parameters(function)}
    written |= {"return": function.returns} if function.is_function else {}
    if names := [x for x in written if reference.type_of(written[x], x, text) in ("", "Any")]:
        yield f"gives no type for {names}"
    # A method's example is its class's.
    if not (text.example or thing.parent.is_class or thing.path in uses.first_uses()):
        yield "has no example, and no lesson or guide uses it"
    found = getattr(arch, thing.name, None) if reference.level_of(thing) == "arch" else None
    if isinstance(found, Instruction) and not isinstance(found.ptx, str):
        if not re.search(r"``[a-z]\w*\.[\w.:]+", text.prose):
            yield "does not name its PTX"


def test_every_level_has_a_page():
    assert not public.unplaced()


def test_a_name_with_no_heading_stops_the_build():
    things = {name: public.find(f"cutlass_edu.layout.{name}") for name in ("coalesce", "Layout")}
    assert list(topics.by_topic("layout", things).values()) == [["Layout"], [], ["coalesce"]]
    with pytest.raises(ValueError, match=r"no heading in torch for \['Layout', 'coalesce'"):
        topics.by_topic("torch", things)


@pytest.mark.parametrize("level", LEVELS)
def test_arguments_types_and_an_example(level):
    """What is missing goes in the docstring, or in docs/api_notes: see docs/_ext/reference.py."""
    things = things_of(level)
    things |= members_of(things)
    faults = [f"{home} {x}" for home, thing in things.items() for x in faults_of(thing)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("level", LEVELS)
def test_examples_run_as_pasted(level, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_EDU_BACKEND", "sim")
    monkeypatch.chdir(tmp_path)
    things = things_of(level)
    things |= members_of(things)
    things |= {module.path: module for module in public.levels().get(level, [])}
    examples = {reference.text_of(thing).example: home for home, thing in things.items()}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example, home in examples.items():
        if "import torch" in example:
            pytest.importorskip("torch")
        session = {"__name__": "__main__"}
        runner.run(doctest.DocTestParser().get_doctest(example, session, home, None, 0))
    assert not runner.failures


def test_a_use_is_followed_through_imports_and_not_guessed_from_a_word():
    cells = ["from cutlass_edu import arch as a\nfrom operator import add", "a.mul(add(1, 2), 3)"]
    found = uses.used_by(cells) & public.homes().keys()
    assert found == {"cutlass_edu.arch.arithmetic.mul"}


def test_what_is_missing_is_found(monkeypatch):
    monkeypatch.setattr(reference, "notes", dict)
    monkeypatch.setattr(uses, "first_uses", dict)
    assert list(faults_of(public.find("cutlass_edu.arch.shared_load"))) == [
        "does not explain ['fragment', 'array', 'index']",
        "has no example, and no lesson or guide uses it",
        "does not name its PTX",
    ]
    release = public.shown_members(public.find("cutlass_edu.threadblock.Pipeline"))["release"]
    assert list(faults_of(release)) == ["does not explain ['position']"]
