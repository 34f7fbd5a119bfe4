"""A mount: a web application that a plugin serves under a prefix of the program's paths."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from hotplug.base.errors import UsageError
from hotplug.base.reports import Place
from hotplug.hooks.model.provider import Impl, Provider

Application = Callable[..., Any]
Interface = Literal["asgi", "wsgi"]
NAME = "mount"


class Mount(Impl):
    """One mounted application. Its `hook` is the prefix, which has no slash at its end."""

    def __init__(self, provider: Provider, prefix: str, app: Application, place: Place) -> None:
        self.app, self.interface, self._place = app, interface_of(app), place
        options: Any = {}
        super().__init__(provider, prefix, _as_function(app, self.interface), options)

    @property
    def place(self) -> Place:
        """The line that called `mount`."""
        return self._place


def of(providers: Iterable[Provider]) -> list[Mount]:
    return [mount for provider in providers for mount in provider.extensions.get(NAME, ())]


def checked_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise UsageError(
            f'mount takes a path and then an application, as in mount("/stats", app), and got '
            f"a {type(prefix).__name__} first"
        )
    if not prefix.startswith("/"):
        raise UsageError(f"mount: a prefix begins with a slash; write {'/' + prefix!r}")
    parts = prefix.removesuffix("/").split("/")[1:]
    if re.search(r"[{}<>*?#%]", prefix) or {"", ".", ".."}.intersection(parts):
        raise UsageError(
            f'mount: {prefix!r} is not a plain path such as "/stats"; write it without escapes, '
            "and leave patterns to the routes of the mounted application"
        )
    return prefix.removesuffix("/") or "/"


def interface_of(app: object) -> Interface:
    """Tell an ASGI application from a WSGI one, by how it can be called."""
    if callable(app) and not isinstance(app, type):
        is_async = any(map(inspect.iscoroutinefunction, (app, type(app).__call__)))
        if not is_async and _takes(app, 2):
            return "wsgi"
        if _takes(app, 3):
            return "asgi"
    shown = getattr(app, "__qualname__", None) or f"this {type(app).__name__}"
    raise UsageError(
        f"mount needs an ASGI or WSGI application, such as FastAPI() or Flask(__name__), and "
        f"{shown} takes neither (scope, receive, send) nor (environ, start_response)"
    )


def _takes(app: Application, count: int) -> bool:
    try:
        inspect.signature(app).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A compiled application need not have a signature.
        return True
    return True


def _as_function(app: Application, interface: Interface) -> Application:
    """Return a function that calls an application, since meters expect one and not an object."""

    async def asgi(scope: object, receive: object, send: object) -> None:
        await app(scope, receive, send)

    def wsgi(environ: object, start_response: object) -> object:
        return app(environ, start_response)

    return asgi if interface == "asgi" else wsgi
