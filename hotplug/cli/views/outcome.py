"""Prints how a `reload`, `rollback` or other change went, in every process."""

from __future__ import annotations

from collections import Counter

from hotplug.base.text import counted
from hotplug.cli import output
from hotplug.cli.views import plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.control import identity
from hotplug.control.answers import Answers


def conclude(answers: Answers, name: str | None, as_json: bool) -> None:
    """Print the outcome, and exit with 1 unless the change worked everywhere."""
    hosts = hosts_of(answers, name)
    succeeded = bool(hosts) and not answers.faults and all(host["ok"] for host in hosts)
    if as_json:
        output.print_json({"ok": succeeded, "hosts": hosts + errors_of(answers)})
    elif hosts:
        report(hosts, name)
    if hosts:
        mention_ended(answers)
    answers.check()
    if not succeeded:
        raise SystemExit(1)


def hosts_of(answers: Answers, name: str | None) -> list[Json]:
    answers.keep_readable(plugin_table.try_out)
    hosts = [identity.named(worker.identity, result) for worker, result in answers.results.items()]
    for host in hosts:
        host["plugins"] = [plugin for plugin in host["plugins"] if name in (None, plugin["name"])]
    return hosts


def errors_of(answers: Answers) -> list[Json]:
    return [w.identity | {"ok": False, "error": str(e)} for w, e in answers.faults.items()]


def mention_ended(answers: Answers) -> None:
    if ended := sorted((worker.identity for worker in answers.ended), key=identity.key):
        who = identity.listed(ended)
        output.note(f"{who} ended before it had answered; if it crashed, the log may say why")


def report(hosts: list[Json], name: str | None) -> None:
    for text, _ in plugin_table.troubles(hosts):
        output.note(text)
    for text in sorted({host["unstored"] for host in hosts if "unstored" in host}):
        output.note(text)
    plugins = plugin_table.versions(hosts)
    everywhere = f" in {len(hosts)} processes" if len(hosts) > 1 else ""
    if machines := {host["machine"] for host in hosts if "machine" in host}:
        everywhere += f" on {counted(len(machines), 'machine')}"
    if name is None:
        counts = Counter(map(_summary, plugins.values()))
        listed = ", ".join(f"{count} {state}" for state, count in counts.most_common())
        output.echo(f"plugins{everywhere}: {listed or 'none'}")
        if line := plugin_table.patched_files(hosts):
            output.echo(line)
    elif not plugins:
        output.echo(f"{name}: unloaded, its file is gone")
    else:
        for group in (group for group in plugins[name] if not group[0].get("problem")):
            where = plugin_table.where(group, hosts)
            source = f" ({group[0].get('sha256', '')[:8]})" if where and machines else ""
            output.echo(
                f"{name}: {_outcome(group)}{source.removesuffix(' ()')}{where or everywhere}"
            )
            if group[0].get("rolled_back"):
                for warning in group[0].get("warnings", ()):
                    output.note(f"{name}: {warning}")


def _summary(groups: list[list[Json]]) -> str:
    entry = groups[0][0]
    if len(groups) > 1:
        return f"on which the {plugin_table.sides(groups)} disagree"
    if entry.get("trial"):
        return "on trial"
    return "rolled back" if entry["rolled_back"] and entry["state"] == "live" else entry["state"]


def _outcome(group: list[Json]) -> str:
    if group[0].get("trial"):
        return "on trial"
    if group[0]["state"] != "live":
        return str(group[0]["state"])
    back = "rolled back, " if group[0]["rolled_back"] else ""
    return f"{back}generation {plugin_table.generations(group)} is live"
