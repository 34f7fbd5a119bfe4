"""The hook points of one host, and the switch from one commit to the next.

Callers read `cell` and take no lock. The writers are the host, which commits, and any thread that
declares a hook point. They share `lock`, under which no plugin code ever runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from types import CellType, FunctionType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from hotplug.base import log
from hotplug.base.errors import UsageError
from hotplug.base.reports import render
from hotplug.concurrency import locks
from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks import guards, validation
from hotplug.hooks.dispatch import callers, pinning
from hotplug.hooks.dispatch.call_sites import CallSites, Interceptor
from hotplug.hooks.dispatch.commit import Commit, Entry, Gate, TableBuilder
from hotplug.hooks.dispatch.split import Split, Splitter
from hotplug.hooks.extension import Extension
from hotplug.hooks.history import History
from hotplug.hooks.model.lineup import Changes, Lineup
from hotplug.hooks.model.order import call_order
from hotplug.hooks.model.provider import GenerationState, Impl, Provider, Token
from hotplug.hooks.model.spec import Spec
from hotplug.hooks.validation import Problems
from hotplug.metrics.totals import Totals

Providers = Collection[Provider]
ExtensionT = TypeVar("ExtensionT", bound=Extension)

extensions_in_use: set[Callable[[Registry], Extension]] = set()
"""An extension adds its class here when some code first uses it. Every host then runs it."""


class Registry:
    """A host's hook points and live plugins. It outlasts a stop, so hook points stay valid."""

    def __init__(self) -> None:
        self.lock = locks.native_rlock()
        self.loop = ProgramLoop()
        self.history = History(self.loop)
        self.builder = TableBuilder(self.loop)
        self.totals = Totals()
        self.current = Commit(Lineup(), {}, [CallSites((), ())])
        self.cell = CellType(self.current.table)
        """It holds the table that a call should use."""
        self.on_declare: Callable[[list[Provider]], None] = lambda mismatched: None
        """It is called, unlocked, after each declaration, with the plugins that no longer fit."""
        self.on_remote_dropped: Callable[[], None] = lambda: None
        """It is called, unlocked, when a declaration is about to contradict a remote one."""
        self.extensions: dict[object, Extension] = {}
        """They are by class. The dict is replaced, never edited."""
        self.splitter: Splitter | None = None
        """It is set while a candidate is on trial."""
        self._split: Split | None = None
        self._pin_aware: pinning.PinAwareTable | None = None
        self._callers: dict[str, WeakSet[FunctionType]] = {}
        self._near_misses = guards.NearMisses()
        pinning.track(self)

    @property
    def sites(self) -> CallSites:
        return cast(CallSites, self.current.table[0])

    # Declaring hook points.

    def declare(self, spec: Spec, owner: Provider | None) -> Callable[..., Any]:
        """Declare a hook point now or, for a generation that is still loading, with its commit."""
        self._drop_remote_unlike(spec)
        with self.lock:
            if owner is not None and (not owner.has_been_live or owner.token is None):
                return self._declare_privately(spec, owner)
            if conflict := validation.conflict(spec, self.current.specs.get(spec.name)):
                raise UsageError(conflict)
            mismatches = validation.live_mismatches(self.current.lineup, {spec.name: spec})
            for provider, problem in mismatches.items():
                if provider.required:
                    raise UsageError(render(f"the required plugin {provider.label} fails", problem))
            known = self._callers.setdefault(spec.name, WeakSet())
            caller = next(iter(known), None) or callers.new_caller(self.cell, spec.is_async)
            if owner is not None:
                owner.declared[spec.name] = spec
            known.add(caller)
            self._switch((), (), {spec.name: spec}, mismatches)
        self.on_declare(list(mismatches))
        return caller

    def declare_remote(self, specs: Iterable[Spec]) -> None:
        """Check plugins against hook points that other processes have declared, and this not."""
        with self.lock:
            own = {name for name, spec in self.current.specs.items() if spec.body is not None}
            new = {spec.name: spec for spec in specs if spec.name not in own}
            mismatches = validation.live_mismatches(self.current.lineup, new)
            self._switch((), (), new, mismatches)
        self.on_declare(list(mismatches))

    def _drop_remote_unlike(self, spec: Spec) -> None:
        """Forget a remote declaration that is outdated, so that what it kept out can load first."""
        with self.lock:
            remote = self.current.specs.get(spec.name)
            if not (remote and remote.is_remote and remote.slot != spec.slot):
                return
            specs = {name: each for name, each in self.current.specs.items() if each is not remote}
            self._publish(self.current._replace(specs=specs))
        self.on_remote_dropped()

    def spec_of(self, caller: object) -> Spec | None:
        """Return the declaration behind a function that `declare` returned."""
        with self.lock:
            names = (name for name, known in self._callers.items() if caller in list(known))
            return self.current.specs.get(next(names, ""))

    def callers_of(self, name: str) -> list[FunctionType]:
        """Return the functions that `declare` returned for a hook point."""
        with self.lock:
            return list(self._callers.get(name, ()))

    def unanswered_required(self) -> list[str]:
        """Return the names of the required hook points that no plugin answers."""
        lineup, specs = self.current.lineup, self.current.specs
        required = (name for name, spec in specs.items() if spec.required and spec.module)
        return [name for name in required if not lineup.answers(name)]

    def _declare_privately(self, spec: Spec, owner: Provider) -> FunctionType:
        """Return a caller that has no implementations, and puts off historic calls, until then."""
        caller = callers.new_caller(self.cell, spec.is_async)
        unanswered: Entry = (TableBuilder(ProgramLoop()).entry(spec, [])[0], [])

        def lookup(*arguments: object) -> Entry:
            if spec.historic and not spec.is_async:
                owner.deferred.append(lambda: self._recorder(spec)(*arguments)[0](*arguments))
            call = owner.private_calls.get(spec.name)
            return (call, []) if call else unanswered

        callers.bind_to_lookup(caller, spec, lookup)
        owner.declared[spec.name] = spec
        owner.private.append((caller, spec.name))
        return caller

    def _bind_callers(self, spec: Spec) -> None:
        for caller in list(self._callers.get(spec.name, ())):
            if spec.historic:
                callers.bind_to_lookup(caller, spec, self._recorder(spec))
            else:
                callers.bind_to_table(caller, spec, self.builder.index_of(spec.slot))

    def _recorder(self, spec: Spec) -> Callable[..., Any]:
        index = self.builder.index_of(spec.slot)
        return self.history.recorder(spec.slot, lambda: self.current.table[index])

    # Committing.

    def check(self, joining: Providers, leaving: Providers) -> Problems:
        """Return the joining plugins that do not fit the hook points as they would then be."""
        changed, conflicts = validation.changed_specs(self.current.specs, joining, leaving)
        found = validation.mismatches(joining, specs := self._specs_with(changed))
        found = self._check_extensions(joining) | found | conflicts
        for extension in self.extensions.values():
            found = extension.conflicts([p for p in joining if p not in found], leaving) | found
        gone = set(leaving)
        for provider in joining:
            if miss := guards.near_miss(provider, self.current.lineup, specs, specs):
                found.setdefault(provider, miss.problem)
            harmed = validation.live_mismatches(self.current.lineup, provider.declared, gone)
            for other, problem in harmed.items():
                if other.required:
                    message = f"the required plugin {other.label} would fail: {problem.message}"
                    found.setdefault(provider, problem._replace(message=message))
        return found

    def specs_after(self, joining: Providers, leaving: Providers) -> Mapping[str, Spec]:
        return self._specs_with(validation.changed_specs(self.current.specs, joining, leaving)[0])

    def is_behind(self, provider: Provider, specs: Mapping[str, Spec]) -> bool:
        """Whether there are historic calls that a plugin has not had."""
        return self.history.is_behind(provider, specs) or any(
            extension.is_behind(provider) for extension in self.extensions.values()
        )

    def replay(self, provider: Provider, specs: Mapping[str, Spec]) -> None:
        self.history.replay(provider, specs)
        for extension in self.extensions.values():
            extension.replay(provider)

    def commit(
        self,
        joining: Providers,
        leaving: Providers,
        checked: Mapping[str, Spec] | None = None,
        alongside: Callable[[], None] = lambda: None,
    ) -> list[Provider] | None:
        """Switch in one step, and return the live plugins that no longer fit.

        `checked` is `current.specs` from before `check`. If a hook point was declared or a
        historic call made since, or the program has changed under an extension, nothing changes and
        the result is `None`. `alongside` runs at the last moment before callers see the new commit.
        """
        with self.lock, self.history.lock:
            changed, _ = validation.changed_specs(self.current.specs, joining, leaving)
            specs = self._specs_with(changed)
            if (
                (checked is not None and checked is not self.current.specs)
                or any(self.is_behind(provider, specs) for provider in joining)
                or self._check_extensions(joining)
            ):
                return None
            declared = {name: spec for name, spec in changed.items() if spec.module}
            mismatches = validation.live_mismatches(self.current.lineup, declared, set(leaving))
            for provider in joining:
                provider.move_to(GenerationState.LIVE)
                for caller, name in provider.private:
                    self._callers.setdefault(name, WeakSet()).add(caller)
                provider.private.clear()
            self._switch(joining, leaving, changed, mismatches, alongside)
            for provider in joining:
                provider.private_calls = {}
        return list(mismatches)

    def _specs_with(self, changed: Mapping[str, Spec]) -> Mapping[str, Spec]:
        return {**self.current.specs, **changed} if changed else self.current.specs

    def _switch(
        self,
        joining: Providers,
        leaving: Providers,
        changed: Mapping[str, Spec],
        mismatches: Problems,
        alongside: Callable[[], None] = lambda: None,
    ) -> None:
        lineup, touched = self.current.lineup.changed(joining, [*leaving, *mismatches])
        for provider, problem in mismatches.items():
            provider.mismatch = problem
        specs, refused = self._specs_with(changed), self.builder.refusals
        self.builder.refusals = self._near_misses.update(lineup, specs, changed)
        touched |= dict.fromkeys([*changed, *refused, *self.builder.refusals])
        commit = self._build(lineup, specs, touched)
        alongside()
        self._publish(commit)
        for spec in changed.values():
            if spec.body is not None:
                self._bind_callers(spec)

    def _build(self, lineup: Lineup, specs: Mapping[str, Spec], touched: Changes) -> Commit:
        """Make a commit, generating calls only for the hook points named in `touched`."""
        sites = CallSites(lineup.providers if self.extensions else (), self.builder.interceptors)
        table = self.builder.updated(self.current.table, lineup, specs, touched, sites)
        return Commit(lineup, specs, table)

    def _publish(self, commit: Commit, with_tokens: bool = True) -> None:
        if self._pin_aware and with_tokens:
            commit = commit.with_tokens()
        split = self.splitter(commit) if self.splitter else None
        for extension in self.extensions.values():
            extension.expect_candidates(split.candidates if split else ())
            extension.prepare(commit.table[0])
        with self.history.lock:
            self.current, self._split = commit, split
            self.cell.cell_contents = split or self._pin_aware or commit.table  # The switch.
            pinning.drop_memo()
        self._tidy_extensions()

    # Replacing the calls, for the same plugins.

    def regenerate(self, *names: str) -> None:
        """Generate the calls of these hook points, or of all, again."""
        with self.lock:
            lineup, specs = self.current.lineup, self.current.specs
            self._publish(self._build(lineup, specs, dict.fromkeys(names or specs)))

    def add_interceptor(self, interceptor: Interceptor) -> None:
        """Put every implementation through `interceptor`, in this commit and later ones."""
        with self.lock:
            self.builder.interceptors += (interceptor,)
            self.regenerate()

    def remove_interceptor(self, interceptor: Interceptor) -> None:
        with self.lock:
            others = (each for each in self.builder.interceptors if each != interceptor)
            self.builder.interceptors = tuple(others)
            self.regenerate()

    def let_drain(self, gate: Gate | None) -> None:
        """Keep serving, but let only the calls that are already under way hold tokens."""
        with self.lock:
            table = self.builder.without_tokens(self.current.table, gate)
            self._publish(self.current._replace(table=table, tokens=None), with_tokens=False)

    def renew_tokens(self, providers: Providers) -> None:
        """In a forked child, stop counting the parent's calls, which may never return here."""
        with self.lock:
            new = {provider.token: Token() for provider in providers}
            for provider in providers:
                provider.token = new[provider.token]
            table = self.builder.with_new_tokens(self.current.table, new)
            self._publish(self.current._replace(table=table))

    # Pins.

    @property
    def is_ever_pinned(self) -> bool:
        return self._pin_aware is not None

    def pin(self, key: bytes | None) -> Commit:
        if self._pin_aware is None:
            with self.lock:
                self.current = self.current.with_tokens()
                pin_aware = pinning.PinAwareTable(self)
                self.cell.cell_contents, self._pin_aware = self._split or pin_aware, pin_aware
        split = self._split
        return split.pin(key) if split else self.current

    def late_entry(self, pinned: Commit, index: int) -> Entry:
        """Generate a call for a hook point that was declared after `pinned` was pinned."""
        spec = self.current.specs[self.builder.name_at(index)]
        mismatches = validation.live_mismatches(pinned.lineup, {spec.name: spec})
        providers = tuple(provider for provider in pinned.providers if provider not in mismatches)
        return self.builder.entry(spec, call_order(providers, spec.name))

    # Extensions.

    def extension(self, kind: Callable[[Registry], ExtensionT]) -> ExtensionT:
        """Return this registry's one instance of an extension, which is made on first use."""
        with self.lock:
            if kind not in self.extensions:
                self.extensions = {**self.extensions, kind: kind(self)}
            return cast(ExtensionT, self.extensions[kind])

    def collecting_extensions(self) -> Iterable[Extension]:
        """Return the extensions that are to look at a plugin which has just loaded."""
        for kind in extensions_in_use.difference(self.extensions):
            self.extension(kind)
        return self.extensions.values()

    def extension_impls(self, provider: Provider) -> Mapping[str, list[Impl]]:
        """Return a plugin's implementations of the hooks that extensions offer, by hook name."""
        found = (extension.impls(provider) for extension in self.extensions.values())
        return {hook: impls for each in found for hook, impls in each.items()}

    def review(self, rebuild: bool = False) -> None:
        """Take out the plugins that no longer fit, as the program has changed under an extension.

        A required plugin stays, since the program is better served by the rest of it.
        """
        with self.lock:
            found = self._check_extensions(self.sites.providers)
            mismatches = {each: problem for each, problem in found.items() if not each.required}
            if mismatches or rebuild:
                self._switch((), (), {}, mismatches)
        for provider in (provider for provider in self.sites.providers if provider.required):
            earlier, provider.tolerated_mismatch = provider.tolerated_mismatch, found.get(provider)
            if (problem := provider.tolerated_mismatch) and problem != earlier:
                log.error(render(f"the required plugin {provider.label} does not fit", problem))
        if mismatches:
            self.on_declare(list(mismatches))

    def poll_extensions(self) -> None:
        for extension in self.extensions.values():
            extension.poll()
        with self.lock:
            self._tidy_extensions()

    def close_extensions(self) -> None:
        with self.lock:
            extensions, self.extensions = self.extensions, {}
            for extension in extensions.values():
                extension.close()

    def _check_extensions(self, providers: Providers) -> Problems:
        found: Problems = {}
        for extension in self.extensions.values():
            found |= extension.check(providers)
        return found

    def _tidy_extensions(self) -> None:
        for extension in self.extensions.values():
            extension.tidy()
