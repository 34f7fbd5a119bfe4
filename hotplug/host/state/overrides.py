"""The one owner of all that overrules the disk: disabled plugins, rollbacks and fallbacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from hotplug.concurrency.locks import PollingLock
from hotplug.sources.unit import Unit, same_source


class Rollback(NamedTuple):
    """Earlier source that is loaded in place of a plugin's file."""

    units: dict[str, Unit]
    """These are the plugin and the helpers that it imported."""
    over: dict[str, Unit | None]
    """This is what was on disk at the time. When any of it changes, the rollback ends."""
    reason: Literal["operator", "fallback"] = "operator"
    """A fallback lasts for one load, in a worker that cannot load what is on disk."""


class Overrides:
    """What is to be live in spite of the disk.

    Each method that edits it returns the names that may now be different, for
    `HostState.reconsider`. Like the rest of the host's state, it is edited under the state's lock.
    """

    def __init__(self) -> None:
        self.command_lock = PollingLock()
        """A command holds this from its edit to the outcome, so that two cannot undo each other."""
        self._disabled: set[str] = set()
        self._rollbacks: dict[str, Rollback] = {}

    @property
    def disabled(self) -> frozenset[str]:
        return frozenset(self._disabled)

    @property
    def rollbacks(self) -> dict[str, Rollback]:
        """The operator's rollbacks, by plugin."""
        return {n: each for n, each in self._rollbacks.copy().items() if each.reason == "operator"}

    def standing(self) -> dict[str, str]:
        return standing(self.disabled, self.rollbacks)

    def is_disabled(self, name: str) -> bool:
        return name in self._disabled

    def rollback_of(self, name: str) -> Rollback | None:
        """Return the operator's rollback of a plugin, if there is one."""
        rollback = self._rollbacks.get(name)
        return rollback if rollback and rollback.reason == "operator" else None

    def wanted(self, name: str, on_disk: Unit | None) -> Unit | None:
        """Return the unit that should be live under a name."""
        if name in self._disabled:
            return None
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
            self._rollbacks[name] = rollback
        return {unit for each in (before, rollback) if each for unit in each.units}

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

    def end_fallbacks(self, plugins: Iterable[str] | None = None) -> set[str]:
        """End the fallbacks of these plugins, or of all."""
        names: set[str] = set()
        for name in list(self._rollbacks if plugins is None else plugins):
            if not self.rollback_of(name):
                names |= self.set_rollback(name, None)
        return names


def standing(disabled: Iterable[str], rollbacks: Mapping[str, Rollback]) -> dict[str, str]:
    """Return, for each overruled plugin, "disabled" or the digest that it is rolled back to."""
    digests = {name: rollback.units[name].sha256 for name, rollback in rollbacks.items()}
    return digests | dict.fromkeys(disabled, "disabled")
