"""What a host knows: what is on disk, what should be live, and what is.

`HostState.lock` guards all of it. No plugin code runs under that lock, and no hook call takes it.
A forked child keeps this state, and makes the host's threads anew.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Set
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

from hotplug.base.errors import LoadError, Problem
from hotplug.concurrency import locks
from hotplug.hooks.model.provider import GenerationState
from hotplug.hooks.registry import Registry
from hotplug.host.state import history
from hotplug.host.state.candidates import Candidate, Candidates
from hotplug.host.state.dependencies import DependencyIndex
from hotplug.host.state.history import GoodSource
from hotplug.host.state.overrides import Overrides, Rejection
from hotplug.host.state.settings import Settings
from hotplug.loading import resources
from hotplug.loading.generation import Generation, Scope
from hotplug.loading.lifetime import KeepStore
from hotplug.loading.requirements import needs
from hotplug.loading.requirements.metadata import read_needs
from hotplug.sources import resource_names
from hotplug.sources.resources.source import Resources
from hotplug.sources.unit import Unit, same

_ROW = attrgetter("name", "is_plugin", "live", "failure")


class Failure(NamedTuple):
    """Why a plugin is not as its source says, and when its load is worth another try."""

    problem: Problem
    watches: frozenset[str] = frozenset()
    """The load is retried when one of these units changes."""
    retry: Callable[[], bool] | None = None
    """The load is also retried when this returns true."""
    culprit: str | None = None
    """This is the unit whose problem it is, if that is another."""


class PluginRecord:
    """One plugin or helper, through all its generations."""

    def __init__(self, name: str, is_plugin: bool, store: KeepStore) -> None:
        self.name, self.is_plugin, self.store = name, is_plugin, store
        self.live: Generation | None = None
        self.failure: Failure | None = None
        """Only `HostState` sets this and `live`, because it keeps indexes of both."""
        self.reported: object = None
        """This identifies the last problem in the log, so that it is not reported twice."""
        self.timed_out: tuple[Unit, Problem] | None = None
        """A load of this unit has hung, so the reload that takes over must not try it again."""
        self.good: list[GoodSource] = []
        """This is a plugin's history. While the plugin serves, the last source is its own."""

    @property
    def serving(self) -> Generation | None:
        return self.live if self.live and not self.live.mismatch else None


class HostState:
    """The units and generations of one host. It is the `Scope` of those that are not loading."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        followed: Resources,
        on_late_helper: Callable[[Generation], None],
        wake_loader: Callable[[], None],
    ) -> None:
        self.settings, self.registry, self.resources = settings, registry, followed
        self.lock = locks.native_rlock()
        self.prefix = ""
        self.disk: dict[str, Unit] = {}
        self.overrides = Overrides()
        self.candidates = Candidates()
        self.units: Mapping[str, Unit] = {}
        """This is what should be live: the disk with the overrides. It is never edited in place."""
        self.records: dict[str, PluginRecord] = {}
        self.failures: dict[str, Failure] = {}
        """This has the failure of each record that has one."""
        self.counts: dict[str, int] = {}
        """This says how many generations of each name have gone live. It outlasts the file."""
        self.former: dict[str, str] = {}
        """This has the earlier name of each renamed plugin, for as long as that may be live."""
        self.claimed: set[str] = set()
        """Running reloads are dealing with these names."""
        self.fixed: dict[str, Unit] = {}
        """These are the installed packages that Python's own importer loaded, as they then were."""
        self.read_stored: Callable[[str, GoodSource], dict[str, Unit]] | None = None
        """A higher layer sets this if it puts sources of an earlier run into the histories."""
        self.listeners: list[Callable[[Iterable[str]], None]] = []
        """They are told, under the lock, the names whose history or overrides may have changed."""
        self._on_late_helper, self._wake_loader = on_late_helper, wake_loader
        self._readers: dict[str, WeakSet[Generation]] = {}
        """For each resource, the generations that have asked for it."""
        self._stores: WeakValueDictionary[str, KeepStore] = WeakValueDictionary()
        self._index = DependencyIndex()
        self._unindexed: set[str] = set()

    # What should be live.

    def update(self, changes: Mapping[str, Unit | None], renames: Mapping[str, str]) -> set[str]:
        """Take in what a scan found, and return the names that are now to be different."""
        for name, unit in changes.items():
            if unit:
                self.disk[name] = unit
            else:
                self.disk.pop(name, None)
        self._follow_renames(renames)
        self.follow_resources(self.overrides.resources())  # Another process may have read them.
        return self.reconsider({*changes, *self.overrides.end_outdated(self.disk)})

    def _follow_renames(self, renames: Mapping[str, str]) -> None:
        for new, old in renames.items():
            if old in self._stores and new not in self.records:
                self._stores[new] = self._stores.pop(old)
        unfinished = {new: old for new, old in self.former.items() if old in self.records}
        former = unfinished | {new: unfinished.get(old, old) for new, old in renames.items()}
        self.former = {
            new: old
            for new, old in former.items()
            if new in self.disk and old in self.records and old not in self.disk
        }

    def reconsider(self, names: Iterable[str]) -> set[str]:
        """Work out `units` anew for these names, and return those for which it changed."""
        wanted = {name: self.overrides.wanted(name, self.disk.get(name)) for name in names}
        changed = {name for name, unit in wanted.items() if not same(unit, self.units.get(name))}
        if changed:
            units = {**self.units}
            for name in changed:
                if unit := wanted[name]:
                    units[name] = unit
                else:
                    del units[name]
            self.units = units
        self._notify(wanted)
        return changed

    def _notify(self, names: Iterable[str]) -> None:
        for listener in self.listeners:
            listener(names)

    def set_history(self, plugin: str, sources: list[GoodSource]) -> None:
        self.record(Unit(plugin, True, "", "")).good = sources
        self._notify([plugin])

    def units_of(self, plugin: str, source: GoodSource) -> dict[str, Unit]:
        """Return a source's units, or raise `HotplugError`. Do not hold the lock: it may read."""
        if source.units or self.read_stored is None:
            return source.units
        return self.read_stored(plugin, source)

    def use_last_good(self, plugins: Iterable[str]) -> set[str]:
        """Have these plugins fall back to their last good source. It returns what `update` does."""
        names: set[str] = set()
        for plugin in plugins:
            names |= self.overrides.fall_back(plugin, self.records[plugin].good[-1].units)
        return self.reconsider(names)

    def use_disk(self, plugins: Iterable[str] | None = None) -> set[str]:
        """End fallbacks. The files are then tried again, and so go on trial or leave them stale."""
        names = self.overrides.end_fallbacks(plugins)
        if plugins is None:
            self.overrides.postpone(None)
            names |= self.disk.keys() - self.units.keys()
        return self.reconsider(names)

    # Resources, which are on `disk` only while something has a use for them.

    def follow(self, name: str, reader: Generation) -> Unit:
        with self.lock:
            self._readers.setdefault(name, WeakSet()).add(reader)
        if name not in self.disk:
            self._begin_following(name)
        return self.units[name]

    def follow_resources(self, names: Iterable[str]) -> None:
        for name in names:
            if name.startswith(resource_names.PREFIXES) and name not in self.disk:
                self._begin_following(name)

    def _begin_following(self, name: str) -> None:
        tracker = self.resources.open(name)
        with self.lock:
            if name not in self.disk:
                unit = self.resources.add(tracker)
                self.overrides.complete(unit)
                self.units = {**self.units, name: self.overrides.wanted(name, unit) or unit}
                self.disk[name] = unit
        self._wake_loader()

    def drop_unused_resources(self) -> None:
        """Stop watching, and holding in memory, the files that nothing reads any more."""
        with self.lock:
            wanted = self.overrides.resources().union(
                self.claimed, *(failure.watches for failure in self.failures.values())
            )
            unused = [n for n in self.resources.units.keys() - wanted if not self._is_read(n)]
            for name in unused:
                self.resources.drop(name)
                self._readers.pop(name, None)
                del self.disk[name]
                if name in self.records:
                    self.forget(name)
            self.reconsider(unused)

    def _is_read(self, name: str) -> bool:
        ended = (GenerationState.RETIRED, GenerationState.DISCARDED)
        readers = self._readers.get(name, ())
        return bool(self.live(name)) or any(each.state not in ended for each in readers)

    # What is on trial.

    def take_verdicts(self) -> set[str]:
        """Record the verdicts that have been reached, and return the names to reload for them."""
        names: set[str] = set()
        for candidate in self.candidates.current:
            verdict, policy = candidate.verdict, self.candidates.policy
            must_wait = verdict == "promoted" and candidate.is_replaying
            if verdict is None or candidate.is_settled or must_wait or policy is None:
                continue
            candidate.is_settled = True
            names |= candidate.names
            if isinstance(verdict, Problem):
                for plugin in candidate.plugins:
                    rejection = Rejection(plugin.name, candidate.digests, verdict, time.time())
                    self.overrides.reject(rejection)
            policy.on_verdict(candidate)
        return names

    def withdraw(self, candidates: list[Candidate]) -> list[Generation]:
        """End trials with no promotion, and return the generations that are now to clean up."""
        self.candidates.replace(candidates)
        generations = [generation for each in candidates for generation in each.joining]
        for generation in generations:
            generation.retire(self)
        return generations

    def use_serving(self) -> set[str]:
        """Have all that is on trial fall back to what serves, until `use_disk`."""
        # A plugin that a candidate removes or renames has no new generation, and must stay too.
        both_sides = (g for each in self.candidates.current for g in (*each.joining, *each.leaving))
        plugins = {each.name for each in both_sides if each.is_plugin}
        new = {name for name in plugins if not self.records[name].serving}
        self.overrides.postpone(new.__contains__)
        return self.use_last_good(plugins - new) | self.reconsider(new)

    # What is live.

    def record(self, unit: Unit) -> PluginRecord:
        if unit.name not in self.records:
            store = self._stores.setdefault(unit.name, KeepStore())
            store.is_wanted = True
            self.records[unit.name] = PluginRecord(unit.name, unit.is_plugin, store)
        return self.records[unit.name]

    def live(self, name: str) -> Generation | None:
        record = self.records.get(name)
        return record.live if record else None

    def rows(self) -> list[tuple[str, bool, Generation | None, Failure | None]]:
        """Return each record's name, `is_plugin`, `live` and `failure`, all as of one moment.

        The program's own threads call this. A signal handler that waited for a reload while they
        held the lock would wait in vain, so the locked line has no call at which one could run.
        """
        rows = map(_ROW, itertools.chain.from_iterable([self.records.values()]))
        with self.lock:
            return [*rows]

    def stores(self) -> list[KeepStore]:
        return list(self._stores.values())

    def new_generation(self, unit: Unit, scope: Scope) -> Generation:
        number = self.counts.get(unit.name, 0) + 1
        generation = Generation(unit, number, scope, self.registry, self.record(unit).store)
        generation.required = unit.name in self.settings.require
        return generation

    def set_live(self, name: str, generation: Generation | None) -> None:
        self.records[name].live = generation
        if generation:
            self.counts[name] = generation.number
        self._unindexed.add(name)

    def set_failure(self, name: str, failure: Failure | None) -> None:
        self.records[name].failure = failure
        if failure:
            self.failures[name] = failure
        else:
            self.failures.pop(name, None)
        self._notify([name])
        self._unindexed.add(name)

    def forget(self, name: str) -> None:
        self.set_failure(name, None)
        store = self.records.pop(name).store
        if self._stores.get(name) is store:  # Otherwise a renamed successor has it.
            store.give_up()

    def clear(self) -> None:
        self.records.clear()
        self.failures.clear()
        self.units = {}

    # What depends on what.

    def affected(self, seeds: Iterable[str]) -> set[str]:
        """Return the seeds, and every name that a change to them could alter."""
        return set(self.dependencies().with_dependents(seeds))

    def dependencies(self) -> DependencyIndex:
        while self._unindexed:
            name = self._unindexed.pop()
            self._index.set(name, self._dependencies_of(name))
        return self._index

    def _dependencies_of(self, name: str) -> Set[str]:
        live, failure = self.live(name), self.failures.get(name)
        names = {*live.imports, *live.retry_on, *live.needs.plugins} if live else set()
        return names | failure.watches if failure else names

    # The methods of `Scope`.

    def provide(self, name: str) -> Generation:
        with self.lock:
            if live := self.live(name):
                return live
            unit = self.units.get(name)
            if unit is None:
                raise self.absent(name)
            if unit.is_plugin or unit.module:
                raise ModuleNotFoundError(f"the plugin {name.lstrip('/')!r} is not live", name=name)
            return self._make_helper_live(unit)

    def _make_helper_live(self, unit: Unit) -> Generation:
        """Serve a helper that a live plugin imports for the first time, by a computed name."""
        helper = self.new_generation(unit, self)
        helper.move_to(GenerationState.LIVE)
        self.set_live(unit.name, helper)
        helper.visibility.stage_lines()
        helper.publish(self)
        self._on_late_helper(helper)
        return helper

    def admit(self, generation: Generation) -> None:
        if generation.state is GenerationState.DISCARDED:
            raise ImportError("this load was given up")
        if generation.unit.problem:
            raise LoadError(generation.unit.problem)
        if generation.sources and not generation.unit.module:
            needs.check(declared := read_needs(generation.unit.files[""]))
            resources.bind_declared(generation, [declared])

    def note_import(self, importer: Generation) -> None:
        self._unindexed.add(importer.name)  # This runs inside hook calls, so it takes no lock.

    def note_late_read(self, reader: Generation, unit: Unit) -> None:
        with self.lock:
            for name in self.affected([reader.name]):
                record = self.records.get(name)
                if (
                    record
                    and record.good
                    and record.live
                    and reader in record.live.import_closure()
                ):
                    *older, last = record.good
                    source = GoodSource.of(name, last.units | {unit.name: unit}, last.time)
                    self.set_history(name, history.joined(older, [source]))

    def absent(self, name: str) -> ModuleNotFoundError:
        module = f"{self.prefix}.{name}"
        why = "is disabled" if self.overrides.is_disabled(name) else "is not in a plugins folder"
        return ModuleNotFoundError(f"No module named {name!r}: it {why}", name=module)


def source_of(plugin: Generation) -> dict[str, Unit]:
    """Return the units of a plugin and of the helpers that it imports."""
    closure = plugin.import_closure()
    return {each.name: each.unit for each in closure if each is plugin or not each.is_plugin}


def digests_of(source: Mapping[str, Unit]) -> dict[str, str]:
    return {name: unit.sha256 for name, unit in source.items()}
