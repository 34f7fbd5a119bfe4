"""The strategies of a hook point by name, and each of their configs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from hotplug.hooks.model.order import call_order
from hotplug.hooks.model.provider import Impl, Provider
from hotplug.tuning import forms
from hotplug.tuning.winners import identity
from hotplug.tuning.winners.entries import StoredWinner

DEFAULT = "default"


class Contender(NamedTuple):
    """One strategy with one of its configs, or the reference."""

    strategy: str
    config: dict[str, Any]
    """The config in its stored form."""
    impl: Impl | None
    """This is `None` for the reference."""
    values: forms.Config
    """The config as it is passed to the strategy."""

    def __str__(self) -> str:
        return forms.show_candidate(self.strategy, self.config)

    def won(self, entry: StoredWinner) -> bool:
        """Whether the entry is about this very source and config."""
        if (entry.strategy, entry.config) != (self.strategy, self.config):
            return False
        return self.impl is None or identity.has_sources(self.impl.provider, entry.sources)


REFERENCE = Contender(DEFAULT, {}, None, {})


def candidates(strategies: Sequence[Impl]) -> list[Contender]:
    """List every config of every strategy.

    `strategies` is in call order, without the wrappers. It may hold an interceptor's copies, so
    the names are taken from the plugins' own implementations.
    """
    by_provider: dict[Provider, list[Impl]] = {}
    for impl in strategies:
        by_provider.setdefault(impl.provider, []).append(impl)
    return [
        candidate
        for provider, impls in by_provider.items()
        for name, impl in zip(_names(provider, impls[0].hook), impls, strict=True)
        for candidate in _configs(name, impl)
    ]


def _names(provider: Provider, hook: str) -> list[str]:
    """Name a plugin's strategies after it. Add the function's name if that is ambiguous."""
    own = [impl for impl in call_order((provider,), hook) if not impl.wraps]
    if len(own) == 1 and provider.label != DEFAULT:
        return [provider.label]
    return _distinct([f"{provider.label}.{getattr(i.function, '__name__', hook)}" for i in own])


def _configs(strategy: str, impl: Impl) -> list[Contender]:
    choices = [
        list(
            zip(_distinct([forms.stored_config({"": v})[""] for v in values]), values, strict=True)
        )
        for values in impl.variants.values()
    ]
    found = []
    for pairs in itertools.product(*choices):
        named = list(zip(impl.variants, pairs, strict=True))
        config = {name: form for name, (form, _) in named}
        found.append(Contender(strategy, config, impl, {name: value for name, (_, value) in named}))
    return found


def _distinct(names: list[Any]) -> list[Any]:
    """Number the names that repeat, as those of two lambdas do."""
    return [
        f"{name}#{names[:index].count(name) + 1}" if name in names[:index] else name
        for index, name in enumerate(names)
    ]
