"""How `status` and `check` show plugins: a table, and under it whatever needs attention."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hotplug.base import log
from hotplug.base.files import is_inside
from hotplug.base.text import counted, some
from hotplug.cli import output
from hotplug.cli.views.config_text import config_text
from hotplug.control import identity

Json = dict[str, Any]
STYLES = {
    "live": "green",
    "stale": "yellow",
    "failed": "red",
    "waiting": "yellow",
    "disabled": "dim",
    "trial": "cyan",
    "absent": "red",
}


def versions(hosts: Iterable[Json]) -> dict[str, list[list[Json]]]:
    """For each plugin, its entries in all processes, grouped by those that agree."""
    processes = [(identity.of(host), {p["name"]: p for p in host["plugins"]}) for host in hosts]
    found: dict[str, list[list[Json]]] = {}
    for name in sorted({name for _, plugins in processes for name in plugins}):
        groups: dict[object, list[Json]] = {}
        for process, plugins in processes:
            entry = plugins.get(name, {"name": name, "state": "absent"}) | process
            reason = (entry.get("problem") or {}).get("reason")
            groups.setdefault((state_of(entry), entry.get("sha256"), reason), []).append(entry)
        found[name] = list(groups.values())
    return found


def show(hosts: list[Json], *, in_detail: bool = False, running: bool = True) -> None:
    plugins = versions(hosts)
    is_disputed = any(len(groups) > 1 for groups in plugins.values())
    headings = ["plugin", "state", "generation", "sha256", "errors", "hooks"]
    rows = []
    for groups in plugins.values():
        for group in groups:
            pids = identity.listed(group, hosts).removeprefix("pid ") if len(groups) > 1 else "all"
            rows.append(_cells(group) + [(pids, "")] * is_disputed)
    if rows:
        headings += ["machines" if "machine" in hosts[0] else "pids"] * is_disputed
        output.print_table(headings, rows, right=("generation", "errors"))
    else:
        output.echo("no plugins")
    if lines := list(_remarks(hosts, plugins, in_detail, running)):
        output.echo()
        output.print_lines(lines)


def try_out(result: Json) -> None:
    """Make all the text for one process's result, so that a malformed one raises here."""
    hosts = [result | {"pid": 1, "machine": None}]
    plugins = versions(hosts)
    for [group] in plugins.values():
        _cells(group)
    list(_remarks(hosts, plugins, in_detail=True, running=True))


def generations(group: list[Json]) -> str:
    """Show the range of generations. Each process counts its own loads, so they may differ."""
    numbers = [entry.get("generation", 0) for entry in group]
    low, high = min(numbers), max(numbers)
    return f"{low}-{high}" if low < high else str(high or "-")


def problem_text(headline: str, problem: Json) -> str:
    place = log.short_path(problem["file"] or "")
    if problem["message"].startswith(f"{place}:"):
        place = ""
    place += f":{problem['line']}" if place and problem["line"] else ""
    body = "\n".join(filter(None, [problem.get("detail") or place, problem["message"]]))
    return "\n  ".join([f"{headline} ({problem['reason']})", *body.split("\n")])


def troubles(hosts: list[Json], running: bool = True) -> Iterator[tuple[str, str]]:
    """A report and its style for each problem, however many plugins and processes have it."""
    folders = [(problem, host) for host in hosts for problem in host["problems"]]
    unsaid = {_cause(problem): problem for problem, _ in folders}
    shared: dict[tuple[object, str], list[list[Json]]] = {}
    for group in (group for groups in versions(hosts).values() for group in groups):
        if problem := group[0].get("problem"):
            unsaid.pop(_cause(problem), None)
            shared.setdefault((_cause(problem), where(group, hosts)), []).append(group)
    for problem in unsaid.values():
        having = [host for each, host in folders if each == problem]
        what = "a folder" if problem["file"] else "the program"
        yield problem_text(f"{what} has a problem{where(having, hosts)}", problem), "red"
    for (_, place), groups in shared.items():
        first, *others = sorted(groups, key=_has_the_line, reverse=True)
        text = problem_text(_headline(first) + place, first[0]["problem"])
        if running and first[0]["problem"].get("install"):
            text += f"\n  or with: hotplug install {first[0]['name']}"
        if others:
            text += f"\n  the same for: {some(group[0]['name'] for group in others)}"
        yield text, STYLES.get(first[0]["state"], "")
    yield from _stale_files(hosts)


def patched_files(hosts: list[Json]) -> str | None:
    """Return a line that names the program's own files which have taken their latest save."""
    patches = [each for host in hosts for each in host.get("patches", ())]
    files = {each["file"] for each in patches} - {p["file"] for p in patches if p["problem"]}
    return f"patched: {some(sorted(map(log.short_path, files)))}" if files else None


def _stale_files(hosts: list[Json]) -> Iterator[tuple[str, str]]:
    having: dict[str, list[Json]] = {}
    for host in hosts:
        for each in host.get("patches", ()):
            if each["problem"]:
                text = problem_text(f"{log.short_path(each['file'])}: not patched", each["problem"])
                having.setdefault(text, []).append(host)
    for text, group in having.items():
        yield text.replace("\n", f"{where(group, hosts)}\n", 1), "yellow"


def where(group: list[Json], hosts: list[Json]) -> str:
    """Name the processes of a group, unless it has all of them."""
    return f" {identity.place(group, hosts)}" if len(group) < len(hosts) else ""


def sides(groups: list[list[Json]]) -> str:
    """Say what it is that disagrees."""
    machines = {entry.get("machine") for group in groups for entry in group}
    return "machines" if len(machines) > 1 else "workers"


def state_of(entry: Json) -> str:
    return f"{entry['state']}{', rolled back' if entry.get('rolled_back') else ''}"


def _cause(problem: Json) -> object:
    """Identify a problem without its frames, which differ among a broken helper's importers."""
    return problem["reason"], problem["message"], problem["file"], problem["line"]


def _has_the_line(group: list[Json]) -> bool:
    return is_inside(group[0]["problem"]["file"] or "", group[0]["source"])


def _headline(group: list[Json]) -> str:
    entry = group[0]
    if entry["problem"]["reason"] == "rejected" and entry["state"] == "stale":
        return f"{entry['name']}: generation {generations(group)} keeps serving"
    if entry["problem"]["reason"] == "rejected":
        return f"{entry['name']}: not live"
    what = {
        "stale": f"reload failed, generation {generations(group)} keeps serving",
        "failed": "load failed",
    }.get(entry["state"], entry["state"])
    return f"{entry['name']}: {what}"


def _cells(group: list[Json]) -> list[output.Styled]:
    entry, errors = group[0], _errors(group)
    return [
        (entry["name"], ""),
        (state_of(entry), STYLES.get(entry["state"], "")),
        (generations(group), ""),
        (entry.get("sha256", "")[:8], ""),
        (str(errors), "red" if errors else ""),
        (some(_hooks(group)), ""),
    ]


def _errors(group: list[Json]) -> int:
    return sum(each.get("errors", 0) for each in group)


def _hooks(group: list[Json]) -> list[str]:
    wrapped = [f"around {name}" for name in _in_any(group, "wraps")]
    return _in_any(group, "hooks") + wrapped + _in_any(group, "mounts")


def _remarks(
    hosts: list[Json], plugins: dict[str, list[list[Json]]], in_detail: bool, running: bool
) -> Iterator[tuple[str, str]]:
    if line := patched_files(hosts):
        yield line, ""
    yield from _stuck_and_dead(hosts)
    yield from troubles(hosts, running)
    for name, groups in plugins.items():
        if len(groups) > 1:
            yield f"{name}: the {sides(groups)} disagree; {_remedy(groups)}", "bold red"
        if trials := [each["trial"] for group in groups for each in group if each.get("trial")]:
            yield _trial_text(name, trials), STYLES["trial"]
        for note in _unmatched([each for group in groups for each in group if "hooks" in each]):
            yield f"{name}: {note}", "yellow"
        for group in groups:
            entry = group[0]
            if running:
                yield from ((f"{name}: {note}", "yellow") for note in _notes(group))
            if in_detail and "source" in entry:
                yield f"source: {entry['source']}\nsha256: {entry['sha256']}", ""
                yield f"hooks:  {', '.join(_hooks(group)) or 'none'}", ""
                if entry.get("config") is not None:
                    yield config_text(entry["config"]), ""


def _stuck_and_dead(hosts: list[Json]) -> Iterator[tuple[str, str]]:
    """Report stuck calls and dead jobs, each once for all the processes that have it."""
    having: dict[str, list[Json]] = {}
    for host in hosts:
        for field, what in (("stuck", "stuck"), ("dead_jobs", "a job has died")):
            for each in host.get(field, ()):
                text = problem_text(f"{each['plugin']}: {what}", each["problem"])
                having.setdefault(text, []).append(host)
    for text, group in having.items():
        yield text.replace("\n", f"{where(group, hosts)}\n", 1), "red"


def _trial_text(name: str, trials: list[Json]) -> str:
    """Describe a trial, with the counts of all processes together."""

    def total(field: str) -> int:
        return sum(trial[field] for trial in trials)

    first = trials[0]
    text = (
        f"{name}: {first['sha256'][:8]} is on trial ({first['mode']}): "
        f"{total('errors'):,} of {counted(total('calls'), 'call')} went wrong, "
        f"against {total('serving_errors'):,} of {total('serving_calls'):,}"
    )
    if first["mode"] == "shadow":
        text += f"; {counted(total('differences'), 'difference')}"
    if total("differences"):
        text += f" (`hotplug status {name} --args` shows the first few)"
    return text


def _remedy(groups: list[list[Json]]) -> str:
    name = groups[0][0]["name"]
    if any(group[0]["state"] == "disabled" for group in groups):
        return f"`hotplug enable {name}` or `hotplug disable {name}` settles it"
    if sides(groups) == "machines":
        return f"with --on, `rollback {name} --to SHA256` or `reload {name} --batch N` settles it"
    return f"`hotplug reload {name}` has all load it again"


def _unmatched(entries: list[Json]) -> Iterator[str]:
    """Report a hook only if every process lacks it: a server's first may not import the app."""
    awaiting = entries[0]["awaiting"]
    for hook in _in_all(entries, "awaiting"):
        yield f"{hook}: {awaiting[hook]}"
    for hook in _in_all(entries, "unmatched"):
        guess = next(filter(None, (each["suggestions"].get(hook) for each in entries)), None)
        if hook not in awaiting:
            advice = f"; did you mean {guess!r}?" if guess else ""
            yield f"unmatched: no hook point is named {hook!r}{advice}"


def _notes(group: list[Json]) -> Iterator[str]:
    if errors := _errors(group):
        yield f"calls that raised: {errors:,}; see the program's log"
    yield from _in_all(group, "pending")
    answering = [each for each in group if each.get("hooks")]
    if answering and (uncalled := _in_all(answering, "uncalled")):
        yield f"not called since it loaded: {', '.join(uncalled)}"
    if lingering := max(each.get("lingering", 0) for each in group):
        yield f"retired generations that something still holds in memory: {lingering}"
    yield from _in_any(group, "warnings")


def _in_any(group: list[Json], field: str) -> list[str]:
    return sorted({item for entry in group for item in entry.get(field, ())})


def _in_all(group: list[Json], field: str) -> list[str]:
    return [item for item in _in_any(group, field) if all(item in e[field] for e in group)]
