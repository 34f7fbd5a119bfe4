"""The ASGI middleware."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from hotplug.base.errors import UsageError
from hotplug.extensions.web import routes
from hotplug.extensions.web.keys import KeyFunction, RequestKey
from hotplug.extensions.web.mounts import Mount
from hotplug.hooks.dispatch import failures, lapsing, pinning
from hotplug.hooks.dispatch.pinning import current_pin, set_pin
from hotplug.hooks.registry import Registry

_PINNED = "hotplug.pinned"


class Middleware:
    """Wraps an ASGI application: pins each HTTP request to one commit, and serves plugins' mounts.

    key: a function of the ASGI scope. During a trial, requests with one key go to one side.
    """

    def __init__(
        self, app: Callable[..., Awaitable[None]], *, key: KeyFunction | None = None
    ) -> None:
        if not callable(app):
            raise UsageError(f"Middleware needs an ASGI application, not {app!r}")
        self.app = app
        self._key = None if key is None else RequestKey(key)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._without_pin(scope, receive, send)
        outer = current_pin()
        # A server may start a request in the context of the one before it on that connection.
        is_inside = outer and (_PINNED in scope or id(outer) not in lapsing.open_pins)
        scope[_PINNED] = True
        pin, route = routes.begin(
            _own_path(scope) if scope.get("root_path") else scope["path"],
            self._key.of(scope) if self._key else None,
            outer if is_inside else None,
        )
        try:
            set_pin(pin)
            if route:
                await _serve(route.mount, route.call, scope, receive, send)
            else:
                await self.app(scope, receive, send)
        finally:
            route = None  # A stored exception keeps this frame.
            lapsing.end(pin)
            if outer:
                set_pin(outer)

    async def _without_pin(self, scope: Any, receive: Any, send: Any) -> None:
        registries = [each for reference in pinning.registries() if (each := reference())]
        if scope["type"] == "lifespan":
            for registry in registries:
                if isinstance(registry, Registry):
                    registry.loop.notice()
        route, outer = None, current_pin()
        if scope["type"] == "websocket":
            route = routes.find([each.current for each in registries], _own_path(scope))
        try:
            set_pin(None)
            if route:  # It is not measured, since a connection lasts as long as its client likes.
                await _serve(route.mount, route.mount.app, scope, receive, send)
            else:
                await self.app(scope, receive, send)
        finally:
            route = None
            if outer:
                set_pin(outer)


def _own_path(scope: dict[str, Any]) -> str:
    """Return the path without `root_path`, which only some servers include in it."""
    path: str = scope["path"]
    root = scope.get("root_path", "").rstrip("/")
    return path[len(root) :] if f"{path}/".startswith(f"{root}/") else path


async def _serve(mount: Mount, app: Any, scope: dict[str, Any], receive: Any, send: Any) -> None:
    root = scope.get("root_path", "").rstrip("/")
    scope = scope | {"root_path": root + mount.hook, "path": root + _own_path(scope)}
    for key in ("router", "app_root_path"):
        scope.pop(key, None)  # Starlette would make links as if the routes were the program's.
    try:
        if mount.interface == "asgi":
            await app(scope, receive, send)
        else:
            from hotplug.extensions.web import bridges

            await bridges.wsgi_under_asgi(app, scope, receive, send)
    except Exception as error:
        failures.annotate(mount, error)
        raise
