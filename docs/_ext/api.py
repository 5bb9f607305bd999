"""Write the API's pages: every name in an ``__all__``, ordered by level.

The source is read and not run, so a device function shows the signature that it was written
with, an instruction shows its operand kinds, and PyTorch need not be installed.
"""

import re
import textwrap
from typing import Any

import griffe
import public
import reference
from docutils import nodes
from generated import write_folder
from public import PACKAGE, Source
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.ext.napoleon import GoogleDocstring
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.nodes import make_refnode
from topics import by_topic
from uses import first_uses

from cutlass_edu import arch
from cutlass_edu.runtime.instruction import Instruction

INTRODUCTION = """\
After ``import cutlass_edu as ce``, most programs need only :doc:`top`: `ce.gemm`,
`ce.grouped_gemm`, `ce.plan` and `ce.launch`. The levels below it are for building kernels.
A name that is not on these pages is private, and may change.

*Device code* is called from a kernel. So is an *instruction*, which is inline PTX; its annotations
are the operand kinds that `instruction` explains. Each example runs with no GPU, as
pasted into a notebook or a file; the button in its corner copies it without the prompts.

A few words in the signatures stand for several types:

=============== ======================================================================
``AnyArray``    An array of NumPy, PyTorch, CuPy, JAX, Numba or any DLPack producer.
``TypeLike``    What `element_type` takes, such as ``"bf16"`` or ``np.float32``.
``Stream``      A stream of PyTorch, CuPy or Numba, or its handle as an integer.
``Kernel``      A ``@cuda.jit`` function.
``Number``      A Python or NumPy number, or one in a register.
``Argument``    What `launch` passes to a kernel: an array, a number, None, a `Part`,
                a `TensorMap`, or a tuple of those.
=============== ======================================================================

"""


def heading(text: str, rule: str) -> str:
    """A section's title."""
    return f"{text}\n{rule * len(text)}\n\n"


def indented(text: str) -> str:
    """The body of a directive."""
    return textwrap.indent(text, "   ")


def summary(thing: Source) -> str:
    """The first line of a docstring."""
    return thing.docstring.value.splitlines()[0] if thing.docstring else ""


def signature(function: Source, text: reference.Text) -> str:
    """The parameters as they were written, with the notes' types in place of ``Any``."""
    words, kinds = [], griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    for parameter in public.parameters(function):
        if parameter.kind is kinds.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        kind = reference.type_of(parameter.annotation, parameter.name, text)
        word = stars.get(parameter.kind, "") + parameter.name + (f": {kind}" if kind else "")
        word += f" = {parameter.default}" if parameter.default and word[0] != "*" else ""
        words += [] if parameter.name.startswith("_") else [word]
    return f"({', '.join(words)})"


def call(thing: Source, text: reference.Text) -> str:
    """What follows a name: how to call it, or its type."""
    if thing.is_function:
        result = reference.type_of(thing.returns, "return", text)
        return signature(thing, text) + (f" -> {result}" if result else "")
    if not thing.is_class:
        return f"\n   :type: {thing.annotation}" if thing.annotation else ""
    return signature(thing, text) if public.parameters(thing) else ""


def nature(thing: Source) -> str:
    """What a signature does not say: that this is device code, or what a class derives from."""
    if thing.is_class:
        bases = [f"`{base}`" for base in map(str, thing.bases) if base not in ("NamedTuple", "ABC")]
        return f"A kind of {' and '.join(bases)}." if bases else ""
    decorators = " ".join(x.callable_path for x in getattr(thing, "decorators", ()))
    found = getattr(arch, thing.name, None) if thing.path.startswith(f"{PACKAGE}.arch.") else None
    if isinstance(found, Instruction):
        older = ", and emulated before that" if found.otherwise else ""
        where = "only on" if found.until == found.since else "from"
        text = " ".join(found.ptx.split()) if isinstance(found.ptx, str) else ""
        ptx = f" PTX: ``{text}``" if text else ""
        return f"Instruction, {where} sm_{found.since}{older}.{ptx}"
    if "cuda.jit" in decorators:
        return "Kernel."
    return "Device code." if "device_function" in decorators or "builtin" in decorators else ""


def usage(thing: Source) -> str:
    """How to import a name, and where to see it used."""
    module, _, name = public.homes()[thing.path].rpartition(".")
    link = first_uses().get(thing.path, "")
    is_needed = link.startswith(":doc:") or not reference.text_of(thing).example
    return f"``from {module} import {name}``" + (f" · used in {link}" if link and is_needed else "")


class Writer:
    """Turns modules into pages. A name is described by the first module that exports it."""

    def __init__(self, app: Sphinx) -> None:
        self.config = app.config

    def prose(self, thing: Source) -> str:
        """A docstring, its notes and its example, as reStructuredText."""
        text = reference.text_of(thing)
        return f"{GoogleDocstring(text.prose, self.config)}\n\n{text.example}\n\n"

    def entry(self, name: str, thing: Source, kind: str, footer: str = "") -> str:
        """One name, and a class's members below it."""
        body = f".. rst-class:: nature\n\n{nature(thing)}\n\n" if nature(thing) else ""
        body += self.prose(thing)
        body += f".. rst-class:: nature\n\n{footer}\n\n" if footer else ""
        if kind == "data" and not thing.docstring:
            body += f".. code-block:: python\n\n{indented(thing.source)}\n\n"
        elif kind == "class":
            for key, member in public.shown_members(thing).items():
                other = "property" if "property" in member.labels else "attribute"
                body += self.entry(key, member, "method" if member.is_function else other)
        calling = call(reference.wrapped(thing), reference.text_of(thing))
        return f".. py:{kind}:: {name}{calling}\n\n{indented(body)}\n"

    def section(self, module: griffe.Module, rule: str) -> str:
        """A module's names. A submodule whose names are all described already has no section."""
        things = public.exported(module)
        homes = {name: public.homes()[thing.path] for name, thing in things.items()}
        own = [name for name, home in homes.items() if home == f"{module.path}.{name}"]
        if not own and rule != "=":
            return ""
        text = heading(f"``{module.path.replace(PACKAGE, 'ce')}``", rule)
        text += f".. py:module:: {module.path}\n\n{self.prose(module)}"
        if links := [f"`~{home}`" for name, home in homes.items() if name not in own]:
            text += f"Also here: {', '.join(links)}.\n\n"
        topics = by_topic(module.path.removeprefix(f"{PACKAGE}."), {x: things[x] for x in own})
        for title, names in topics.items():
            text += heading(title, "-" if rule == "=" else "~") if title else ""
            for file in {things[name].module.path: things[name].module for name in names}.values():
                # In arch, a file's docstring has the rules that its instructions share.
                text += self.prose(file) if title and file.parent.name == "arch" else ""
            for name in names:
                thing = things[name]
                other = "function" if reference.wrapped(thing).is_function else "data"
                text += self.entry(name, thing, "class" if thing.is_class else other, usage(thing))
        return text


def write_pages(app: Sphinx) -> None:
    """Write docs/api/: an index, a page for the package, and a page for each level."""
    for name in public.unplaced():
        logging.getLogger(__name__).warning(f"{PACKAGE}.{name} has no place in public.GROUPS")
    writer, levels = Writer(app), public.levels()
    pages = {
        name: writer.section(first, "=") + "".join(writer.section(x, "-") for x in rest)
        for name, (first, *rest) in levels.items()
    }
    pages["index"] = heading("API", "=") + INTRODUCTION
    for title, names in public.GROUPS.items():
        listed = [name for name in names.split() if name in levels]
        rows = (f":doc:`{name}`\n   {summary(public.package()[name])}\n" for name in listed)
        pages["index"] += heading(title, "-") + "".join(rows) + "\n"
    pages["index"] += ".. toctree::\n   :hidden:\n\n" + indented("\n".join(levels))
    write_folder(app.srcdir / "api", {f"{name}.rst": text for name, text in pages.items()})


def defining_module(app: Sphinx, module: str, name: str) -> str:
    """Tell viewcode which file a name is written in."""
    return reference.wrapped(public.find(f"{module}.{name}")).module.path


def read_source(app: Sphinx, module: str) -> tuple[str, dict]:
    """Give viewcode a module's text without importing it."""
    stem = app.srcdir.parent.joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    analyzer = ModuleAnalyzer.for_file(str(path), module)
    analyzer.find_tags()
    return analyzer.code, analyzer.tags


def link_short_name(app: Sphinx, env: Any, node: pending_xref, text: nodes.Element) -> Any:
    """Let a docstring say `Fragment` or `runtime.Array` wherever that names one thing."""
    if node.get("refdomain") != "py":
        return None
    name, objects = node["reftarget"].removeprefix("ce."), env.domains["py"].objects
    ends = [path for path in objects if path.endswith(f".{name}")]
    # A bare word in lower case may be a parameter, which must not lead to some class's method.
    ends = [path for path in ends if path[: -len(name)].islower()]
    if len(ends) != 1:
        return None
    target = objects[ends[0]]
    return make_refnode(app.builder, node["refdoc"], target.docname, target.node_id, text, ends[0])


def mend_links_back(app: Sphinx, page: str, template: str, context: dict, _: Any) -> None:
    """Viewcode assumes that one module exports all of a file's names, and links back by it."""
    objects = app.env.domains["py"].objects

    def mended(link: re.Match) -> str:
        start, docname, path = link.groups()
        if path not in objects:
            name = path.rpartition(".")[2]
            on_page = (other for other, found in objects.items() if found.docname == docname)
            path = min((other for other in on_page if other.endswith(f".{name}")), key=len)
        return f"{start}{path}"

    if page.startswith("_modules/"):
        pattern = r'(viewcode-back" href="[./]*(api/\w+)\.html#)([\w.]+)'
        context["body"] = re.sub(pattern, mended, context["body"])


def always_outdated(app: Sphinx, env: Any, *_: set[str]) -> list[str]:
    """The API's pages link to lines of the source, which may move while the pages stay the same."""
    return [docname for docname in env.found_docs if docname.startswith("api/")]


def setup(app: Sphinx) -> None:
    """Hook into the build."""
    app.connect("builder-inited", write_pages)
    app.connect("env-get-outdated", always_outdated)
    app.connect("viewcode-follow-imported", defining_module)
    app.connect("viewcode-find-source", read_source)
    app.connect("missing-reference", link_short_name)
    app.connect("html-page-context", mend_links_back)
