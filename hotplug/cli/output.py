"""Printing for commands. Text from a program or plugin is never taken for markup or escapes."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

import click

from hotplug.base.log import plain

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

_UNWRAPPED = 10_000


def echo(line: object = "") -> None:
    """A line of plain text on stdout."""
    click.echo(_safe(line))


def note(line: object) -> None:
    """A remark on stderr, which leaves stdout to the report."""
    click.echo(f"hotplug: {_safe(line)}", err=True)


def print_json(value: object, *, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2))


def console(*, stderr: bool = False) -> Console:
    """Colours only on a terminal and without NO_COLOR. Piped lines are never wrapped or cut."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def text(value: object, style: str = "") -> Text:
    """Anyone's text, fit for a table's cell or `console().print`."""
    from rich.text import Text

    return Text(_safe(value), style)


def table(*headings: str, right: tuple[str, ...] = ()) -> Table:
    """A table without lines. The columns named in `right` hold numbers."""
    from rich.table import Table

    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return made


def _safe(value: object) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return plain(str(value)).encode(encoding, "backslashreplace").decode(encoding)
