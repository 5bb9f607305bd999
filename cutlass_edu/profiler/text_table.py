"""Tables for the terminal that never cut a figure or a kernel's name short."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_COLOURS = {"met": "green", "passed": "green", "not met": "yellow"}
_COLOURS |= dict.fromkeys(("failed", "incorrect"), "red")
_FIGURE = re.compile(r"-|[-+]?[\d,.]+(e[-+]\d+)?%?|")


def print_table(
    console: Console, title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    """Print rows of text, with figures to the right. A pipe or a file gets lines of any length."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading, *cells in zip(headings, *rows, strict=True):
        is_figure = all(map(_FIGURE.fullmatch, cells))
        justify = "right" if is_figure else "left"
        table.add_column(heading, justify=justify, no_wrap=is_figure, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(Text(_printable(cell), _COLOURS.get(cell, "")) for cell in row))
    if not console.is_terminal:
        console.width = 1000
    console.print(_printable(title), style="bold", soft_wrap=True)
    console.print(table)
    console.print()


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
