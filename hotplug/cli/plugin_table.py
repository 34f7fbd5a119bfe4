"""How `status` and `check` show plugins: a table, and under it whatever needs attention."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hotplug.base import log
from hotplug.cli import output

Json = dict[str, Any]
STYLES = {
    "live": "green",
    "stale": "yellow",
    "failed": "red",
    "waiting": "yellow",
    "disabled": "dim",
    "absent": "red",
}
_MOST_PIDS = 6
_MOST_HOOKS = 6


def versions(hosts: Iterable[Json]) -> dict[str, list[list[Json]]]:
    """For each plugin, its entries in all processes, grouped by those that agree."""
    by_pid = {host["pid"]: {p["name"]: p for p in host["plugins"]} for host in hosts}
    found: dict[str, list[list[Json]]] = {}
    for name in sorted({name for plugins in by_pid.values() for name in plugins}):
        groups: dict[object, list[Json]] = {}
        for pid, plugins in by_pid.items():
            entry = plugins.get(name, {"name": name, "state": "absent"}) | {"pid": pid}
            reason = (entry.get("problem") or {}).get("reason")
            groups.setdefault((entry["state"], entry.get("sha256"), reason), []).append(entry)
        found[name] = list(groups.values())
    return found


def show(hosts: list[Json], *, in_detail: bool = False, running: bool = True) -> None:
    console, plugins = output.console(), versions(hosts)
    disputed = [name for name, groups in plugins.items() if len(groups) > 1]
    headings = ["plugin", "state", "generation", "sha256", "errors", "hooks"]
    table = output.table(*headings, *["pids"] * bool(disputed), right=("generation", "errors"))
    for name, groups in plugins.items():
        for group in groups:
            where = [pids(e["pid"] for e in group) if name in disputed else "all"] * bool(disputed)
            table.add_row(*_cells(group), *map(output.text, where))
    lines = list(_remarks(hosts, plugins, in_detail, running))
    if plugins:
        console.print(table)
    else:
        output.echo("no plugins")
    if lines:
        output.echo()
    for line, style in lines:
        console.print(output.text(line, style), soft_wrap=True)


def pids(numbers: Iterable[int]) -> str:
    listed = list(map(str, numbers))
    more = f" and {len(listed) - _MOST_PIDS} more" if len(listed) > _MOST_PIDS else ""
    return ", ".join(listed[:_MOST_PIDS]) + more


def generations(group: list[Json]) -> str:
    """Each process counts its own loads, so one that started later has a lower number."""
    numbers = [entry.get("generation", 0) for entry in group]
    low, high = min(numbers), max(numbers)
    return f"{low}-{high}" if low < high else str(high or "-")


def problem_text(headline: str, problem: Json) -> str:
    place = log.short_path(problem["file"] or "")
    place += f":{problem['line']}" if place and problem["line"] else ""
    body = "\n".join(filter(None, [problem.get("detail") or place, problem["message"]]))
    return "\n  ".join([f"{headline} ({problem['reason']})", *body.split("\n")])


def trouble(group: list[Json]) -> str:
    """The report of a group that has a problem."""
    entry = group[0]
    headline = {
        "stale": f"reload failed, generation {generations(group)} keeps serving",
        "failed": "load failed",
    }.get(entry["state"], entry["state"])
    return problem_text(f"{entry['name']}: {headline}", entry["problem"])


def _cells(group: list[Json]) -> list[Any]:
    entry = group[0]
    state = entry["state"] + (", rolled back" if entry.get("rolled_back") else "")
    errors = sum(each.get("errors", 0) for each in group)
    hooks = _hooks(group)
    more = [f"and {len(hooks) - _MOST_HOOKS} more"] if len(hooks) > _MOST_HOOKS else []
    return [
        output.text(entry["name"]),
        output.text(state, STYLES.get(entry["state"], "")),
        output.text(generations(group)),
        output.text(entry.get("sha256", "")[:8]),
        output.text(errors, "red" if errors else ""),
        output.text(", ".join(hooks[:_MOST_HOOKS] + more)),
    ]


def _hooks(group: list[Json]) -> list[str]:
    return _in_any(group, "hooks") + [f"around {name}" for name in _in_any(group, "wraps")]


def _remarks(
    hosts: list[Json], plugins: dict[str, list[list[Json]]], in_detail: bool, running: bool
) -> Iterator[tuple[str, str]]:
    problems = (problem for host in hosts for problem in host.get("problems", ()))
    for text in dict.fromkeys(problem_text("a folder has a problem", p) for p in problems):
        yield text, "red"
    for name, groups in plugins.items():
        if len(groups) > 1:
            yield f"{name}: the workers disagree; `hotplug reload` has all look again", "bold red"
        for group in groups:
            entry = group[0]
            if entry.get("problem"):
                yield trouble(group), STYLES.get(entry["state"], "")
            for note in _notes(group, running):
                yield f"{name}: {note}", "yellow"
            if in_detail and "source" in entry:
                yield f"source: {entry['source']}\nsha256: {entry['sha256']}", ""
                yield f"hooks:  {', '.join(_hooks(group)) or 'none'}", ""


def _notes(group: list[Json], running: bool) -> Iterator[str]:
    """A server's first process often never imports the app, so its lack of hooks is no news."""
    entry = group[0]
    awaiting = entry.get("awaiting", {})
    for hook in _in_all(group, "awaiting"):
        yield f"{hook}: {awaiting[hook]}"
    for hook in _in_all(group, "unmatched"):
        guess = next(filter(None, (each["suggestions"].get(hook) for each in group)), None)
        if hook not in awaiting:
            advice = f"; did you mean {guess!r}?" if guess else ""
            yield f"unmatched: no hook point is named {hook!r}{advice}"
    if (entry.get("problem") or {}).get("install"):
        yield f"`hotplug install {entry['name']}` installs what it needs"
    if running:
        yield from _in_all(group, "pending")
        answering = [each for each in group if each.get("hooks")]
        if answering and (uncalled := _in_all(answering, "uncalled")):
            yield f"not called since it loaded: {', '.join(uncalled)}"
        if lingering := max(each.get("lingering", 0) for each in group):
            yield f"retired generations that something still holds in memory: {lingering}"


def _in_any(group: list[Json], field: str) -> list[str]:
    return sorted({item for entry in group for item in entry.get(field, ())})


def _in_all(group: list[Json], field: str) -> list[str]:
    return [item for item in _in_any(group, field) if all(item in e[field] for e in group)]
