"""Writes the files of `profile` and `record`, and sums them up in the terminal."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from hotplug.base.text import counted
from hotplug.cli import output
from hotplug.control import identity
from hotplug.instruments.profile import formats, summary
from hotplug.instruments.profile.formats.naming import shown_path
from hotplug.instruments.profile.model import Profile, merged

_ROWS = 8
_MAX_TEXT_WIDTH = 60


class OutputOptions(NamedTuple):
    """Which instrument `profile` or `record` is to run, and where and how its output goes."""

    instrument: str
    options: dict[str, Any]
    folder: Path
    formats: tuple[str, ...]
    clean: bool
    as_json: bool


def deliver(
    wanted: OutputOptions, results: dict[tuple[str, int], Any], *, stderr: bool = False
) -> None:
    """Write the files and print the summary. `results` is keyed by machine, or "", and pid."""
    if wanted.clean:
        formats.clean(wanted.folder)
    profiles = [result for result in results.values() if isinstance(result, Profile)]
    if profiles:
        profile = merged(profiles)
        facts = _facts(profile) | {"processes": len(profiles)}
        if machines := sorted({machine for machine, _ in results if machine}):
            facts["machines"] = machines
        files = profile.write(wanted.folder, wanted.formats)
    else:
        facts = {
            "results": [
                identity.of({"pid": pid, "machine": machine}) | {"result": each}
                for (machine, pid), each in results.items()
            ]
        }
        name = re.sub(r"[^\w-]", "_", wanted.instrument) + ".json"
        document = json.dumps({"version": 1, "instrument": wanted.instrument} | facts, indent=2)
        files = formats.store(wanted.folder, {name: f"{document}\n".encode()})
    console = output.console(stderr=stderr)
    if wanted.as_json:
        console.out(json.dumps(facts | {"files": [str(file) for file in files]}, indent=2))
        return
    (_show_profile if profiles else _show_results)(console, facts)
    for file in files:
        console.print(output.text(f"wrote {shown_path(str(file))}"), soft_wrap=True)


def _facts(profile: Profile) -> dict[str, Any]:
    whole = profile.seconds

    def amount(seconds: float) -> dict[str, float]:
        return {"seconds": round(seconds, 6), "share": round(seconds / whole, 4)}

    def named(kind: str) -> list[dict[str, Any]]:
        return [{"name": n, **amount(s)} for n, s in summary.by_name(profile, kind).items()]

    plugins = [
        {"plugin": plugin or None, "generation": generation or None, **amount(seconds)}
        for (plugin, generation), seconds in summary.by_plugin(profile).items()
    ]
    lines = [
        {"file": f.file, "line": f.line, "function": f.function, "text": text}
        | {"plugin": f.plugin or None, "generation": f.generation or None, **amount(seconds)}
        for f, seconds, text in summary.hottest_lines(profile)[:50]
    ]
    return {
        "mode": profile.mode,
        "duration": round(profile.duration, 3),
        "samples": profile.samples,
        "margin_of_error": summary.margin_of_error(profile),
        "threads": len(profile.tracks),
        "plugins": plugins,
        "spans": named("span"),
        "operators": named("operator"),
        "lines": lines,
        "notes": summary.notes(profile),
    }


def _show_profile(console: Console, facts: dict[str, Any]) -> None:
    counts = [counted(facts["samples"], "sample")] if facts["samples"] else []
    is_of_tasks = facts["mode"] == "tasks"
    task_seconds = sum(row["seconds"] for row in facts["plugins"])
    counts += [
        f"{task_seconds:,.1f} task-seconds" if is_of_tasks else counted(facts["threads"], "thread")
    ]
    counts += [f"{facts['processes']} processes"] if facts["processes"] > 1 else []
    counts += [counted(len(facts["machines"]), "machine")] if "machines" in facts else []
    mode = "task" if is_of_tasks else facts["mode"]
    heading = f"{mode} time over {facts['duration']:.1f} s: {', '.join(counts)}"
    console.print(output.text(heading))
    _section(console, facts["plugins"], ["plugin"], lambda row: [_owner(row) or "(the program)"])
    _section(console, facts["spans"][:_ROWS], ["span"], lambda row: [row["name"]])
    _section(console, facts["operators"][:_ROWS], ["operator"], lambda row: [row["name"]])
    _section(console, facts["lines"][:_ROWS], ["hottest lines", "", ""], _line_cells)
    console.print()
    none = "no asyncio task or greenlet was waiting" if is_of_tasks else "no thread did any work"
    nothing = [] if facts["threads"] else [f"{none} in that time"]
    for note in nothing + facts["notes"]:
        console.print(output.text(note, "dim"))


def _section(console: Console, rows: list[dict[str, Any]], headings: list[str], cells: Any) -> None:
    table = output.table("share", "time", *headings, right=("share", "time"))
    for row in rows:
        seconds = row["seconds"]
        time = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
        table.add_row(f"{row['share']:.1%}", time, *map(output.text, cells(row)))
    if rows:
        console.print()
        for line in console.render_lines(table, pad=False):
            text = Text.assemble(*((piece.text, piece.style or "") for piece in line))
            text.rstrip()
            console.print(text)


def _line_cells(row: dict[str, Any]) -> list[str]:
    text = row["text"] or f"in {row['function']}"
    shortened = text if len(text) <= _MAX_TEXT_WIDTH else text[: _MAX_TEXT_WIDTH - 3] + "..."
    generation = f"gen {row['generation']}" if row["plugin"] else ""
    return [f"{shown_path(row['file'])}:{row['line']}", generation, shortened]


def _show_results(console: Console, facts: dict[str, Any]) -> None:
    for each in facts["results"]:
        if each["result"] is not None:
            show_value(console, each["result"], each if len(facts["results"]) > 1 else None)


def show_value(console: Console, value: Any, process: identity.Identity | None) -> None:
    """An item or result of an instrument that gives no profile."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = f"{identity.label(process)}: {text}" if process else text
    console.print(output.text(text), soft_wrap=True)


def _owner(row: dict[str, Any]) -> str:
    return f"{row['plugin']} generation {row['generation']}" if row["plugin"] else ""
