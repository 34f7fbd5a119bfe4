"""`hotplug reload --batch`."""

from __future__ import annotations

from hotplug.base.errors import HotplugError
from hotplug.base.text import counted, some
from hotplug.cli import output
from hotplug.cli.views import outcome, plugin_table
from hotplug.cli.views.plugin_table import Json
from hotplug.fleet.fleet import Fleet
from hotplug.fleet.release import StagedRelease


def release(fleet: Fleet, name: str | None, size: int, as_json: bool) -> None:
    """Progress is shown only in passing, so that a failure to go back is the first line left."""
    staged = StagedRelease(fleet, name, size)
    try:
        with output.console(stderr=True).status("asking the machines") as status:
            staged.run(lambda step: status.update(output.text(step)))
    except KeyboardInterrupt:
        if staged.failed:
            raise HotplugError(
                f"NOT TAKEN BACK, so the release may be serving on {', '.join(staged.reached)}: "
                f"it failed on {some(staged.failed)}, and the command was then interrupted"
            ) from None
        raise HotplugError(
            f"interrupted, with {counted(len(staged.released), 'machine')} released; each serves a "
            "whole version, and running this command again finishes the release"
        ) from None
    _warn_of_those_not_taken_back(staged)
    hosts = outcome.hosts_of(staged.answers, name)
    disputed = [] if staged.failed else _disputed(hosts)
    succeeded = not (staged.failed or disputed or staged.answers.faults)
    if as_json:
        output.print_json(_as_json(staged, hosts, succeeded))
    elif staged.failed:
        _explain_failure(staged, hosts)
    else:
        outcome.report(hosts, name)
        output.echo(f"released to {counted(len(staged.released), 'machine')}, {size} at a time")
    outcome.mention_ended(staged.answers)
    _mention_what_is_left(staged, hosts, disputed)
    if not staged.failed:
        staged.answers.check()
    if not succeeded:
        raise SystemExit(1)


def _warn_of_those_not_taken_back(staged: StagedRelease) -> None:
    having: dict[str, list[str]] = {}
    for machine, why in staged.not_taken_back.items():
        having.setdefault(why, []).append(machine)
    for why, machines in having.items():
        output.note(
            f"NOT TAKEN BACK, so the release may be serving on {', '.join(machines)}: {why}"
        )


def _as_json(staged: StagedRelease, hosts: list[Json], succeeded: bool) -> Json:
    return {
        "not_taken_back": [{"machine": m, "error": e} for m, e in staged.not_taken_back.items()],
        "ok": succeeded,
        "released": staged.released,
        "failed": staged.failed,
        "taken_back": staged.taken_back,
        "untouched": staged.untouched,
        "hosts": hosts + outcome.errors_of(staged.answers),
    }


def _explain_failure(staged: StagedRelease, hosts: list[Json]) -> None:
    output.note(f"the release failed on {some(staged.failed)}, and has stopped")
    for text, _ in plugin_table.troubles(hosts):
        output.note(text)
    if staged.answers.faults:
        try:
            staged.answers.check()
        except HotplugError as error:
            output.note(error)
    if staged.taken_back:
        output.echo(f"back at their earlier source: {some(staged.taken_back)}")
    if staged.untouched:
        output.echo(f"not touched: {some(staged.untouched)}")


def _disputed(hosts: list[Json]) -> list[str]:
    """Return the plugins whose source differs between machines, as when a copy has not arrived."""
    versions = plugin_table.versions(hosts).items()
    return [name for name, groups in versions if len({g[0].get("sha256") for g in groups}) > 1]


def _mention_what_is_left(staged: StagedRelease, hosts: list[Json], disputed: list[str]) -> None:
    if disputed:
        output.note(
            f"the machines now serve different sources of {some(disputed)}; "
            "see `hotplug status` with the same --on, and run this again once all have the files"
        )
    if staged.failed and (earlier := staged.differences()):
        output.note(
            f"the machines already differed in {some(earlier)}, as after a release that was cut "
            "off; `hotplug rollback NAME --to SHA256` brings them together"
        )
    held = {plugin["name"] for host in hosts for plugin in host["plugins"] if plugin["rolled_back"]}
    for name in () if staged.failed else sorted(held):
        output.note(f"{name} stays rolled back; `hotplug reload {name} --batch N` releases it")
