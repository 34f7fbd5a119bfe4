"""What callers see: an immutable set of plugins and hook points, with its table of calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

from hotplug.base.errors import HotplugError
from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch.call_sites import CallSites, Interceptor
from hotplug.hooks.dispatch.codegen import compile_call
from hotplug.hooks.dispatch.routing import Planner
from hotplug.hooks.model.lineup import Changes, Lineup
from hotplug.hooks.model.provider import Impl, Provider, Token, owner_of
from hotplug.hooks.model.spec import Slot, Spec

Entry = tuple[Callable[..., Any], list[Token | None]]
"""An entry is a generated call, with the tokens of the generations that it can reach."""
Gate = Callable[[Callable[..., Any], bool], Callable[..., Any]]
"""Given a generated call and whether it is async, a gate returns what to call in its place."""

_FIRST_SLOT = 1
_token_of = attrgetter("provider.token")


class Commit(NamedTuple):
    """The plugins and hook points that callers see between two switches."""

    lineup: Lineup
    specs: Mapping[str, Spec]
    table: list[Any]
    """It has the `CallSites`, and then an `Entry` for each slot."""
    tokens: object = None
    """Once the program uses pins, these are all the plugins' tokens, for a pin to hold."""

    @property
    def providers(self) -> tuple[Provider, ...]:
        """The live plugins, in the listed order."""
        return self.lineup.providers

    def with_tokens(self) -> Commit:
        return self._replace(tokens=[provider.token for provider in self.providers])


class TableBuilder:
    """Generates the entries of a registry's tables, and knows the place of each."""

    def __init__(self, loop: ProgramLoop) -> None:
        self.planner: Planner | None = None
        self.interceptors: tuple[Interceptor, ...] = ()
        self.refusals: Mapping[str, str] = {}
        """Calls of these hook points raise, for the reason given, required or not."""
        self.shortest_timeout: float | None = None
        """This is the shortest `timeout` of any hook point that has had an implementation."""
        self._loop = loop
        self._slots: list[Slot] = []
        self._indexes: dict[str, dict[Slot, int]] = {}

    def index_of(self, slot: Slot) -> int:
        """Return a slot's place in every table from now on."""
        indexes = self._indexes.setdefault(slot[0], {})
        if slot not in indexes:
            indexes[slot] = _FIRST_SLOT + len(self._slots)
            self._slots.append(slot)
        return indexes[slot]

    def name_at(self, index: int) -> str:
        return self._slots[index - _FIRST_SLOT][0]

    def updated(
        self,
        table: list[Any],
        lineup: Lineup,
        specs: Mapping[str, Spec],
        changes: Changes,
        sites: CallSites,
    ) -> list[Any]:
        """Return a copy of a table with these call sites, and new entries for the changes."""
        table = table.copy()
        table[0] = sites
        for spec in filter(None, map(specs.get, changes)):
            index, impls = self.index_of(spec.slot), lineup.impls.get(spec.name, [])
            table += [None] * (_FIRST_SLOT + len(self._slots) - len(table))
            entry = self.entry(spec, impls, _tokens(impls, table[index], changes[spec.name]))
            self.put(table, spec, entry)
        return table

    def put(self, table: list[Any], spec: Spec, entry: Entry) -> None:
        """Put an entry in each slot that its hook point has ever had."""
        for slot, index in self._indexes.get(spec.name, {}).items():
            table[index] = entry if slot == spec.slot else _adapt(slot, spec, entry)

    def entry(
        self, spec: Spec, impls: list[Impl], tokens: list[Token | None] | None = None
    ) -> Entry:
        if why := self.refusals.get(spec.name) or _lacks_answer(spec, impls):
            return functools.partial(_refuse, f"{spec.name} cannot be called: {why}"), []
        if spec.timeout and impls:
            from hotplug.hooks.dispatch import timeouts  # Most programs have none.

            self.shortest_timeout = min(spec.timeout, self.shortest_timeout or spec.timeout)
            impls = [timeouts.limited(impl, spec.timeout) for impl in impls]
        for interceptor in self.interceptors:
            impls = [interceptor(impl) for impl in impls]
        tokens = tokens or list(map(_token_of, impls))
        if spec.firstresult and (owner := owner_of(spec.body)):
            tokens.append(owner.token)  # The body may run, and it is that generation's code.
        return compile_call(spec, impls, self._loop, self.planner), tokens

    def without_tokens(self, table: list[Any], gate: Gate | None) -> list[Any]:
        """Return a table whose calls hold no tokens, and first pass `gate` if there is one."""
        entries = zip(self._slots, table[_FIRST_SLOT:], strict=True)
        calls = [gate(call, slot[2]) if gate else call for slot, (call, _) in entries]
        sites = CallSites(table[0].providers, self.interceptors, with_tokens=False)
        return [sites, *((call, []) for call in calls)]

    def with_new_tokens(self, table: list[Any], new: Mapping[Token | None, Token]) -> list[Any]:
        entries = [(call, list(map(new.get, tokens))) for call, tokens in table[_FIRST_SLOT:]]
        return [CallSites(table[0].providers, self.interceptors), *entries]


def _tokens(impls: list[Impl], old: Entry | None, replaced: list[int] | None) -> list[Token | None]:
    """Return the tokens of `impls`, from the old entry's if only a few have been replaced."""
    if old is None or replaced is None or len(old[1]) < len(impls):
        return list(map(_token_of, impls))
    tokens = old[1][: len(impls)]
    for position in replaced:
        tokens[position] = impls[position].provider.token
    return tokens


def _lacks_answer(spec: Spec, impls: list[Impl]) -> str | None:
    """Return why a required hook point has no answer, if it has none. Wrappers come first."""
    if not spec.required or (impls and not impls[-1].wraps):
        return None
    found = "only wrappers implement it" if impls else "no plugin answers it"
    return (
        f"it is required, and {found} in this process; "
        "start a host with such a plugin, and see `hotplug status` for one that failed to load"
    )


def _refuse(message: str, *arguments: object) -> NoReturn:
    raise HotplugError(message)


def _adapt(old: Slot, spec: Spec, target: Entry) -> Entry:
    """Serve a call that began just before its hook point was declared with other parameters."""
    run, tokens = target

    def call(*arguments: object) -> Any:
        given = spec.defaults | dict(zip(old[1], arguments, strict=True))
        if missing := [name for name in spec.slot[1] if name not in given]:
            raise TypeError(f"{spec.signature} was declared again, and now needs {missing[0]!r}")
        return run(*(given[name] for name in spec.slot[1]))

    return call, tokens
