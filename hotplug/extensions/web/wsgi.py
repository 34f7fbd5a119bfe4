"""The WSGI middleware.

A reply's body runs after the application has returned, perhaps between the steps of other replies
on the same thread. So a request's pin is put in force for each step, and ends at the `close`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from hotplug.base.errors import UsageError
from hotplug.extensions.web import routes
from hotplug.extensions.web.keys import KeyFunction, RequestKey
from hotplug.extensions.web.routes import Route
from hotplug.hooks.dispatch import failures, lapsing
from hotplug.hooks.dispatch.pinning import Pin, current_pin, set_pin

T = TypeVar("T")


class Middleware:
    """Wraps a WSGI application: pins each request to one commit, and serves plugins' mounts.

    key: a function of the WSGI environ. During a trial, requests with one key go to one side.
    """

    def __init__(
        self, app: Callable[..., Iterable[bytes]], *, key: KeyFunction | None = None
    ) -> None:
        if not callable(app):
            raise UsageError(f"Middleware needs a WSGI application, not {app!r}")
        self.app = app
        self._key = None if key is None else RequestKey(key)

    def __call__(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        path = _decoded(environ.get("PATH_INFO", ""))
        key = self._key.of(environ) if self._key else None
        request = _Request(*routes.begin(path, key, current_pin()))
        if "HTTP_SEC_WEBSOCKET_KEY" in environ and environ.get("REQUEST_METHOD") == "GET":
            request.become_websocket()
        try:
            if request.route:
                body = request.step(_mounted(request.route, environ), start_response)
            else:
                body = request.step(self.app, environ, start_response)
        except BaseException:
            request.end()
            raise
        # A server sends its own kind of file faster, and neither that nor a list calls a plugin.
        if type(body) in (list, tuple, environ.get("wsgi.file_wrapper")):
            request.end()
            return body
        return _SizedBody(request, body) if isinstance(body, Sized) else _Body(request, body)


class _Request:
    """What a request holds until its end: its pin, and its route if a mount answers."""

    def __init__(self, pin: Pin, route: Route | None) -> None:
        self.pin, self.route = pin, route

    def step(self, function: Callable[..., T], *arguments: object) -> T:
        outer = current_pin()
        set_pin(self.pin)
        try:
            return function(*arguments)
        except Exception as error:
            if self.route and not isinstance(error, StopIteration):
                failures.annotate(self.route.mount, error)
            raise
        finally:
            set_pin(outer)

    def become_websocket(self) -> None:
        """A connection lasts as long as its client likes, so it is neither pinned nor measured."""
        lapsing.end(self.pin)
        if self.route:
            self.route = self.route._replace(call=self.route.mount.app)

    def end(self) -> None:
        self.route = None
        lapsing.end(self.pin)


class _Body:
    """A reply's body, which is made and closed under its request's pin."""

    def __init__(self, request: _Request, body: Any) -> None:
        self._request, self._body = request, body
        self._chunks: Iterator[bytes] | None = None

    def __iter__(self) -> _Body:
        return self

    def __next__(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._request.step(iter, self._body)
        return self._request.step(self._chunks.__next__)

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._request.step(self._body.close)
        finally:
            self._request.end()

    def __del__(self) -> None:
        self._request.end()  # Test clients, and some middleware, never call `close`.


class _SizedBody(_Body):
    """A body with a length, from which a server may work out `Content-Length`."""

    def __len__(self) -> int:
        return len(self._body)


def _decoded(path: str) -> str:
    """WSGI gives the bytes of a path as if they were Latin-1."""
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")


def _mounted(route: Route, environ: dict[str, Any]) -> Callable[..., Iterable[bytes]]:
    """Return a function of `start_response` that calls a mount, with its prefix as the root."""
    prefix = route.mount.hook.encode().decode("latin-1")
    environ = environ | {
        "SCRIPT_NAME": environ.get("SCRIPT_NAME", "").rstrip("/") + prefix,
        "PATH_INFO": environ["PATH_INFO"][len(prefix) :],
    }
    if route.mount.interface == "wsgi":
        return functools.partial(route.call, environ)
    from hotplug.extensions.web import bridges

    return functools.partial(bridges.asgi_under_wsgi, route.call, environ)
