"""Tables for the terminal that never break a figure or a kernel's name, so both can be copied."""

import re
from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_COLOURS = {"met": "green", "passed": "green", "not met": "yellow"}
_COLOURS |= dict.fromkeys(("failed", "incorrect"), "red")
_FIGURE = re.compile(r"-|[-+]?[\d,.]+(e[-+]\d+)?%?|")
_GAP = "  "
_LONG = 16


def print_table(
    console: Console, title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    """Print rows of text. If a terminal is too narrow, the long columns get a line of their own."""
    lines = [list(map(_printable, cells)) for cells in (headings, *rows)]
    columns = list(zip(*lines, strict=True))
    widths = {i: max(map(cell_len, column)) for i, column in enumerate(columns)}
    is_figure = [all(map(_FIGURE.fullmatch, column[1:])) for column in columns]
    while console.is_terminal and sum(widths.values()) + len(_GAP) * len(widths) > console.width:
        if widths[widest := max(widths, key=widths.__getitem__)] < _LONG:
            break
        del widths[widest]

    console.print(Text(_printable(title), "bold"), soft_wrap=True)
    for number, cells in enumerate(lines):
        line = Text(style="dim" if number == 0 else "")
        if len(widths) < len(cells):
            lifted = [cell for i, cell in enumerate(cells) if cell and i not in widths]
            line.append(f"{': '.join(lifted)}\n{_GAP}")
        for i, width in widths.items():
            padding = " " * (width - cell_len(cells[i]))
            text = padding + cells[i] if is_figure[i] else cells[i] + padding
            line.append(text + _GAP, _COLOURS.get(cells[i], ""))
        line.rstrip()
        console.print(line, soft_wrap=True)
    console.print()


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
