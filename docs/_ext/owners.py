"""Show CODEOWNERS on the contributors page, as a table."""

import itertools

from sphinx.application import Sphinx

MARK = "<!-- CODEOWNERS -->"


def owners_table(codeowners: str) -> str:
    """A row for each area: a paragraph of patterns, under a comment that names it."""
    rows = ["| Area | Paths | Owners |", "|---|---|---|"]
    for title, *lines in map(str.splitlines, codeowners.strip().split("\n\n")):
        if rules := [line.split() for line in lines if not line.startswith("#")]:
            paths = " ".join(f"`{pattern}`" for pattern, *_ in rules)
            owners = dict.fromkeys(itertools.chain(*(names for _, *names in rules)))
            rows.append(f"| {title.lstrip('# ')} | {paths} | {', '.join(owners)} |")
    return "\n".join(rows)


def fill_in(app: Sphinx, docname: str, source: list[str]) -> None:
    """Put the table where a page asks for it."""
    if MARK in source[0]:
        path = app.srcdir.parent / "CODEOWNERS"
        app.env.note_dependency(str(path))
        source[0] = source[0].replace(MARK, owners_table(path.read_text(encoding="utf-8")))


def setup(app: Sphinx) -> None:
    """Hook into the build."""
    app.connect("source-read", fill_in)
