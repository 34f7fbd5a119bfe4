"""The places outside hook points where plugins answer, which extensions add.

The first item of each commit's table is a `CallSites`, which has an entry for each such place. So
they switch in the same assignment as hook points, follow the same pins, and drain by their tokens.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any, NoReturn, Protocol

from hotplug.base import exceptions
from hotplug.hooks.dispatch import failures
from hotplug.hooks.model.params import innermost
from hotplug.hooks.model.provider import Impl, Provider

Interceptor = Callable[[Impl], Impl]
"""Returns what to call in an implementation's place, such as a copy that measures each call."""
Observer = Callable[[Callable[..., Any], int], Callable[..., Any]]
"""Given a site's whole call and the flags of its code, an observer returns what to call instead."""


class CallSite(Protocol):
    """One place where plugins answer, such as a wrapped function."""

    def entry(self, sites: CallSites) -> Any:
        """Return what a call of this site holds in a commit. It runs on any thread, unlocked."""


class CallSites(dict[CallSite, Any]):
    """One commit's entry for each call site. One that is missing is made on first use."""

    def __init__(
        self,
        providers: Iterable[Provider],
        interceptors: Sequence[Interceptor],
        with_tokens: bool = True,
    ) -> None:
        self.providers = [provider for provider in providers if provider.extensions]
        self.tokens = {each: each.token if with_tokens else None for each in self.providers}
        self.interceptors = interceptors
        self.observers: list[tuple[str, Observer]] = []
        """Each comes with the name of its site. An extension may ignore them."""

    def __missing__(self, site: CallSite) -> Any:
        return self.setdefault(site, site.entry(self))

    def intercepted(self, impl: Impl) -> Callable[..., Any]:
        for interceptor in self.interceptors:
            impl = interceptor(impl)
        return impl.meter.counting(impl) if impl.meter else impl.function

    def __reduce__(self) -> NoReturn:
        """Refuse cloudpickle, which copies the functions of `__main__` with all that they hold."""
        raise TypeError(
            "a hook point of the running script cannot be sent to another process; "
            "declare it in a module that the script imports"
        )


def holds_tokens(code: CodeType) -> bool:
    """Whether a frame with this code is a call that generations wait for as they drain."""
    return "_hotplug_entry" in code.co_varnames


def blame(impls: Iterable[Impl], is_beyond: Callable[[CodeType], bool]) -> None:
    """Count and annotate the exception being handled, if it began in one of `impls`.

    It did not if it merely passed through them, from code for which `is_beyond` is true.
    """
    error = sys.exception()
    if error is None or not exceptions.is_a(error, Exception, SystemExit):
        return
    ours = {id(getattr(innermost(impl.function), "__code__", None)): impl for impl in impls}
    culprit, frames = None, exceptions.traceback_of(error)
    while frames:
        code = frames.tb_frame.f_code
        culprit = None if is_beyond(code) else ours.get(id(code), culprit)
        frames = frames.tb_next
    if culprit:
        failures.annotate(culprit, error)
