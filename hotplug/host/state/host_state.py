"""What a host knows: what is on disk, what should be live, and what is.

`HostState.lock` guards all of it. No plugin code runs under that lock, and no hook call takes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

from hotplug.base.errors import LoadError, Problem
from hotplug.concurrency import locks
from hotplug.hooks.model.provider import GenerationState
from hotplug.hooks.registry import Registry
from hotplug.host.state.settings import Settings
from hotplug.loading.generation import Generation, Scope
from hotplug.loading.lifetime import KeepStore
from hotplug.loading.requirements import needs
from hotplug.loading.requirements.metadata import read_needs
from hotplug.sources.unit import Unit, same, same_source


class Failure(NamedTuple):
    """Why a name is not as it should be, and what is worth another try."""

    problem: Problem
    watches: frozenset[str] = frozenset()
    """A change to any of these names is."""
    retry: Callable[[], bool] | None = None
    """So is this turning true."""
    culprit: str | None = None
    """The unit whose problem it is, if that is another."""


class PluginRecord:
    """One plugin or helper, through all its generations."""

    def __init__(self, name: str, is_plugin: bool, store: KeepStore) -> None:
        self.name, self.is_plugin, self.store = name, is_plugin, store
        self.live: Generation | None = None
        self.failure: Failure | None = None
        self.reported: object = None
        self.verdict: tuple[Unit, Problem] | None = None
        """A load of this unit has hung: the change that takes over must not try it again."""
        self.good: list[dict[str, Unit]] = []
        """The last two different sources that went live, each with its helpers."""

    @property
    def serving(self) -> Generation | None:
        return self.live if self.live and not self.live.mismatch else None


class Rollback(NamedTuple):
    units: dict[str, Unit]
    over: dict[str, Unit | None]
    """What was on disk. When any of it changes, the rollback ends."""


class HostState:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self.settings, self.registry = settings, registry
        self.lock = locks.native_rlock()
        self.prefix = ""
        self.records: dict[str, PluginRecord] = {}
        self.counts: dict[str, int] = {}
        """How many generations of each name have gone live. It outlasts the name's file."""
        self.disk: dict[str, Unit] = {}
        self.disabled: set[str] = set()
        self.rollbacks: dict[str, Rollback] = {}
        self.units: Mapping[str, Unit] = {}
        """What should be live: the disk, as the operator overrules it. Replaced, never edited."""
        self.former: dict[str, str] = {}
        """The earlier name of each renamed plugin, for as long as that may still be live."""
        self.claimed: set[str] = set()
        """The names that running changes are dealing with."""
        self.fixed: dict[str, Unit] = {}
        """Installed packages that Python's own importer has loaded, as they then were."""
        self.on_live: Callable[[Generation], None] = lambda generation: None
        self._stores: WeakValueDictionary[str, KeepStore] = WeakValueDictionary()

    def record(self, unit: Unit) -> PluginRecord:
        if unit.name not in self.records:
            store = self._stores.setdefault(unit.name, KeepStore())
            store.is_wanted = True
            self.records[unit.name] = PluginRecord(unit.name, unit.is_plugin, store)
        return self.records[unit.name]

    def forget(self, name: str) -> None:
        store = self.records.pop(name).store
        if self._stores.get(name) is store:  # or else a renamed successor has it
            store.give_up()

    def stores(self) -> list[KeepStore]:
        return list(self._stores.values())

    def live(self, name: str) -> Generation | None:
        record = self.records.get(name)
        return record.live if record else None

    def update(self, changes: Mapping[str, Unit | None], renames: Mapping[str, str]) -> set[str]:
        """Take in what a scan found, and return the names that are now to be different."""
        for name, unit in changes.items():
            self.disk.update({name: unit}) if unit else self.disk.pop(name, None)
        for new, old in renames.items():
            if old in self._stores and new not in self.records:
                self._stores[new] = self._stores.pop(old)
        former = self.former | {new: self.former.get(old, old) for new, old in renames.items()}
        self.former = {
            new: old
            for new, old in former.items()
            if new in self.disk and old in self.records and old not in self.disk
        }
        names = set(changes)
        for name, (_, over) in list(self.rollbacks.items()):
            if any(not same_source(self.disk.get(each), unit) for each, unit in over.items()):
                names.update(self.rollbacks.pop(name).units)
        return self.reconsider(names)

    def reconsider(self, names: Iterable[str]) -> set[str]:
        """Work out `units` anew for these names, and return those for which it changed."""
        units, changed = dict(self.units), set()
        for name in names:
            pinned = (r.units[name] for r in self.rollbacks.values() if name in r.units)
            unit = None if name in self.disabled else next(pinned, self.disk.get(name))
            if not same(unit, units.get(name)):
                units.update({name: unit}) if unit else units.pop(name)
                changed.add(name)
        self.units = units
        return changed

    def affected(self, seeds: Iterable[str]) -> set[str]:
        """The seeds, and every name that a change to them could alter."""
        watchers: dict[str, list[str]] = {}
        for record in self.records.values():
            live = record.live
            if live and (live.imports or live.retry_on or live.needs.plugins):
                for name in (*live.imports, *live.retry_on, *live.needs.plugins):
                    watchers.setdefault(name, []).append(record.name)
            if record.failure:
                for name in record.failure.watches:
                    watchers.setdefault(name, []).append(record.name)
        found, todo = set(seeds), list(seeds)
        while todo and watchers:
            new = set(watchers.get(todo.pop(), ())) - found
            found |= new
            todo += new
        return found

    def new_generation(self, unit: Unit, scope: Scope) -> Generation:
        number = self.counts.get(unit.name, 0) + 1
        generation = Generation(unit, number, scope, self.registry, self.record(unit).store)
        generation.required = unit.name in self.settings.require
        return generation

    def absent(self, name: str) -> ModuleNotFoundError:
        module = f"{self.prefix}.{name}"
        why = "is disabled" if name in self.disabled else "is not in a plugins folder"
        return ModuleNotFoundError(f"No module named {name!r}: it {why}", name=module)

    # The ledger is the `Scope` of generations that have stopped loading.

    def provide(self, name: str) -> Generation:
        with self.lock:
            if live := self.live(name):
                return live
            unit = self.units.get(name)
            if unit is None:
                raise self.absent(name)
            if unit.is_plugin or unit.module:
                raise ModuleNotFoundError(f"the plugin {name.lstrip('/')!r} is not live", name=name)
            # A helper that is first imported by a computed name, after the load.
            helper = self.record(unit).live = self.new_generation(unit, self)
            self.counts[name] = helper.number
            helper.move_to(GenerationState.LIVE)
            helper.visibility.try_lines()
            helper.publish(self)
            self.on_live(helper)
            return helper

    def admit(self, generation: Generation) -> None:
        if generation.state is GenerationState.DISCARDED:
            raise ImportError("this load was given up")
        if generation.unit.problem:
            raise LoadError(generation.unit.problem)
        if "" in generation.unit.files and not generation.unit.module:
            needs.check(read_needs(generation.unit.files[""]))
