"""The interface through which plugins answer in places other than hook points.

An extension takes part in every load and commit of a registry, and the core knows no more of it
than this file says. What a plugin brings to an extension is kept in `provider.extensions`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from hotplug.base.errors import Problem
from hotplug.hooks.dispatch.call_sites import CallSites
from hotplug.hooks.model.provider import Impl, Provider

IsBorrowed = Callable[[Callable[..., Any]], bool]
"""Says whether a function was imported from another plugin, which answers with it itself."""


class Description(NamedTuple):
    """What an extension adds to a plugin's status. The fields are those of `PluginStatus`."""

    hooks: Sequence[str] = ()
    unmatched: Sequence[str] = ()
    suggestions: Mapping[str, str] = {}
    wraps: Sequence[str] = ()
    mounts: Sequence[str] = ()
    awaiting: Mapping[str, str] = {}
    uncalled: Sequence[str] = ()
    warnings: Sequence[str] = ()
    problem: Problem | None = None
    """It makes the plugin `stale`: a part of it cannot take effect in the running program."""


class OfferedHook(NamedTuple):
    """A hook of another project that plugins can answer through an extension."""

    parameters: str
    declaration: Callable[..., Any]


class Extension:
    """One kind of call site. The registry's lock guards its state, except where a method says."""

    name: ClassVar[str]
    """This is its key in `provider.extensions`."""
    project = ""
    """This is the pluggy project whose marks it reads, if it reads any."""

    # These run while a plugin loads, without the lock.

    def collect(self, provider: Provider, plugin: object, is_borrowed: IsBorrowed) -> None:
        """Find what a plugin brings to this extension, once its top-level code has run."""

    def replay(self, provider: Provider) -> None:
        """Give a plugin that is not live yet the historic calls that it has not had."""

    # These run for a commit.

    def check(self, providers: Collection[Provider]) -> dict[Provider, Problem]:
        """Return the plugins that do not fit the program as it now is, and why."""
        return {}

    def conflicts(
        self, joining: Collection[Provider], leaving: Collection[Provider]
    ) -> dict[Provider, Problem]:
        """Return some of the joining plugins that clash with others, if any do, and why."""
        return {}

    def is_behind(self, provider: Provider) -> bool:
        """Whether `replay` has something to do."""
        return False

    def retry_key(self, provider: Provider) -> Callable[[], object]:
        """Return a function whose result changes when a plugin that did not fit may fit after all.

        The function must not refer to the provider, which it outlives.
        """
        return lambda: None

    def expect_candidates(self, candidates: Sequence[CallSites]) -> None:
        """Hear, before each `prepare`, of the commits on trial. Calls use their entries too."""

    def prepare(self, sites: CallSites) -> None:
        """Fill in the entries of a commit, just before callers see it."""

    def tidy(self) -> None:
        """Let go of what the current commit does not need."""

    # These describe a plugin, on any thread and without the lock.

    def answered(self, provider: Provider) -> set[str]:
        """Return the names of the hooks or functions that a plugin answers through this."""
        return set()

    def impls(self, provider: Provider) -> Mapping[str, list[Impl]]:
        """Return a plugin's implementations of this extension's hooks, by hook name."""
        return {}

    def describe(self, provider: Provider) -> Description:
        return Description()

    def offered_hooks(self) -> Mapping[str, OfferedHook]:
        return {}

    # These follow the host.

    def poll(self) -> None:
        """Notice what has changed in the program. It runs now and then, without the lock."""

    def close(self) -> None:
        """Leave the program as it was found."""
