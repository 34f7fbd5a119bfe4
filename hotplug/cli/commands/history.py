"""`hotplug history`."""

from __future__ import annotations

import difflib
import os
import time
from collections.abc import Iterator

import click

from hotplug.base import log
from hotplug.base.text import some
from hotplug.cli import histories, output, remote
from hotplug.cli.histories import ProgramHistory, Row
from hotplug.cli.scope import CommandScope, scope_options
from hotplug.control import identity
from hotplug.host.state.history import SHOWN_DIGITS

_STYLES = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("name", shell_complete=remote.complete_plugin)
@click.option("--diff", is_flag=True, help="Show what each source changed.")
@scope_options
@remote.json_option
def history(name: str, diff: bool, scope: CommandScope, as_json: bool) -> None:
    """List the last 10 sources of a plugin that served.

    The newest comes first. `hotplug rollback NAME --to SHA256` goes back to any of them.

    \b
    Examples:
      hotplug history hello
      hotplug history hello --diff
    """
    found = histories.of_answers(scope.ask("history", {"name": name}), name)
    if diff:
        _add_diffs(scope, found, name)
    if as_json:
        output.print_json({"history": found.rows})
    elif not found.rows:
        output.echo(f"{name}: no source has served yet")
    elif diff:
        output.print_lines(line for row in found.rows for line in _with_diff(row))
    else:
        _print_table(found.rows)
    for digest, lacking in found.lacking.items():
        output.note(f"{digest[:SHOWN_DIGITS]} is not in the history of {identity.listed(lacking)}")
    for error in found.errors:
        output.note(error)
    if found.errors:
        raise SystemExit(1)


def _print_table(rows: list[Row]) -> None:
    cells = [
        [
            (row["sha256"][:SHOWN_DIGITS], ""),
            (_time(row), ""),
            ("serving" if row["serving"] else "", "green"),
            (some(_changed_units(row, earlier)) if earlier else "", ""),
        ]
        for row, earlier in zip(rows, [*rows[1:], None], strict=True)
    ]
    output.print_table(["sha256", "since", "state", "changed"], cells)


def _changed_units(row: Row, earlier: Row) -> list[str]:
    new, old = row["units"], earlier["units"]
    changed = (name for name in {*new, *old} if new.get(name, "") != old.get(name, ""))
    return sorted(map(os.path.basename, changed))


def _time(row: Row) -> str:
    if row["time"] is None:
        return "unknown"
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"]))


def _add_diffs(scope: CommandScope, found: ProgramHistory, name: str) -> None:
    """Give each row a "diff" against the source before it, or `None` if there is none."""
    exchange = scope.ask_one(found.fullest, "history", {"name": name, "texts": True})
    exchange.check()
    texts = {row["sha256"]: row for row in exchange.results[found.fullest]}
    for row in found.rows:
        row["diff"] = "".join(f"{line}\n" for line in _diff(texts.get(row["sha256"], {}))) or None


def _diff(row: Row) -> Iterator[str]:
    if "unavailable" in row:
        yield f"not shown: {row['unavailable']}"
    for file in row.get("files", ()):
        path = log.short_path(file["path"])
        if "withheld" in file:
            yield f"{path} changed, and is not shown because {file['withheld']}"
            continue
        before, after = file["before"], file["after"]
        names = [os.devnull if lines is None else path for lines in (before, after)]
        if lines := list(difflib.unified_diff(before or [], after or [], names[0], names[1])):
            yield from (line.removesuffix("\n") for line in lines)
        else:
            yield f"{path} changed, but no line of its text did"


def _with_diff(row: Row) -> Iterator[output.Styled]:
    state = "  serving" if row["serving"] else ""
    yield f"{row['sha256'][:SHOWN_DIGITS]}  {_time(row)}{state}", "bold"
    for line in (row["diff"] or "there is no earlier source to compare it with\n").split("\n"):
        yield line, _STYLES.get(line[:1], "")
