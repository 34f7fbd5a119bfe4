"""The plugins of one commit in their order, and how the next commit's follow from them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from hotplug.hooks.model.order import arrange, listed
from hotplug.hooks.model.params import Shape
from hotplug.hooks.model.provider import Impl, Provider

Changes = dict[str, list[int] | None]
"""These are the hook points whose implementations differ, each with the positions that do, or with
`None` if they have moved."""


class ImplList(list[Impl]):
    """One hook point's implementations in call order, with the set of their shapes.

    Generating a call needs that set, and reading thousands of implementations takes milliseconds.
    """

    def __init__(self, impls: list[Impl]) -> None:
        super().__init__(impls)
        self.shapes: frozenset[Shape] = shapes_of(impls)


def shapes_of(impls: Sequence[Impl]) -> frozenset[Shape]:
    return impls.shapes if isinstance(impls, ImplList) else frozenset(i.shape for i in impls)


class Lineup(NamedTuple):
    """Who answers each hook point, and in which order. None of its parts is ever edited."""

    providers: tuple[Provider, ...] = ()
    impls: Mapping[str, list[Impl]] = {}
    """They are by hook point name, in call order."""
    positions: Mapping[str, int] = {}
    """This says where each plugin is in `providers`, by its label."""
    impl_positions: Mapping[tuple[str, str, int], int] = {}
    """This says where each implementation is in `impls`, by hook point, label and number."""
    required_positions: tuple[int, ...] = ()

    @property
    def required(self) -> list[Provider]:
        """The plugins that the host was told to require."""
        return [self.providers[position] for position in self.required_positions]

    def answers(self, hook: str) -> bool:
        """Whether a plugin answers a hook point. A wrapper alone does not, and they come first."""
        impls = self.impls.get(hook)
        return bool(impls and not impls[-1].wraps)

    def changed(
        self, joining: Collection[Provider], leaving: Collection[Provider]
    ) -> tuple[Lineup, Changes]:
        """Return the next lineup, and the hook points whose implementations differ in it."""
        new = [provider for provider in joining if provider.is_plugin]
        gone = {provider.label: provider for provider in leaving if self._has(provider)}
        if len(new) == len(gone) and all(_takes_place_of(p, gone.get(p.label)) for p in new):
            return self._replaced(new)
        after = _lineup_of([*(each for each in self.providers if each.label not in gone), *new])
        hooks = self.impls.keys() | after.impls.keys()
        return after, {
            hook: None for hook in hooks if self.impls.get(hook) != after.impls.get(hook)
        }

    def _has(self, provider: Provider) -> bool:
        position = self.positions.get(provider.label)
        return position is not None and self.providers[position] is provider

    def _replaced(self, new: list[Provider]) -> tuple[Lineup, Changes]:
        """Put plugins where their predecessors were, so that the usual save orders nothing."""
        if not new:
            return self, {}
        providers = list(self.providers)
        hooks: dict[str, list[int]] = {hook: [] for provider in new for hook in provider.impls}
        impls = {**self.impls, **{hook: ImplList(self.impls[hook]) for hook in hooks}}
        for provider in new:
            providers[self.positions[provider.label]] = provider
            for hook, own in provider.impls.items():
                for number, impl in enumerate(own):
                    hooks[hook].append(
                        position := self.impl_positions[hook, provider.label, number]
                    )
                    impls[hook][position] = impl
        return self._replace(providers=tuple(providers), impls=impls), {**hooks}


def _lineup_of(unordered: Iterable[Provider]) -> Lineup:
    providers = listed(unordered)
    registered: dict[str, list[Impl]] = {}
    for provider in reversed(providers):
        for hook, own in provider.impls.items():
            registered.setdefault(hook, []).extend(own)
    impls = {hook: ImplList(arrange(found)) for hook, found in registered.items()}
    positions = {provider.label: position for position, provider in enumerate(providers)}
    impl_positions = {
        (hook, impl.provider.label, impl.provider.impls[hook].index(impl)): position
        for hook, ordered in impls.items()
        for position, impl in enumerate(ordered)
    }
    required = tuple(position for position, each in enumerate(providers) if each.required)
    return Lineup(providers, impls, positions, impl_positions, required)


def _takes_place_of(new: Provider, old: Provider | None) -> bool:
    return old is not None and _placement(new) == _placement(old)


def _placement(provider: Provider) -> object:
    """Return all that the order and the shapes of calls depend on, apart from the name."""
    options = {
        hook: [(impl.wraps, impl.tryfirst, impl.trylast, impl.shape) for impl in impls]
        for hook, impls in provider.impls.items()
    }
    return provider.before, provider.after, options
