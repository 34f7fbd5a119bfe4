"""The `implements` decorator, and what type checkers make of it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from hotplug.base.errors import UsageError
from hotplug.hooks.dispatch.callers import HOOK_NAME
from hotplug.hooks.model.impls import hookimpl

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R_co = TypeVar("R_co", covariant=True)
Hook_co = TypeVar("Hook_co", covariant=True)


class ImplOptions(TypedDict, total=False):
    """The options of `hookimpl` that make no difference to an implementation's type."""

    tryfirst: bool
    trylast: bool
    optionalhook: bool


class Method(Protocol[P, R_co]):
    """A function in a class body. Type checkers know it by the name of its first parameter."""

    def __call__(_, self: Any, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


Answer: TypeAlias = Callable[P, R] | Method[P, R]


class Implementing(Generic[P, R, Hook_co]):
    """The decorator for answers to one hook point, as type checkers see it.

    An implementation may leave parameters out, which types cannot say. The later overloads thus
    accept a shorter list, by the number of parameters that the hook point has.
    """

    @overload
    def __call__(self, function: Answer[P, R] | Answer[[], R], /) -> Callable[..., R]: ...
    @overload
    def __call__(
        self: Implementing[P, R, Callable[Concatenate[Any, Any, Any, Any, Rest], Any]],
        function: Callable[..., R],
        /,
    ) -> Callable[..., R]: ...
    @overload
    def __call__(
        self: Implementing[P, R, Callable[Concatenate[A, B, C, Rest], Any]],
        function: Answer[[C], R] | Answer[[A, B], R] | Answer[[A, C], R] | Answer[[B, C], R],
        /,
    ) -> Callable[..., R]: ...
    @overload
    def __call__(
        self: Implementing[P, R, Callable[Concatenate[A, B, Rest], Any]],
        function: Answer[[A], R] | Answer[[B], R],
        /,
    ) -> Callable[..., R]: ...
    def __call__(self, function: Any, /) -> Any:
        marked = getattr(function, "hotplug_impl", {}).get("specname")
        if marked not in (None, self._name):
            raise UsageError(
                f"this function already implements {marked}, and can answer only one hook point; "
                f"write a second function for {self._name}"
            )
        return self._mark(function)

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self._name, self._mark = name, hookimpl(specname=name, **options)


@overload
def implements(
    hook: Callable[P, Any], /, *, wrapper: Literal[True], **options: Unpack[ImplOptions]
) -> Implementing[P, Iterator[None], Callable[P, Any]]: ...
@overload
def implements(
    hook: Callable[P, Any], /, *, hookwrapper: Literal[True], **options: Unpack[ImplOptions]
) -> Implementing[P, Iterator[None], Callable[P, Any]]: ...
@overload
def implements(
    hook: Callable[P, Coroutine[Any, Any, list[R]]], /, **options: Unpack[ImplOptions]
) -> Implementing[P, R | list[R] | Awaitable[R | list[R] | None] | None, Callable[P, Any]]: ...
@overload
def implements(
    hook: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[ImplOptions]
) -> Implementing[P, R | Awaitable[R | None] | None, Callable[P, Any]]: ...
@overload
def implements(
    hook: Callable[P, list[R]], /, **options: Unpack[ImplOptions]
) -> Implementing[P, R | list[R] | None, Callable[P, Any]]: ...
@overload
def implements(
    hook: Callable[P, R], /, **options: Unpack[ImplOptions]
) -> Implementing[P, R | None, Callable[P, Any]]: ...
def implements(hook: Callable[..., Any], /, **options: Any) -> Any:
    """Mark an implementation by a reference to its hook point, as in `@implements(app.price)`.

    It has the options of `hookimpl`, apart from `specname`. The function may have any name, and
    type checkers compare its parameters and result with the hook point's.
    """
    name = getattr(hook, HOOK_NAME, None)
    if not isinstance(name, str):
        shown = getattr(hook, "__qualname__", None) or repr(hook)
        raise UsageError(
            f"implements needs a hook point, as in @implements(app.price), and {shown} is not one; "
            "to give only a name, use @hookimpl(specname=...)"
        )
    if "specname" in options:
        raise UsageError(f"implements already names the hook point {name}; remove specname")
    return Implementing(name, options)
