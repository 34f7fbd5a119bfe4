"""The `hookpoint` decorator, and what type checkers make of it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from hotplug.hooks.model.provider import owner_of
from hotplug.hooks.model.spec import Errors, describe, tunable, with_call_options

if TYPE_CHECKING:
    from hotplug.hooks.registry import Registry

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Collecting(Protocol):
    """The decorator for a hook point that returns a list of results, as type checkers see it."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R | None]], /
    ) -> Callable[P, Coroutine[Any, Any, list[R]]]: ...
    @overload
    def __call__(self, function: Callable[P, R | None], /) -> Callable[P, list[R]]: ...


class HookPointDecorator:
    """Declares a function as a hook point: calling it calls the plugins that answer it.

    firstresult: return the first result that is not `None`, or else run the function's body.
    historic: keep every call, and replay them to each generation before it goes live.
    errors: "isolate" skips an implementation that raises; "raise" lets the error pass.
    required: raise `HotplugError` if no plugin answers, and refuse a change that leaves none.
    name: what plugins call it, if not the function's own name.
    workload: names the class of an input. Each call then runs one strategy: the tuned winner for
        its workload, or else the body. Only for a `firstresult` function without side effects.
    same: whether a strategy's result agrees with the body's, in place of `==`.
    pure: promises that calls have no side effects, so that a trial may run one twice.
    timeout: the seconds after which an async implementation is cancelled, and a plain one is
        reported as stuck.
    concurrent: run async implementations at the same time. The results keep the plugins' order.
    """

    def __init__(self, registry: Registry | None = None) -> None:
        self._registry = registry

    @property
    def registry(self) -> Registry:
        if self._registry is None:
            from hotplug.hooks.default_registry import REGISTRY

            self._registry = REGISTRY
        return self._registry

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R | None]], /
    ) -> Callable[P, Coroutine[Any, Any, list[R]]]: ...
    @overload
    def __call__(self, function: Callable[P, R | None], /) -> Callable[P, list[R]]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        firstresult: Literal[True],
        required: bool = ...,
        errors: Errors | None = ...,
        name: str | None = ...,
        workload: Callable[..., Hashable] | None = ...,
        same: Callable[[Any, Any], object] | None = ...,
        pure: bool = ...,
        timeout: float | None = ...,
        concurrent: bool = ...,
    ) -> Callable[[F], F]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        firstresult: Literal[False] = ...,
        historic: bool = ...,
        required: bool = ...,
        errors: Errors | None = ...,
        name: str | None = ...,
        same: Callable[[Any, Any], object] | None = ...,
        pure: bool = ...,
        timeout: float | None = ...,
        concurrent: bool = ...,
    ) -> Collecting: ...
    def __call__(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        firstresult: bool = False,
        historic: bool = False,
        required: bool = False,
        errors: Errors | None = None,
        name: str | None = None,
        workload: Callable[..., Hashable] | None = None,
        same: Callable[[Any, Any], object] | None = None,
        pure: bool = False,
        timeout: float | None = None,
        concurrent: bool = False,
    ) -> Any:
        def declare(function: Callable[..., Any]) -> Callable[..., Any]:
            on_error = "raise" if required and errors is None else errors
            spec = describe(function, name, firstresult, historic, on_error)
            spec = spec._replace(required=bool(required))
            spec = tunable(with_call_options(spec, pure, timeout, concurrent), workload, same)
            owner = owner_of(function)
            # In a plugin, `hotplug.hookpoint` means the host that loaded the plugin.
            if owner is not None and (self is hookpoint or self.registry is owner.registry):
                return owner.registry.declare(spec, owner)
            return self.registry.declare(spec, None)

        return declare if function is None else declare(function)


hookpoint = HookPointDecorator()
"""Declares hook points on the process's default host."""
