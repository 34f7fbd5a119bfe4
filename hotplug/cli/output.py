"""Printing for commands. Text from a program or plugin is never taken for markup or escapes."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import click

from hotplug.base.log import plain

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

Styled = tuple[str, str]
"""A text, and the name of its style in rich."""

_UNWRAPPED = 10_000
_MAX_FITTED_ROWS = 200
"""rich takes about a millisecond to fit a row to the terminal. Longer tables are only padded."""


def echo(line: object = "") -> None:
    """A line of plain text on stdout."""
    click.echo(_safe(line))


def note(line: object) -> None:
    """A remark on stderr, which leaves stdout to the report."""
    click.echo(f"hotplug: {_safe(line)}", err=True)


def print_json(value: object, *, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def console(*, stderr: bool = False) -> Console:
    """Make a console. It uses colour only on a terminal, and never wraps or cuts piped lines."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED
    no_color = bool(os.environ.get("NO_COLOR"))  # Before 14, rich took an empty value for set.
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=width, no_color=no_color
    )


def text(value: object, style: str = "") -> Text:
    """Make untrusted text fit for a table's cell or `console().print`."""
    from rich.text import Text

    return Text(_safe(value), style)


def table(*headings: str, right: tuple[str, ...] = ()) -> Table:
    """A table without lines. The columns named in `right` hold numbers."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return made


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[Styled]], right: tuple[str, ...] = ()
) -> None:
    """Print a table that may have many thousands of rows."""
    if len(rows) > _MAX_FITTED_ROWS:
        is_right = [heading in right for heading in headings]
        _print_padded([[(heading, "bold") for heading in headings], *rows], is_right)
        return
    made = table(*headings, right=right)
    for row in rows:
        made.add_row(*(text(*cell) for cell in row))
    console().print(made)


def print_lines(lines: Iterable[Styled]) -> None:
    """Print any number of lines, each in its style. The terminal wraps the long ones."""
    paint = _painter()
    click.echo("\n".join(paint(_safe(line), style) for line, style in lines), color=True)


def _print_padded(rows: Sequence[Sequence[Styled]], is_right: Sequence[bool]) -> None:
    from rich.cells import cell_len

    paint, columns = _painter(), []
    for cells, on_right in zip(zip(*rows, strict=True), is_right, strict=True):
        texts = {cell: _safe(cell[0]) for cell in set(cells)}
        width = max(map(cell_len, texts.values()))
        padded = {}
        for cell, shown in texts.items():
            painted, space = paint(shown, cell[1]), " " * (width - cell_len(shown))
            padded[cell] = space + painted if on_right else painted + space
        columns.append([padded[cell] for cell in cells])
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True)), color=True)


def _painter() -> Callable[[str, str], str]:
    """Return a function that styles a text as rich would. It asks rich once for each style."""
    shared = console()

    @functools.cache
    def escapes(style: str) -> list[str]:
        with shared.capture() as captured:
            shared.print(text("|", style), end="")
        return captured.get().split("|")

    return lambda shown, style: shown.join(escapes(style))


def _safe(value: object) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return plain(str(value)).encode(encoding, "backslashreplace").decode(encoding)
