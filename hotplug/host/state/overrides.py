"""The one owner of all that overrules the disk: disables, rollbacks, fallbacks and rejections."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from hotplug.base.errors import Problem
from hotplug.concurrency.locks import PollingLock
from hotplug.host.state.history import GoodSource, checked_time
from hotplug.sources import resource_names
from hotplug.sources.unit import Unit, same_source

MAX_REJECTIONS = 10
"""This many rejections are remembered for each plugin."""


class Rollback(NamedTuple):
    """Earlier source that is loaded in place of a plugin's file."""

    units: dict[str, Unit]
    """These are the plugin and the helpers that it imported."""
    over: dict[str, Unit | None]
    """This is what was on disk at the time. When any of it changes, the rollback ends."""
    reason: Literal["operator", "fallback"] = "operator"
    """A fallback lasts for one load, in a process that cannot load what is on disk."""


class Rejection(NamedTuple):
    """Source that a trial has rejected. It is not loaded again until `hotplug reload NAME`."""

    plugin: str
    digests: dict[str, str]
    """This has the digest of each unit that was on trial together, by the unit's name."""
    problem: Problem
    time: float

    def applies_to(self, units: Mapping[str, Unit]) -> bool:
        return all(name in units and units[name].sha256 == it for name, it in self.digests.items())

    def as_json(self) -> dict[str, Any]:
        """Other releases read this, so the keys are written out and not taken from the classes."""
        problem = self.problem
        place = {"file": problem.file, "line": problem.line, "detail": problem.detail}
        own = {"plugin": self.plugin, "digests": self.digests, "time": self.time}
        return own | place | {"message": problem.message}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Rejection:
        """Raises `LookupError`, `TypeError` or `ValueError` for data of another shape."""
        file, line = data["file"] or None, data["line"] or None
        file, line = file and str(file), line and int(line)
        problem = Problem("rejected", str(data["message"]), file, line, str(data["detail"]))
        digests = {str(name): str(digest) for name, digest in dict(data["digests"]).items()}
        if data["plugin"] not in digests:
            raise ValueError("a rejection must have the digest of its plugin")
        return cls(data["plugin"], digests, problem, checked_time(data["time"]))


class Overrides:
    """What is to be live in spite of the disk.

    Each method that edits it returns the names that may now be different, for
    `HostState.reconsider`. Like the rest of the host's state, it is edited under the state's lock.
    """

    def __init__(self) -> None:
        self.command_lock = PollingLock()
        """A command holds this from its edit to the outcome, so that two cannot undo each other."""
        self.retried_at: dict[str, float] = {}
        """This says when each plugin's rejection was last forgotten, so that no echo renews it."""
        self._disabled: set[str] = set()
        self._rollbacks: dict[str, Rollback] = {}
        self._rejections: dict[str, list[Rejection]] = {}
        self._last_rejected: dict[str, str] = {}
        """The plugins of one change share its digests, or N plugins would hold N copies of N."""
        self._postponed: Callable[[str], bool] | None = None
        """The plugins for which this is true fall back to nothing, as they have never served."""

    @property
    def disabled(self) -> frozenset[str]:
        return frozenset(self._disabled)

    @property
    def rollbacks(self) -> dict[str, Rollback]:
        """The operator's rollbacks, by plugin."""
        return {n: each for n, each in self._rollbacks.copy().items() if each.reason == "operator"}

    @property
    def rejections(self) -> list[Rejection]:
        return [each for own in self._rejections.copy().values() for each in own]

    def rejections_of(self, plugin: str) -> tuple[Rejection, ...]:
        return tuple(self._rejections.get(plugin, ()))

    def standing(self) -> dict[str, str]:
        return standing(self.disabled, self.rollbacks)

    def is_disabled(self, name: str) -> bool:
        return name in self._disabled

    def has_earlier_source(self, name: str) -> bool:
        """Whether a plugin is rolled back, or has fallen back."""
        return name in self._rollbacks

    def rollback_of(self, name: str) -> Rollback | None:
        """Return the operator's rollback of a plugin, if there is one."""
        rollback = self._rollbacks.get(name)
        return rollback if rollback and rollback.reason == "operator" else None

    def wanted(self, name: str, on_disk: Unit | None) -> Unit | None:
        """Return the unit that should be live under a name."""
        if name in self._disabled:
            return None
        if self._postponed and on_disk and on_disk.is_plugin and self._postponed(name):
            on_disk = None
        earlier = (each.units[name] for each in self._rollbacks.values() if name in each.units)
        return next(earlier, on_disk)

    def set_disabled(self, name: str, is_disabled: bool) -> set[str]:
        if is_disabled:
            self._disabled.add(name)
        else:
            self._disabled.discard(name)
        return {name}

    def set_rollback(self, name: str, rollback: Rollback | None) -> set[str]:
        """Begin, replace or, with `None`, end a plugin's rollback."""
        before = self._rollbacks.pop(name, None)
        if rollback:
            over = {each: _without_contents(unit) for each, unit in rollback.over.items()}
            self._rollbacks[name] = rollback._replace(over=over)
        return {unit for each in (before, rollback) if each for unit in each.units}

    def resources(self) -> set[str]:
        """Return the resources whose change would end a rollback or a rejection."""
        names = [name for each in self._rollbacks.values() for name in each.over]
        names += [name for each in self.rejections for name in each.digests]
        return {name for name in names if name.startswith(resource_names.PREFIXES)}

    def complete(self, resource: Unit) -> None:
        """Tell the rollbacks what a resource is on disk, if it was not followed when they began."""
        for rollback in self._rollbacks.values():
            if resource.name in rollback.over and rollback.over[resource.name] is None:
                rollback.over[resource.name] = _without_contents(resource)

    def end_outdated(self, disk: Mapping[str, Unit]) -> set[str]:
        """End each rollback whose files have changed since it began."""
        names: set[str] = set()
        for name, rollback in list(self._rollbacks.items()):
            if not all(same_source(disk.get(each), unit) for each, unit in rollback.over.items()):
                names |= self.set_rollback(name, None)
        return names

    def fall_back(self, name: str, source: dict[str, Unit]) -> set[str]:
        """Have a plugin load this earlier source, unless it is rolled back already."""
        if name in self._rollbacks:
            return set()
        return self.set_rollback(name, Rollback(source, {}, "fallback"))

    def postpone(self, is_postponed: Callable[[str], bool] | None) -> None:
        """Keep some plugins on disk from loading or, with `None`, stop doing so."""
        self._postponed = is_postponed

    def end_fallbacks(self, plugins: Iterable[str] | None = None) -> set[str]:
        """End the fallbacks of these plugins, or of all."""
        names: set[str] = set()
        for name in list(self._rollbacks if plugins is None else plugins):
            if not self.rollback_of(name):
                names |= self.set_rollback(name, None)
        return names

    # A rejection changes no unit. It makes the load of its source fail, before any code runs.

    def rejection_of(self, plugin: str, units: Mapping[str, Unit]) -> Rejection | None:
        """Return what forbids a plugin's load from these units. Earlier source is never refused."""
        if self.has_earlier_source(plugin):
            return None
        return next((it for it in self._rejections.get(plugin, ()) if it.applies_to(units)), None)

    def reject(self, rejection: Rejection) -> None:
        if rejection.digests == self._last_rejected:
            rejection = rejection._replace(digests=self._last_rejected)
        self._last_rejected = rejection.digests
        own = self._rejections.get(rejection.plugin, [])
        others = [each for each in own if each.digests != rejection.digests]
        self._rejections[rejection.plugin] = [*others, rejection][-MAX_REJECTIONS:]

    def forget_rejections(self, plugin: str, units: Mapping[str, Unit]) -> set[str]:
        """Let a plugin load from these units again, and return all the plugins that this frees."""
        ended = [it.digests for it in self._rejections.get(plugin, ()) if it.applies_to(units)]
        freed = {name for digests in ended for name in digests if name in self._rejections}
        for name in freed:
            self.retried_at[name] = time.time()
            self._rejections[name] = [
                it for it in self._rejections[name] if it.digests not in ended
            ]
        return freed


def _without_contents(unit: Unit | None) -> Unit | None:
    """A file that has never loaded may have a secret in it by mistake, so it is never passed on."""
    return unit._replace(files={}) if unit and unit.is_resource else unit


def standing(disabled: Iterable[str], rollbacks: Mapping[str, Rollback]) -> dict[str, str]:
    """Return, for each overruled plugin, "disabled" or the digest that it is rolled back to."""
    digests = {name: GoodSource.of(name, each.units).sha256 for name, each in rollbacks.items()}
    return digests | dict.fromkeys(disabled, "disabled")
