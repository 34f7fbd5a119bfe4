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
from hotplug.concurrency import threads
from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch import callers, pinning
from hotplug.hooks.dispatch import commit as commits
from hotplug.hooks.dispatch.call_sites import Outpost, Sites
from hotplug.hooks.dispatch.commit import FIRST_SLOT, Commit, Entry, Tap
from hotplug.hooks.history import History
from hotplug.hooks.model.impls import mismatch
from hotplug.hooks.model.order import call_order, listed
from hotplug.hooks.model.provider import Member
from hotplug.hooks.model.spec import Slot, Spec

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Planner

Members = Collection[Member]
Gate = Callable[[Callable[..., Any], bool], Callable[..., Any]]
"""Given a generated call and whether it is async, returns what to call in its place."""
OutpostT = TypeVar("OutpostT", bound=Outpost)


class Registry:
    def __init__(self) -> None:
        self.loop = ProgramLoop()
        self.history = History(self.loop)
        self.current = Commit((), {}, [Sites((), ())], None)
        self.on_declare: Callable[[list[Member]], None] = lambda rejected: None
        """Told, outside the lock, of each declaration and of the plugins that it put out."""
        self.planner: Planner | None = None
        """Knows the tuned winners, while a host runs."""
        self.taps: tuple[Tap, ...] = ()
        self.outposts: dict[object, Outpost] = {}
        """Empty unless `around` or adoption is in use. Replaced, never edited."""
        self._lock = threads.native_rlock()
        self._cell = CellType(self.current.table)
        self._pin_aware: pinning.PinAwareTable | None = None
        self._slots: dict[Slot, int] = {}
        self._fronts: dict[str, WeakSet[FunctionType]] = {}
        pinning.track(self)

    @property
    def lock(self) -> AbstractContextManager[object]:
        return self._lock

    @property
    def cell(self) -> CellType:
        """Holds the table that a call should use."""
        return self._cell

    @property
    def sites(self) -> Sites:
        return cast(Sites, self.current.table[0])

    @property
    def is_ever_pinned(self) -> bool:
        return self._pin_aware is not None

    def declare(self, spec: Spec, owner: Member | None) -> Callable[..., Any]:
        """Declare a hook point, now or, for a generation still loading, with its commit."""
        with self._lock:
            if owner is not None and (not owner.joined or owner.token is None):
                return self._declare_privately(spec, owner)
            if conflict := _conflict(spec, self.current.specs.get(spec.name)):
                raise UsageError(conflict)
            specs = {**self.current.specs, spec.name: spec}
            misfits = _misfits(self.current.members, {spec.name: spec})
            for member, problem in misfits.items():
                if member.required:
                    raise UsageError(render(f"the required plugin {member.label} fails", problem))
            known = self._fronts.setdefault(spec.name, WeakSet())
            front = next(iter(known), None) or callers.new_front(self._cell, spec.is_async)
            if owner is not None:
                owner.declared[spec.name] = spec
            known.add(front)
            self._switch((), (), specs, misfits)
        self.on_declare(list(misfits))
        return front

    def check(self, joining: Members, leaving: Members) -> dict[Member, Problem]:
        """Find the joining members that do not fit the hook points as they would then be."""
        specs, faults = self._specs_after(joining, leaving)
        faults = self._strangers(joining) | _misfits(joining, specs) | faults
        for member in joining:
            if member.declared:
                stay = (m for m in self.current.members if m.required and m not in leaving)
                for other, problem in _misfits(list(stay), member.declared).items():
                    message = f"the required plugin {other.label} would fail: {problem.message}"
                    faults.setdefault(member, problem._replace(message=message))
        return faults

    def is_behind(self, member: Member, specs: Mapping[str, Spec]) -> bool:
        """Whether there are historic calls that it has not had."""
        outposts = self.outposts.values()
        return self.history.is_behind(member, specs) or any(o.is_behind(member) for o in outposts)

    def replay(self, member: Member, specs: Mapping[str, Spec]) -> None:
        self.history.replay(member, specs)
        for outpost in self.outposts.values():
            outpost.replay(member)

    def specs_after(self, joining: Members, leaving: Members) -> Mapping[str, Spec]:
        return self._specs_after(joining, leaving)[0]

    def commit(
        self,
        joining: Members,
        leaving: Members,
        checked: Mapping[str, Spec] | None = None,
        alongside: Callable[[], None] = lambda: None,
    ) -> list[Member] | None:
        """Switch in one step, and return the live plugins that no longer fit.

        `checked` is `current.specs` from before `check`. If a hook point was declared or a
        historic call made since, nothing changes and the result is `None`.
        `alongside` runs at the last moment before callers see the new commit.
        """
        with self._lock, self.history.lock:
            specs = self.specs_after(joining, leaving)
            redeclared = checked is not None and checked is not self.current.specs
            if redeclared or any(self.is_behind(member, specs) for member in joining):
                return None
            if self._strangers(joining):  # the program has changed since `check`
                return None
            fresh = {name: spec for member in joining for name, spec in member.declared.items()}
            gone = set(leaving)
            staying = [m for m in self.current.members if m not in gone] if fresh else []
            misfits = _misfits(staying, fresh)
            for member in joining:
                member.joined = True
                for front, name in member.private:
                    self._fronts.setdefault(name, WeakSet()).add(front)
                member.private.clear()
            self._switch(joining, leaving, specs, misfits, alongside)
            self._tidy()  # again, now that nothing here holds the commit before
        return list(misfits)

    def outpost(self, kind: type[OutpostT]) -> OutpostT:
        """This registry's one instance of `kind`, made on first use."""
        with self._lock:
            if kind not in self.outposts:
                self.outposts = {**self.outposts, kind: kind(self)}
            return cast(OutpostT, self.outposts[kind])

    def review(self, rebuild: bool = False) -> None:
        """The program has changed under the outposts: put out the plugins that no longer fit.

        A required plugin stays, since the program is better served by the rest of it.
        """
        with self._lock:
            found = self._strangers(self.sites.members)
            misfits = {member: problem for member, problem in found.items() if not member.required}
            if misfits or rebuild:
                self._switch((), (), self.current.specs, misfits)
        for member in (member for member in self.sites.members if member.required):
            earlier, member.unfit = member.unfit, found.get(member)
            if (problem := member.unfit) and problem != earlier:
                log.error(render(f"the required plugin {member.label} does not fit", problem))
        if misfits:
            self.on_declare(list(misfits))

    def tend_outposts(self) -> None:
        for outpost in self.outposts.values():
            outpost.look()
        with self._lock:
            self._tidy()

    def close_outposts(self) -> None:
        with self._lock:
            outposts, self.outposts = self.outposts, {}
            for outpost in outposts.values():
                outpost.close()

    def add_tap(self, tap: Tap) -> None:
        """Put every implementation through `tap`, in this commit and later ones."""
        with self._lock:
            self.taps = (*self.taps, tap)
            self.regenerate()

    def remove_tap(self, tap: Tap) -> None:
        with self._lock:
            self.taps = tuple(each for each in self.taps if each != tap)
            self.regenerate()

    def regenerate(self, *names: str) -> None:
        """Generate the calls of these hook points, or of all, again for the same plugins."""
        with self._lock:
            old = self.current
            touched = set(names or old.specs)
            self._publish(self._build(old.members, old.specs, touched))

    def spec_of(self, front: object) -> Spec | None:
        """The declaration behind a function that `declare` returned."""
        with self._lock:
            names = (name for name, known in self._fronts.items() if front in list(known))
            return self.current.specs.get(next(names, ""))

    def fronts_of(self, name: str) -> list[FunctionType]:
        """The functions that `declare` returned for a hook point."""
        with self._lock:
            return list(self._fronts.get(name, ()))

    def let_drain(self, gate: Gate | None) -> None:
        """Keep serving, but let only the calls that are already under way hold tokens."""
        with self._lock:
            entries = zip(self._slots, self.current.table[FIRST_SLOT:], strict=True)
            calls = [(gate(call, slot[2]) if gate else call, None) for slot, (call, _) in entries]
            table = [Sites(self.sites.members, self.taps, hold=False), *calls]
            self._publish(self.current._replace(table=table, tokens=None))

    def pin(self) -> Commit:
        if self._pin_aware is None:
            with self._lock:
                self._cell.cell_contents = self._pin_aware = pinning.PinAwareTable(self)
        return self.current

    def late_entry(self, pinned: Commit, index: int) -> Entry:
        """Generate a call for a hook point that was declared after `pinned` was pinned."""
        spec = self.current.specs[list(self._slots)[index - FIRST_SLOT][0]]
        misfits = _misfits(pinned.members, {spec.name: spec})
        members = tuple(member for member in pinned.members if member not in misfits)
        return commits.entry(spec, call_order(members, spec.name), self.loop)

    def _declare_privately(self, spec: Spec, owner: Member) -> FunctionType:
        """Until its commit the front has no implementations, and a historic call is put off."""
        front = callers.new_front(self._cell, spec.is_async)
        alone = (commits.entry(spec, [], ProgramLoop())[0], None)

        def lookup(*arguments: object) -> Entry:
            if spec.historic and not spec.is_async:
                owner.deferred.append(lambda: self._recorder(spec)(*arguments)[0](*arguments))
            return alone

        callers.aim_at(front, spec, lookup)
        owner.declared[spec.name] = spec
        owner.private.append((front, spec.name))
        return front

    def _specs_after(
        self, joining: Members, leaving: Members
    ) -> tuple[Mapping[str, Spec], dict[Member, Problem]]:
        if not any(member.declared for member in (*joining, *leaving)):
            return self.current.specs, {}
        specs, faults = dict(self.current.specs), {}
        for member in leaving:
            for name, spec in member.declared.items():
                if specs.get(name) is spec:
                    specs[name] = spec.withdrawn()
        for member in joining:
            for name, spec in member.declared.items():
                if conflict := _conflict(spec, specs.get(name)):
                    place = Place(spec.file, spec.line, origin=member)
                    faults[member] = place.problem("conflict", conflict)
                else:
                    specs[name] = spec
        return specs, faults

    def _switch(
        self,
        joining: Members,
        leaving: Members,
        specs: Mapping[str, Spec],
        misfits: dict[Member, Problem],
        alongside: Callable[[], None] = lambda: None,
    ) -> None:
        old = self.current
        gone = {*leaving, *misfits}
        members = listed(m for m in (*old.members, *joining) if m.is_plugin and m not in gone)
        redeclared = [spec for name, spec in specs.items() if old.specs.get(name) is not spec]
        touched = {spec.name for spec in redeclared}
        for member in (*joining, *gone):
            touched.update(member.impls)
        if any(member.before or member.after for member in (*members, *gone)):
            touched.update(specs)  # one plugin's coming or going can move the others
        for spec in redeclared:
            self._slots.setdefault(spec.slot, FIRST_SLOT + len(self._slots))
        for member, problem in misfits.items():
            member.rejected = problem
        commit = self._build(members, specs, touched)
        alongside()
        self._publish(commit)
        for spec in redeclared:
            if spec.body is not None:
                self._aim_fronts(spec)

    def _build(
        self, members: tuple[Member, ...], specs: Mapping[str, Spec], touched: set[str]
    ) -> Commit:
        sites = Sites(members if self.outposts else (), self.taps)
        return commits.build(members, specs, self._slots, self.current, touched, self.loop, sites)

    def _strangers(self, members: Members) -> dict[Member, Problem]:
        """The members that do not fit the functions that they wrap, or an adopted manager."""
        found: dict[Member, Problem] = {}
        for outpost in self.outposts.values():
            found |= outpost.check(members)
        return found

    def _publish(self, commit: Commit) -> None:
        for outpost in self.outposts.values():
            outpost.prepare(commit.table[0])
        with self.history.lock:
            self.current = commit
            self._cell.cell_contents = self._pin_aware or commit.table
        self._tidy()

    def _tidy(self) -> None:
        for outpost in self.outposts.values():
            outpost.tidy()

    def _aim_fronts(self, spec: Spec) -> None:
        for front in list(self._fronts.get(spec.name, ())):
            if spec.historic:
                callers.aim_at(front, spec, self._recorder(spec))
            else:
                callers.aim_at_table(front, spec, self._slots[spec.slot])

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


def _misfits(members: Members, specs: Mapping[str, Spec]) -> dict[Member, Problem]:
    found: dict[Member, Problem] = {}
    for member in members:
        for name, impls in member.impls.items():
            if (spec := specs.get(name)) is not None:
                for impl in impls:
                    if member not in found and (problem := mismatch(impl, spec)):
                        found[member] = problem
    return found
