"""What callers see: an immutable set of plugins and hook points, with its table of calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hotplug.concurrency.event_loop import ProgramLoop
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.dispatch.call_sites import Interceptor as Interceptor
from hotplug.hooks.dispatch.codegen import compile_call
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.model.order import call_order
from hotplug.hooks.model.provider import Provider, owner_of
from hotplug.hooks.model.spec import Slot, Spec

if TYPE_CHECKING:
    from hotplug.hooks.dispatch.routing import Planner

Entry = tuple[Callable[..., Any], object]
"""A generated call, and the tokens of the generations that it can reach."""

FIRST_SLOT = 1
"""Where hook points begin in a table. Before them comes the commit's `CallSites`."""


class Commit(NamedTuple):
    providers: tuple[Provider, ...]
    """The live plugins, in the listed order."""
    specs: Mapping[str, Spec]
    table: list[Any]
    """The `CallSites`, and then an `Entry` for each slot."""
    tokens: object
    """Every member's token, so that a pin keeps them all from draining."""


def build(
    providers: tuple[Provider, ...],
    specs: Mapping[str, Spec],
    slots: Iterable[Slot],
    previous: Commit,
    touched: set[str],
    loop: ProgramLoop,
    sites: CallSites,
    planner: Planner | None,
) -> Commit:
    """Make a commit, generating calls only for the hook points named in `touched`."""
    table: list[object] = [sites]
    for index, slot in enumerate(slots, FIRST_SLOT):
        spec = specs[slot[0]]
        if spec.name not in touched:
            table.append(previous.table[index])
        else:
            impls = call_order(providers, spec.name)
            for tap in sites.interceptors:
                impls = [tap(impl) for impl in impls]
            found = entry(spec, impls, loop, planner)
            table.append(found if slot == spec.slot else _adapt(slot, spec, found))
    return Commit(providers, specs, table, [provider.token for provider in providers])


def entry(
    spec: Spec, impls: list[Impl], loop: ProgramLoop, planner: Planner | None = None
) -> Entry:
    tokens = [impl.provider.token for impl in impls]
    owner = owner_of(spec.body) if spec.firstresult else None
    if owner is not None:
        tokens.append(owner.token)  # the body is that generation's code too
    return compile_call(spec, impls, loop, planner), tokens


def _adapt(old: Slot, spec: Spec, target: Entry) -> Entry:
    """Serve a call that began just before its hook point was declared with other parameters."""
    run, tokens = target

    def call(*arguments: object) -> Any:
        given = spec.defaults | dict(zip(old[1], arguments, strict=True))
        if missing := [name for name in spec.slot[1] if name not in given]:
            raise TypeError(f"{spec.signature} was declared again, and now needs {missing[0]!r}")
        return run(*(given[name] for name in spec.slot[1]))

    return call, tokens
