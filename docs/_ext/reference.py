"""What the API says of a name: its docstring, its notes, and an example with all its imports.

The source is a textbook, so its docstrings are short. What a reference page needs beyond them is
in ``docs/api_notes/LEVEL.txt``, in a docstring's sections, under a line ``## name, name, ...``.
Names that share an entry each get the lines of its ``Args`` that they have a parameter for.
A section ``Types`` says what each ``Any`` of a signature stands for, and ``return`` the result's.
A class's types hold for its methods, and those of the entry ``## *`` for the whole level.
A section ``Methods`` explains the arguments that a method's docstring does not, since many methods
share them. It holds for a class and those derived from it, or under ``## *`` for the level.
In both sections, ``method.name`` speaks of one method alone.
"""

import doctest
import functools
import re
import symtable
import textwrap
from dataclasses import dataclass, field, replace

import griffe
import public
from public import Source

NOTES = public.ROOT / "docs" / "api_notes"
EXAMPLE = re.compile(r"^(?:Examples?:\n|(?=>>> ))", re.MULTILINE)
ARGUMENT = re.compile(r"^ {4}((?:\**\w+, )*\**\w+): .*\n(?: {5,}.*\n)*", re.MULTILINE)
USUAL_IMPORTS = {
    "np": "import numpy as np",
    "torch": "import torch",
    "cuda": "from numba import cuda",
    "ce": "import cutlass_edu as ce",
    "arch": "from cutlass_edu import arch",
}


@dataclass
class Text:
    """The prose and sections of a docstring or a note, with the examples and the types apart."""

    prose: str = ""
    example: str = ""
    types: dict[str, str] = field(default_factory=dict)
    methods: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def parse(text: str) -> "Text":
        """Take a docstring apart. Its example comes last."""
        prose, *rest = EXAMPLE.split(f"{text.strip()}\n", maxsplit=1)
        prose, types = without_section("Types", prose)
        prose, methods = without_section("Methods", prose)
        return Text(prose, textwrap.dedent("".join(rest)), types, methods)

    def __add__(self, other: "Text") -> "Text":
        prose = f"{self.prose}\n{other.prose}"
        tables = self.types | other.types, self.methods | other.methods
        return Text(prose, self.example + other.example, *tables)


def without_section(title: str, prose: str) -> tuple[str, dict[str, str]]:
    """Cut out a section of lines like ``name, name: text``, and give each name's text."""
    section = re.search(rf"^{title}:\n((?: .*\n)+)", prose, re.MULTILINE)
    if not section:
        return prose, {}
    rows = [line.strip().split(": ", 1) for line in section[1].splitlines()]
    table = {name: text for names, text in rows for name in names.split(", ")}
    return prose.replace(section[0], ""), table


def only_for(thing: Source, prose: str) -> str:
    """Leave out of a shared note the arguments that this callable does not have."""
    own = {x.name for x in public.parameters(thing)}

    def kept(argument: re.Match) -> str:
        names = [name for name in argument[1].split(", ") if name.lstrip("*") in own]
        return argument[0].replace(argument[1], ", ".join(names), 1) if names else ""

    return re.sub(r"^Args:\n(?! )", "", ARGUMENT.sub(kept, prose), flags=re.MULTILINE)


@functools.cache
def notes() -> dict[str, Text]:
    """Every note, by the path of the definition that it is about; or by level, for ``## *``."""
    found: dict[str, Text] = {}
    for path in sorted(NOTES.glob("*.txt")):
        things = {}
        for module in reversed(public.levels()[path.stem]):
            things |= public.exported(module)
        for entry in re.split(r"^## ", path.read_text("utf-8"), flags=re.MULTILINE)[1:]:
            heading, body = re.split(r"(?<!,)\n", entry, maxsplit=1)
            note, names = Text.parse(body), heading.replace(",", " ").split()
            if names == ["*"]:
                found[path.stem] = note
                continue
            for name in names:
                if name not in things:
                    raise ValueError(f"{path.name} has a note on {name}, which is not exported")
                prose = only_for(things[name], note.prose) if len(names) > 1 else note.prose
                key = things[name].path
                found[key] = found.get(key, Text()) + replace(note, prose=prose)
    return found


def level_of(thing: Source) -> str:
    """The page that describes a name, or the class that it is a member of."""
    home = public.homes().get(thing.path) or public.homes().get(thing.path.rpartition(".")[0])
    steps = (home or thing.path).split(".")
    return steps[1] if len(steps) > (2 if home else 1) else "top"


def code_of(example: str) -> str:
    """An example without its prompts and results."""
    return "".join(step.source for step in doctest.DocTestParser().get_examples(example))


def free_names(code: str) -> set[str]:
    """The names that some code uses, and neither defines nor imports."""
    tables, used = [symtable.symtable(code, "example", "exec")], set()
    for table in tables:
        tables += table.get_children()
        used |= {x.get_name() for x in table.get_symbols() if x.is_global() and x.is_referenced()}
    return used - {
        x.get_name() for x in tables[0].get_symbols() if x.is_assigned() or x.is_imported()
    }


def public_path(name: str, user: Source) -> str | None:
    """Where to import a name from, for an example of `user`: as near to `user` as there is."""
    nearest = public.find(f"{user.module.path}.{name}")
    if nearest is not None and public.homes().get(nearest.path, "").endswith(f".{name}"):
        return public.homes()[nearest.path]
    paths = [path for path in public.homes().values() if path.endswith(f".{name}")]
    paths = [path for path in paths if path.split(".")[1] == level_of(user)] or paths
    return paths[0] if len(paths) == 1 else None


def with_imports(example: str, thing: Source) -> str:
    """An example that runs in an empty session."""
    needed, modules = free_names(code_of(example)), {}
    for path in sorted(filter(None, (public_path(name, thing) for name in needed))):
        module, _, name = path.rpartition(".")
        modules.setdefault(module, []).append(name)
    lines = [line for name, line in USUAL_IMPORTS.items() if name in needed]
    lines += [f"from {module} import {', '.join(names)}" for module, names in modules.items()]
    return example.replace(">>> ", "".join(f">>> {line}\n" for line in lines) + ">>> ", 1)


def wrapped(thing: griffe.Object) -> Source:
    """The function behind a name like ``linear = define(kernels.linear)``; or else itself."""
    if thing.is_attribute and isinstance(thing.value, griffe.ExprCall) and thing.value.arguments:
        inner = public.find(getattr(thing.value.arguments[0], "canonical_path", ""))
        if inner is not None and inner.is_function and inner.name == thing.name:
            return inner
    return thing


def text_of(thing: Source) -> Text:
    """All that the API says of a module, a name or a member."""
    docstring = wrapped(thing).docstring
    text = shared_notes(thing) + Text.parse(docstring.value if docstring else "")
    text += notes().get(thing.path, Text())
    if thing.is_class:
        text.prose += inherited_arguments(thing, text.prose)
    elif thing.is_function and thing.parent.is_class:
        text.prose += method_arguments(thing, text)
    text.example = with_imports(text.example, thing)
    return text


def shared_notes(thing: Source) -> Text:
    """The types and arguments that a name has from its level, and a member from its classes."""
    owner = thing.parent
    classes = [*reversed(owner.mro()), owner] if owner is not None and owner.is_class else []
    shared = Text()
    for key in level_of(thing), *(each.path for each in classes):
        note = notes().get(key, Text())
        shared.types |= for_one(thing.name, note.types)
        shared.methods |= for_one(thing.name, note.methods)
    return shared


def for_one(method: str, table: dict[str, str]) -> dict[str, str]:
    """A section's rows, in which ``method.name`` takes the place of ``name``."""
    own = {key.partition(".")[2]: x for key, x in table.items() if key.startswith(f"{method}.")}
    return table | own


def method_arguments(method: Source, text: Text) -> str:
    """What the notes say of the arguments that a method's own prose leaves out."""
    names: dict[str, list[str]] = {}
    for name in unexplained(method, text.prose):
        if name in text.methods:
            names.setdefault(text.methods[name], []).append(name)
    rows = "".join(f"    {', '.join(alike)}: {meaning}\n" for meaning, alike in names.items())
    return f"\nArgs:\n{rows}" if rows else ""


def type_of(annotation: object, name: str, text: Text) -> str:
    """A parameter's type, or the result's if `name` is "return", as the page shows it."""
    written = "" if annotation is None else str(annotation)
    return text.types.get(name, written) if written in ("", "Any") else written


def unexplained(thing: Source, prose: str) -> list[str]:
    """The arguments that some prose neither lists, nor names in backquotes."""
    listed = {x.lstrip("*") for row in ARGUMENT.findall(prose) for x in row.split(", ")}
    mentioned = set(re.findall(r"(?<!`)`(\w+)`", prose))
    names = [x.name for x in public.parameters(wrapped(thing)) if not x.name.startswith("_")]
    return [name for name in names if name not in listed | mentioned]


def inherited_arguments(thing: Source, prose: str) -> str:
    """What its base classes say of the arguments that a class's own prose leaves out."""
    missing, rows = set(unexplained(thing, prose)), ""
    for base in reversed(thing.mro()):
        for argument in ARGUMENT.finditer(text_of(base).prose):
            if found := missing & set(argument[1].split(", ")):
                missing, rows = missing - found, rows + argument[0]
    return f"\nInherited:\n{rows}" if rows else ""
