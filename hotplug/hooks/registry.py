"""The hook points of one host, and the switch from one commit to the next.

Callers read `_cell` and take no lock. Writers are the host, which commits, and any thread that
declares a hook point. They share `_lock`, under which no plugin code ever runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import CellType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakSet

from hotplug.base import log
from hotplug.base.errors import Problem, UsageError
from hotplug.base.reports import Place, render
from hotplug.concurrency import locks
from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch import callers, pinning
from hotplug.hooks.dispatch import commit as commits
from hotplug.hooks.dispatch.call_sites import CallSites, Extension
from hotplug.hooks.dispatch.commit import FIRST_SLOT, Commit, Entry, Interceptor
from hotplug.hooks.history import History
from hotplug.hooks.model.impls import Impl, mismatch
from hotplug.hooks.model.order import call_order, listed
from hotplug.hooks.model.provider import GenerationState, Provider
from hotplug.hooks.model.spec import Slot, Spec

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Planner

Providers = Collection[Provider]
Gate = Callable[[Callable[..., Any], bool], Callable[..., Any]]
"""Given a generated call and whether it is async, returns what to call in its place."""
ExtensionT = TypeVar("ExtensionT", bound=Extension)


class Registry:
    def __init__(self) -> None:
        self.loop = ProgramLoop()
        self.history = History(self.loop)
        self.current = Commit((), {}, [CallSites((), ())], None)
        self.on_declare: Callable[[list[Provider]], None] = lambda rejected: None
        """Told, outside the lock, of each declaration and of the plugins that it put out."""
        self.planner: Planner | None = None
        """Knows the tuned winners, while a host runs."""
        self.interceptors: tuple[Interceptor, ...] = ()
        self.extensions: dict[object, Extension] = {}
        """Empty unless `around` or adoption is in use. Replaced, never edited."""
        self._lock = locks.native_rlock()
        self._cell = CellType(self.current.table)
        self._pin_aware: pinning.PinAwareTable | None = None
        self._slots: dict[Slot, int] = {}
        self._callers: dict[str, WeakSet[FunctionType]] = {}
        pinning.track(self)

    @property
    def lock(self) -> AbstractContextManager[object]:
        return self._lock

    @property
    def cell(self) -> CellType:
        """Holds the table that a call should use."""
        return self._cell

    @property
    def sites(self) -> CallSites:
        return cast(CallSites, self.current.table[0])

    @property
    def is_ever_pinned(self) -> bool:
        return self._pin_aware is not None

    def declare(self, spec: Spec, owner: Provider | None) -> Callable[..., Any]:
        """Declare a hook point, now or, for a generation still loading, with its commit."""
        with self._lock:
            if owner is not None and (not owner.has_been_live or owner.token is None):
                return self._declare_privately(spec, owner)
            if conflict := _conflict(spec, self.current.specs.get(spec.name)):
                raise UsageError(conflict)
            specs = {**self.current.specs, spec.name: spec}
            misfits = _misfits(self.current.providers, {spec.name: spec})
            for provider, problem in misfits.items():
                if provider.required:
                    raise UsageError(render(f"the required plugin {provider.label} fails", problem))
            known = self._callers.setdefault(spec.name, WeakSet())
            front = next(iter(known), None) or callers.new_caller(self._cell, spec.is_async)
            if owner is not None:
                owner.declared[spec.name] = spec
            known.add(front)
            self._switch((), (), specs, misfits)
        self.on_declare(list(misfits))
        return front

    def check(self, joining: Providers, leaving: Providers) -> dict[Provider, Problem]:
        """Find the joining members that do not fit the hook points as they would then be."""
        specs, faults = self._specs_after(joining, leaving)
        faults = self._strangers(joining) | _misfits(joining, specs) | faults
        for provider in joining:
            if provider.declared:
                stay = (m for m in self.current.providers if m.required and m not in leaving)
                for other, problem in _misfits(list(stay), provider.declared).items():
                    message = f"the required plugin {other.label} would fail: {problem.message}"
                    faults.setdefault(provider, problem._replace(message=message))
        return faults

    def is_behind(self, provider: Provider, specs: Mapping[str, Spec]) -> bool:
        """Whether there are historic calls that it has not had."""
        extensions = self.extensions.values()
        return self.history.is_behind(provider, specs) or any(
            o.is_behind(provider) for o in extensions
        )

    def replay(self, provider: Provider, specs: Mapping[str, Spec]) -> None:
        self.history.replay(provider, specs)
        for extension in self.extensions.values():
            extension.replay(provider)

    def specs_after(self, joining: Providers, leaving: Providers) -> Mapping[str, Spec]:
        return self._specs_after(joining, leaving)[0]

    def commit(
        self,
        joining: Providers,
        leaving: Providers,
        checked: Mapping[str, Spec] | None = None,
        alongside: Callable[[], None] = lambda: None,
    ) -> list[Provider] | None:
        """Switch in one step, and return the live plugins that no longer fit.

        `checked` is `current.specs` from before `check`. If a hook point was declared or a
        historic call made since, nothing changes and the result is `None`.
        `alongside` runs at the last moment before callers see the new commit.
        """
        with self._lock, self.history.lock:
            specs = self.specs_after(joining, leaving)
            redeclared = checked is not None and checked is not self.current.specs
            if redeclared or any(self.is_behind(provider, specs) for provider in joining):
                return None
            if self._strangers(joining):  # the program has changed since `check`
                return None
            fresh = {name: spec for provider in joining for name, spec in provider.declared.items()}
            gone = set(leaving)
            staying = [m for m in self.current.providers if m not in gone] if fresh else []
            misfits = _misfits(staying, fresh)
            for provider in joining:
                provider.move_to(GenerationState.LIVE)
                for front, name in provider.private:
                    self._callers.setdefault(name, WeakSet()).add(front)
                provider.private.clear()
            self._switch(joining, leaving, specs, misfits, alongside)
            self._tidy()  # again, now that nothing here holds the commit before
        return list(misfits)

    def extension(self, kind: type[ExtensionT]) -> ExtensionT:
        """This registry's one instance of `kind`, made on first use."""
        with self._lock:
            if kind not in self.extensions:
                self.extensions = {**self.extensions, kind: kind(self)}
            return cast(ExtensionT, self.extensions[kind])

    def review(self, rebuild: bool = False) -> None:
        """The program has changed under the outposts: put out the plugins that no longer fit.

        A required plugin stays, since the program is better served by the rest of it.
        """
        with self._lock:
            found = self._strangers(self.sites.providers)
            misfits = {
                provider: problem for provider, problem in found.items() if not provider.required
            }
            if misfits or rebuild:
                self._switch((), (), self.current.specs, misfits)
        for provider in (provider for provider in self.sites.providers if provider.required):
            earlier, provider.tolerated_mismatch = provider.tolerated_mismatch, found.get(provider)
            if (problem := provider.tolerated_mismatch) and problem != earlier:
                log.error(render(f"the required plugin {provider.label} does not fit", problem))
        if misfits:
            self.on_declare(list(misfits))

    def poll_extensions(self) -> None:
        for extension in self.extensions.values():
            extension.look()
        with self._lock:
            self._tidy()

    def close_extensions(self) -> None:
        with self._lock:
            extensions, self.extensions = self.extensions, {}
            for extension in extensions.values():
                extension.close()

    def add_interceptor(self, tap: Interceptor) -> None:
        """Put every implementation through `tap`, in this commit and later ones."""
        with self._lock:
            self.interceptors = (*self.interceptors, tap)
            self.regenerate()

    def remove_interceptor(self, tap: Interceptor) -> None:
        with self._lock:
            self.interceptors = tuple(each for each in self.interceptors if each != tap)
            self.regenerate()

    def regenerate(self, *names: str) -> None:
        """Generate the calls of these hook points, or of all, again for the same plugins."""
        with self._lock:
            old = self.current
            touched = set(names or old.specs)
            self._publish(self._build(old.providers, old.specs, touched))

    def spec_of(self, front: object) -> Spec | None:
        """The declaration behind a function that `declare` returned."""
        with self._lock:
            names = (name for name, known in self._callers.items() if front in list(known))
            return self.current.specs.get(next(names, ""))

    def callers_of(self, name: str) -> list[FunctionType]:
        """The functions that `declare` returned for a hook point."""
        with self._lock:
            return list(self._callers.get(name, ()))

    def extension_impls(self, provider: Provider) -> Mapping[str, list[Impl]]:
        """Return a plugin's implementations of the hooks that extensions offer, by hook name."""
        return provider.guest.impls if provider.guest else {}

    def let_drain(self, gate: Gate | None) -> None:
        """Keep serving, but let only the calls that are already under way hold tokens."""
        with self._lock:
            entries = zip(self._slots, self.current.table[FIRST_SLOT:], strict=True)
            calls = [(gate(call, slot[2]) if gate else call, None) for slot, (call, _) in entries]
            table = [CallSites(self.sites.providers, self.interceptors, hold=False), *calls]
            self._publish(self.current._replace(table=table, tokens=None))

    def pin(self) -> Commit:
        if self._pin_aware is None:
            with self._lock:
                self._cell.cell_contents = self._pin_aware = pinning.PinAwareTable(self)
        return self.current

    def late_entry(self, pinned: Commit, index: int) -> Entry:
        """Generate a call for a hook point that was declared after `pinned` was pinned."""
        spec = self.current.specs[list(self._slots)[index - FIRST_SLOT][0]]
        misfits = _misfits(pinned.providers, {spec.name: spec})
        providers = tuple(provider for provider in pinned.providers if provider not in misfits)
        return commits.entry(spec, call_order(providers, spec.name), self.loop, self.planner)

    def _declare_privately(self, spec: Spec, owner: Provider) -> FunctionType:
        """Until its commit the front has no implementations, and a historic call is put off."""
        front = callers.new_caller(self._cell, spec.is_async)
        alone = (commits.entry(spec, [], ProgramLoop())[0], None)

        def lookup(*arguments: object) -> Entry:
            if spec.historic and not spec.is_async:
                owner.deferred.append(lambda: self._recorder(spec)(*arguments)[0](*arguments))
            return alone

        callers.bind_to_lookup(front, spec, lookup)
        owner.declared[spec.name] = spec
        owner.private.append((front, spec.name))
        return front

    def _specs_after(
        self, joining: Providers, leaving: Providers
    ) -> tuple[Mapping[str, Spec], dict[Provider, Problem]]:
        if not any(provider.declared for provider in (*joining, *leaving)):
            return self.current.specs, {}
        specs, faults = dict(self.current.specs), {}
        for provider in leaving:
            for name, spec in provider.declared.items():
                if specs.get(name) is spec:
                    specs[name] = spec.withdrawn()
        for provider in joining:
            for name, spec in provider.declared.items():
                if conflict := _conflict(spec, specs.get(name)):
                    place = Place(spec.file, spec.line, origin=provider)
                    faults[provider] = place.problem("conflict", conflict)
                else:
                    specs[name] = spec
        return specs, faults

    def _switch(
        self,
        joining: Providers,
        leaving: Providers,
        specs: Mapping[str, Spec],
        misfits: dict[Provider, Problem],
        alongside: Callable[[], None] = lambda: None,
    ) -> None:
        old = self.current
        gone = {*leaving, *misfits}
        providers = listed(m for m in (*old.providers, *joining) if m.is_plugin and m not in gone)
        redeclared = [spec for name, spec in specs.items() if old.specs.get(name) is not spec]
        touched = {spec.name for spec in redeclared}
        for provider in (*joining, *gone):
            touched.update(provider.impls)
        if any(provider.before or provider.after for provider in (*providers, *gone)):
            touched.update(specs)  # one plugin's coming or going can move the others
        for spec in redeclared:
            self._slots.setdefault(spec.slot, FIRST_SLOT + len(self._slots))
        for provider, problem in misfits.items():
            provider.mismatch = problem
        commit = self._build(providers, specs, touched)
        alongside()
        self._publish(commit)
        for spec in redeclared:
            if spec.body is not None:
                self._bind_callers(spec)

    def _build(
        self, providers: tuple[Provider, ...], specs: Mapping[str, Spec], touched: set[str]
    ) -> Commit:
        sites = CallSites(providers if self.extensions else (), self.interceptors)
        return commits.build(
            providers, specs, self._slots, self.current, touched, self.loop, sites, self.planner
        )

    def _strangers(self, providers: Providers) -> dict[Provider, Problem]:
        """The members that do not fit the functions that they wrap, or an adopted manager."""
        found: dict[Provider, Problem] = {}
        for extension in self.extensions.values():
            found |= extension.check(providers)
        return found

    def _publish(self, commit: Commit) -> None:
        for extension in self.extensions.values():
            extension.prepare(commit.table[0])
        with self.history.lock:
            self.current = commit
            self._cell.cell_contents = self._pin_aware or commit.table
        self._tidy()

    def _tidy(self) -> None:
        for extension in self.extensions.values():
            extension.tidy()

    def _bind_callers(self, spec: Spec) -> None:
        for front in list(self._callers.get(spec.name, ())):
            if spec.historic:
                callers.bind_to_lookup(front, spec, self._recorder(spec))
            else:
                callers.bind_to_table(front, spec, self._slots[spec.slot])

    def _recorder(self, spec: Spec) -> Callable[..., Any]:
        index = self._slots[spec.slot]
        return self.history.recorder(spec.slot, lambda: self.current.table[index])


def _conflict(spec: Spec, existing: Spec | None) -> str | None:
    if existing is None or existing.module is None:
        return None
    classes = {existing.home, spec.home} - {spec.module}
    if existing.module == spec.module and len(classes) < 2:
        return None
    return (
        f"the hook point {spec.name!r} is declared in {existing.home} "
        f"({log.short_path(existing.file)}:{existing.line}) and again in {spec.home} "
        f"({log.short_path(spec.file)}:{spec.line}); import the first, or pass another name="
    )


def _misfits(providers: Providers, specs: Mapping[str, Spec]) -> dict[Provider, Problem]:
    found: dict[Provider, Problem] = {}
    for provider in providers:
        for name, impls in provider.impls.items():
            if (spec := specs.get(name)) is not None:
                for impl in impls:
                    if provider not in found and (problem := mismatch(impl, spec)):
                        found[provider] = problem
    return found
