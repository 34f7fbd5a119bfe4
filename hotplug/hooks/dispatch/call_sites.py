"""Places outside hook points where plugins answer: wrapped functions and adopted pluggy hooks.

The first item of each commit's table is a `CallSites`, which has an entry for each such place. So
they switch in the same assignment as hook points, follow the same pins, and drain by their tokens.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

from hotplug.base.errors import Problem
from hotplug.hooks.dispatch import failures
from hotplug.hooks.model.impls import Impl
from hotplug.hooks.model.params import innermost
from hotplug.hooks.model.provider import Provider

if TYPE_CHECKING:
    from hotplug.hooks.registry import Registry

Interceptor = Callable[[Impl], Impl]
"""Gives a stand-in for an implementation, such as a copy whose `function` measures each call."""


class Site(Protocol):
    def entry(self, sites: CallSites) -> Any:
        """What a call of this site holds in that commit. Runs on any thread, with no lock."""


class CallSites(dict[Site, Any]):
    """One commit's entries. One that was not needed before is made on first use."""

    def __init__(
        self, providers: Iterable[Provider], interceptors: Sequence[Interceptor], hold: bool = True
    ) -> None:
        self.providers = [provider for provider in providers if provider.wrappers or provider.guest]
        self.tokens = {provider: provider.token if hold else None for provider in self.providers}
        self.interceptors = interceptors

    def __missing__(self, site: Site) -> Any:
        return self.setdefault(site, site.entry(self))

    def intercepted(self, impl: Impl) -> Callable[..., Any]:
        for tap in self.interceptors:
            impl = tap(impl)
        return impl.function


class Extension:
    """One kind of site, as a commit deals with it. The registry's lock guards its state."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        """Find the members that do not fit the program as it now is."""
        raise NotImplementedError

    def hook_names(self) -> set[str]:
        """The hooks that it offers to plugins."""
        return set()

    def serves(self, provider: Provider) -> bool:
        """Whether any of those reach the member through this outpost."""
        return False

    def is_behind(self, provider: Provider) -> bool:
        """Whether `replay` has something to do."""
        return False

    def replay(self, provider: Provider) -> None:
        """Give a member that is not live yet the historic calls that it has not had."""

    def prepare(self, sites: CallSites) -> None:
        """Just before the switch: make the program's calls look at the table."""

    def look(self) -> None:
        """Now and then, without the lock: notice what has changed in the program."""

    def tidy(self) -> None:
        """After it, and now and then: let go of what the current commit does not need."""

    def close(self) -> None:
        """Leave the program as it was found."""


def holds_tokens(code: CodeType) -> bool:
    """Whether a frame with this code is a call that generations wait for as they drain."""
    return "_hotplug_entry" in code.co_varnames


def blame(impls: Iterable[Impl], is_beyond: Callable[[CodeType], bool]) -> None:
    """Count and annotate the exception being handled, if it began in one of `impls`.

    It did not if it merely passed through them, from code for which `is_beyond` is true.
    """
    error = sys.exception()
    if not isinstance(error, Exception | SystemExit):
        return
    ours = {id(getattr(innermost(impl.function), "__code__", None)): impl for impl in impls}
    culprit, frames = None, error.__traceback__
    while frames:
        code = frames.tb_frame.f_code
        culprit = None if is_beyond(code) else ours.get(id(code), culprit)
        frames = frames.tb_next
    if culprit:
        failures.annotate(culprit, error)
