"""A generation as hook points see it, and its implementations."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import pluggy

from hotplug.base.errors import Problem
from hotplug.base.origin import Origin, origin_of
from hotplug.base.reports import Place
from hotplug.hooks.model.params import innermost, params_of, shape_of
from hotplug.hooks.model.spec import Slot, Spec
from hotplug.metrics.totals import Totals


class Token:
    """An object that each call holds for each generation that it may reach.

    Once a retired generation's token is freed, its last call has returned.
    """

    __slots__ = ("__weakref__",)


class GenerationState(enum.Enum):
    """Where a generation is in its life."""

    LOADING = "loading"
    """Its code may run, but no caller sees it, and the hook points that it declares are private."""
    CANDIDATE = "candidate"
    """It is on trial: some calls reach it, but it runs no jobs, and its predecessor stays live."""
    LIVE = "live"
    RETIRED = "retired"
    """It was live and a commit has replaced or removed it, or it was a candidate and is no more."""
    DISCARDED = "discarded"
    """Its load failed or was given up, so it never went live."""


_SUCCESSORS = {
    GenerationState.LOADING: (
        GenerationState.CANDIDATE,
        GenerationState.LIVE,
        GenerationState.DISCARDED,
    ),
    GenerationState.CANDIDATE: (GenerationState.LIVE, GenerationState.RETIRED),
    GenerationState.LIVE: (GenerationState.RETIRED,),
}


class ProviderRegistry(Protocol):
    """The part of a registry that a plugin's `@hookpoint` and its implementations need."""

    totals: Totals

    def declare(self, spec: Spec, owner: Provider | None) -> Callable[..., Any]: ...


class IdleFunction(NamedTuple):
    """A function that is no implementation, though its name may show that it was meant as one."""

    place: Place
    why: str


class Provider(Origin):
    """The part of a generation that the registry deals with: what it declares and implements."""

    tolerated_mismatch: Problem | None = None
    """It is like `mismatch`, but of a required plugin, which keeps serving as far as it can."""
    unreachable: Mapping[str, str] = {}
    """This says, by name, why nothing can call some of its marked code."""
    idle_functions: Mapping[str, IdleFunction] = {}
    """They are by name, and are listed only for a required plugin."""
    registered: tuple[object, ...] = ()
    """These are the objects that it has passed to `register`."""

    def __init__(
        self, label: str, number: int, sources: Mapping[str, bytes], registry: ProviderRegistry
    ) -> None:
        super().__init__(label, number, sources)
        self.registry = registry
        self.state = GenerationState.LOADING
        self.token: Token | None = Token()
        self.is_plugin = True
        self.required = False
        self.impls: dict[str, list[Impl]] = {}
        """They are by hook point name, each list in the order in which pluggy would register it."""
        self.all_impls: list[Impl] = []
        """These are its implementations of hook points, and those that extensions call."""
        self.extensions: dict[str, Any] = {}
        """This is what it brings to each extension that it uses, by the extension's name."""
        self.before: tuple[str, ...] = ()
        self.after: tuple[str, ...] = ()
        self.declared: dict[str, Spec] = {}
        self.private: list[tuple[FunctionType, str]] = []
        """These are the callers that its declarations returned before its commit, with names."""
        self.private_calls: Mapping[str, Callable[..., Any]] = {}
        """During its trial, those callers run these, by hook point name."""
        self.deferred: list[Callable[[], object]] = []
        """These calls of its own historic hook points are made once it is live."""
        self.replayed: dict[Slot, int] = {}
        self.mismatch: Problem | None = None
        """It is set when the program, changing after the commit, shows that this does not fit."""
        self.errors = 0

    @property
    def has_been_live(self) -> bool:
        return self.state in (GenerationState.LIVE, GenerationState.RETIRED)

    @property
    def is_pending(self) -> bool:
        """Whether a commit may yet make it live."""
        return self.state in (GenerationState.LOADING, GenerationState.CANDIDATE)

    def move_to(self, state: GenerationState) -> None:
        assert state in _SUCCESSORS.get(self.state, ()), f"{self!r} is {self.state.value}"
        self.state = state


class Impl:
    """One implementation, with pluggy's options."""

    timeout: float | None = None
    """On the copy that a commit calls, this is its hook point's timeout."""

    def __init__(
        self,
        provider: Provider,
        name: str,
        function: Callable[..., Any],
        options: pluggy.HookimplOpts,
    ) -> None:
        self.provider = provider
        self.function = function
        self.options = options
        self.hook = options.get("specname") or name
        self.wrapper = bool(options.get("wrapper"))
        self.hookwrapper = bool(options.get("hookwrapper"))
        self.wraps = self.wrapper or self.hookwrapper
        self.tryfirst = bool(options.get("tryfirst"))
        self.trylast = bool(options.get("trylast"))
        self.optional = bool(options.get("optionalhook"))
        self.variants: dict[str, Any] = getattr(function, "hotplug_variants", {})
        """Tuning tries these values for some parameters, which no caller passes."""
        self.params = tuple(p for p in params_of(function) if p.name not in self.variants)
        self.flags = _flags(function) | _flags(innermost(function))
        self.awaited = "yes" if _flags(function) & inspect.CO_COROUTINE else "no"
        if self.awaited == "no" and self.flags & inspect.CO_COROUTINE:
            self.awaited = "maybe"  # It is a plain decorator over an `async def`.
        self.shape = shape_of(self.params, self.awaited, self.hookwrapper)
        self.failures: dict[tuple[str, int | None], tuple[int, float]] = {}
        """This says how often each kind of error was raised, and when it was last logged."""
        self.meter = provider.registry.totals.add_impl(provider.label, self.hook)
        provider.all_impls.append(self)

    def count_error(self) -> None:
        provider = self.provider
        provider.errors += 1
        is_serving = provider.state is GenerationState.LIVE
        provider.registry.totals.count_error(provider.label, self.hook, is_serving)

    @property
    def place(self) -> Place:
        """The line of its `def`."""
        inner = innermost(self.function)
        if not isinstance(inner, FunctionType):
            return Place(next(iter(self.provider.sources), "?"), 1, origin=self.provider)
        code, origin = inner.__code__, origin_of(inner.__globals__) or self.provider
        below = origin.lines(code.co_filename)[code.co_firstlineno - 1 :]
        starts = (text.lstrip().startswith(("def ", "async def ")) for text in below)
        decorated = bool(below) and below[0].lstrip().startswith("@")
        skip = next((n for n, start in enumerate(starts) if start), 0) if decorated else 0
        return Place(code.co_filename, code.co_firstlineno + skip, origin=origin)


def _flags(function: object) -> int:
    code = getattr(function, "__code__", None)
    return code.co_flags if inspect.iscode(code) else 0


def owner_of(function: Callable[..., Any] | None) -> Provider | None:
    """Return the generation whose source defines `function`."""
    origin = origin_of(getattr(innermost(function), "__globals__", {})) if function else None
    return origin if isinstance(origin, Provider) else None
