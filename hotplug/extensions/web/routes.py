"""Pins the commits that a request is to use, and finds the mount in them that answers it."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

from hotplug.extensions.web import mounts
from hotplug.extensions.web.mounts import Application, Mount
from hotplug.hooks.dispatch import pinning
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.dispatch.commit import Commit
from hotplug.hooks.dispatch.lapsing import open_pins
from hotplug.hooks.dispatch.pinning import Pin


class Route(NamedTuple):
    """A mount as one commit serves it. Its generation drains once no request holds this."""

    mount: Mount
    call: Application
    """This is the application, inside whatever measures its calls."""
    token: object


class _Mounts:
    """The call site of all mounts. Its entry has their routes by prefix, the longest first."""

    def entry(self, sites: CallSites) -> tuple[tuple[str, ...], list[Route]]:
        found = sorted(mounts.of(sites.providers), key=lambda each: -len(each.hook))
        routes = [Route(m, sites.intercepted(m), sites.tokens[m.provider]) for m in found]
        return tuple(each.hook for each in found), routes


_SITE = _Mounts()


def begin(path: str, key: bytes | None, outer: Pin | None) -> tuple[Pin, Route | None]:
    """Return a request's pin, which the caller puts in force and ends, and its route if any.

    Every request passes here, so all those between two commits share one look at the hosts.
    """
    began = monotonic()
    commits, prefixes = (not outer and pinning.memo.get(_SITE)) or _look(key, outer)
    pin = Pin(commits)
    if outer:
        pin.outer = outer
    open_pins[id(pin)] = (pin, began)
    return pin, find(commits.values(), path) if path.startswith(prefixes) else None


def _look(key: bytes | None, outer: Pin | None) -> tuple[dict[Any, Commit], tuple[str, ...]]:
    """Return each host's commit for a request, and all their prefixes. An outer pin's stand."""
    memo, commits = pinning.memo, dict(outer or {})
    for reference in pinning.registries():
        if (registry := reference()) and registry not in commits:
            commits[registry] = registry.pin(key)
    found = commits, tuple(each for it in commits.values() for each in it.table[0][_SITE][0])
    # During a trial, neither side's commit is the registry's own, and each request draws anew.
    if not outer and all(commit is registry.current for registry, commit in commits.items()):
        memo[_SITE] = found
    return found


def find(commits: Iterable[Commit], path: str) -> Route | None:
    for commit in commits:
        prefixes, routes = commit.table[0][_SITE]
        if path.startswith(prefixes):
            for prefix, route in zip(prefixes, routes, strict=True):
                if path == prefix or path.startswith(f"{prefix}/"):
                    return route  # type: ignore[no-any-return]
    return None
