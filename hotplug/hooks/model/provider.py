"""What one generation brings to a commit."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

from hotplug.base.errors import Problem
from hotplug.base.origin import Origin, origin_of
from hotplug.hooks.model.params import innermost

if TYPE_CHECKING:
    from hotplug.extensions.adopt.plugin import AdoptedPlugin
    from hotplug.extensions.around.decorator import Wrapper
    from hotplug.hooks.model.impls import Impl
    from hotplug.hooks.model.spec import Slot, Spec
    from hotplug.hooks.registry import Registry


class Token:
    """Held by each call that may reach a generation: when it dies, the last has returned."""

    __slots__ = ("__weakref__",)


class GenerationState(enum.Enum):
    """Where a generation is in its life."""

    LOADING = "loading"
    """Its code may run, but no caller sees it, and the hook points that it declares are private."""
    LIVE = "live"
    RETIRED = "retired"
    """It was live, and a commit has replaced or removed it."""
    DISCARDED = "discarded"
    """Its load failed or was given up, so it never went live."""


_SUCCESSORS = {
    GenerationState.LOADING: (GenerationState.LIVE, GenerationState.DISCARDED),
    GenerationState.LIVE: (GenerationState.RETIRED,),
}


class Provider(Origin):
    """The part of a generation that the registry deals with."""

    wrappers: tuple[Wrapper, ...] = ()
    """What it puts `around` the program's functions, outermost first."""
    tolerated_mismatch: Problem | None = None
    """Like `rejected`, for a required plugin, which keeps serving as far as it can."""
    guest: AdoptedPlugin | None = None
    """What it brings to the managers of an adopted project."""
    strays: tuple[str, ...] = ()
    """If it answers nothing: its functions that are marked for pluggy, which nothing calls."""

    def __init__(
        self, label: str, number: int, sources: Mapping[str, bytes], registry: Registry
    ) -> None:
        super().__init__(label, number, sources)
        self.registry = registry
        self.token: Token | None = Token()
        self.state = GenerationState.LOADING
        self.is_plugin = True
        self.required = False
        self.impls: dict[str, list[Impl]] = {}
        """By hook point name, each list in the order in which pluggy would register it."""
        self.before: tuple[str, ...] = ()
        self.after: tuple[str, ...] = ()
        self.declared: dict[str, Spec] = {}
        self.private: list[tuple[FunctionType, str]] = []
        """The fronts that its declarations returned before its commit, and their names."""
        self.deferred: list[Callable[[], object]] = []
        """Calls of its own historic hook points, to be made once it is live."""
        self.replayed: dict[Slot, int] = {}
        self.mismatch: Problem | None = None
        """Set when a hook point declared later shows that it does not fit."""
        self.errors = 0

    @property
    def has_been_live(self) -> bool:
        return self.state in (GenerationState.LIVE, GenerationState.RETIRED)

    def move_to(self, state: GenerationState) -> None:
        assert state in _SUCCESSORS.get(self.state, ()), f"{self!r} is {self.state.value}"
        self.state = state


def owner_of(function: Callable[..., Any] | None) -> Provider | None:
    """The generation whose source defines `function`."""
    origin = origin_of(getattr(innermost(function), "__globals__", {})) if function else None
    return origin if isinstance(origin, Provider) else None
