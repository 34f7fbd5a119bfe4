"""The functions with which a plugin keeps values across reloads, runs jobs and cleans up."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, overload

from hotplug.base import log
from hotplug.base.errors import UsageError
from hotplug.base.reports import Place
from hotplug.concurrency.event_loop import running_loop
from hotplug.hooks.model.params import Kind, innermost, params_of
from hotplug.hooks.model.provider import GenerationState
from hotplug.loading.caller import being_loaded, plugin_frames, registrant
from hotplug.loading.generation import Generation
from hotplug.loading.lifetime import JobRequest
from hotplug.loading.module_locks import waiting_for_the_loop
from hotplug.loading.requirements.needs import Unmet

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


@overload
def keep(
    key: str,
    factory: Callable[[], Awaitable[T]],
    *,
    close: Callable[[T], object] | None = ...,
    per_process: bool = ...,
) -> T: ...
@overload
def keep(
    key: str,
    factory: Callable[[], T],
    *,
    close: Callable[[T], object] | None = ...,
    per_process: bool = ...,
) -> T: ...
def keep(
    key: str,
    factory: Callable[[], Any],
    *,
    close: Callable[[Any], object] | None = None,
    per_process: bool = False,
) -> Any:
    """Return the same object in every generation; `factory()` makes it the first time.

    `close(value)` runs once no generation asks for `key` any more, or the host stops. With
    `per_process`, a forked worker makes its own. Each plugin has its own keys.
    """
    if not isinstance(key, str):
        raise UsageError(f"keep: the key must be a string, not {key!r}")
    _expect_callable("keep", factory, f"keep({key!r}, dict), not keep({key!r}, dict())")
    if close is not None:
        _expect_callable("keep", close, "close=lambda value: value.close()")
    generation, place = next(plugin_frames(), None) or being_loaded("keep")

    def make() -> Any:
        value = factory()
        if inspect.iscoroutine(value) or _opens_when_awaited(value):
            value = _await(generation, place, key, value)
        if type(value).__module__ in generation.modules:
            log.warning(
                f"{generation.label}: keep({key!r}) holds a {type(value).__name__}, a class that "
                "the plugin defines, so it will keep its old methods after a reload; "
                "keep plain data, or define the class in the program"
            )
        return value

    return generation.lifetime.keep(key, make, close, per_process)


def on_unload(fn: F) -> F:
    """Run `fn()` once this generation has retired and its calls have returned.

    The last one registered runs first. It also runs if the load fails, and at exit.
    """
    _expect_callable("on_unload", fn, "on_unload(file.close), not on_unload(file.close())")
    lifetime = registrant("on_unload").lifetime
    lifetime.clean_ups.append(fn)
    lifetime.on_request()
    return fn


def while_live(fn: F) -> F:
    """Mark a generator: up to its `yield` runs after the commit, and the rest when it retires.

    The previous generation's second part always runs before this one's first.
    """
    inner = innermost(fn) if callable(fn) else None
    if not (inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)):
        raise UsageError("@while_live goes on a generator: set up, then `yield`, then tear down")
    if _required(fn):
        raise UsageError(f"@while_live calls {fn.__name__}() with no arguments; remove them")
    lifetime = registrant("while_live").lifetime
    lifetime.holds.append(fn)
    lifetime.on_request()
    return fn


@overload
def background(fn: F, /) -> F: ...
@overload
def background(*, once: bool = ..., restart: bool = ...) -> Callable[[F], F]: ...
def background(fn: Any = None, /, *, once: bool = False, restart: bool = False) -> Any:
    """Run `def f(stop)` on a thread, or `async def f()` as a task, while the generation is live.

    It starts once its predecessor has ended. With `once`, only the first process runs it.
    With `restart`, it starts again whenever it raises, after a pause that grows.
    """

    def register(fn: F) -> F:
        _expect_callable("background", fn, "@background or @background(once=True)")
        is_async = inspect.iscoroutinefunction(innermost(fn))
        if _required(fn) > (not is_async) or not (is_async or params_of(fn)):
            raise UsageError(
                "@background goes on `def f(stop)`, which returns once the event `stop` is set, "
                "or on `async def f()`, which is cancelled"
            )
        lifetime = registrant("background").lifetime
        lifetime.jobs.append(JobRequest(fn, once, restart))
        lifetime.on_request()
        return fn

    return register if fn is None else register(fn)


def _required(fn: Callable[..., Any]) -> int:
    return sum(not p.optional and p.kind not in (Kind.STAR, Kind.STARS) for p in params_of(fn))


def _expect_callable(caller: str, value: object, example: str) -> None:
    if not callable(value):
        raise UsageError(f"{caller} needs a function, and got {type(value).__name__}: {example}")


def _opens_when_awaited(value: object) -> bool:
    """Whether a value is a library's awaitable, such as a pool that opens when it is awaited."""
    is_future = hasattr(type(value), "add_done_callback")
    return inspect.isawaitable(value) and not is_future


def _await(generation: Generation, place: Place, key: str, awaitable: Any) -> Any:
    loop = generation.registry.loop
    if loop.is_usable():
        with waiting_for_the_loop():
            return loop.run(awaitable)
    if inspect.iscoroutine(awaitable):
        awaitable.close()
    if generation.state is not GenerationState.LOADING and running_loop() is not None:
        raise UsageError(
            f"keep({key!r}) cannot wait for an async factory on the loop's own thread; "
            "call keep at the top of the plugin"
        )
    message = (
        f"keep({key!r}) has an async factory, and is waiting for an event loop; "
        "it gets one when the program awaits a hook point or calls host.use_loop"
    )
    raise Unmet(place.problem("requirement", message), retry=loop.is_usable)
